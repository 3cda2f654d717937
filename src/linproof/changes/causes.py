"""Joining the effects that have one cause, though they show in many kinds of figure."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from linproof.changes.effects import Effect, Judged
from linproof.changes.records import ALL_PRECISIONS, Change, Pair

# A host, and the key of one of its GPUs.
Board: TypeAlias = tuple[str, str]
# A run on several GPUs goes at the pace of the slowest, so it moves about as far as that one, and hardly further.
_FURTHEST_WITH_A_GPU = 1.5


def _boards_of(pair: Pair) -> Iterator[Board]:
    return ((pair.after.hosts[0], key) for key in pair.after.gpus)


def board_of(effect: Effect) -> Board | None:
    """Return the one board that all of an effect's figures have in common, if there is one."""
    common = set(_boards_of(effect.pairs[0]))
    for pair in effect.pairs:
        if not (common := common.intersection(_boards_of(pair))):
            break
    return common.pop() if len(common) == 1 else None


@dataclass
class Cause:
    """A loss or a gain, with every kind of figure in which it shows. The first is the one to quote."""

    effects: list[Effect]

    @property
    def is_loss(self) -> bool:
        return self.effects[0].shift < 0

    @property
    def suspects(self) -> frozenset[Change]:
        return self.effects[0].suspects

    @property
    def is_doubtful(self) -> bool:
        """Whether it may be one stray run. A second kind of figure removes the doubt."""
        return self.effects[0].is_doubtful and not self.effects[1:]

    @cached_property
    def board(self) -> Board | None:
        """Its board, if it is of one board alone."""
        return board_of(self.effects[0])

    @cached_property
    def hosts(self) -> tuple[str, ...]:
        of_gpus = [each for each in self.effects if each.kind.extent == "gpu"]
        pairs = (pair for each in of_gpus or self.effects for pair in each.pairs)
        return tuple(sorted({host for pair in pairs for host in pair.after.hosts}))

    @cached_property
    def boards(self) -> set[Board]:
        shared = {board for each in self.effects for pair in each.pairs for board in _boards_of(pair)}
        return {self.board} if self.board else shared


def _key(effect: Effect) -> Hashable:
    """Return what the effects of one cause have in common."""
    figure = effect.pairs[0].after
    if board := board_of(effect):
        return board
    if effect.scope == "one" and figure.gpus:
        return figure.hosts, frozenset(figure.gpus)
    if effect.suspects:
        return effect.suspects
    hosts = Counter(host for pair in effect.pairs for host in pair.after.hosts)
    on_all = tuple(host for host, count in hosts.items() if count == len(effect.pairs))
    return frozenset(on_all) if on_all else "the fleet"


def _rank(effect: Effect) -> tuple[object, ...]:
    """Put first the effects on single GPUs, then those on the most figures, then Linpack, and then the largest."""
    gpus = len(effect.pairs[0].after.gpus)
    is_measured = effect.kind.variant != ALL_PRECISIONS
    return not gpus, gpus, -len(effect.pairs), not is_measured, effect.kind.workload != "linpack", -abs(effect.shift)


def _explains(cause: Cause, effect: Effect) -> bool:
    """Return whether a change on some GPUs explains that of the runs on all GPUs of their nodes."""
    furthest = max(abs(each.shift) for each in cause.effects)
    is_like = cause.is_loss == (effect.shift < 0) and abs(effect.shift) <= _FURTHEST_WITH_A_GPU * furthest
    hosts = set(cause.hosts)
    return is_like and all(hosts.intersection(pair.after.hosts) for pair in effect.pairs)


def _joined(effects: Iterable[Effect]) -> list[Cause]:
    alike: dict[Hashable, list[Effect]] = {}
    for effect in sorted(effects, key=_rank):
        alike.setdefault((effect.shift < 0, _key(effect)), []).append(effect)
    return list(map(Cause, alike.values()))


def causes_of(kinds: Sequence[Judged]) -> list[Cause]:
    """Return the causes of all effects: the losses first, the shared ones before a board's own, and the largest."""
    effects = [effect for each in kinds for effect in each.effects]
    of_gpus = _joined(each for each in effects if each.kind.extent == "gpu")
    on_host: dict[str, list[Cause]] = {}
    for cause in sorted(of_gpus, key=lambda each: -len(each.boards)):
        for host in cause.hosts:
            on_host.setdefault(host, []).append(cause)
    by_suspects = {(each.is_loss, each.suspects): each for each in of_gpus if each.suspects and not each.board}
    left = []
    for effect in (each for each in effects if each.kind.extent != "gpu"):
        hosts = effect.pairs[0].after.hosts if effect.kind.extent == "all-gpus" else ()
        near = (cause for host in hosts for cause in on_host.get(host, ()) if _explains(cause, effect))
        if found := by_suspects.get((effect.shift < 0, effect.suspects)) or next(near, None):
            found.effects.append(effect)
        else:
            left.append(effect)
    # A doubtful gain is most likely a stray run of the earlier side.
    causes = [each for each in (*of_gpus, *_joined(left)) if each.is_loss or not each.is_doubtful]
    return sorted(
        causes, key=lambda each: (not each.is_loss, each.is_doubtful, -len(each.boards), -abs(each.effects[0].shift))
    )
