"""Averaging a meter's readings over the timed solve, by Level 1 of the EE HPC WG's Power Measurement Methodology."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

import msgspec

# Times that differ by less are equal. A double holds a Unix time to about a microsecond.
EQUAL_SECONDS = 1e-3


class Reading(NamedTuple):
    time: float
    # Watts, or the joules on a counter.
    value: float


class PowerAverage(msgspec.Struct, frozen=True):
    watts: float
    # How many readings went into it, and the usual seconds between two.
    readings: int
    interval: float
    # The longest time without a reading, also at either end of the solve, or the longest that one reading averages.
    longest_interval: float
    # The time for which readings are lacking. The part of an interval at either end of the solve does not count.
    missing_seconds: float


def _longest_regular(interval: float) -> float:
    """Return the longest time between two readings that is no gap. Many logs round their times to whole seconds."""
    return interval + max(interval / 2, 1.0) + EQUAL_SECONDS


def _inside(readings: Sequence[Reading], start: float, end: float) -> list[Reading]:
    return [each for each in readings if start - EQUAL_SECONDS <= each.time <= end + EQUAL_SECONDS]


def _intervals(readings: Sequence[Reading]) -> list[float]:
    return [later.time - earlier.time for earlier, later in pairwise(readings)]


def _missing(seconds: float, interval: float) -> float:
    """Return the time that lacks readings, of the seconds left over at one end of the solve."""
    return seconds if seconds > _longest_regular(interval) else 0.0


def average_of_power(readings: Sequence[Reading], start: float, end: float, window: float = 0.0) -> PowerAverage | None:
    """Average readings in watts, which are sorted by time. Return None if too few are inside the solve.

    A reading is the mean over the interval that ends at its time, or over the meter's `window` if that is longer. It
    counts if all of that is inside the solve, and is weighted by its interval. Gaps are not filled.
    """
    inside = _inside(readings, start, end)
    if not (intervals := _intervals(inside)):
        return None
    usual = median_low(intervals)
    before = max((each.time for each in readings if each.time < inside[0].time), default=inside[0].time - usual)
    spans = (each if each <= _longest_regular(usual) else usual for each in (inside[0].time - before, *intervals))
    counted = [
        (reading, span)
        for reading, span in zip(inside, spans, strict=True)
        if reading.time - max(span, window) >= start - EQUAL_SECONDS
    ]
    if not counted:
        return None
    covered = sum(span for _, span in counted)
    first, last = counted[0][0].time - counted[0][1], inside[-1].time
    missing = last - first - covered + _missing(first - start, max(usual, window)) + _missing(end - last, usual)
    longest = max(*intervals, inside[0].time - start, end - last, window)
    watts = sum(reading.value * span for reading, span in counted) / covered
    return PowerAverage(watts, len(counted), round(usual, 3), round(longest, 3), abs(round(missing, 3)))


def average_of_energy(readings: Sequence[Reading], start: float, end: float) -> PowerAverage | None:
    """Return the mean power between a counter's first and last readings inside the solve. A gap loses no energy."""
    inside = _inside(readings, start, end)
    if not (intervals := _intervals(inside)):
        return None
    first, last, usual = inside[0], inside[-1], median_low(intervals)
    ends = first.time - start, end - last.time
    watts, missing = (last.value - first.value) / (last.time - first.time), sum(_missing(each, usual) for each in ends)
    return PowerAverage(watts, len(inside), round(usual, 3), round(max(*intervals, *ends), 3), round(missing, 3))
