"""Combining the saved outputs of one node into one machine."""

import operator
from collections.abc import Callable, Sequence
from functools import cache, reduce
from itertools import count
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from linproof.hardware.machine import NO_NUMBER, Gpu, Machine
from linproof.hardware.readings import PciDevice
from linproof.hardware.saved_output import Output, Source

Record = TypeVar("Record", bound=msgspec.Struct)
_HIGHEST_IS_WORST = """recovery_action uncorrected_errors uncorrected_rows remap_pending remap_failed single_bit_pages
    double_bit_pages retirement_pending sram_threshold_exceeded repair_pending unrepairable_memory temperature
    memory_temperature banks_without_spare""".split()  # noqa: SIM905
_LOWEST_IS_WORST = ("inforom_valid", "pcie_width", "width", "margin", "power_limit_watts", "nvlinks_up", "fabric_state")
# NVML's numbers for an unhealthy, a limited and a healthy fabric.
_FABRIC_HEALTH = {2: 0, 3: 1, 1: 2}


class Combined(NamedTuple):
    machine: Machine
    # For each of the machine's GPUs, the lines of its rows or blocks, from the most exact output on.
    gpu_lines: tuple[tuple[int, ...], ...]


def _union(one: tuple[str, ...], other: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(one + other))


@cache
def _empty_values(kind: type[msgspec.Struct]) -> dict[str, object]:
    return {field.name: field.default for field in msgspec.structs.fields(kind)} | {"index": NO_NUMBER}


def _merged(one: Record, other: Record) -> Record:
    """Fill in what the first record lacks from the second."""
    changes, empty = {}, _empty_values(type(one))
    for name in one.__struct_fields__:
        own, others = getattr(one, name), getattr(other, name)
        if own in (empty[name], {}):
            changes[name] = others
        elif name in _IF_BOTH and others is not None:
            changes[name] = _IF_BOTH[name](own, others)
    return replace(one, **changes)


def _merged_devices(one: tuple[PciDevice, ...], other: tuple[PciDevice, ...]) -> tuple[PciDevice, ...]:
    devices = {device.address: device for device in one}
    for device in other:
        devices[device.address] = _merged(devices.get(device.address, device), device)
    return tuple(devices.values())


# What to do with a field that two outputs give. They may be from different times, and a fault in either one stands.
_IF_BOTH: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(_HIGHEST_IS_WORST, max),
    **dict.fromkeys(_LOWEST_IS_WORST, min),
    **dict.fromkeys(("failed_readings", "fabric_faults", "caveats", "pci_gpus", "lspci_unreachable"), _union),
    "clock_events": operator.or_,
    "fabric_status": lambda one, other: other if one == "Success" else one,
    "fabric_health": lambda *both: min(both, key=lambda health: _FABRIC_HEALTH.get(health, len(_FABRIC_HEALTH))),
    "lspci": _merged_devices,
    "readings": _merged,
    "platform": _merged,
}


def with_numbers(outputs: Sequence[Output]) -> list[Output]:
    """Number the GPUs of each complete list by their order. A lost GPU that the list leaves out keeps its number."""
    lost = [gpu for each in outputs if each.source == Source.SMI_MESSAGE for gpu in each.machine.gpus if gpu.error]
    numbered = []
    for output in outputs:
        gpus = output.machine.gpus
        if output.is_complete and all(gpu.index == NO_NUMBER for gpu in gpus):
            listed = {gpu.pci_address for gpu in gpus}
            taken = {gpu.index for gpu in lost if gpu.pci_address not in listed}
            free = (number for number in count() if number not in taken)
            gpus = tuple(replace(gpu, index=number) for gpu, number in zip(gpus, free, strict=False))
        numbered.append(output._replace(machine=replace(output.machine, gpus=gpus)))
    return numbered


class _Board:
    """All that the outputs say of one GPU."""

    def __init__(self) -> None:
        # Only its names, by which the other outputs are matched to it.
        self.names = Gpu(NO_NUMBER)
        self.views: list[tuple[Source, int | None, Gpu]] = []

    def add(self, source: Source, line: int | None, gpu: Gpu) -> None:
        self.names = _merged(self.names, Gpu(gpu.index, gpu.uuid, pci_address=gpu.pci_address))
        self.views.append((source, line, gpu))
        self.views.sort(key=operator.itemgetter(0))

    def is_named_by(self, gpu: Gpu) -> bool | None:
        """Return whether it is this GPU, or None if the two have no kind of name in common."""
        for kind in ("uuid", "pci_address", "index"):
            own, other = getattr(self.names, kind), getattr(gpu, kind)
            if own not in (None, NO_NUMBER) and other not in (None, NO_NUMBER):
                return bool(own == other)
        return None


def _boards(outputs: Sequence[Output], is_listed: bool) -> list[_Board]:
    """Match the outputs' GPUs. If the driver's list is known, a GPU that only the bus shows is left out."""
    boards: list[_Board] = []
    for output in sorted(outputs, key=lambda each: (each.source.reads_the_bus, not each.is_complete, each.source)):
        gpus, earlier = output.machine.gpus, list(boards)
        for at, gpu in enumerate(gpus):
            answers = [board.is_named_by(gpu) for board in earlier]
            if output.source.reads_the_bus and is_listed and len(gpus) != len(earlier):
                # Its peers are numbered along the bus, which has other GPUs than the driver.
                gpu = replace(gpu, peers=(), nvlink_domain=None)
            if True in answers:
                board = earlier[answers.index(True)]
            elif len(gpus) == len(earlier) and answers[at] is None:
                # The driver numbers the GPUs in the order of the bus.
                board = earlier[at]
            elif output.source.reads_the_bus and is_listed and not gpu.error:
                continue
            elif None in answers and not gpu.error:
                raise ValueError(f"nothing shows which of the GPUs in the other output is the one in {output.place}")
            else:
                boards.append(board := _Board())
            board.add(output.source, output.gpu_lines[at] if output.gpu_lines else None, gpu)
    return boards


def _numbered(gpus: list[Gpu], is_whole_bus: bool) -> list[Gpu]:
    """Give a number to each GPU that has none: its place on the bus, its minor number, or else the lowest free one."""
    taken = {gpu.index for gpu in gpus}
    on_the_bus = sorted(gpu.pci_address or "" for gpu in gpus)
    numbered = []
    for gpu in gpus:
        if gpu.index != NO_NUMBER or (gpu.error and not is_whole_bus):
            numbered.append(gpu)
            continue
        likely = on_the_bus.index(gpu.pci_address or "") if is_whole_bus else gpu.minor
        number = next(each for each in (likely, *range(len(gpus) + 1)) if each is not None and each not in taken)
        taken.add(number)
        numbered.append(replace(gpu, index=number))
    return numbered


def combine(outputs: Sequence[Output]) -> Combined:
    """Combine outputs that `with_numbers` has numbered. Raise ValueError if their GPUs cannot be matched."""
    machine = reduce(_merged, (each.machine for each in sorted(outputs, key=lambda each: each.source)))
    from_bus = [gpu for each in outputs if each.source.reads_the_bus for gpu in each.machine.gpus]
    is_listed = any(each.is_complete for each in outputs) or machine.smi_error is not None
    boards = _boards(outputs, is_listed)
    gpus = [reduce(_merged, (gpu for _, _, gpu in board.views)) for board in boards]
    is_whole = len(gpus) >= machine.attached_gpus if machine.attached_gpus else is_listed or bool(from_bus)
    machine = replace(machine, is_excerpt=not is_whole)
    gpus = _numbered(gpus, is_whole_bus=is_whole and not is_listed)
    lines = [tuple(line for _, line, _ in board.views if line) for board in boards]
    order = sorted(range(len(gpus)), key=lambda at: (gpus[at].index == NO_NUMBER, gpus[at].index))
    if is_listed and from_bus:
        addresses = {*machine.pci_gpus, *(gpu.pci_address for gpu in from_bus if gpu.pci_address)}
        machine = replace(machine, pci_gpus=tuple(sorted(addresses)))
    return Combined(replace(machine, gpus=tuple(gpus[at] for at in order)), tuple(lines[at] for at in order))
