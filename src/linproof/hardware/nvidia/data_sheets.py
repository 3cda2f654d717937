"""NVIDIA's products: their PCI ids, what each GPU model should have and do, and which CUDA supports it."""

import re
from collections.abc import Iterable

from linproof.hardware.machine import Gpu, Machine

# GFLOP/s from NVIDIA's data sheets, with FP64 tensor cores where there are any. The first match counts.
_DATA_SHEET_PEAKS = (
    (r"\bP100.*SXM", 5_300),
    (r"\bP100.*PCIE", 4_700),
    (r"\bV100-SXM2", 7_800),
    (r"\bV100-PCIE", 7_000),
    (r"\bA100\b", 19_500),
    (r"\bA30\b", 10_300),
    (r"\bH100 PCIe", 51_200),
    (r"\bH100 NVL", 60_000),
    (r"\bH100 .*(HBM3|SXM)|\bH200$|\bGH200\b", 66_900),
    (r"\bB200\b", 37_000),
    (r"\bB300\b", 1_250),
    (r"\bL40S\b", 1_430),
    (r"\bRTX 4090$", 1_290),
)
# GB/s, from the data sheets.
_MEMORY_BANDWIDTHS = (
    (r"\bP100.*16GB", 732),
    (r"\bV100-", 900),
    (r"\bA100.*40GB", 1555),
    (r"\bA100-SXM.*80GB", 2039),
    (r"\bA100 80GB PCIe", 1935),
    (r"\bA30\b", 933),
    (r"\bH100 PCIe", 2000),
    (r"\bH100 NVL", 3900),
    (r"\bH100 .*HBM3", 3350),
    (r"\bGH200\b", 4000),
    (r"\bH200$", 4800),
    (r"\bB[23]00\b", 7700),
    (r"\bGB200\b", 8000),
    (r"\bL40S\b", 864),
    (r"\bRTX 4090$", 1008),
)
# The number of links of the boards that always have them. A PCIe card may or may not have a bridge.
_NVLINKS = ((r"\bV100-SXM", 6), (r"\bA100-SXM", 12), (r"\bH100 .*HBM3|\bH200$|\bG?B200\b", 18))
# GB/s of one link in one direction, for the models that differ from NVLink 2 to 4.
_NVLINK_BANDWIDTHS, _USUAL_NVLINK = ((r"\bP100\b", 20), (r"\bG?B[23]00\b", 50)), 25
# These are used where the driver does not report the GPU's own highest generation.
_PCIE_GENERATIONS = ((r"\b[PV]100\b", 3), (r"\b(A100|A30|L40S)\b", 4), (r"\b(H[12]00|B200)\b", 5))
# CUDA cores for each FP64 multiply-add per clock, by compute capability. All others have 64.
_CORES_PER_FP64 = {(6, 0): 2, (6, 1): 32, (7, 0): 2, (7, 5): 32, (8, 0): 1, (9, 0): 1, (10, 0): 2}
_MIG_SLICES = 7
# By the PCI vendor, and by the class with or without its subclass. The NICs are Mellanox's.
_PCI_KINDS = {"10de:0300": "gpu", "10de:0302": "gpu", "10de:0680": "nvswitch", "15b3:02": "nic"}

# The lowest compute capability and driver version that each major version of CUDA supports.
OLDEST_GPU = {12: (6, 0), 13: (7, 5)}
OLDEST_DRIVER = {12: 525, 13: 580}


def pci_kind(vendor: str, pci_class: str) -> str | None:
    """Return "gpu", "nvswitch", "nic" or None for a PCI device's vendor and class, which are in hexadecimal."""
    ids = f"{vendor}:{pci_class}".replace("0x", "")
    return next((kind for prefix, kind in _PCI_KINDS.items() if ids.startswith(prefix)), None)


def _look_up(table: Iterable[tuple[str, int]], gpu: Gpu) -> int | None:
    return next((figure for name, figure in table if re.search(name, gpu.name or "", re.I)), None)


def data_sheet_memory_bandwidth(gpu: Gpu) -> int | None:
    return _look_up(_MEMORY_BANDWIDTHS, gpu)


def data_sheet_nvlinks(gpu: Gpu) -> int | None:
    return _look_up(_NVLINKS, gpu)


def nvlink_bandwidth(gpu: Gpu) -> int:
    """Return the GB/s of one link in one direction."""
    return _look_up(_NVLINK_BANDWIDTHS, gpu) or _USUAL_NVLINK


def data_sheet_pcie_generation(gpu: Gpu) -> int | None:
    return _look_up(_PCIE_GENERATIONS, gpu)


def has_ecc_memory(gpu: Gpu) -> bool:
    """Return whether it is a data-centre model, which counts its ECC errors."""
    return bool(re.search(r"\b([PVAH]100|A30|G?H200|G?B[23]00|L40S)\b", gpu.name or ""))


def bypasses_pcie(gpu: Gpu) -> bool:
    """Return whether the GPU is joined to a Grace CPU. Data then goes over C2C, and PCIe may have a single lane."""
    return bool(re.search(r"\bG[HB][0-9]", gpu.name or ""))


def data_sheet_gflops(gpu: Gpu) -> float | None:
    return None if gpu.is_mig_device else _look_up(_DATA_SHEET_PEAKS, gpu)


def estimated_peak_gflops(gpu: Gpu) -> float | None:
    """Estimate the FP64 peak to size a run. A reported share of peak uses only the data sheet."""
    if gpu.is_mig_device:
        # Assume the smallest slice, so that a run is never longer than planned.
        whole = estimated_peak_gflops(Gpu(gpu.index, name=gpu.name))
        return whole and whole / _MIG_SLICES
    if peak := data_sheet_gflops(gpu):
        return peak
    if gpu.cuda_cores and gpu.max_clock_mhz and gpu.compute_capability:
        return 2 * gpu.cuda_cores / _CORES_PER_FP64.get(gpu.compute_capability, 64) * gpu.max_clock_mhz / 1000
    return None


def usable_cuda(machine: Machine) -> int | None:
    """Return the newest CUDA that both this driver and all these GPUs can run."""
    if not machine.gpus or machine.cuda_version is None:
        return None
    oldest = min(filter(None, (gpu.compute_capability for gpu in machine.gpus)), default=max(OLDEST_GPU.values()))
    fitting = (major for major, needs in OLDEST_GPU.items() if major <= machine.cuda_version[0] and needs <= oldest)
    return max(fitting, default=None)
