"""Choosing pairs of nodes. The pairs that run at the same time have no node in common."""

from collections.abc import Collection, Sequence
from typing import TypeAlias

Pair: TypeAlias = tuple[str, ...]


def round_robin(hosts: Sequence[str], turn: int) -> list[Pair]:
    """Pair each host with a new partner in each turn, until it has had all. Of an odd number, one is left out."""
    fixed, ring = (None, list(hosts)) if len(hosts) % 2 else (hosts[-1], list(hosts[:-1]))
    ring = ring[turn % len(ring) :] + ring[: turn % len(ring)]
    pairs = [(ring[0], fixed), *((ring[place], ring[-place]) for place in range(1, (len(ring) + 1) // 2))]
    return [tuple(sorted((one, other))) for one, other in pairs if other is not None]


def with_new_partners(wanting: Collection[str], hosts: Sequence[str], tried: Collection[Pair]) -> list[Pair]:
    """Pair each host that is `wanting` a partner. Prefer an untried partner, and then one that is not wanting."""
    free, pairs = dict.fromkeys(hosts), []
    for host in hosts:
        if host in wanting and host in free and len(free) > 1:
            del free[host]
            choices = ((tuple(sorted((host, other))), other) for other in free)
            chosen, partner = min(choices, key=lambda each: (each[0] in tried, each[1] in wanting, each))
            del free[partner]
            pairs.append(chosen)
    return pairs
