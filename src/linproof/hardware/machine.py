"""A snapshot of one node, and the distances between its devices. A value that could not be read is None, never 0."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Literal, NamedTuple, TypeAlias

import msgspec

from linproof.core.finding import Finding
from linproof.hardware.kernel.records import KernelLog
from linproof.hardware.readings import PciDevice, Platform, Readings, System

ComputeMode: TypeAlias = Literal["default", "exclusive", "prohibited"]
RESEAT = "Reseat the board and its riser or cable, and check the slot's settings in the BIOS."
# The index of a GPU whose number is not known.
NO_NUMBER = -1
# The error of a GPU for which lspci shows `rev ff` or `Unknown header type 7f`.
OFF_THE_BUS = "It does not answer on the PCI bus"
# The driver of a device for which lspci lists kernel modules, and none in use.
NO_DRIVER = "none"


class Distance(IntEnum):
    """What lies between two PCI devices, under the names that `nvidia-smi topo -m` uses."""

    PIX = 0  # one switch
    PXB = 1  # several switches
    PHB = 2  # a host bridge
    NODE = 3  # two host bridges of one NUMA node
    SYS = 4  # the link between NUMA nodes


class Core(msgspec.Struct, frozen=True):
    # Its hardware threads, as the operating system numbers them.
    cpus: tuple[int, ...]
    numa: int | None = None
    socket: int | None = None


class Nic(msgspec.Struct, frozen=True):
    """An RDMA adapter."""

    name: str
    port: int = 1
    active: bool | None = None
    gigabits: float | None = None
    # "InfiniBand" or "Ethernet".
    link_layer: str | None = None
    pci_address: str | None = None
    # The host bridge, then each bridge below it on the way to the device.
    bridges: tuple[str, ...] = ()
    numa: int | None = None


class Peer(msgspec.Struct, frozen=True):
    """How one GPU reaches another of its node."""

    index: int
    distance: Distance | None = None
    nvlink: bool | None = None
    p2p: bool | None = None
    # How many NVLinks join the two. Only a topology matrix says.
    nvlinks: int | None = None


class MigDevice(msgspec.Struct, frozen=True):
    uuid: str | None
    memory_bytes: int | None = None
    free_bytes: int | None = None
    # Its GPU instance, and a name such as 1g.10gb.
    instance: int | None = None
    profile: str | None = None


class Gpu(msgspec.Struct, frozen=True):
    # The driver's number, as nvidia-smi shows it.
    index: int
    uuid: str | None = None
    name: str | None = None
    serial: str | None = None
    pci_address: str | None = None
    # CUDA's number, where it may differ from `index`.
    cuda_index: int | None = None
    compute_capability: tuple[int, int] | None = None
    cuda_cores: int | None = None
    max_clock_mhz: int | None = None
    memory_bytes: int | None = None
    free_bytes: int | None = None
    compute_mode: ComputeMode | None = None
    # Compute processes, without an MPS server, linproof and the processes that started it.
    processes: tuple[int, ...] | None = None
    numa: int | None = None
    cpus: tuple[int, ...] | None = None
    nic_distances: dict[str, Distance] = {}
    # GPUs that NVLink joins, directly or not, have the same number here.
    nvlink_domain: int | None = None
    # None unless MIG is on.
    mig_devices: tuple[MigDevice, ...] | None = None
    # Whether this record stands for one MIG device of the board at `index`.
    is_mig_device: bool = False
    # The N of /dev/nvidiaN.
    minor: int | None = None
    bridges: tuple[str, ...] = ()
    peers: tuple[Peer, ...] = ()
    readings: Readings | None = None
    # Why the GPU is out of order, and whether the cause is a call that never returned.
    error: str | None = None
    stuck: bool = False
    # The name of its NVLink fabric, if that reaches beyond the node. All GPUs of one fabric have the same name.
    nvlink_fabric: str | None = None
    # Its socket on an HGX or DGX board, which nvidia-smi calls the module ID.
    module: int | None = None
    # The readings for which nvidia-smi printed an error, such as ERR!, in place of a value.
    failed_readings: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """Return a name that is unique on the node, and that CUDA_VISIBLE_DEVICES accepts."""
        return self.uuid or str(self.index)


class Driver(NamedTuple):
    """What the GPU driver reports, before the host's side is added to its GPUs."""

    gpus: tuple[Gpu, ...] = ()
    version: str | None = None
    cuda_version: tuple[int, int] | None = None
    error: str | None = None


class Machine(msgspec.Struct, frozen=True):
    host: str | None = None
    cpu_model: str | None = None
    # The FP64 peak of one core, estimated from its clock and vector width.
    core_gflops: float | None = None
    cores: tuple[Core, ...] = ()
    # How many cores' worth of time the cgroup allows.
    cpu_quota: float | None = None
    available_bytes: int | None = None
    cgroup_available_bytes: int | None = None
    shm_available_bytes: int | None = None
    # It is None also where there is no limit.
    memlock_bytes: int | None = None
    in_container: bool | None = None
    nics: tuple[Nic, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    # The NVIDIA GPUs on the bus, whether or not a driver serves them.
    pci_gpus: tuple[str, ...] = ()
    driver_version: str | None = None
    # The newest CUDA that the driver runs.
    cuda_version: tuple[int, int] | None = None
    # Why the driver's library did not start.
    driver_error: str | None = None
    mps_running: bool | None = None
    system: System | None = None
    kernel_log: KernelLog | None = None
    # Describes a call that hung and belongs to no single GPU.
    stuck: str | None = None
    platform: Platform | None = None

    # The remaining fields come only from the saved output of other programs.
    # How many GPUs nvidia-smi counted. An excerpt describes fewer.
    attached_gpus: int | None = None
    # Whether the files may describe only some of the GPUs.
    is_excerpt: bool = False
    # The message that nvidia-smi printed in place of its output.
    smi_error: str | None = None
    # The devices that lspci shows, and the addresses of those among them that do not answer.
    lspci: tuple[PciDevice, ...] = ()
    lspci_unreachable: tuple[str, ...] = ()
    # Sentences about what a file holds, but could not be used.
    caveats: tuple[str, ...] = ()

    @property
    def pci_devices(self) -> tuple[PciDevice, ...]:
        return (self.system and self.system.pci) or self.lspci

    @property
    def is_guest(self) -> bool:
        """Whether it is known to be a virtual machine."""
        if self.system:
            return bool(self.system.is_guest)
        return any(gpu.readings and gpu.readings.in_guest for gpu in self.gpus)

    def pci_devices_of(self, kind: str) -> list[PciDevice]:
        return [device for device in self.pci_devices if device.kind == kind]

    def pci_path(self, gpu: Gpu) -> list[PciDevice]:
        """Return the bridges above the GPU from the top down, and then the GPU."""
        devices = {device.address: device for device in self.pci_devices}
        own = devices.get(gpu.pci_address or "")
        return [*(devices[bridge] for bridge in own.bridges if bridge in devices), own] if own else []

    @property
    def numa_nodes(self) -> set[int]:
        return {core.numa for core in self.cores if core.numa is not None}


def caveats_of(machine: Machine) -> list[Finding]:
    return [Finding("saved-file-cut", "info", machine.host or "node", caveat) for caveat in machine.caveats]


def share_a_machine(machines: Iterable[Machine]) -> bool:
    """Return whether two of these nodes run on one kernel, as containers or aliases of one host do."""
    boots = [each.system.boot_id for each in machines if each.system and each.system.boot_id]
    return len(set(boots)) < len(boots)


def known_number(gpu: Gpu) -> int | None:
    return None if gpu.index == NO_NUMBER else gpu.index


def describe_gpu(host: str, gpu: Gpu) -> str:
    """Return the GPU's name for a finding. A board that only a log or the bus shows has no number."""
    identity = ", ".join(filter(None, (gpu.serial and f"serial {gpu.serial}", gpu.uuid, gpu.pci_address)))
    return f"{host}, GPU" + (f" {gpu.index}" if gpu.index >= 0 else "") + (f" ({identity})" if identity else "")


class PciPlace(NamedTuple):
    # The host bridge, then each bridge below it on the way to the device.
    bridges: tuple[str, ...]
    numa: int | None


def distance(one: PciPlace | Gpu, other: PciPlace | Gpu | Nic) -> Distance:
    shared = sum(a == b for a, b in zip(one.bridges, other.bridges, strict=False))
    if shared == 0:
        return Distance.NODE if one.numa == other.numa else Distance.SYS
    if shared == 1:
        return Distance.PHB
    # Below a switch they share, each device has only its own port.
    return Distance.PIX if max(len(one.bridges), len(other.bridges)) <= shared + 1 else Distance.PXB


def link_domains(count: int, links: Iterable[tuple[int, int]]) -> list[int]:
    """Return, for each of `count` devices, the lowest number of a device that a chain of links joins it to."""
    domains = list(range(count))
    for one, other in links:
        kept, merged = sorted((domains[one], domains[other]))
        if kept != merged:
            domains = [kept if domain == merged else domain for domain in domains]
    return domains


def pci_address(text: str) -> str:
    """Return the address as sysfs writes it: `0000:3b:00.0` for `00000000:3B:00.0`."""
    domain, _, rest = text.lower().partition(":")
    return f"{domain.lstrip('0').zfill(4)}:{rest}"
