"""The shape of the process grid."""

import math
from collections.abc import Hashable, Sequence

from linproof.hpl.plan.record import Rank
from linproof.hpl.problem import Problem


def grids_for(ranks: int) -> list[tuple[int, int]]:
    """Return every P x Q grid of this many ranks: the squarest first, and wide before tall."""
    wide = [(p, ranks // p) for p in range(math.isqrt(ranks), 0, -1) if ranks % p == 0]
    return list(dict.fromkeys(grid for p, q in wide for grid in ((p, q), (q, p))))


def nvlink_group(rank: Rank) -> Hashable:
    """Return a key that is equal for GPUs that NVLink joins. A node's GPUs with unknown links form one group."""
    gpu = rank.gpu
    return (gpu and gpu.nvlink_fabric) or (rank.resources.node, gpu and gpu.nvlink_domain)


def grid_lines(ranks: Sequence[Rank], shape: Problem) -> tuple[list[list[Rank]], list[list[Rank]]]:
    """Return the ranks of each process row, and those of each process column."""
    rows, columns = ([list[Rank]() for _ in range(count)] for count in (shape.p, shape.q))
    for number, rank in enumerate(ranks):
        row, column = shape.position(number)
        rows[row].append(rank)
        columns[column].append(rank)
    return rows, columns
