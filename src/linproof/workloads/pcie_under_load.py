"""The generation at which a GPU's PCIe link runs while it is busy. An idle link slows down to save power."""

from collections.abc import Sequence

from linproof.hardware.machine import Gpu
from linproof.workloads.base import Workload
from linproof.workloads.measurement import Measurement


class PcieUnderLoad(Workload, frozen=True, kw_only=True):
    name = "pcie-under-load"
    unit = "generation"
    level = "quick"

    def measure(self, gpus: Sequence[Gpu]) -> Measurement:
        from linproof.backends.cuda.bandwidth import pcie_generation_under_load

        return self.measurement(gpus, value=pcie_generation_under_load(gpus[0]))
