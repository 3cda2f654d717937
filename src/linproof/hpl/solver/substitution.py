"""Forward and back substitution, and sums along process rows. The results are in `system.x`, by this rank's columns.

Communication for each block: a reduction of partial sums in a process row, and a bcast of x in a process column.
"""

from functools import partial

from linproof.backends.comm.base import tree_distances
from linproof.backends.device import Array, Kernels
from linproof.hpl.solver.system import System
from linproof.hpl.solver.workspace import BACKGROUND


def substitute(system: System, *, forward: bool = False) -> None:
    """Compute x = U^-1 y, where y is the matrix's last column. In a mixed solve y is x, and `forward` takes L for U."""
    problem, device, rows, columns, x = system.problem, system.device, system.rows, system.columns, system.x
    # With -1 as the entry for the column of y, one product gives U x - y.
    system.kernels.fill(x[columns.before(problem.n) :], -1.0)
    reduction, direction = _Reduction(system), 1 if forward else -1

    def add_terms(block: int, ends: tuple[int, int], kernels: Kernels, *, add: bool) -> None:
        """Multiply a block row by x, in the local columns between these two ends."""
        gemv, own = kernels.mixed.gemv if system.mixed else kernels.gemv, rows.local(*problem.span(block))
        for side in system.a.sides(*sorted(ends)):
            gemv(reduction.sums(block)[0], system.a[own, side], x[side], add=add or side.start > min(ends))

    begun, done = None, (origin := 0 if forward else len(x))
    for block in range(problem.blocks)[::direction]:
        unknowns = columns.local(*problem.span(block))
        near, far = (unknowns.start, unknowns.stop)[::direction]
        if rows.owns(block):
            if begun is not None:
                device.join(begun)
            add_terms(block, (done, near), system.kernels, add=begun is not None)
            reduction.subtract(block, add=bool(system.mixed))  # y1 - U12 x2
            if columns.owns(block) and not forward:
                _solve_diagonal(system, block, reduction.sums(block)[0])  # x1 = U11^-1 (y1 - U12 x2)
        if columns.owns(block):
            system.grid.column_comm.bcast(x[unknowns], rows.owner(block))
        # A process row begins its next block with the part of x that is known, while the other rows take their turns.
        if problem.p > 1 and rows.owns(block) and 0 <= (following := block + direction * problem.p) < problem.blocks:
            begun, done = device.fork(partial(add_terms, following, (origin, far), add=False), BACKGROUND), far


def _solve_diagonal(system: System, block: int, scratch: Array) -> None:
    span, kernels = system.problem.span(block), system.kernels
    diagonal, x = system.a[system.rows.local(*span), system.columns.local(*span)], system.x[system.columns.local(*span)]
    if system.mixed:
        kernels.copy(scratch[None], x[None])
        kernels.mixed.gemv(x, diagonal, scratch)
    else:
        kernels.trsv(diagonal, x)


def add_up_rows(system: System, terms: Array) -> None:
    """Set x to the sum of `terms` along each process row. `terms` has an entry for each local row."""
    reduction = _Reduction(system)
    for block in range(system.problem.blocks):
        span = system.problem.span(block)
        if system.rows.owns(block):
            system.kernels.copy(reduction.sums(block)[:1], terms[None, system.rows.local(*span)])
            reduction.assign(block)
        if system.columns.owns(block):
            system.grid.column_comm.bcast(system.x[system.columns.local(*span)], system.rows.owner(block))


class _Reduction:
    """Adds up a process row's `sums(block)[0]`, into x on the rank that has the diagonal block.

    The solver adds them, in a fixed order, so that no transport can change the bits.
    """

    def __init__(self, system: System) -> None:
        self._system, self._terms = system, len(tree_distances(system.problem.q)) + 1
        self._minus_ones, self._ones = system.memory["signs"][: 2 * self._terms].reshape(2, self._terms)
        system.kernels.fill(self._minus_ones, -1.0)
        system.kernels.fill(self._ones, 1.0)

    def sums(self, block: int) -> Array:
        first, stop = self._system.problem.span(block)
        return self._system.memory["partial_sums"][: self._terms * (stop - first)].reshape(self._terms, stop - first)

    def assign(self, block: int) -> None:
        self._reduce(block, self._ones, add=False)

    def subtract(self, block: int, *, add: bool) -> None:
        """Subtract the total from x if `add` is set, and otherwise from 0."""
        self._reduce(block, self._minus_ones, add=add)

    def _reduce(self, block: int, signs: Array, *, add: bool) -> None:
        """Pass the sums up a binomial tree."""
        system, sums, filled = self._system, self.sums(block), 1
        q, me, comm = system.problem.q, system.columns.me, system.grid.row_comm
        place = (me - system.columns.owner(block)) % q
        for level, distance in enumerate(tree_distances(q), 1):
            if place & distance:
                system.kernels.gemv(sums[level], sums[:filled].T, self._ones[:filled])
                comm.exchange([((me - distance) % q, sums[level])], [])
                return
            if place + distance < q:
                comm.exchange([], [((me + distance) % q, sums[level])])
                filled += 1
        system.kernels.gemv(system.x[system.columns.local(*system.problem.span(block))], sums.T, signs, add=add)
