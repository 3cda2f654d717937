"""The table of where each rank runs, for `run` and `plan`. Nodes that are bound alike share their rows."""

from collections.abc import Sequence

from linproof.cli.text import table
from linproof.core.units import format_cpus
from linproof.launch.binding import Placement
from linproof.launch.hosts import fold_hosts

_WIDEST_LIST = 40


def _ranks(ranks: Sequence[int]) -> str:
    """Write ranks as ClusterShell writes numbers: `0-504/8` is every eighth from 0 to 504."""
    if not ranks[1:]:
        return str(ranks[0])
    # A run on one node starts faster without it.
    from ClusterShell.RangeSet import RangeSet

    text = str(RangeSet(ranks, autostep=3))
    return text if len(text) <= _WIDEST_LIST else f"{text[:_WIDEST_LIST].rpartition(',')[0]},..."


def _binding(rank: Placement) -> tuple[object, ...]:
    return rank.gpu, format_cpus(rank.cpus) or None, rank.threads, rank.numa, rank.nic


def binding_table(placements: Sequence[Placement]) -> str:
    nodes: dict[int, list[Placement]] = {}
    for placement in placements:
        nodes.setdefault(placement.node, []).append(placement)
    alike: dict[tuple[object, ...], list[list[Placement]]] = {}
    for node in nodes.values():
        alike.setdefault(tuple(map(_binding, node)), []).append(node)
    rows = []
    for group in alike.values():
        hosts = fold_hosts((node[0].host for node in group), _WIDEST_LIST)
        for peers in zip(*group, strict=True):
            rows.append((_ranks([each.rank for each in peers]), hosts, *_binding(peers[0])))
    return table(("rank", "host", "GPU", "CPUs", "threads", "NUMA", "NIC"), rows)
