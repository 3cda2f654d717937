"""Copies within a GPU's own memory, or within that of a node without GPUs."""

from collections.abc import Sequence

from linproof.hardware.machine import Gpu, Machine
from linproof.policy.floors import Expectation
from linproof.policy.references import memory_floor
from linproof.policy.site import Floor, Policy
from linproof.workloads.base import Workload
from linproof.workloads.measurement import Measurement

_LEAST_SECONDS = 0.2


class MemoryBandwidth(Workload, frozen=True, kw_only=True):
    name = "memory-bandwidth"
    bench_name = "memory"
    level = "extended"
    floor_key = "memory_bandwidth"
    if_slow = "Check its memory clock and temperature."
    peer_shares = Floor(0.92, 0.88)
    runs_on_cpus = True

    @classmethod
    def default_floor(
        cls, made: Measurement, gpus: Sequence[Gpu], machine: Machine, policy: Policy
    ) -> Expectation | None:
        # The data sheet's figure is for the default memory clock.
        return None if policy.for_gpu(gpus[0]).memory_clock_mhz else memory_floor(gpus[0])

    def measure(self, gpus: Sequence[Gpu]) -> Measurement:
        seconds = max(self.seconds, _LEAST_SECONDS)
        if gpus:
            from linproof.backends.cuda.bandwidth import copy_within

            return self.checked(gpus, *copy_within(gpus[0], self.seed, seconds))

        from linproof.backends.cpu.bandwidth import copy_within_host

        return self.checked(gpus, *copy_within_host(self.seed, seconds))
