"""Timing a collective at one size, and checking what it delivers, on any device."""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from linproof.backends.comm.base import HostComm
from linproof.backends.comm.collective import ELEMENT_BYTES, Operation, SweepRow, Timing, bus_factor, element_count
from linproof.backends.device import Array

# A size is timed for this many calls, as nccl-tests does by default, or for this long if that takes fewer.
_CALLS, _SECONDS = 20, 0.2
# Whole numbers below this are exact in a float. Half of that range is left for the ranks' own terms of a sum.
_EXACT, _TERMS = 1 << 24, 127


class Values(NamedTuple):
    """Whole numbers that follow from their places, so that a check needs no second copy.

    Element i is `scale * (hash(first + i // piece * stride + i % piece) & mask) + offset`.
    """

    first: int = 0
    mask: int = _EXACT - 1
    scale: int = 1
    offset: int = 0
    piece: int = 1 << 62
    stride: int = 0


# No correct result holds this value.
_POISON = Values(scale=0, offset=_EXACT)


class Collectives(Protocol):
    """One rank's two buffers of floats, and the library that moves them."""

    send: Array
    receive: Array
    library: str
    # Whether a reduce-scatter in place leaves its result at the start of the buffer, and not at the rank's own part.
    scatters_to_start: bool

    def write(self, vector: Array, values: Values) -> None: ...

    def count_wrong(self, vector: Array, values: Values) -> int: ...

    def call(self, operation: Operation, send: Array, receive: Array, count: int, in_place: bool) -> Callable[[], None]:
        """Return a function that queues the collective. `count` is its `element_count`."""

    def synchronize(self) -> None: ...

    def routes(self) -> set[str]: ...

    def flush_log(self) -> None: ...

    def close(self) -> None: ...


def _values(operation: Operation, count: int, rank: int, ranks: int, seed: int) -> tuple[Values, Values]:
    """Return what a rank sends, and what it must receive."""
    first = seed % (1 << 20) << 43
    if operation == "all-gather":
        return Values(first + rank * count), Values(first)
    if operation == "all-to-all":
        return Values(first + rank * ranks * count), Values(first + rank * count, piece=count, stride=ranks * count)
    # Each rank adds a term of its own, so that a sum shows a rank that is missing or counted twice.
    mask = (_EXACT // 2 >> (ranks - 1).bit_length()) - 1
    terms = sum(1 + each % _TERMS for each in range(ranks))
    start = first + (rank * count if operation == "reduce-scatter" else 0)
    return Values(first, mask, 1, 1 + rank % _TERMS), Values(start, mask, ranks, terms)


class Sweeper:
    """Measures collectives on one rank. All ranks make the same calls, and get the same rows."""

    def __init__(self, world: HostComm, collectives: Collectives, on_progress: Callable[[], None]) -> None:
        self._world, self._collectives, self._on_progress = world, collectives, on_progress

    def row(self, operation: Operation, size: int, seed: int, seconds: float) -> SweepRow | None:
        """Measure one size, out of place for at least `seconds`. Return None if it is too small for these ranks."""
        ranks = self._world.size
        if not (count := element_count(operation, size, ranks)):
            return None
        size = ELEMENT_BYTES * count * (1 if operation == "all-reduce" else ranks)
        timings = []
        for in_place in (False, True):
            each, wrong = self._measure(operation, count, seed, 0 if in_place else seconds, in_place)
            rate = size / each / 1e9
            timings.append(Timing(each, rate, rate * bus_factor(operation, ranks), wrong))
        return SweepRow(size, count, *timings)

    def _buffers(self, operation: Operation, count: int, in_place: bool) -> tuple[Array, Array]:
        own, whole = self._collectives, count * (1 if operation == "all-reduce" else self._world.size)
        send, receive = (own.receive if in_place else own.send)[:whole], own.receive[:whole]
        first = self._world.rank * count if in_place else 0
        if operation == "all-gather":
            return send[first : first + count], receive
        if operation == "reduce-scatter":
            return send, receive[0 if own.scatters_to_start else first :][:count]
        return send, receive

    def _total(self, value: float) -> float:
        vector = np.array([value], np.float64)
        self._world.allreduce(vector)
        # The ranks decide by this sum, so all must have the same bits.
        return self._world.bcast(float(vector[0]))

    def _seconds_of(self, call: Callable[[], None], calls: int) -> float:
        self._collectives.synchronize()
        self._world.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        self._collectives.synchronize()
        seconds = self._total(time.perf_counter() - start) / self._world.size
        self._on_progress()
        return seconds

    def _measure(
        self, operation: Operation, count: int, seed: int, least_seconds: float, in_place: bool
    ) -> tuple[float, int | None]:
        """Return the seconds of one call, and the wrong elements."""
        own, world = self._collectives, self._world
        send, receive = self._buffers(operation, count, in_place)
        call = own.call(operation, send, receive, count, in_place)

        def checked(calls: int, number: int) -> tuple[float, int]:
            sent, expected = _values(operation, count, world.rank, world.size, seed + number)
            own.write(receive, _POISON)
            own.write(send, sent)
            return self._seconds_of(call, calls), own.count_wrong(receive, expected)

        # The first call makes the connections, and is not timed.
        each, wrong = checked(1, 0)
        calls, seconds = 0, 0.0
        while (calls < _CALLS and seconds < _SECONDS) or seconds < least_seconds:
            batch = min(max(int(_SECONDS / each), 1), _CALLS)
            # In place, each call changes the input of the next, so only the first could be checked.
            spent, more = (self._seconds_of(call, batch), 0) if in_place else checked(batch, 1 + calls)
            calls, seconds, wrong, each = calls + batch, seconds + spent, wrong + more, spent / batch
        # NCCL has no all-to-all in place. nccl-tests times it nonetheless, and parsers expect those columns.
        is_defined = not (in_place and operation == "all-to-all")
        return seconds / calls, int(self._total(wrong)) if is_defined else None
