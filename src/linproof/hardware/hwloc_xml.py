"""A machine as `lstopo --of xml` describes it, in hwloc's formats 1 to 3."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from linproof.hardware.machine import Core, Gpu, Machine, Nic, PciPlace, Peer, distance, link_domains
from linproof.hardware.nvidia.data_sheets import pci_kind
from linproof.hardware.platform import dmi_text
from linproof.hardware.readings import Platform
from linproof.hardware.saved_limits import check_count

# The OpenFabrics device type: a number in formats 1 and 2, a bit in format 3.
_RDMA_TYPE, _RDMA_BIT = 3, 32
_DMI_INFOS = {
    "vendor": "DMISysVendor",
    "product": "DMIProductName",
    "serial": "DMIProductSerial",
    "board_vendor": "DMIBoardVendor",
    "board": "DMIBoardName",
    "board_serial": "DMIBoardSerial",
    "bios_vendor": "DMIBIOSVendor",
    "bios_version": "DMIBIOSVersion",
    "bios_date": "DMIBIOSDate",
}


class _Device(NamedTuple):
    element: Element
    bridges: tuple[str, ...]
    # The CPUs that it is local to, as bits.
    cpuset: int


def _cpuset(element: Element) -> int:
    """Return the object's CPUs as bits. hwloc writes them in 32-bit words, highest first, and may leave 0 empty."""
    words = [word for word in element.get("cpuset", "").split(",") if "..." not in word]
    check_count(32 * len(words), "CPUs")
    return int("".join(word.removeprefix("0x").zfill(8) for word in words) or "0", 16)


def _cpus(cpuset: int) -> tuple[int, ...]:
    check_count(cpuset.bit_length(), "CPUs")
    return tuple(bit.start() for bit in re.finditer("1", f"{cpuset:b}"[::-1]))


def _info(element: Element, name: str) -> str | None:
    return next((info.get("value") for info in element.iter("info") if info.get("name") == name), None)


def _objects(element: Element, kind: str) -> list[Element]:
    return [each for each in element.iter("object") if each.get("type") == kind]


def _pci_devices(element: Element, bridges: tuple[str, ...], cpuset: int) -> Iterator[_Device]:
    """Yield the PCI devices below an object. Each is local to the CPUs of the nearest object above it that has any."""
    for child in element.findall("object"):
        if child.get("type") == "PCIDev":
            yield _Device(child, bridges, cpuset)
        elif child.get("type") == "Bridge":
            # A host bridge has no address, and is named after its first bus, as in sysfs.
            name = child.get("pci_busid") or "pci" + child.get("bridge_pci", "").replace("[", "").partition("-")[0]
            yield from _pci_devices(child, (*bridges, name), cpuset)
        else:
            yield from _pci_devices(child, bridges, _cpuset(child) or cpuset)


def _nvlink_domains(topology: Element, gpus: list[_Device]) -> list[int | None]:
    matrix = next((each for each in topology if each.get("name") == "NVLinkBandwidth"), None)
    if matrix is None:
        return [None] * len(gpus)
    ends, rates = (
        [word for part in matrix.iter(tag) for word in (part.text or "").split()] for tag in ("indexes", "u64values")
    )
    check_count(len(ends), "ends of NVLinks")
    if len(rates) != len(ends) ** 2:
        raise ValueError("its NVLinkBandwidth does not have a value for each pair")
    # Two GPUs that are linked only to one CPU do not reach each other over NVLink.
    usable = {place for place, end in enumerate(ends) if not end.startswith("Package")}
    pairs = (divmod(place, len(ends)) for place, rate in enumerate(rates) if int(rate))
    links = [pair for pair in pairs if usable.issuperset(pair)]
    # The halves of a DGX-2 are joined between their switches, which the matrix does not show.
    switches = [place for place, end in enumerate(ends) if end.startswith("PCIDev")]
    links += [(switches[0], switch) for switch in switches]
    domain_of = dict(zip((end.rpartition(":")[2] for end in ends), link_domains(len(ends), links), strict=True))
    names = ([each.get("gp_index", "") for each in gpu.element.iter("object")] for gpu in gpus)
    return [next((domain_of[name] for name in own if name in domain_of), None) for own in names]


def _is_gpu(device: Element) -> bool:
    ids = re.match(r"(\w{4}) \[(\w{4}):", device.get("pci_type", ""))
    return ids is not None and pci_kind(ids[2], ids[1]) == "gpu"


def _memory_bytes(gpu: Element) -> int | None:
    size = re.match(r"[0-9]+", _info(gpu, "CUDAGlobalMemorySize") or "")
    return int(size[0]) << 10 if size else None


def parse_hwloc(topology: Element) -> Machine:
    nodes = _objects(topology, "NUMANode")
    check_count(len(nodes), "NUMA nodes")
    # Where a CPU has two nodes, its ordinary memory is listed first.
    numa_of = {cpu: int(node.get("os_index", "0")) for node in reversed(nodes) for cpu in _cpus(_cpuset(node))}
    sockets = _objects(topology, "Package")
    check_count(len(sockets), "sockets")
    socket_of = {cpu: socket for socket, package in enumerate(sockets) for cpu in _cpus(_cpuset(package))}

    @cache
    def place(device: _Device) -> PciPlace:
        numas = {numa_of.get(cpu) for cpu in _cpus(device.cpuset)}
        return PciPlace(device.bridges, numas.pop() if len(numas) == 1 else None)

    def is_rdma(adapter: Element) -> bool:
        kind = int(adapter.get("osdev_type", "0"))
        return bool(kind & _RDMA_BIT) if topology.get("version", "").startswith("3") else kind == _RDMA_TYPE

    devices = sorted(_pci_devices(topology, (), 0), key=lambda device: device.element.get("pci_busid", ""))
    nics = {
        adapter.get("name", ""): device
        for device in devices
        for adapter in _objects(device.element, "OSDev")
        if is_rdma(adapter)
    }
    boards = [device for device in devices if _is_gpu(device.element)]
    check_count(len(boards), "GPUs")
    check_count(len(nics), "NICs")
    domains = _nvlink_domains(topology, boards)

    def peer(one: int, other: int) -> Peer:
        linked = None if domains[one] is None else domains[one] == domains[other]
        return Peer(other, distance(place(boards[one]), place(boards[other])), linked, linked or None)

    gpus = (
        Gpu(
            index=index,
            uuid=_info(board.element, "NVIDIAUUID"),
            name=_info(board.element, "GPUModel"),
            serial=_info(board.element, "NVIDIASerial"),
            pci_address=board.element.get("pci_busid"),
            memory_bytes=_memory_bytes(board.element),
            numa=place(board).numa,
            cpus=_cpus(board.cpuset) or None,
            nic_distances={name: distance(place(board), place(device)) for name, device in nics.items()},
            nvlink_domain=domains[index],
            bridges=board.bridges,
            peers=tuple(peer(index, other) for other in range(len(boards)) if other != index),
        )
        for index, board in enumerate(boards)
    )
    cores = list(filter(None, map(_cpuset, _objects(topology, "Core") or _objects(topology, "PU"))))
    check_count(sum(core.bit_count() for core in cores), "CPUs")
    # On Grace, the GPUs' memory appears as NUMA nodes too.
    host_memory = (node for node in nodes if node.get("subtype") != "GPUMemory")
    memory_bytes = sum(int(node.get("local_memory", "0")) for node in host_memory) or None
    dmi: dict[str, Any] = {field: dmi_text(_info(topology, name)) for field, name in _DMI_INFOS.items()}
    return Machine(
        host=_info(topology, "HostName"),
        cpu_model=_info(topology, "CPUModel"),
        cores=tuple(Core(cpus, numa_of.get(cpus[0]), socket_of.get(cpus[0])) for cpus in sorted(map(_cpus, cores))),
        available_bytes=memory_bytes,
        nics=tuple(
            Nic(name, pci_address=nic.element.get("pci_busid"), bridges=nic.bridges, numa=place(nic).numa)
            for name, nic in nics.items()
        ),
        gpus=tuple(gpus),
        platform=Platform(**dmi, kernel=_info(topology, "OSRelease"), memory_bytes=memory_bytes),
    )
