"""The configuration that a result was measured under, in the short form in which runs and benches store it."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from linproof.hardware.configuration import LABELS, gpu_part, settings_of
from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.readings import Readings

# A result also depends on these. Health rules judge them, so `settings_of` leaves them out.
_LIMITS = {
    "max-clock": "highest clock",
    "max-memory-clock": "highest memory clock",
    "pcie-width": "PCIe width",
    "pcie-generation": "PCIe generation",
    "nvlinks": "count of NVLinks",
}
RECORDED_LABELS = LABELS | _LIMITS


class RecordedGpu(msgspec.Struct, frozen=True):
    index: int | None = None
    name: str | None = None
    uuid: str | None = None
    serial: str | None = None
    pci_address: str | None = None
    # By the keys of RECORDED_LABELS. What could not be read is left out.
    settings: dict[str, str] = {}
    # The UUIDs of its MIG devices.
    mig_devices: tuple[str, ...] = ()


class RecordedNode(msgspec.Struct, frozen=True):
    host: str
    # The key of a NIC's setting ends in its name, as in "nic-firmware mlx5_0".
    settings: dict[str, str] = {}
    gpus: tuple[RecordedGpu, ...] = ()

    def all_settings(self) -> list[tuple[str, str]]:
        """Return the keys and values of its own settings and of its GPUs'."""
        return [*self.settings.items(), *(each for gpu in self.gpus for each in gpu.settings.items())]


def limits_of(gpu: Gpu) -> dict[str, str]:
    readings = gpu.readings or Readings()
    values = {
        "max-clock": gpu.max_clock_mhz and f"{gpu.max_clock_mhz} MHz",
        "max-memory-clock": readings.max_memory_clock_mhz and f"{readings.max_memory_clock_mhz} MHz",
        "pcie-width": readings.pcie_width and f"x{readings.pcie_width}",
        # The current generation falls while the GPU is idle.
        "pcie-generation": readings.pcie_max_generation and f"{readings.pcie_max_generation}",
        "nvlinks": None if readings.nvlinks_up is None else f"{readings.nvlinks_up}",
    }
    return {name: text for name, text in values.items() if text}


def recorded_node(host: str, machine: Machine) -> RecordedNode:
    parts: dict[str, dict[str, str]] = {gpu_part(gpu): {} for gpu in machine.gpus}
    own = {}
    for each in settings_of(machine):
        if each.gpu is None:
            own[f"{each.name} {each.part}".rstrip()] = each.value
        elif each.name not in ("gpu-model", "gpu-serial"):
            parts[each.part][each.name] = each.value

    def recorded(gpu: Gpu) -> RecordedGpu:
        index, slices = gpu.index if gpu.index >= 0 else None, (each.uuid for each in gpu.mig_devices or ())
        settings = parts[gpu_part(gpu)] | limits_of(gpu)
        return RecordedGpu(index, gpu.name, gpu.uuid, gpu.serial, gpu.pci_address, settings, (*filter(None, slices),))

    return RecordedNode(host, own, tuple(map(recorded, machine.gpus)))


def read_recorded(host: str, machine: Machine, gpus: Iterable[Gpu] = ()) -> RecordedNode:
    """Return the record of this node and these of its GPUs, for a rank, whose machine has no readings."""
    from linproof.hardware.live import sysroot
    from linproof.hardware.nvidia.meter import Meter
    from linproof.hardware.platform import read_platform

    def with_limits(board: Gpu) -> Gpu:
        with Meter(board.uuid) as meter:
            meter.wait_until_ready()
        return replace(board, readings=Readings(**meter.limits._asdict()))

    numbers = {gpu.index for gpu in gpus}
    boards = tuple(with_limits(board) for board in machine.gpus if board.index in numbers)
    return recorded_node(host, replace(machine, gpus=boards, platform=read_platform(sysroot())))


def merged_nodes(nodes: Iterable[RecordedNode]) -> tuple[RecordedNode, ...]:
    """Return one record for each host, from those of its ranks. Each rank may see only its own GPU."""
    merged: dict[str, RecordedNode] = {}
    for node in nodes:
        known = merged.get(node.host, node)
        gpus = {gpu.uuid or gpu.index: gpu for gpu in (*known.gpus, *node.gpus)}
        merged[node.host] = RecordedNode(node.host, known.settings, tuple(gpus.values()))
    return tuple(merged.values())
