"""Narrowing a slow or failing collective to its nodes, by halving the set.

Each round runs many groups of one size side by side. A group is bad if it fails, or is slower than the others. The
suspects of a bad group are halved for the next round, and the other nodes fill up their groups or run as controls. If
no group is bad, every group may have a slow node, so the groups are halved all the same, down to pairs.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple, TypeAlias

Group: TypeAlias = tuple[str, ...]
# Runs groups that have no node in common. It returns their rates, with 0 for one that fails.
RunRound: TypeAlias = Callable[[list[Group]], list[float]]
# A group is slow if it is this far below the good groups of its size.
GAP = 0.1
# On fewer nodes, much of the data stays inside the nodes, and a slow port may not show.
_LEAST_SIZE = 4
# If this many groups all fail, the fault is one that all nodes share.
_MANY_GROUPS = 8


class Trial(NamedTuple):
    hosts: Group
    rate: float
    # The rate of the good groups of that size.
    usual: float


class Narrowed(NamedTuple):
    # Each node that was twice the only suspect of a bad group, with other partners, and the second of those trials.
    culprits: dict[str, Trial]
    # The smallest bad groups that have no culprit.
    unexplained: list[Trial]
    rounds: int


class _Planned(NamedTuple):
    suspects: Group
    helpers: Group

    @property
    def hosts(self) -> Group:
        return self.suspects + self.helpers


def _halves(part: Group) -> list[Group]:
    middle = (len(part) + 1) // 2
    return [half for half in (part[:middle], part[middle:]) if half]


def _upper_quartile(rates: Sequence[float]) -> float:
    return sorted(rates)[round(0.75 * (len(rates) - 1))] if rates else 0


def _waves(groups: list[Group]) -> Iterator[list[Group]]:
    """Divide groups into rounds in which no node is used twice. Most often one is enough."""
    while groups:
        wave, later, busy = [], [], set[str]()
        for group in groups:
            if busy.isdisjoint(group):
                wave.append(group)
                busy.update(group)
            else:
                later.append(group)
        yield wave
        groups = later


class _Search:
    def __init__(self, hosts: Sequence[str], run_round: RunRound, is_timed: bool) -> None:
        self._hosts, self._run_round, self._is_timed = tuple(hosts), run_round, is_timed
        self._size, self._trials = len(hosts), Counter[str]()
        # The suspects of each bad group, and the helpers with which a lone suspect has been bad once.
        self._parts: list[Group] = []
        self._first_helpers: dict[str, Group] = {}
        self._usual: dict[int, float] = {}
        self.bad: list[Trial] = []
        self.culprits: dict[str, Trial] = {}
        self.rounds = 0

    def plan(self) -> list[_Planned]:
        """Return the next groups, or none if the search is over."""
        halves = [half for part in self._parts for half in _halves(part)]
        doubted = {host for half in halves for host in half}.union(self.culprits)
        cleared = sorted((host for host in self._hosts if host not in doubted), key=self._trials.__getitem__)
        if halves:
            least = max(2, *map(len, halves))
            sizes = range(max(min(self._size, _LEAST_SIZE), least), least, -1)
            nodes = len(cleared) + sum(map(len, halves))
            self._size = next((size for size in sizes if size * len(halves) <= nodes), least)
        elif self._size > 2 and not self.culprits:
            self._size = max(self._size // 2, 2)
        else:
            return []
        if len(self._hosts) == 3 and not halves:
            return [_Planned((), pair) for pair in combinations(self._hosts, 2)]

        size, free, planned = self._size, cleared[::-1], []
        for half in halves:
            earlier = self._first_helpers.get(half[0], ())
            choices = dict.fromkeys(host for host in (*free, *cleared) if host not in earlier)
            helpers = tuple(choices)[: size - len(half)]
            free = [host for host in free if host not in helpers]
            planned += [_Planned(half, helpers)] if len(half + helpers) > 1 else []
        free.reverse()
        whole = len(free) // size * size
        controls = [tuple(free[first : first + size]) for first in range(0, whole, size)]
        # Suspects need a control at a new size. Pairs are the last groups, so a node that has had no run gets one.
        lacks_control = not controls and size not in self._usual
        if len(cleared) >= size and (lacks_control or (size == 2 and not all(map(self._trials.get, free[whole:])))):
            controls.append(tuple(dict.fromkeys((*free[whole:], *cleared)))[:size])
        return planned + [_Planned((), control) for control in controls] if planned or not halves else []

    def run(self, planned: list[_Planned]) -> bool:
        """Run the groups, and find the suspects of the next round. Return whether it is of use to go on."""
        rates: dict[Group, float] = {}
        for wave in _waves([each.hosts for each in planned]):
            rates.update(zip(wave, self._run_round(wave), strict=True))
            self._trials.update(host for group in wave for host in group)
            self.rounds += 1
        for size in set(map(len, rates)):
            alike = [each for each in planned if len(each.hosts) == size and rates[each.hosts]]
            controls = [each for each in alike if not each.suspects]
            quartiles = (_upper_quartile([rates[each.hosts] for each in some]) for some in (alike, controls))
            self._usual[size] = max(self._usual.get(size, 0), *quartiles)

        def is_good(group: Group) -> bool:
            return rates[group] > (1 - GAP) * self._usual[len(group)] * self._is_timed

        good, parts = {host for group in rates if is_good(group) for host in group}, list[Group]()
        for suspects, helpers in planned:
            hosts, lone = suspects + helpers, suspects[0] if len(suspects) == 1 else ""
            if is_good(hosts):
                # If it was bad with other helpers, the fault was among those.
                parts.append(self._first_helpers.pop(lone, ()))
                continue
            self.bad.append(Trial(hosts, rates[hosts], self._usual[len(hosts)]))
            if lone in self._first_helpers:
                self.culprits[lone] = self.bad[-1]
            else:
                parts.append(suspects or tuple(host for host in helpers if host not in good))
                self._first_helpers.update({lone: helpers} if lone else {})
        self._parts, taken = [], set(self.culprits)
        for part in sorted(parts, key=len):
            if part := tuple(host for host in part if host not in taken):
                self._parts.append(part)
                taken.update(part)
        return bool(good) or len(rates) < _MANY_GROUPS


def narrow(hosts: Sequence[str], run_round: RunRound, *, is_timed: bool = True) -> Narrowed:
    """Find the nodes that slow or break a collective. Unless it `is_timed`, only a failure makes a group bad."""
    search = _Search(hosts, run_round, is_timed)
    # A fault that comes and goes could otherwise keep the search going.
    most_rounds = 2 * len(hosts).bit_length() + 4
    while search.rounds < most_rounds and (planned := search.plan()) and search.run(planned):
        pass
    unexplained, named = list[Trial](), set(search.culprits)
    for trial in sorted(search.bad, key=lambda each: len(each.hosts)):
        if named.isdisjoint(trial.hosts):
            unexplained.append(trial)
            named.update(trial.hosts)
    return Narrowed(search.culprits, unexplained, search.rounds)
