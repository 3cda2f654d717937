"""A logged meter's average over the timed solve, and the signs that its clock or its counter cannot be trusted."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import accumulate, pairwise
from statistics import median

from linproof.hardware.power_average import Reading, average_of_energy, average_of_power
from linproof.submission.document import MeterAverage
from linproof.submission.log_meters import LoggedMeter

# A clock is in doubt if the solve, moved by less than its length, would meet this much more power.
_NEAR_GAIN = 1.03
# Further away there may be other jobs, so it takes more. No two time zones are over 26 hours apart.
_FAR_GAIN, _FAR_SECONDS = 1.3, 26 * 3600
# An outlet that stays below this may really read 0.
_UNUSED_WATTS = 20


def utc(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}" if 0 < time < 1e10 else "an impossible date"


def _without_dropouts(meter: LoggedMeter, start: float, end: float) -> list[Reading]:
    """Drop the zeros that a logger writes when its meter does not answer. An unused outlet keeps its zeros."""
    highest = max((each.value for each in meter.readings if start <= each.time <= end), default=0)
    return [each for each in meter.readings if each.value] if highest > _UNUSED_WATTS else meter.readings


def _rounding_percent(values: Sequence[float], scale: float) -> float:
    """Return a counter's step as a share of its rise. The step is its last digit, or its least rise if it stalls."""
    if values[-1] == values[0]:
        return 0.0
    rises = [later - earlier for earlier, later in pairwise(values)]
    steps = (scale / 10**digits for digits in range(7))
    step = next((each for each in steps if all(abs(rise / each - round(rise / each)) < 1e-3 for rise in rises)), 0.0)
    if 0 in rises:
        step = max(step, min(filter(None, rises)))
    return round(100 * step / (values[-1] - values[0]), 3)


def _likely_shift(meter: LoggedMeter, readings: Sequence[Reading], start: float, end: float) -> float | None:
    """Return by how many seconds the log's load is later than the solve, if it is clearly not where the solve is."""
    if meter.is_counter:
        pairs = ((earlier, later) for earlier, later in pairwise(readings) if later.value >= earlier.value)
        readings = [Reading(b.time, (b.value - a.value) / (b.time - a.time)) for a, b in pairs]
    times, sums = [each.time for each in readings], [0.0, *accumulate(each.value for each in readings)]

    def span(shift: float) -> range:
        return range(bisect_right(times, start + shift), bisect_right(times, end + shift))

    def mean(shift: float) -> float:
        # A stretch with few readings, as at the end of the log, says nothing.
        rows = span(shift)
        return (sums[rows.stop] - sums[rows.start]) / len(rows) if len(rows) >= 0.9 * len(own) else 0.0

    def best_within(reach: float, of: float) -> float:
        nearby = times[bisect_left(times, start + of - reach) : bisect_right(times, start + of + reach)]
        # One interval is within what the methodology drops. Of equal shifts, the smallest is returned.
        shifts = sorted((time - start for time in nearby if abs(time - start) > interval), key=abs)
        return max(shifts, key=mean, default=of)

    if len(own := span(0)) < 2 or not mean(0):
        return None
    shift, interval = 0.0, median(later - earlier for earlier, later in pairwise(times[own.start : own.stop]))
    while mean(nearby := best_within(end - start, shift)) > _NEAR_GAIN * mean(shift):
        shift = nearby
    return shift or (far if mean(far := best_within(_FAR_SECONDS, 0)) > _FAR_GAIN * mean(0) else None)


def _why_no_average(readings: Sequence[Reading], start: float, end: float) -> str:
    if not readings:
        return "It has no reading that is a positive number."
    logged = f"It runs from {utc(readings[0].time)} to {utc(readings[-1].time)} UTC"
    return f"{logged}, and has too few readings in the solve, from {utc(start)} to {utc(end)}."


def average_of_meter(meter: LoggedMeter, start: float, end: float) -> MeterAverage:
    readings, source = _without_dropouts(meter, start, end), (meter.log.file, meter.name)
    average = (average_of_energy if meter.is_counter else average_of_power)(readings, start, end)
    inside = [each for each in readings if start <= each.time <= end]
    if average is None or not inside:
        return MeterAverage(*source, None, _why_no_average(readings, start, end))
    if meter.is_counter and (falls := [b.time for a, b in pairwise(inside) if b.value < a.value]):
        return MeterAverage(*source, None, f"It falls at {utc(falls[0])} UTC, so it was reset or is no running total.")
    # An offset that the user has given, even 0, is taken as checked.
    shift = _likely_shift(meter, readings, start, end) if meter.log.clock_offset is None else None
    return MeterAverage(
        *source,
        average,
        sample_seconds=average.interval if average.interval <= 1 else None,
        rounding_percent=_rounding_percent([each.value for each in inside], meter.scale) if meter.is_counter else 0.0,
        likely_clock_offset=None if shift is None else round(shift),
    )
