"""Laying out one rank's spans on tracks, with a track for the time in which it computes nothing."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import get_args

from linproof.hpl.timeline import Activity, Span
from linproof.hpl.trace.breakdown import intervals
from linproof.hpl.trace.record import Track, TrackSpan

WAITING = "waiting"
_WAITS = {"broadcast": "waiting for a panel", "swap": "waiting for a row exchange"}
# Any two calls have a gap of a few microseconds between them. Such gaps would double the file.
_SHORTEST_WAIT_SECONDS = 10e-6


def microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def tracks_of(spans: Sequence[Span], seconds: float) -> list[Track]:
    """Return a track for each work queue, named by its activities, and last the waits of a solve of this length."""
    queues: dict[int, list[TrackSpan]] = {}
    for span in spans:
        shown = TrackSpan(span.activity, span.step, microseconds(span.start), microseconds(span.stop), span.flops)
        queues.setdefault(span.queue, []).append(shown)
    tracks, uses = [], Counter[str]()
    for queue in sorted(queues):
        for nested in _nested(queues[queue]):
            held = {span.name for span in nested}
            name = ", ".join(activity for activity in get_args(Activity) if activity in held)
            uses[name] += 1
            tracks.append(Track(name if uses[name] == 1 else f"{name} ({uses[name]})", nested))
    return [*tracks, Track(WAITING, list(_waits(spans, seconds)))]


def _nested(spans: Iterable[TrackSpan]) -> list[list[TrackSpan]]:
    """Divide spans into lists that nest, as the format demands. One is enough unless two spans overlap in part."""
    lists: list[tuple[list[TrackSpan], list[int]]] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.stop)):
        for members, open_until in lists:
            while open_until and open_until[-1] <= span.start:
                open_until.pop()
            if not open_until or span.stop <= open_until[-1]:
                members.append(span)
                open_until.append(span.stop)
                break
        else:
            lists.append(([span], [span.stop]))
    return [members for members, _ in lists]


def _waits(spans: Sequence[Span], seconds: float) -> Iterator[TrackSpan]:
    last_step = max((span.step for span in spans), default=0)
    for current, following in pairwise([*intervals(spans, seconds), None]):
        assert current
        if current.span:
            name, step = _WAITS.get(current.span.activity), current.span.step
        elif following and following.span:
            name, step = "waiting for the host", following.span.step
        else:
            name, step = "waiting for the last rank", last_step
        if name and current.stop - current.start >= _SHORTEST_WAIT_SECONDS:
            yield TrackSpan(name, step, microseconds(current.start), microseconds(current.stop))
