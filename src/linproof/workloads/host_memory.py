"""A pattern test of host memory. A Linpack that filled a large node's memory would take hours."""

from collections.abc import Sequence

from linproof.core.messages import send
from linproof.core.text import count_of
from linproof.core.units import format_bytes
from linproof.hardware.machine import Gpu
from linproof.workloads.base import ALIVE, Workload
from linproof.workloads.measurement import Measurement


class HostMemory(Workload, frozen=True, kw_only=True):
    name = "host-memory"

    def longest_silence(self, gpus: Sequence[Gpu]) -> float:
        return self.timeout

    def measure(self, gpus: Sequence[Gpu]) -> Measurement:
        from linproof.backends.cpu.patterns import check_free_memory

        size, rate, words = check_free_memory(self.seconds, lambda: send(ALIVE))
        wrong = f"{count_of(words, 'word')} of {format_bytes(size)} read back changed" if words else None
        return self.measurement(gpus, value=rate, wrong=wrong, memory_bytes=size)
