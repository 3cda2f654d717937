"""How far a figure may move by chance: from its repeats, from the agreement of like figures, or else by assumption."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Literal, NamedTuple, TypeAlias

from linproof.changes.records import ALL_PRECISIONS, Figure, Kind, Pair

Basis: TypeAlias = Literal["assumed", "repeats", "agreement", "repeats and agreement"]
# A median has about this many times the variance of a mean.
MEDIAN_VARIANCE = 1.5
# The share of the assumed scatter that is between one day and another, and so shows in no repeat.
_BETWEEN_DAYS = 0.5
# The assumed scatter counts for as much as this many degrees of freedom.
_WEIGHT_OF_ASSUMPTION = 2
# The degrees of freedom that each further value gives the two robust estimates, which use their data less fully.
_FREEDOM_OF_A_RUN, _FREEDOM_OF_A_FIGURE = 0.4, 0.6
_LEAST_FIGURES, _LEAST_NODES = 4, 8
# Each figure is set against so many of its neighbours, and a large fleet is sampled.
_NEIGHBOURS, _MOST_SAMPLED = 7, 2000
# The lower quartile of the distances between normal values is their standard deviation divided by this.
_QUARTILE_TO_SIGMA = 2.219


class Scatter(NamedTuple):
    """The standard deviations of the shifts of one kind's pairs, if nothing has changed."""

    # Of each pair by itself, of what the pairs of one node share, and of what all pairs share.
    each: list[float]
    of_node: float
    of_all: float
    basis: Basis


def _doubt(freedom: float) -> float:
    """Return the factor by which an estimate of scatter may well be off: 1.4 of its standard errors."""
    return 1 + 1 / math.sqrt(freedom)


def _distances(values: Sequence[float]) -> list[float]:
    starts = range(0, len(values), len(values) // _MOST_SAMPLED + 1)
    return [abs(other - values[at]) for at in starts for other in values[at + 1 : at + 1 + _NEIGHBOURS]]


def _sigma(distances: list[float]) -> float:
    """Estimate the scatter as Rousseeuw and Croux's Qn does. It holds even if half of the values have moved."""
    return _QUARTILE_TO_SIGMA * sorted(distances)[(len(distances) - 1) // 4]


def _agreement(shifts: Mapping[Kind, list[float]]) -> dict[Kind, tuple[float, float]]:
    """Return the scatter that each kind's shifts show, and its degrees of freedom. A workload's variants are pooled."""
    own = {kind: _distances(each) for kind, each in shifts.items() if len(each) >= _LEAST_FIGURES}
    freedom = {kind: _FREEDOM_OF_A_FIGURE * (len(shifts[kind]) - 1) for kind in own}
    found: dict[Kind, tuple[float, float]] = {}
    families = {kind: (kind.workload, kind.extent, kind.variant == ALL_PRECISIONS) for kind in own}
    for family in set(families.values()):
        kinds = [kind for kind in own if families[kind] == family]
        total = sum(freedom[kind] for kind in kinds)
        # A few values often agree by chance. A variant keeps its own scatter only if that is clearly wider.
        pooled = _sigma([each for kind in kinds for each in own[kind]]) * _doubt(total)
        found |= {kind: (max(pooled, _sigma(own[kind]) / _doubt(freedom[kind])), total) for kind in kinds}
    return found


def _between_nodes(pairs: Sequence[Pair], shifts: Sequence[float], typical: float) -> float:
    """Return how far whole nodes move, beyond what the scatter of their figures explains."""
    nodes: dict[tuple[str, ...], list[float]] = {}
    for pair, shift in zip(pairs, shifts, strict=True):
        nodes.setdefault(pair.after.hosts, []).append(shift)
    if not _LEAST_NODES <= len(nodes) < len(pairs):
        return 0.0
    seen = _sigma(_distances([median(own) for own in nodes.values()]))
    return math.sqrt(max(seen**2 - typical**2 * len(nodes) / len(pairs), 0))


def _of_kind(
    pairs: Sequence[Pair], shifts: list[float], agreement: tuple[float, float], stated: float | None
) -> Scatter:
    figures = [figure for pair in pairs for figure in (pair.before, pair.after)]
    assumed = stated or max(each.assumed_scatter for each in figures[:_MOST_SAMPLED])
    daily, (seen, seen_freedom) = _BETWEEN_DAYS * assumed, agreement
    repeated = [each for each in figures if each.scatter is not None and each.runs > 1]
    freedom = _FREEDOM_OF_A_RUN * sum(each.runs - 1 for each in repeated)
    of_runs = fmean(each.scatter or 0 for each in repeated) * _doubt(freedom) if repeated else 0
    # The more the figures show of their scatter, the less the assumption counts.
    weight = _WEIGHT_OF_ASSUMPTION / (_WEIGHT_OF_ASSUMPTION + freedom + seen_freedom / 2)
    share_of_runs = freedom / (_WEIGHT_OF_ASSUMPTION + freedom)
    of_a_run = weight * (assumed**2 - daily**2) + share_of_runs * of_runs**2

    def variance(figure: Figure) -> float:
        runs = figure.runs / MEDIAN_VARIANCE if figure.runs > 2 else figure.runs
        return max(of_a_run, (figure.scatter or 0) ** 2) / runs + daily**2

    each = [max(math.sqrt(variance(pair.before) + variance(pair.after)), seen) for pair in pairs]
    bases: tuple[Basis, ...] = "assumed", "repeats", "agreement", "repeats and agreement"
    basis = bases[bool(repeated) + 2 * bool(seen_freedom)]
    return Scatter(each, _between_nodes(pairs, shifts, seen), daily, basis)


def scatter_of(
    pairs: Mapping[Kind, Sequence[Pair]], shifts: Mapping[Kind, list[float]], stated: float | None
) -> dict[Kind, Scatter]:
    """Return the scatter of each kind. The pairs of a node are next to each other. `stated` replaces the assumption."""
    agreement = _agreement(shifts)
    return {kind: _of_kind(own, shifts[kind], agreement.get(kind, (0, 0)), stated) for kind, own in pairs.items()}
