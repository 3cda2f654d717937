"""The records of a run of nccl-tests, and what its rows prove about it."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

import msgspec

CollectiveVerdict: TypeAlias = Literal["passed", "failed", "unchecked", "incomplete"]

TYPE_BYTES = {
    **dict.fromkeys(("int8", "uint8", "char", "f8e4m3", "f8e5m2", "fp8_e4m3", "fp8_e5m2"), 1),
    **dict.fromkeys(("half", "bfloat16"), 2),
    **dict.fromkeys(("float", "int32", "uint32", "int"), 4),
    **dict.fromkeys(("double", "int64", "uint64"), 8),
}
_PROGRAMS = {
    "allreduce": "all-reduce",
    "allgather": "all-gather",
    "reducescatter": "reduce-scatter",
    "alltoall": "all-to-all",
    "alltoallv": "all-to-all-v",
    "sendrecv": "send-receive",
    **{name: name for name in ("broadcast", "reduce", "gather", "scatter", "hypercube")},
}


class CollectiveTiming(msgspec.Struct, frozen=True):
    """One half of a row. Bandwidths are in GB/s."""

    microseconds: float
    algbw: float
    busbw: float
    # A check gives one of these: the count of wrong values, or in old versions the largest difference.
    wrong: int | None = None
    error: float | None = None

    @property
    def is_checked(self) -> bool:
        return self.wrong is not None or self.error is not None


class CollectiveRow(msgspec.Struct, frozen=True):
    bytes: int
    count: int
    type: str
    redop: str | None
    root: int | None
    out_of_place: CollectiveTiming | None
    in_place: CollectiveTiming | None

    @property
    def timings(self) -> list[CollectiveTiming]:
        return [each for each in (self.out_of_place, self.in_place) if each]


class CollectiveRun(msgspec.Struct, frozen=True, kw_only=True):
    """One table of nccl-tests, with its position in a file and its verdict."""

    file: str
    line: int
    collective: str | None
    ranks: int | None
    nodes: int | None
    # NCCL_TESTS_SPLIT divides the ranks into groups, each of which runs the collective by itself.
    groups: int | None
    largest_bytes: int | None
    # At the largest size, while nccl-tests's average is over all sizes.
    busbw: float | None
    average_busbw: float | None
    verdict: CollectiveVerdict
    rows: tuple[CollectiveRow, ...]


def largest_row(rows: Sequence[CollectiveRow]) -> CollectiveRow | None:
    """Return the row to judge a run by. If several types, operations or cycles share its size, it is the slowest."""
    return max(rows, key=lambda row: (row.bytes, -row.timings[0].busbw), default=None)


def collective_of_program(program: str) -> str | None:
    return _PROGRAMS.get(program.partition("_perf")[0].replace("_", "").lower())


def _has_factor(row: CollectiveRow, factor: float) -> bool:
    """Return whether busbw is algbw times this factor, as far as their printed digits tell."""
    first = row.timings[0]
    return math.isclose(first.busbw, first.algbw * factor, rel_tol=2e-4, abs_tol=0.016)


def deduced_collective(row: CollectiveRow) -> str | None:
    """Return the only collective that prints such a row, or None if there are several."""
    first, last = row.timings[0], row.timings[-1]
    # With one rank, or no data, most collectives look alike.
    if not (row.count and first.busbw):
        return None
    # Where each rank has one part of the array, `count` is that of a part.
    parts = row.bytes / (row.count * TYPE_BYTES[row.type])
    # All-to-all and send-receive cannot work in place, so that half is never checked.
    checks = (first.is_checked, last.is_checked) if first is not last else None
    if row.root is not None:
        return "reduce" if row.redop else "broadcast" if parts == 1 else None
    if parts > 1 and _has_factor(row, 1 - 1 / parts):
        if row.redop:
            return "reduce-scatter"
        # Hypercube prints the rows of all-gather, but with a factor of 1.
        if checks == (True, True) and not _has_factor(row, 1):
            return "all-gather"
        return "all-to-all" if checks == (True, False) else None
    if parts == 1 and row.redop:
        if checks == (True, True) or (first.busbw > first.algbw and not _has_factor(row, 1)):
            return "all-reduce"
        return "send-receive" if checks == (True, False) else None
    return None


def fits_ranks(row: CollectiveRow, collective: str | None, ranks: int) -> bool:
    """Return whether this many ranks can have printed the row. People shorten the list of ranks when they paste it."""
    if collective == "all-reduce":
        return _has_factor(row, 2 - 2 / ranks)
    if collective in ("all-gather", "reduce-scatter", "all-to-all", "gather", "scatter"):
        # Before June 2020, algbw had the factor in it already.
        return _has_factor(row, 1 - 1 / ranks) or _has_factor(row, 1)
    return True
