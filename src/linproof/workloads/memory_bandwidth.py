"""Copies within a GPU's own memory."""

from collections.abc import Sequence

from linproof.hardware.machine import Gpu, Machine
from linproof.policy.floors import memory_floor
from linproof.policy.site import Floor, Policy
from linproof.workloads.base import Workload
from linproof.workloads.measurement import Measurement


class MemoryBandwidth(Workload, frozen=True, kw_only=True):
    name = "memory-bandwidth"
    level = "extended"
    floor_key = "memory_bandwidth"
    if_slow = "Check its memory clock and temperature."

    @classmethod
    def default_floor(cls, gpus: Sequence[Gpu], machine: Machine, policy: Policy) -> Floor | None:
        # The data sheet's figure is for the default memory clock.
        return None if policy.for_gpu(gpus[0]).memory_clock_mhz else memory_floor(gpus[0])

    def measure(self, gpus: Sequence[Gpu]) -> Measurement:
        from linproof.backends.cuda.bandwidth import copy_within

        return self.checked(gpus, *copy_within(gpus[0]))
