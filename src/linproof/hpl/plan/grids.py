"""The shape of the process grid."""

import math
from collections.abc import Hashable, Sequence

from linproof.hpl.plan.record import Rank


def grids_for(ranks: int) -> list[tuple[int, int]]:
    """Return every P x Q grid of this many ranks: the squarest first, and wide before tall."""
    wide = [(p, ranks // p) for p in range(math.isqrt(ranks), 0, -1) if ranks % p == 0]
    return list(dict.fromkeys(grid for p, q in wide for grid in ((p, q), (q, p))))


def nvlink_group(rank: Rank) -> Hashable:
    """Return a key that is equal for GPUs that NVLink joins. A node's GPUs with unknown links form one group."""
    gpu = rank.gpu
    return (gpu and gpu.nvlink_fabric) or (rank.resources.node, gpu and gpu.nvlink_domain)


def _domains(ranks: Sequence[Rank]) -> list[Hashable]:
    """Return a key for each rank that is equal across a fast link: NVLink or, on a node without it, the node."""
    boards: dict[Hashable, set[tuple[int, str]]] = {}
    for rank in ranks:
        if rank.gpu:
            boards.setdefault(nvlink_group(rank), set()).add((rank.resources.node, rank.gpu.key))
    linked_nodes = {node for members in boards.values() if len(members) > 1 for node, _ in members}
    return [nvlink_group(rank) if rank.resources.node in linked_nodes else rank.resources.node for rank in ranks]


def automatic_grid(ranks: Sequence[Rank]) -> tuple[int, int]:
    """Return the squarest grid that keeps each process column of GPUs in one domain, since it gathers every panel."""
    wide = [(p, q) for p, q in grids_for(len(ranks)) if p <= q]
    if ranks[0].gpu is None:
        return wide[0]
    places = _domains(ranks)
    return next((p, q) for p, q in wide if all(len(set(places[at : at + p])) == 1 for at in range(0, p * q, p)))
