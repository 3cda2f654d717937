"""Copies from one GPU straight to another."""

from collections.abc import Sequence
from itertools import permutations

from linproof.hardware.machine import Gpu, Machine
from linproof.policy.floors import peer_floor
from linproof.policy.site import Floor, Policy
from linproof.workloads.base import Step, Workload
from linproof.workloads.measurement import Measurement


class PeerBandwidth(Workload, frozen=True, kw_only=True):
    name = "peer-bandwidth"
    level = "quick"
    floor_key = "peer_bandwidth"
    if_slow = "Check its NVLinks, or ACS and the IOMMU on the PCIe path."

    @classmethod
    def steps(cls, gpus: Sequence[Gpu]) -> list[Step]:
        return [Step(cls(), pair) for pair in permutations(gpus, 2)]

    @classmethod
    def default_floor(cls, gpus: Sequence[Gpu], machine: Machine, policy: Policy) -> Floor | None:
        return peer_floor(machine, *gpus) if len(gpus) == 2 else None

    def detail(self, gpus: Sequence[Gpu]) -> str:
        return f"to GPU {gpus[1].index}"

    def measure(self, gpus: Sequence[Gpu]) -> Measurement:
        from linproof.backends.cuda.bandwidth import copy_to_peer

        if copied := copy_to_peer(gpus[0], gpus[1]):
            return self.checked(gpus, *copied)
        return self.measurement(gpus, skipped=f"It has no peer access {self.detail(gpus)}.", absent=True)
