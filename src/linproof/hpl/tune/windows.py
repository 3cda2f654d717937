"""Where a shortened solve times its steps, and how those times add up to a whole solve.

At each of a few depths one step is timed alone, and then again together with the steps that follow. Both runs begin
with a panel that nothing hides, and end with an update that hides nothing. Their difference is therefore the time of
the following steps as it would be in a whole solve, whatever the schedule overlaps.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from itertools import pairwise

from linproof.hpl.problem import Problem

# The fraction of the columns that is left where each window begins. The cheapest comes first.
_LEFT = (0.18, 0.45, 0.72, 1.0)
# A window has at most this share of the steps, so that the last one ends within the matrix.
_LONGEST = 1 / 7


def first_blocks(problem: Problem) -> list[int]:
    """Return the first block of each window, from the deepest to the top of the matrix."""
    return list(dict.fromkeys(int(problem.blocks * (1 - left)) for left in _LEFT))


def lengths(problem: Problem) -> range:
    """Return the numbers of steps that a window may have. It is empty if the matrix has too few blocks.

    A window holds whole turns of the panel among the Q process columns, so that each does its true share of panels.
    """
    return range(max(problem.q, 2), int(_LONGEST * problem.blocks) + 1, problem.q)


def order_at(problem: Problem, block: int) -> float:
    """Return the order of the matrix that is left halfway through a step."""
    return problem.n - sum(problem.span(block)) / 2


def least_share(problem: Problem) -> float:
    """Return the time of the cheapest trial, as a fraction of a whole solve's, if only arithmetic counts."""
    single = sum(order_at(problem, block) ** 2 for block in first_blocks(problem))
    single /= sum(order_at(problem, block) ** 2 for block in range(problem.blocks))
    return single + min([1.0, *(single * (steps + 1) for steps in lengths(problem)[:1])])


def _sum_of_steps(problem: Problem, samples: Mapping[float, float], blocks: range) -> float:
    """Add up the steps of these blocks, given the time of a step at some orders.

    Between two samples the time is a power of the order: 2 where the update limits it, 1 where the panel or a link
    does, and 0 where latency does. Beyond the samples the power is held within that range, since noise could be steep.
    """
    points = sorted(samples.items())
    orders = [order for order, _ in points]
    powers = [math.log(high / low) / math.log(far / near) for (near, low), (far, high) in pairwise(points)] or [2.0]
    powers = [min(max(each, 0.0), 2.0) for each in powers[:1]] + powers + [min(max(powers[-1], 0.0), 2.0)]

    def step(block: int) -> float:
        order = order_at(problem, block)
        above = bisect_left(orders, order)
        known, seconds = points[max(above - 1, 0)]
        return seconds * math.pow(order / known, powers[above])

    return sum(map(step, blocks))


def without_overlap(problem: Problem, singles: Mapping[int, float]) -> float:
    """Return the time of the elimination if each step were run alone, from such times by their blocks."""
    samples = {order_at(problem, block): seconds for block, seconds in singles.items()}
    return _sum_of_steps(problem, samples, range(problem.blocks))


def with_overlap(problem: Problem, singles: Mapping[int, float], windows: Mapping[int, float], steps: int) -> float:
    """Return the time of the elimination. Each of `windows` is the time of a block's step and `steps` more."""
    samples = {}
    for block, seconds in windows.items():
        following = range(block + 1, block + 1 + steps)
        order = math.sqrt(sum(order_at(problem, each) ** 2 for each in following) / steps)
        # Overlap can hardly make a step three times faster. If it seems to, the single step was disturbed.
        samples[order] = max((seconds - singles[block]) / steps, seconds / (steps + 3))
    return singles[0] + _sum_of_steps(problem, samples, range(1, problem.blocks))
