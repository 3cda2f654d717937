"""Who runs with whom. The pairs of one wave have no node in common."""

from collections.abc import Collection, Sequence
from typing import TypeAlias

Pair: TypeAlias = tuple[str, ...]


def round_robin(hosts: Sequence[str], turn: int) -> list[Pair]:
    """Each turn gives every host another partner, until it has had them all. Of an odd number, one sits out."""
    fixed, ring = (None, list(hosts)) if len(hosts) % 2 else (hosts[-1], list(hosts[:-1]))
    ring = ring[turn % len(ring) :] + ring[: turn % len(ring)]
    pairs = [(ring[0], fixed), *((ring[place], ring[-place]) for place in range(1, (len(ring) + 1) // 2))]
    return [tuple(sorted((one, other))) for one, other in pairs if other is not None]


def with_new_partners(wanting: Collection[str], hosts: Sequence[str], tried: Collection[Pair]) -> list[Pair]:
    """A partner for each that is `wanting` one: a new one if there is any, and of those one that is not wanting."""
    free, pairs = dict.fromkeys(hosts), []
    for host in hosts:
        if host in wanting and host in free and len(free) > 1:
            del free[host]
            choices = (
                ((pair := tuple(sorted((host, other)))) in tried, other in wanting, pair, other) for other in free
            )
            *_, chosen, partner = min(choices)
            del free[partner]
            pairs.append(chosen)
    return pairs
