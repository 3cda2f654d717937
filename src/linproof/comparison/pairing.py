"""Setting each figure beside its like on the other side, with what changed on its hardware."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Literal

from linproof.changes.records import Change, Figure, Kind, Pair
from linproof.changes.settings import IDENTITIES, changes_between
from linproof.changes.wording import named_nodes
from linproof.comparison.boards import Boards, Installed
from linproof.comparison.document import NotCompared
from linproof.comparison.side import Side


def _figures(side: Side, other: Side) -> list[Figure]:
    """Return a side's figures. Of a collective, that is the largest size that the other side has too."""
    theirs: dict[Kind, set[int]] = defaultdict(set)
    for (kind, _), sizes in other.sweeps.items():
        theirs[kind].update(sizes)
    return side.figures + [own[max(own.keys() & theirs[kind] or own)] for (kind, _), own in side.sweeps.items()]


def _pooled(side: Side, hosts: Iterable[str]) -> dict[str, str]:
    """Return all the values that each setting has on these nodes and their GPUs."""
    values: dict[str, set[str]] = defaultdict(set)
    for node in (side.nodes[host] for host in hosts if host in side.nodes):
        for key, text in node.all_settings():
            values[key].add(text)
    return {key: " and ".join(sorted(texts)) for key, texts in values.items()}


def _difference(kind: Kind, others: Iterable[Kind]) -> str | None:
    """Say how the most similar of the other side's kinds differs from this one."""
    own = dict(kind.parameters)

    def differences(other: Kind) -> list[str]:
        theirs = dict(other.parameters)
        names = (name for name in own | theirs if own.get(name) != theirs.get(name))
        return [f"{name} {own.get(name, 'none')} against {theirs.get(name, 'none')}" for name in names]

    # The titles of two runs differ with their math, which is then the difference to name.
    like = (each for each in others if each.title == kind.title or ("math" in own and each.workload == kind.workload))
    found = sorted(filter(None, map(differences, like)), key=len)
    return ", ".join(found[0]) if found else None


class Pairing:
    def __init__(self, before: Side, after: Side, boards: Boards) -> None:
        self._before, self._after, self._boards = before, after, boards
        self._of_nodes, self._of_hosts = cache(self._node_changes), cache(self._host_changes)
        self.methods = cache(self._methods)
        # By a GPU's place before: its place after, and what changed for it.
        self._places: dict[tuple[str, str], tuple[tuple[str, str], frozenset[Change]]] = {}
        self._on_host: dict[str, set[Change]] = defaultdict(set)
        for old, new in boards.same:
            self._follow(old, new)
        for fate, was, now in boards.changes():
            if fate != "moved" and (place := now or was):
                names = (each.name if each else "none" for each in (was, now))
                self._on_host[boards.hosts.get(place.host, place.host)].add(Change("boards", "board", *names))
        self.pairs: list[Pair] = []
        self.unpaired = list(self._pair(_figures(before, after), _figures(after, before)))

    def _follow(self, old: Installed, new: Installed) -> None:
        own = set(changes_between(old.gpu.settings, new.gpu.settings))
        self._on_host[new.host] |= own
        if self._boards.has_moved(old, new):
            own.add(Change("place", "place", old.slot, new.slot))
        changes = self._of_nodes(old.host, new.host) | own
        for keys in ((old.key, new.key), *((each, each) for each in old.gpu.mig_devices)):
            self._places[old.host, keys[0]] = (new.host, keys[1]), changes

    def _node_changes(self, old: str, new: str) -> frozenset[Change]:
        changes = changes_between(self._before.nodes[old].settings, self._after.nodes[new].settings)
        return frozenset(each for each in changes if each.name not in IDENTITIES)

    def _host_changes(self, old: tuple[str, ...], new: tuple[str, ...]) -> frozenset[Change]:
        """Return what changed for a figure of whole nodes, which may be other nodes than before."""
        if {self._boards.hosts.get(host) for host in old} == set(new):
            pairs = ((host, self._boards.hosts[host]) for host in old)
            return frozenset().union(*(self._of_nodes(was, now) | self._on_host[now] for was, now in pairs))
        changes = changes_between(_pooled(self._before, old), _pooled(self._after, new))
        nodes = [Change("nodes", "choice of nodes", named_nodes(old), named_nodes(new))] if old != new else []
        return frozenset((*nodes, *(each for each in changes if each.name not in IDENTITIES)))

    def _methods(self, kind: Kind) -> frozenset[Change]:
        sides = self._before, self._after
        return frozenset(changes_between(*(each.methods.get(kind, {}) | {"linproof": each.version} for each in sides)))

    def _place_after(self, figure: Figure) -> tuple[object, frozenset[Change]]:
        """Return where a figure of BEFORE would be in AFTER, and what changed there."""
        if not figure.gpus:
            hosts = tuple(sorted(self._boards.hosts.get(host, host) for host in figure.hosts))
            return (hosts, (), figure.port), self._of_hosts(figure.hosts, hosts)
        found = [place for key in figure.gpus if (place := self._places.get((figure.hosts[0], key)))]
        hosts, keys = tuple({place[0] for place, _ in found}), tuple(place[1] for place, _ in found)
        changes = found[0][1] if found else frozenset()
        return (hosts, keys, figure.port), changes if changes >= found[-1][1] else changes | found[-1][1]

    def _add(self, old: Figure, new: Figure, changes: frozenset[Change]) -> None:
        methods = self.methods(new.kind)
        self.pairs.append(Pair(old, new, changes | methods if methods else changes))

    def _pair(self, before: list[Figure], after: list[Figure]) -> Iterator[NotCompared]:
        """Make the pairs, and yield what is left."""
        waiting: dict[Kind, dict[object, Figure]] = defaultdict(dict)
        for each in after:
            waiting[each.kind][tuple(sorted(each.hosts)), each.gpus, each.port] = each
        counts = Counter(each.kind for each in before), Counter(each.kind for each in after)
        left = Counter[Kind]()
        for old in before:
            is_followed = all((old.hosts[0], key) in self._places for key in old.gpus)
            place, changes = self._place_after(old) if is_followed else (None, frozenset())
            # A job is compared with the same job, wherever that ran.
            is_a_job = counts[0][old.kind] == counts[1][old.kind] == 1 and not old.port
            if new := waiting[old.kind].pop(place, None):
                self._add(old, new, changes)
            elif is_a_job and (not old.gpus or self._after.command == "run"):
                new = waiting[old.kind].popitem()[1]
                self._add(old, new, self._of_hosts(old.hosts, new.hosts))
            else:
                left[old.kind] += 1
        yield from self._not_compared("before", left, counts[1])
        yield from self._not_compared("after", Counter({kind: len(own) for kind, own in waiting.items()}), counts[0])

    @staticmethod
    def _not_compared(
        side: Literal["before", "after"], left: Counter[Kind], theirs: Counter[Kind]
    ) -> Iterator[NotCompared]:
        other = "AFTER" if side == "before" else "BEFORE"
        for kind, count in (+left).items():
            if kind in theirs:
                reason = f"{other} has no good result of it on the same {'boards' if kind.extent == 'gpu' else 'nodes'}"
            elif difference := _difference(kind, theirs):
                reason = f"{difference} in {other}"
            else:
                reason = f"{other} has no good result of it"
            yield NotCompared(kind.workload, kind.variant or None, dict(kind.parameters), side, count, reason)
