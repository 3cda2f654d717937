"""The collectives that are benchmarked, and the records of a sweep over sizes. The terms are those of nccl-tests."""

from typing import Literal, TypeAlias, get_args

import msgspec

Operation: TypeAlias = Literal["all-reduce", "all-gather", "reduce-scatter", "all-to-all"]
OPERATIONS: tuple[Operation, ...] = get_args(Operation)
# The data are 32-bit floats. A rank's part of an array is a multiple of 16 bytes.
ELEMENT_BYTES, _ALIGNMENT = 4, 4


def element_count(operation: Operation, size: int, ranks: int) -> int:
    """Return the elements of an all-reduce of this many bytes, or else those of one rank's part. It may be 0."""
    elements = size // ELEMENT_BYTES
    return elements if operation == "all-reduce" else elements // ranks // _ALIGNMENT * _ALIGNMENT


def bus_factor(operation: Operation, ranks: int) -> float:
    """Return the share of the array that crosses each rank's link. It turns algorithm bandwidth into bus bandwidth."""
    return (2 if operation == "all-reduce" else 1) * (ranks - 1) / ranks


class Timing(msgspec.Struct, frozen=True):
    # The mean over the ranks, for one call.
    seconds: float
    # In GB/s.
    algorithm_bandwidth: float
    bus_bandwidth: float
    # The elements that were wrong on all ranks together, or None if the result is not defined.
    wrong: int | None


class SweepRow(msgspec.Struct, frozen=True):
    # The size of the whole array, and its `element_count`.
    bytes: int
    count: int
    out_of_place: Timing
    in_place: Timing

    @property
    def wrong(self) -> int:
        return (self.out_of_place.wrong or 0) + (self.in_place.wrong or 0)


class SweepRank(msgspec.Struct, frozen=True):
    host: str
    pid: int
    # The GPU's index and PCI address, if the rank has one, and the name of its GPU or CPU.
    gpu: int | None
    pci_address: str | None
    device: str


class Sweep(msgspec.Struct, frozen=True):
    """One collective at each size."""

    ranks: tuple[SweepRank, ...]
    library: str
    # NCCL's own, such as "P2P" and "NET/IB/GDRDMA", or else "MPI".
    routes: tuple[str, ...]
    rows: tuple[SweepRow, ...] = ()
