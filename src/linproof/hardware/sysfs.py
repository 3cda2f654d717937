"""CPUs, PCI devices and network adapters, as Linux shows them. `root` is `/`, or a copy of its files."""

import re
from itertools import groupby, takewhile
from pathlib import Path

from msgspec.structs import replace

from linproof.core.text import KEEP_BYTES
from linproof.core.units import parse_cpus
from linproof.hardware.machine import Core, Nic, PciPlace
from linproof.hardware.nvidia.data_sheets import pci_kind
from linproof.hardware.readings import GIGATRANSFERS, PciDevice, Port

PCI_DEVICES = "sys/bus/pci/devices"
# FP64 operations per cycle, with two fused multiply-add units of that vector width.
_OPERATIONS_PER_CYCLE = {"avx512f": 32, "fma": 16, "sve": 16}
_UNKNOWN_CLOCK_MHZ = 2500.0
_PORT_ERRORS = ("symbol_error", "link_error_recovery", "port_rcv_errors", "local_link_integrity_errors")
# The firmware ids (PSIDs) of the ConnectX-7 that manages the NVSwitches of an HGX B200, and of an HGX B300.
_SWITCH_MANAGERS = ("MT_0000001121", "NVD0000000079")
_BAR_IS_64_BITS, _BAR_IS_UNSET = 0x100000, 0x20000000
_FIRST_EXTENDED_CAPABILITY, _ACS, _ACS_REDIRECTS = 0x100, 0x000D, 0b1100


def read(path: Path) -> str | None:
    try:
        return path.read_text(errors=KEEP_BYTES).strip()
    except OSError:
        return None


def read_number(path: Path) -> int | None:
    """Return the number in a file. "max" and -1 mean no limit or no node, and give None."""
    text = read(path)
    return int(text) if text and text.isdigit() else None


def read_field(path: Path, name: str) -> str | None:
    """Return the word after `name`, a regular expression, in a file of `name: value` or `name value` lines."""
    match = re.search(rf"^{name}:?\s+(\S+)", read(path) or "", re.MULTILINE)
    return match[1] if match else None


def _read_rate(path: Path) -> float | None:
    """Return the number in a text such as `400 Gb/sec` or `16.0 GT/s`."""
    rate = re.match(r"[0-9]+(\.[0-9]+)?", read(path) or "")
    return float(rate[0]) if rate else None


def _cpus(listed: Path, mask: Path) -> tuple[int, ...]:
    """Read CPUs from a list or else a mask. Linux gives both, but a copy of its files may have only one."""
    if (text := read(listed)) is not None:
        return parse_cpus(text)
    bits = int((read(mask) or "0").replace(",", ""), 16)
    return tuple(cpu for cpu in range(bits.bit_length()) if bits >> cpu & 1)


def numa_cpus(node: Path) -> tuple[int, ...]:
    return _cpus(node / "cpulist", node / "cpumap")


def cores(root: Path) -> tuple[Core, ...]:
    system = root / "sys/devices/system"
    numa_of = {
        cpu: int(node.name.removeprefix("node")) for node in system.glob("node/node[0-9]*") for cpu in numa_cpus(node)
    }
    siblings = {parse_cpus(read(path) or "") for path in system.glob("cpu/cpu[0-9]*/topology/thread_siblings_list")}
    return tuple(
        Core(cpus, numa_of.get(cpus[0]), read_number(system / f"cpu/cpu{cpus[0]}/topology/physical_package_id"))
        for cpus in sorted(siblings)
        if cpus
    )


def first_cpu(root: Path) -> dict[str, str]:
    """Return the fields of the first CPU. Reading those of hundreds is slow."""
    try:
        with open(root / "proc/cpuinfo", errors=KEEP_BYTES) as cpus:
            lines = "".join(takewhile(str.strip, cpus))
    except OSError:
        return {}
    return dict(re.findall(r"^(.+?)\s*: (.*)$", lines, re.MULTILINE))


def _flags(cpu: dict[str, str]) -> list[str]:
    return (cpu.get("flags") or cpu.get("Features") or "").split()


def is_guest(root: Path) -> bool:
    return "hypervisor" in _flags(first_cpu(root))


def cpu_model_and_peak(root: Path) -> tuple[str | None, float]:
    """Return the CPU's name and the peak GFLOP/s of one core. The peak is an estimate to size the default run."""
    fields = first_cpu(root)
    operations = max((count for flag, count in _OPERATIONS_PER_CYCLE.items() if flag in _flags(fields)), default=8)
    # The nominal clock is preferred, since the current clock of an idle core says little.
    cpu = root / "sys/devices/system/cpu/cpu0"
    kilohertz = read_number(cpu / "cpufreq/base_frequency") or read_number(cpu / "cpufreq/cpuinfo_max_freq")
    megahertz = kilohertz / 1000 if kilohertz else float(fields.get("cpu MHz", _UNKNOWN_CLOCK_MHZ))
    return fields.get("model name"), operations * round(megahertz, -2) / 1000


def _vendor_kind(device: Path) -> str | None:
    return pci_kind(read(device / "vendor") or "", read(device / "class") or "")


def pci_gpus(root: Path) -> tuple[str, ...]:
    return tuple(device.name for device in sorted((root / PCI_DEVICES).glob("*")) if _vendor_kind(device) == "gpu")


def pci_place(device: Path) -> PciPlace:
    above = device.resolve().parent.parts
    top = next((depth for depth, part in enumerate(above) if re.match(r"pci[0-9a-f]+:", part)), len(above))
    return PciPlace(above[top:], read_number(device / "numa_node"))


def local_cpus(device: Path) -> tuple[int, ...] | None:
    return _cpus(device / "local_cpulist", device / "local_cpus") or None


def _port(port: Path) -> Port:
    def named(file: str) -> str | None:
        """Return NAME from a file that reads `4: NAME`."""
        return (read(port / file) or "").rpartition(" ")[2] or None

    return Port(
        adapter=port.parent.parent.name,
        number=int(port.name),
        state=named("state"),
        physical_state=named("phys_state"),
        gigabits=_read_rate(port / "rate"),
        link_layer=read(port / "link_layer"),
    )


def _manages_nvswitches(device: Path) -> bool:
    """Return whether this PCI function belongs to the adapter through which the Fabric Manager reaches NVSwitches.

    From Blackwell on the switches are not on the bus. NVIDIA marks the adapter in its VPD, which only root may read.
    """
    if any(read(path) in _SWITCH_MANAGERS for path in device.glob("infiniband/*/board_id")):
        return True
    # Reading a VPD is slow, so that is tried only where the link is too narrow for a network adapter. It has 2 lanes.
    if (_width(device / "current_link_width") or 16) > 4:
        return False
    folder = device.resolve()
    functions = folder.parent.glob(f"{folder.stem}.[0-7]")
    return any("SMDL=SW_MNG" in (read(function / "vpd") or "") for function in functions)


def _port_folders(root: Path) -> list[Path]:
    """Return the ports of the network. Those to NVSwitches reach no other node, and their counters log errors."""
    adapters = (each for each in (root / "sys/class/infiniband").glob("*") if not _manages_nvswitches(each / "device"))
    return sorted(port for adapter in adapters for port in adapter.glob("ports/[0-9]*"))


def ports(root: Path) -> tuple[Port, ...]:
    """Return the RDMA ports with their counters, for which the kernel must ask each adapter's firmware."""
    found = []
    for port in _port_folders(root):
        errors = {name: count for name in _PORT_ERRORS if (count := read_number(port / "counters" / name)) is not None}
        found.append(replace(_port(port), times_down=read_number(port / "counters/link_downed"), errors=errors))
    return tuple(found)


def nics(root: Path) -> tuple[Nic, ...]:
    """Return each RDMA adapter with its first active port, or else its first port."""
    found = []
    for name, its_ports in groupby(map(_port, _port_folders(root)), lambda port: port.adapter):
        port = max(its_ports, key=lambda port: port.state == "ACTIVE")
        device = root / "sys/class/infiniband" / name / "device"
        active = None if port.state is None else port.state == "ACTIVE"
        address = device.resolve().name if device.is_symlink() else None
        found.append(Nic(name, port.number, active, port.gigabits, port.link_layer, address, *pci_place(device)))
    return tuple(found)


def _kind(device: Path) -> str | None:
    kind = _vendor_kind(device) or ("nic" if (device / "infiniband").exists() else None)
    if kind != "nic":
        return kind
    # A NIC's virtual functions share its link.
    if (device / "physfn").exists():
        return None
    return "nvswitch" if _manages_nvswitches(device) else "nic"


def read_devices(root: Path) -> tuple[PciDevice, ...] | None:
    """Return the GPUs, NICs and NVSwitches, and the bridges above them."""
    if not (bus := root / PCI_DEVICES).is_dir():
        return None
    ends = [_device(device, kind) for device in bus.iterdir() if (kind := _kind(device))]
    above = {bridge for end in ends for bridge in end.bridges if (bus / bridge).exists()}
    devices = [*ends, *(_device(bus / bridge, "bridge") for bridge in above)]
    return tuple(sorted(devices, key=lambda device: device.address))


def _device(device: Path, kind: str) -> PciDevice:
    speed = _read_rate(device / "current_link_speed")
    return PciDevice(
        address=device.name,
        kind=kind,
        bridges=pci_place(device).bridges,
        driver=(device / "driver").resolve().name if (device / "driver").is_symlink() else None,
        width=_width(device / "current_link_width"),
        max_width=_width(device / "max_link_width"),
        generation=next((number for number, rate in GIGATRANSFERS.items() if rate == speed), None),
        bar1_bytes=_bar1_bytes(device) if kind == "gpu" else None,
        acs_redirects=_acs_redirects(device) if kind == "bridge" else None,
        iommu=read(device / "iommu_group/type") if (device / "iommu_group").exists() else "none",
        corrected_errors=_error_total(device / "aer_dev_correctable"),
        nonfatal_errors=_error_total(device / "aer_dev_nonfatal"),
        fatal_errors=_error_total(device / "aer_dev_fatal"),
    )


def _width(path: Path) -> int | None:
    """Return the lanes of a link. A link that is down reads 0, and a device that is gone reads 63 or 255."""
    lanes = read_number(path)
    return lanes if lanes and lanes <= 32 else None


def _error_total(path: Path) -> int | None:
    total = re.search(r"^TOTAL_ERR_\w+ ([0-9]+)", read(path) or "", re.MULTILINE)
    return int(total[1]) if total else None


def _bar1_bytes(gpu: Path) -> int | None:
    """Return the size of the second BAR, which is in the third slot if the first BAR has 64 bits."""
    lines = re.findall(r"^0x(\w+) 0x(\w+) 0x(\w+)$", read(gpu / "resource") or "", re.MULTILINE)
    if len(lines) < 3:
        return None
    bars = [[int(word, 16) for word in line] for line in lines]
    start, end, flags = bars[2 if bars[0][2] & _BAR_IS_64_BITS else 1]
    return end - start + 1 if start and not flags & _BAR_IS_UNSET else 0


def _acs_redirects(bridge: Path) -> bool | None:
    """Return whether ACS redirects peer-to-peer traffic. Only root may read that part of the configuration space."""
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
