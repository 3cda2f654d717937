"""Finding the figures that have really moved, each in the widest group that moved with it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import NormalDist, fmean, geometric_mean, median
from typing import Literal, NamedTuple, TypeAlias

from linproof.changes.records import ALL_PRECISIONS, Change, Figure, Kind, Pair
from linproof.changes.scatter import MEDIAN_VARIANCE, Basis, Scatter, scatter_of

# The chance that a comparison in which nothing has changed finds anything, however many figures it has.
FALSE_ALARM = 0.01
# A smaller change never counts: a good GPU loses this much as it warms.
LEAST_SHIFT = 0.02
# Real runs stray more often than normal ones. Among many figures, one that lacks repeats must be far past the limit.
_MANY, _REPEATS, _FAR_PAST = 32, 3, 2
# Fewer GPUs cannot show that their means scatter less than their single rates.
_LEAST_GPUS_FOR_MEANS = 4
# All figures of a kind or those that got one change; those of a node; those of a GPU; or a single figure.
Scope: TypeAlias = Literal["wide", "node", "gpu", "one"]
_Group: TypeAlias = tuple[Scope, Sequence[int]]


class Effect(NamedTuple):
    """A real change of one kind of figure, in a group or on its own."""

    kind: Kind
    scope: Scope
    pairs: list[Pair]
    # The median shift of its pairs, and the part of that which a wider group shares.
    shift: float
    shared: float
    # The changes that went with it, and not with most of the other figures that had them.
    suspects: frozenset[Change]
    # Whether it rests on a run or two of one figure among many, and is not far past the limit.
    is_doubtful: bool


class Judged(NamedTuple):
    """All pairs of one kind."""

    kind: Kind
    pairs: list[Pair]
    shift: float
    basis: Basis
    # The least shift that counts for all its pairs together, and for a typical one alone.
    limit: float
    limit_of_one: float
    effects: list[Effect]


def _groups(pairs: Sequence[Pair]) -> list[_Group]:
    """Return each set of two or more pairs that has something in common, once, under its widest scope."""
    changed, nodes, gpus = (defaultdict[object, list[int]](list) for _ in range(3))
    for number, pair in enumerate(pairs):
        for change in sorted(pair.changes):
            changed[change].append(number)
        for host in pair.after.hosts:
            nodes[host].append(number)
        for key in pair.after.gpus if pair.after.gpus[1:] else ():
            gpus[pair.after.hosts[0], key].append(number)
    found: dict[tuple[int, ...], Scope] = {}
    scopes: tuple[tuple[Scope, Iterable[Sequence[int]]], ...] = (
        ("wide", [range(len(pairs)), *changed.values()]),
        ("node", nodes.values()),
        ("gpu", gpus.values()),
    )
    for scope, groups in scopes:
        for members in groups:
            if len(members) > 1:
                found.setdefault(tuple(members), scope)
    return [(scope, members) for members, scope in found.items()]


def _majority(values: Iterable[float]) -> float:
    """Return the shift that over half of these have reached, in either direction."""
    ordered = sorted(values)
    low, high = ordered[(len(ordered) - 1) // 2], ordered[len(ordered) // 2]
    return high if high < 0 else max(low, 0)


def _cut(chance: float) -> float:
    """Return the standard deviations that a normal value exceeds with this chance, in either direction."""
    return -NormalDist().inv_cdf(chance / 2)


class _Search:
    """Explains the shifts of one kind from the widest group down. Each group is judged by what is still unexplained."""

    def __init__(self, pairs: list[Pair], shifts: list[float], scatter: Scatter, cuts: dict[Scope, float]) -> None:
        self._pairs, self._shifts, self._scatter, self._cuts = pairs, shifts, scatter, cuts
        self._rest = list(shifts)
        self._holders = Counter(change for pair in pairs for change in pair.changes)

    def _error(self, members: Sequence[int]) -> float:
        """Return the standard error of the median shift of these pairs."""
        scatter = self._scatter
        if len(members) == 1:
            return math.hypot(scatter.each[members[0]], scatter.of_node)
        own = MEDIAN_VARIANCE * fmean(scatter.each[number] ** 2 for number in members) / len(members)
        nodes = len({self._pairs[number].after.hosts for number in members})
        return math.sqrt(own + scatter.of_node**2 / nodes + scatter.of_all**2)

    def limit(self, scope: Scope, members: Sequence[int]) -> float:
        return max(self._cuts[scope] * self._error(members), LEAST_SHIFT)

    def _gain(self, members: Sequence[int]) -> float:
        """Return how much of the members' shifts one common shift would explain."""
        rest = [self._rest[number] for number in members]
        common = _majority(rest)
        return sum(abs(each) - abs(each - common) for each in rest)

    def _sharing(self, members: Sequence[int], common: float) -> list[int]:
        """Return the members without the nodes and the pairs that have clearly stayed where they were."""
        nodes = defaultdict(list)
        for number in members:
            nodes[self._pairs[number].after.hosts].append(number)

        def have_stayed(some: Sequence[int], cut: float) -> bool:
            own = median(self._rest[number] for number in some)
            return own / common < 0.5 and abs(own - common) > cut * self._error(some)

        node_cut, cut = (_cut(FALSE_ALARM / len(each)) for each in (nodes, members))
        moved = (number for own in nodes.values() if not have_stayed(own, node_cut) for number in own)
        return [number for number in moved if not have_stayed([number], cut)]

    def _effect(self, scope: Scope, members: Sequence[int]) -> Effect | None:
        common = _majority(self._rest[number] for number in members)
        if abs(common) < LEAST_SHIFT or abs(common) < (limit := self.limit(scope, members)):
            return None
        # A board that has kept its speed while the others lost theirs has not gained.
        if _majority(self._shifts[number] for number in members) * math.copysign(1, common) < limit:
            return None
        members = self._sharing(members, common) or members
        shift, rest = (median(each[number] for number in members) for each in (self._shifts, self._rest))
        for number in members:
            self._rest[number] -= rest if len(members) > 2 else common
        pairs = [self._pairs[number] for number in members]
        had_by_all = frozenset.intersection(*{pair.changes for pair in pairs})
        suspects = frozenset(each for each in had_by_all if 2 * len(pairs) > self._holders[each])
        is_lone = scope == "one" and min(pairs[0].before.runs, pairs[0].after.runs) < _REPEATS and not suspects
        is_doubtful = is_lone and len(self._pairs) >= _MANY and abs(common) < _FAR_PAST * limit
        return Effect(pairs[0].after.kind, scope, pairs, shift, shift - rest, suspects, is_doubtful)

    def effects(self, groups: Sequence[_Group]) -> Iterator[Effect]:
        for scope in ("wide", "node", "gpu"):
            own = sorted((each for each in groups if each[0] == scope), key=lambda each: -self._gain(each[1]))
            yield from filter(None, (self._effect(*each) for each in own))
        moved = [number for number, rest in enumerate(self._rest) if abs(rest) >= LEAST_SHIFT]
        yield from filter(None, (self._effect("one", [number]) for number in moved))


def _means_of_precisions(pairs: Iterable[Pair]) -> Iterator[Pair]:
    """Yield the mean of each GPU's GEMM rates. Where each has one run, it shows a loss that none shows by itself."""
    alike: dict[object, list[Pair]] = defaultdict(list)
    for pair in pairs:
        if (now := pair.after).kind.workload == "gemm" and now.gpus and now.runs == 1:
            alike[now.hosts, now.gpus].append(pair)

    def mean(figures: list[Figure]) -> Figure:
        kind = figures[0].kind._replace(variant=ALL_PRECISIONS)
        return Figure(kind, figures[0].hosts, figures[0].gpus, geometric_mean(each.rate for each in figures))

    for own in alike.values() if len(alike) >= _LEAST_GPUS_FOR_MEANS else ():
        if len(own) >= _REPEATS:
            yield Pair(mean([each.before for each in own]), mean([each.after for each in own]), own[0].changes)


def judge_pairs(all_pairs: Sequence[Pair], stated_scatter: float | None = None) -> list[Judged]:
    """Judge the pairs of each kind. `stated_scatter` is that of one run, as a share, in place of the assumed one."""
    kinds: dict[Kind, list[Pair]] = defaultdict(list)
    for pair in (*all_pairs, *_means_of_precisions(all_pairs)):
        kinds[pair.after.kind].append(pair)
    for pairs in kinds.values():
        pairs.sort(key=lambda pair: pair.after.hosts)
    shifts = {kind: [pair.shift for pair in pairs] for kind, pairs in kinds.items()}
    scatters, groups = scatter_of(kinds, shifts, stated_scatter), {kind: _groups(own) for kind, own in kinds.items()}

    # Each scope gets an equal share of the false alarms, and divides it among its tests (Bonferroni).
    tests = Counter(scope for own in groups.values() for scope, _ in own)
    tests["one"] = sum(map(len, kinds.values()))
    cuts = {scope: _cut(FALSE_ALARM / len(tests) / max(count, 1)) for scope, count in tests.items()}

    def judged(kind: Kind, pairs: list[Pair]) -> Judged:
        search, errors = _Search(pairs, shifts[kind], scatters[kind], cuts), scatters[kind].each
        of_one = search.limit("one", [errors.index(sorted(errors)[len(errors) // 2])])
        limit = search.limit(*groups[kind][0]) if groups[kind] else of_one
        effects = list(search.effects(groups[kind]))
        return Judged(kind, pairs, median(shifts[kind]), scatters[kind].basis, limit, of_one, effects)

    return [judged(kind, pairs) for kind, pairs in kinds.items()]
