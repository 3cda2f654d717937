"""Finding the rank that held up the others. Ranks are compared by the update, which never waits for a message."""

import math
from collections.abc import Sequence
from statistics import fmean, median_high, median_low, stdev
from typing import NamedTuple

from linproof.hpl.timeline import Span
from linproof.hpl.trace.breakdown import intervals, seconds_by_activity
from linproof.hpl.trace.record import Cause, Holdup

# A solve is divided into parts of equal work, which show whether a difference between ranks lasts.
_PARTS, _FEWEST_PARTS = 8, 4
# A slow rank is below this share of the median rate, and this many standard deviations below it.
_SLOW_RATE, _DEVIATIONS = 0.9, 4.0
# The median absolute deviation of a normal distribution, in standard deviations.
_NORMAL_DEVIATION = 0.6745
# The least loss that names a rank, as a share of the solve. The seconds are several of a scheduler's time slices.
_LEAST_SHARE, _LEAST_SECONDS = 0.02, 0.05
# A loss that does not last could be noise, unless it is this large.
_LEAST_PASSING_SHARE, _LEAST_PASSING_SECONDS = 0.1, 1.0
# The layout is the cause if a rank has this much of the mean work, and that explains this share of the waiting.
_MORE_WORK, _EXPLAINED_SHARE = 1.05, 0.25


class UpdateWork(NamedTuple):
    """One rank's updates."""

    # For each part of the solve: the flops, and the seconds in which no panel or triangular solve ran beside them.
    flops: list[float]
    seconds: list[float]
    # The seconds in which any update was under way.
    elapsed: float

    @property
    def rate(self) -> float | None:
        return sum(self.flops) / sum(self.seconds) if sum(self.seconds) else None


def update_work(spans: Sequence[Span], steps: int) -> UpdateWork:
    def part(span: Span) -> int:
        return min(int(_PARTS * (1 - (1 - span.step / steps) ** 3)), _PARTS - 1)

    flops, seconds = [0.0] * _PARTS, [0.0] * _PARTS
    updates = [span for span in spans if span.flops]
    for update in updates:
        flops[part(update)] += update.flops
    for start, stop, span in intervals([span for span in spans if span.flops or span.activity in ("panel", "solve")]):
        if span and span.flops:
            seconds[part(span)] += stop - start
    return UpdateWork(flops, seconds, seconds_by_activity(updates)["update"])


class _Comparison:
    """The ranks that had updates, against their medians. Of two ranks, the faster one is the median."""

    def __init__(self, works: Sequence[UpdateWork]) -> None:
        self._works = works
        rates = {rank: rate for rank, work in enumerate(works) if (rate := work.rate)}
        median = median_high(rates.values())
        self.rates = {rank: rate / median for rank, rate in rates.items()}
        self._deviation = median_low(abs(rate - 1) for rate in self.rates.values()) / _NORMAL_DEVIATION
        self._elapsed_rate = median_high(sum(works[rank].flops) / works[rank].elapsed for rank in rates)
        self._seconds = median_low(sum(works[rank].seconds) for rank in rates)
        by_part = zip(*map(_part_rates, works), strict=True)
        self._part_rates = [median_high([rate for rate in part if rate] or [0.0]) for part in by_part]

    @property
    def is_conclusive(self) -> bool:
        parts = sum(map(bool, self._part_rates))
        return len(self.rates) > 1 and self._seconds >= _LEAST_SECONDS and parts >= _FEWEST_PARTS

    def lost_seconds(self, rank: int) -> float:
        """Return the time that a rank's rate has cost. A slow rank that has less work may still delay nobody."""
        seconds = sum(self._works[rank].seconds)
        return min(seconds * (1 - self.rates[rank]), seconds - self._seconds)

    def stands_out(self, rank: int) -> bool:
        # A GPU's update goes on at an unknown rate beside a panel, so a rank must be slow with and without that time.
        work, limit = self._works[rank], min(_SLOW_RATE, 1 - _DEVIATIONS * self._deviation)
        return self.rates[rank] < limit and sum(work.flops) / work.elapsed < _SLOW_RATE * self._elapsed_rate

    def is_always_slower(self, rank: int) -> bool:
        """Return whether the rank's deficit is well beyond its own scatter from part to part, by a t-test."""
        pairs = zip(_part_rates(self._works[rank]), self._part_rates, strict=True)
        deficits = [math.log(median / own) for own, median in pairs if own]
        if len(deficits) < _FEWEST_PARTS:
            return False
        return fmean(deficits) > _DEVIATIONS * stdev(deficits) / math.sqrt(len(deficits))


def _part_rates(work: UpdateWork) -> list[float]:
    return [flops / seconds if seconds else 0.0 for flops, seconds in zip(work.flops, work.seconds, strict=True)]


def find_holdup(works: Sequence[UpdateWork], seconds: float, waiting: float) -> Holdup:
    """Judge all ranks of a solve that took `seconds`, of which they spent `waiting` on average without computing."""
    if len(works) == 1:
        return Holdup("none")
    if not any(work.rate for work in works):
        return Holdup("not-shown")
    compared, flops = _Comparison(works), [sum(work.flops) for work in works]
    mean_flops = fmean(flops)

    def holdup(cause: Cause, losses: dict[int, float], least: float) -> Holdup | None:
        ranks = sorted((rank for rank in losses if losses[rank] >= least), key=lambda rank: -losses[rank])
        if not ranks:
            return None
        return Holdup(cause, tuple(ranks), compared.rates[ranks[0]], flops[ranks[0]] / mean_flops, losses[ranks[0]])

    slow = {rank: compared.lost_seconds(rank) for rank in compared.rates if compared.stands_out(rank)}
    always = {rank: lost for rank, lost in slow.items() if compared.is_always_slower(rank)}
    fullest = max(compared.rates, key=lambda rank: flops[rank])
    extra = sum(works[fullest].seconds) * (1 - mean_flops / flops[fullest])
    loaded = {fullest: extra} if flops[fullest] >= _MORE_WORK * mean_flops else {}
    return (
        holdup("slower", always, max(_LEAST_SHARE * seconds, _LEAST_SECONDS))
        or holdup("slower-at-times", slow, max(_LEAST_PASSING_SHARE * seconds, _LEAST_PASSING_SECONDS))
        or holdup("more-work", loaded, max(_LEAST_SHARE * seconds, _EXPLAINED_SHARE * waiting))
        or (Holdup("none", (), min(compared.rates.values())) if compared.is_conclusive else Holdup("not-shown"))
    )
