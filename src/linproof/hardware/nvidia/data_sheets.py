"""NVIDIA's products: their PCI ids, what each GPU model should have and do, and which CUDA supports it."""

import re
from functools import cache
from pathlib import Path

import msgspec

from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.precision import Precision

_BRANDS = re.compile(r"^((NVIDIA|Tesla|GeForce) )+", re.IGNORECASE)
_DESKTOP_CARD = re.compile(r"\b(GeForce|TITAN|Quadro|[GR]TX|T[0-9]{3,4})\b(?!.*Server Edition)", re.IGNORECASE)
_LAPTOP = re.compile(r"\b(Laptop|Mobile|Max-Q Design|MX[0-9]{3})\b", re.IGNORECASE)
# By the PCI vendor, and by the class with or without its subclass. The NICs are Mellanox's.
_PCI_KINDS = {"10de:0300": "gpu", "10de:0302": "gpu", "10de:0680": "nvswitch", "15b3:02": "nic"}

# The lowest compute capability and driver version that each major version of CUDA supports.
OLDEST_GPU = {12: (6, 0), 13: (7, 5)}
OLDEST_DRIVER = {12: 525, 13: 580}


def pci_kind(vendor: str, pci_class: str) -> str | None:
    """Return "gpu", "nvswitch", "nic" or None for a PCI device's vendor and class, which are in hexadecimal."""
    ids = f"{vendor}:{pci_class}".replace("0x", "")
    return next((kind for prefix, kind in _PCI_KINDS.items() if ids.startswith(prefix)), None)


class Model(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An entry of models.toml. A figure that is not known is None."""

    names: str = ""
    # The peaks, with tensor cores where there are any. A model that is too old for --math emulated has none for INT8.
    fp64_gflops: int | None = None
    int8_tops: int | None = None
    # FP16 has the peak of BF16, since both are summed in FP32.
    tf32_tflops: int | None = None
    bf16_tflops: int | None = None
    fp8_tflops: int | None = None
    memory_gbs: int | None = None
    # The number of links of the boards that always have them. A PCIe card may or may not have a bridge.
    nvlinks: int | None = None
    # GB/s of one link in one direction. The default is that of NVLink 2 to 4.
    nvlink_gbs: int = 25
    # This is used where the driver does not report the GPU's own highest generation.
    pcie_generation: int | None = None
    has_ecc: bool = False
    # Whether it exists only on baseboards with NVSwitches.
    needs_nvswitch: bool = False
    # Whether one card holds several GPUs.
    has_several_gpus: bool = False


@cache
def models() -> list[Model]:
    table = Path(__file__).with_name("models.toml").read_bytes()
    return msgspec.toml.decode(table, type=dict[str, list[Model]])["model"]


def model_of(gpu: Gpu) -> Model:
    """Return the first entry that matches the GPU's name, or else one without figures."""
    return _model_named(gpu.name or "")


@cache
def _model_named(name: str) -> Model:
    bare = _BRANDS.sub("", name.strip())
    return next((model for model in models() if re.fullmatch(model.names, bare, re.IGNORECASE)), Model())


def data_sheet_memory_bandwidth(gpu: Gpu) -> int | None:
    return model_of(gpu).memory_gbs


def data_sheet_nvlinks(gpu: Gpu) -> int | None:
    return model_of(gpu).nvlinks


def nvlink_bandwidth(gpu: Gpu) -> int:
    """Return the GB/s of one link in one direction."""
    return model_of(gpu).nvlink_gbs


def data_sheet_pcie_generation(gpu: Gpu) -> int | None:
    return model_of(gpu).pcie_generation


def has_ecc_memory(gpu: Gpu) -> bool:
    """Return whether it is a data-centre model, which counts its ECC errors."""
    return model_of(gpu).has_ecc


def is_desktop_card(gpu: Gpu) -> bool:
    """Return whether the GPU is made for desktops, workstations or laptops, and not for servers."""
    return bool(_DESKTOP_CARD.search(gpu.name or ""))


def is_in_laptop(gpu: Gpu) -> bool:
    return bool(_LAPTOP.search(gpu.name or ""))


def bypasses_pcie(gpu: Gpu) -> bool:
    """Return whether the GPU is joined to a Grace CPU. Data then goes over C2C, and PCIe may have a single lane."""
    return bool(re.search(r"\bG[HB][0-9]", gpu.name or ""))


def data_sheet_gflops(gpu: Gpu) -> float | None:
    return None if gpu.is_mig_device else model_of(gpu).fp64_gflops


def peak_gflops(gpu: Gpu, precision: Precision) -> float | None:
    """Return the peak of a dense product. That of FP32 follows from the GPU's cores and its highest clock."""
    model = model_of(gpu)
    tera = {
        "fp64": (model.fp64_gflops or 0) / 1e3,
        "fp32": 2 * (gpu.cuda_cores or 0) * (gpu.max_clock_mhz or 0) / 1e6,
        "tf32": model.tf32_tflops,
        "fp16": model.bf16_tflops,
        "bf16": model.bf16_tflops,
        "fp8": model.fp8_tflops,
        "int8": model.int8_tops,
    }[precision]
    return 1e3 * tera if tera and not gpu.is_mig_device else None


def usable_cuda(machine: Machine) -> int | None:
    """Return the newest CUDA that both this driver and all these GPUs can run."""
    if not machine.gpus or machine.cuda_version is None:
        return None
    oldest = min(filter(None, (gpu.compute_capability for gpu in machine.gpus)), default=max(OLDEST_GPU.values()))
    fitting = (major for major, needs in OLDEST_GPU.items() if major <= machine.cuda_version[0] and needs <= oldest)
    return max(fitting, default=None)
