"""A pattern test of all the free memory of a GPU."""

from collections.abc import Sequence

from linproof.hardware.machine import Gpu
from linproof.workloads.base import Workload
from linproof.workloads.measurement import Measurement


class MemoryPatterns(Workload, frozen=True, kw_only=True):
    name = "memory-patterns"
    unit = "GB"
    level = "extended"

    def measure(self, gpus: Sequence[Gpu]) -> Measurement:
        from linproof.backends.cuda.patterns import check_free_memory, using

        with using(gpus[0]):
            tested_bytes, wrong = check_free_memory()
        if not tested_bytes:
            return self.measurement(gpus, skipped="None of its memory is free.")
        evidence = f"{wrong.words:,} words differ, in the bits {wrong.bits:#018x}" if wrong.words else None
        return self.measurement(gpus, value=tested_bytes / 1e9, wrong=evidence)
