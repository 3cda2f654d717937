"""Choosing the steps that the file holds, so that its size does not grow with the ranks, the steps or the tests."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from linproof.hpl.problem import Problem
from linproof.hpl.trace.record import Track

# The limit for a whole run. It makes a file of about 120 MB.
MOST_SPANS = 1_000_000


class SpanCount(NamedTuple):
    """How many spans one rank has."""

    total: int
    in_fullest_step: int


def count_spans(tracks: Sequence[Track]) -> SpanCount:
    by_step = Counter(span.step for track in tracks for span in track.spans)
    return SpanCount(by_step.total(), max(by_step.values(), default=0))


def choose_stride(problem: Problem, counts: Sequence[SpanCount], room: int) -> int | None:
    """Return the distance between kept steps at which all ranks' spans fit in `room`, or None if no step fits."""
    if sum(each.total for each in counts) <= room:
        return 1
    # Each rank's back substitution is kept too.
    steps = (room - len(counts)) // max(sum(each.in_fullest_step for each in counts), 1)
    if steps < 1:
        return None
    # With a factor in common with P or Q, some process rows or columns would own none of the kept panels.
    least = max(math.ceil((problem.blocks + 1) / steps), 2)
    return next(stride for stride in count(least) if math.gcd(stride, problem.ranks) == 1)


def sampled(tracks: Sequence[Track], stride: int | None) -> list[Track]:
    if stride is None:
        return []
    return [
        Track(track.name, [span for span in track.spans if span.step % stride == 0 or span.name == "substitution"])
        for track in tracks
    ]
