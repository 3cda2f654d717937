"""Statistics that separate a slow unit from the scatter of good ones, for 2 units or 10,000."""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import NormalDist, median_high

import numpy as np

from linproof.burnin.runs import Floats, Runs

# Shares of the median. A gap below GAP never counts, and one above GROSS always does, whatever the scatter.
GAP, GROSS = 0.06, 0.16
# The chance, at most, that a fleet with normal scatter has any unit called slow.
_FALSE_ALARM = 0.016
_LEAST_PEERS = 3
# Among 4 to 6 units no gap reaches Student's cut. There the cut is capped, and a wider gap prevents false alarms.
_WIDE_GAP, _HIGHEST_CUT = 0.08, 5.5
# A run this far from its unit's median, or a unit this far above the others', is not averaged in.
_FAR = 0.1
_MAD_TO_SIGMA = 1.4826
_MOST_STEPS = 2_000_000


def median_of(values: Floats) -> float:
    """Return the median. For a short array this is ten times as quick as NumPy's."""
    if len(values) == 1:
        return values.item(0)
    ordered, half = values.copy(), len(values) // 2
    ordered.sort()
    return (ordered.item(half) + ordered.item(~half)) / 2


def level(rates: Floats | Sequence[float]) -> float:
    """Return the mean of the rates that are near their median."""
    if len(rates) == 1:
        return float(rates[0])
    middle = median_of(rates := np.asarray(rates))
    near = rates[np.abs(rates - middle) <= _FAR * middle]
    # As an offset from the median, so that equal rates give exactly their value.
    return middle + float((near - middle).sum()) / (len(near) or 1)


def spread(values: Floats | Sequence[float]) -> float:
    """Return the standard deviation as a share of the median, estimated from the median absolute deviation."""
    middle = median_of(values := np.asarray(values))
    return _MAD_TO_SIGMA * median_of(np.abs(values - middle)) / middle


def run_scatter(series: Sequence[Runs]) -> float:
    """Return the relative scatter of a unit's runs. It compares successive runs, so a drift does not add to it."""
    # Of a large fleet, an even sample of the units gives the same figure.
    sample = series[:: 1 + sum(map(len, series)) // _MOST_STEPS]
    rates = [each.rates for each in sample]
    steps = np.abs(np.log(np.concatenate([each[1:] / each[:-1] for each in rates])))
    return _MAD_TO_SIGMA * median_of(steps) / math.sqrt(2) if steps.size else 0.0


def t_cut(chance: float, freedom: int) -> float:
    """Return the value that Student's t exceeds with this probability, by Wallace's approximation (1959)."""
    z = -NormalDist().inv_cdf(chance) * (8 * freedom + 3) / (8 * freedom + 1)
    return math.sqrt(freedom * math.expm1(z * z / freedom))


def slow_levels(levels: Sequence[float]) -> list[int]:
    """Return the indices of the slow levels. Each is tested against all faster ones (Rosner), so none is masked."""
    order, typical = sorted(range(len(levels)), key=levels.__getitem__), median_high(levels)
    offsets = [min(levels[place] / typical - 1, _FAR) for place in order]
    # Running sums, from the fastest unit down.
    sums, squares = (list(accumulate(offset**power for offset in reversed(offsets))) for power in (1, 2))
    for slowest in range(sum(offset <= -GAP for offset in offsets), 0, -1):
        offset, peers = offsets[slowest - 1], len(offsets) - slowest
        if offset <= -GROSS:
            return order[:slowest]
        if peers >= _LEAST_PEERS:
            mean = sums[peers - 1] / peers
            variance = max(squares[peers - 1] - peers * mean * mean, 0) / (peers - 1)
            chance = _FALSE_ALARM / len(offsets) / (1 if slowest == 1 else 5)
            cut = t_cut(chance, peers - 1) * math.sqrt(1 + 1 / peers)
            if slowest == 1 and offset <= -_WIDE_GAP:
                cut = min(cut, _HIGHEST_CUT)
            if mean - offset > cut * math.sqrt(variance):
                return order[:slowest]
    return []
