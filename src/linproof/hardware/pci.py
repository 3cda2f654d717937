"""The GPUs, NICs and NVSwitches on the PCI bus, with the bridges above them, from sysfs."""

import re
from pathlib import Path

from linproof.hardware import sysfs
from linproof.hardware.readings import GIGATRANSFERS, PciDevice
from linproof.hardware.sysfs import read, read_number

_MELLANOX = "0x15b3"
_BAR_IS_64_BITS, _BAR_IS_UNSET = 0x100000, 0x20000000
_FIRST_EXTENDED_CAPABILITY, _ACS = 0x100, 0x000D
_ACS_REDIRECTS = 0b1100


def _kind(device: Path) -> str | None:
    vendor, kind = read(device / "vendor"), read(device / "class") or ""
    if sysfs.is_gpu(device):
        return "gpu"
    if vendor == sysfs.NVIDIA and kind.startswith("0x0680"):
        return "nvswitch"
    is_nic = (vendor == _MELLANOX and kind.startswith("0x02")) or (device / "infiniband").exists()
    return "nic" if is_nic and not (device / "physfn").exists() else None


def read_devices(root: Path) -> tuple[PciDevice, ...] | None:
    bus = root / "sys/bus/pci/devices"
    if not bus.is_dir():
        return None
    ends = [_device(device, kind) for device in bus.iterdir() if (kind := _kind(device))]
    above = {bridge for end in ends for bridge in end.bridges if (bus / bridge).exists()}
    devices = [*ends, *(_device(bus / bridge, "bridge") for bridge in above)]
    return tuple(sorted(devices, key=lambda device: device.address))


def _device(device: Path, kind: str) -> PciDevice:
    speed = re.match(r"[0-9]+(\.[0-9]+)?", read(device / "current_link_speed") or "")
    errors = {name: _error_total(device / f"aer_dev_{name}") for name in ("correctable", "nonfatal", "fatal")}
    return PciDevice(
        address=device.name,
        kind=kind,
        bridges=sysfs.pci_place(device).bridges,
        driver=(device / "driver").resolve().name if (device / "driver").is_symlink() else None,
        width=_width(device / "current_link_width"),
        max_width=_width(device / "max_link_width"),
        generation=next((number for number, rate in GIGATRANSFERS.items() if speed and rate == float(speed[0])), None),
        bar1_bytes=_bar1_bytes(device) if kind == "gpu" else None,
        acs_redirects=_acs_redirects(device) if kind == "bridge" else None,
        iommu=read(device / "iommu_group/type") if (device / "iommu_group").exists() else "none",
        corrected_errors=errors["correctable"],
        nonfatal_errors=errors["nonfatal"],
        fatal_errors=errors["fatal"],
    )


def _width(path: Path) -> int | None:
    """A link that is down reads 0, and a device that is gone 63 or 255."""
    lanes = read_number(path)
    return lanes if lanes and lanes <= 32 else None


def _error_total(path: Path) -> int | None:
    total = re.search(r"^TOTAL_ERR_\w+ ([0-9]+)", read(path) or "", re.MULTILINE)
    return int(total[1]) if total else None


def _bar1_bytes(gpu: Path) -> int | None:
    """NVIDIA's BAR1 is the second BAR, which is in the third slot if the first has 64 bits."""
    lines = re.findall(r"^0x(\w+) 0x(\w+) 0x(\w+)$", read(gpu / "resource") or "", re.MULTILINE)
    if len(lines) < 3:
        return None
    bars = [[int(word, 16) for word in line] for line in lines]
    start, end, flags = bars[2 if bars[0][2] & _BAR_IS_64_BITS else 1]
    return end - start + 1 if start and not flags & _BAR_IS_UNSET else 0


def _acs_redirects(bridge: Path) -> bool | None:
    """Only root may read past the first 64 bytes of a device's configuration."""
    try:
        with open(bridge / "config", "rb", buffering=0) as config:
            at, seen = _FIRST_EXTENDED_CAPABILITY, set()
            while at >= _FIRST_EXTENDED_CAPABILITY and at not in seen:
                seen.add(at)
                config.seek(at)
                if len(capability := config.read(8)) < 8:
                    return None
                header = int.from_bytes(capability[:4], "little")
                if header & 0xFFFF == _ACS:
                    return bool(capability[6] & _ACS_REDIRECTS)
                at = header >> 20 & 0xFFC
    except OSError:
        return None
    return False
