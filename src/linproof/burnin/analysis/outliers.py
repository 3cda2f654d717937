"""Telling a slow unit from the scatter of sound ones, for 2 units or 10,000."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import NormalDist, fmean, median, median_high

# Shares of the median. Less is no matter, however sure; more is slow, whatever the scatter.
GAP, GROSS = 0.06, 0.16
# The chance, at most, that a fleet with normal scatter has any unit called slow.
_FALSE_ALARM = 0.016
_LEAST_PEERS = 3
# Among 4 to 6 units Student's cut is out of reach. There a wider gap bars the false alarms.
_WIDE_GAP, _HIGHEST_CUT = 0.08, 5.5
# A run this far from its unit's median, or a unit this far above the others', is not averaged in.
_FAR = 0.1
_MAD_TO_SIGMA = 1.4826


def level(rates: Sequence[float]) -> float:
    middle = median(rates)
    return fmean([rate for rate in rates if abs(rate - middle) <= _FAR * middle] or [middle])


def spread(values: Sequence[float]) -> float:
    """The standard deviation as a share of the median, from the middle half."""
    middle = median(values)
    return _MAD_TO_SIGMA * median(abs(value - middle) for value in values) / middle


def run_scatter(series: Sequence[Sequence[float]]) -> float:
    """Between one unit's runs, over all units. It goes by successive runs, so a step or a drift does not add to it."""
    steps = [abs(math.log(after / before)) for rates in series for before, after in pairwise(rates)]
    return _MAD_TO_SIGMA * median(steps) / math.sqrt(2) if steps else 0.0


def t_cut(chance: float, freedom: int) -> float:
    """What Student's t exceeds with this chance, by Wallace's approximation (1959)."""
    z = -NormalDist().inv_cdf(chance) * (8 * freedom + 3) / (8 * freedom + 1)
    return math.sqrt(freedom * math.expm1(z * z / freedom))


def slow_levels(levels: Sequence[float]) -> list[int]:
    """Their places. Each of the slowest is held against all that are faster (Rosner), so none hides another."""
    order, typical = sorted(range(len(levels)), key=levels.__getitem__), median_high(levels)
    offsets = [min(levels[place] / typical - 1, _FAR) for place in order]
    # Over the fastest one, two, three and so on.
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
