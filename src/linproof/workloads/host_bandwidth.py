"""Copies between pinned host memory and a GPU."""

from collections.abc import Sequence

from linproof.hardware.machine import RESEAT, Gpu, Machine
from linproof.policy.floors import host_floor
from linproof.policy.site import Floor, Policy
from linproof.workloads.base import Step, Workload
from linproof.workloads.measurement import Measurement


class HostBandwidth(Workload, frozen=True, kw_only=True):
    name = "host-bandwidth"
    level = "quick"
    floor_key = "host_bandwidth"
    if_slow = f"Check its PCIe link and the IOMMU, and that nothing else loads the host's memory. {RESEAT}"

    to_gpu: bool = True

    @classmethod
    def steps(cls, gpus: Sequence[Gpu]) -> list[Step]:
        return [Step(cls(to_gpu=to_gpu), (gpu,)) for gpu in gpus for to_gpu in (True, False)]

    @classmethod
    def default_floor(cls, gpus: Sequence[Gpu], machine: Machine, policy: Policy) -> Floor | None:
        return host_floor(gpus[0])

    def detail(self, gpus: Sequence[Gpu]) -> str:
        return "to the GPU" if self.to_gpu else "from the GPU"

    def measure(self, gpus: Sequence[Gpu]) -> Measurement:
        from linproof.backends.cuda.bandwidth import copy_with_host

        return self.checked(gpus, *copy_with_host(gpus[0], to_gpu=self.to_gpu))
