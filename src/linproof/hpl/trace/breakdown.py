"""Dividing one rank's time among its activities, so that each instant counts once."""

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import pairwise
from typing import NamedTuple

from linproof.hpl.timeline import Span
from linproof.hpl.trace.record import Breakdown

# A panel displaces an update, and a message costs time only while it hides behind no computation.
PRIORITY = Breakdown.__struct_fields__


class Interval(NamedTuple):
    start: float
    stop: float
    # The span that this time counts for, or None if the rank was idle.
    span: Span | None


def intervals(spans: Sequence[Span], seconds: float = 0.0) -> Iterator[Interval]:
    """Divide the time from 0 to `seconds`, or to the end of the last span if that is later."""
    coming = sorted(spans, key=lambda span: span.start, reverse=True)
    instants = sorted({0.0, seconds, *(span.start for span in spans), *(span.stop for span in spans)})
    running: list[tuple[int, int, Span]] = []
    current: Interval | None = None
    for start, stop in pairwise(instants):
        while coming and coming[-1].start <= start:
            span = coming.pop()
            heappush(running, (PRIORITY.index(span.activity), -len(coming), span))
        while running and running[0][2].stop <= start:
            heappop(running)
        first = running[0][2] if running else None
        if current and current.span is not first:
            yield current
            current = None
        current = Interval(current.start if current else start, stop, first)
    if current:
        yield current


def seconds_by_activity(spans: Sequence[Span], seconds: float = 0.0) -> dict[str, float]:
    """Return one rank's seconds for each activity and for "idle". They add up to the solve's `seconds`.

    Without `seconds`, the solve ends with its last span.
    """
    totals = dict.fromkeys(PRIORITY, 0.0)
    for start, stop, span in intervals(spans, seconds):
        totals[span.activity if span else "idle"] += stop - start
    return totals
