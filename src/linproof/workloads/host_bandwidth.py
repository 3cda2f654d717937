"""Copies between pinned host memory and each GPU alone, and then all GPUs at once."""

import time
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from linproof.hardware.machine import RESEAT, Gpu, Machine
from linproof.hardware.readings import Readings
from linproof.policy.floors import Expectation
from linproof.policy.references import host_floor
from linproof.policy.site import Floor, Policy
from linproof.workloads.base import Step, Workload, whole_boards
from linproof.workloads.measurement import Measurement

AT_ONCE = "-at-once"
_LEAST_SECONDS = 0.1
# A GPU that is far from the host's memory, as in many virtual machines, loses up to a quarter.
_PEER_SHARES = Floor(0.75, 0.6)


def sharing_a_link(gpu: Gpu, gpus: Sequence[Gpu]) -> list[Gpu]:
    """Return the GPUs that are behind the same root port as this one, itself included."""
    return [each for each in gpus if each is gpu or (gpu.bridges[1:] and each.bridges[:2] == gpu.bridges[:2])]


class HostBandwidth(Workload, frozen=True, kw_only=True):
    name = "host-bandwidth"
    bench_name = "host"
    level = "quick"
    floor_key = "host_bandwidth"
    if_slow = f"Check its PCIe link and the IOMMU, and that nothing else loads the host's memory. {RESEAT}"
    if_all_slow = "Check the IOMMU, ACS and the NUMA layout (linproof config), and that nothing else loads the host."
    peer_shares = _PEER_SHARES
    takes_turns = True

    to_gpu: bool = True
    at_once: bool = False

    def steps(self, gpus: Sequence[Gpu]) -> list[Step]:
        boards = whole_boards(gpus)
        groups = [(gpu,) for gpu in boards] + [tuple(boards)] * (len(boards) > 1)
        return [
            Step(replace(self, to_gpu=to_gpu, at_once=len(group) > 1, seconds=self.seconds / 2 / len(groups)), group)
            for group in groups
            for to_gpu in (True, False)
        ]

    @classmethod
    def stated_floor(cls, made: Measurement, gpus: Sequence[Gpu], policy: Policy) -> Floor | None:
        return None if made.variant.endswith(AT_ONCE) else super().stated_floor(made, gpus, policy)

    @classmethod
    def default_floor(
        cls, made: Measurement, gpus: Sequence[Gpu], machine: Machine, policy: Policy
    ) -> Expectation | None:
        # GPUs may share a link by design, so only like nodes show what they should get at once.
        return None if made.variant.endswith(AT_ONCE) else host_floor(gpus[0])

    @classmethod
    def shares_of_peers(cls, made: Measurement) -> Floor | None:
        # A virtual machine may hide which GPUs share a link.
        return Floor(_PEER_SHARES.warn) if made.variant.endswith(AT_ONCE) else _PEER_SHARES

    def variant(self) -> str:
        return ("to-gpu" if self.to_gpu else "from-gpu") + AT_ONCE * self.at_once

    def detail(self, gpus: Sequence[Gpu]) -> str:
        return ("to the GPU" if self.to_gpu else "from the GPU") + " with all at once" * self.at_once

    def hardware(self, gpus: Sequence[Gpu]) -> str:
        link = gpus[0].readings or Readings()
        lanes = f", PCIe {link.pcie_max_generation} x{link.pcie_width}" if link.pcie_width else ""
        return super().hardware(gpus) + lanes

    def blanks(self, gpus: Sequence[Gpu]) -> list[Measurement]:
        if not self.at_once:
            return super().blanks(gpus)
        places = (f", {len(sharing_a_link(gpu, gpus))} of {len(gpus)} on its link" for gpu in gpus)
        return [self.measurement([gpu], hardware=self.hardware([gpu]) + next(places)) for gpu in gpus]

    def measure(self, gpus: Sequence[Gpu]) -> Measurement:
        from linproof.backends.cuda.bandwidth import copy_with_host

        seconds = max(self.seconds, _LEAST_SECONDS)
        return self.checked(gpus, *copy_with_host(gpus[0], self.seed, seconds, to_gpu=self.to_gpu))

    def measure_all(self, gpus: Sequence[Gpu]) -> Iterator[Measurement]:
        if not self.at_once:
            yield from super().measure_all(gpus)
            return

        from linproof.backends.cuda.bandwidth import copy_with_host_at_once

        seconds = max(self.seconds / self.least_runs, _LEAST_SECONDS)
        for seed in range(self.seed, self.seed + self.least_runs):
            started, copies = time.time(), copy_with_host_at_once(gpus, seed, seconds, to_gpu=self.to_gpu)
            for gpu, blank, copied in zip(gpus, self.blanks(gpus), copies, strict=True):
                yield replace(self.checked([gpu], *copied), hardware=blank.hardware, started=started, seconds=seconds)
