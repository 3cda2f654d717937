"""The recent samples of a node's GPUs, and what they say of a stretch of time."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import or_
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from linproof.fleet.records import Point, Work

# An hour's, which is longer than any solve and any stretch of the trace.
_MOST_SAMPLES = 3600


def _mean(values: list[float]) -> float:
    return round(fmean(values), 1)


_MERGED_BY: dict[str, Callable[[list[Any]], Any]] = {
    "temperature": max,
    "watts": _mean,
    "clock_mhz": _mean,
    "busy_percent": _mean,
    "clock_events": partial(reduce, or_),
    "corrected_errors": max,
    "uncorrected_errors": max,
    "processes": max,
    "xid_events": all,
}


def _merged(gpu: str, points: Sequence[Point]) -> Point:
    known = {name: [value for point in points if (value := getattr(point, name)) is not None] for name in _MERGED_BY}
    return Point(gpu, **{name: _MERGED_BY[name](values) for name, values in known.items() if values})


class Samples:
    def __init__(self) -> None:
        self._of_gpu: dict[str, deque[tuple[float, Point]]] = defaultdict(partial(deque, maxlen=_MOST_SAMPLES))

    def add(self, point: Point) -> None:
        self._of_gpu[point.gpu].append((time.time(), point))

    def _between(self, gpu: str, first: float, last: float) -> list[Point]:
        return [point for moment, point in self._of_gpu[gpu] if first < moment <= last]

    def between(self, first: float, last: float) -> tuple[Point, ...]:
        """One for each GPU that has answered meanwhile."""
        return tuple(_merged(gpu, points) for gpu in self._of_gpu if (points := self._between(gpu, first, last)))

    def with_conditions(self, work: Work) -> Work:
        if work.gpu is None or work.started is None:
            return work
        during = _merged(work.gpu, self._between(work.gpu, work.started, work.started + work.seconds))
        return replace(
            work,
            temperature=during.temperature,
            # The energy counter misses nothing between samples.
            watts=work.watts or during.watts,
            clock_mhz=during.clock_mhz,
            clock_events=during.clock_events or 0,
            shared=(during.processes or 0) > 1,
        )
