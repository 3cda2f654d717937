"""Back substitution."""

from linproof.backends.comm.base import tree_distances
from linproof.backends.device import Array
from linproof.hpl.solver.system import System


def substitute(system: System) -> None:
    """Compute x = U^-1 y, and leave in `system.x` the entries that belong to this rank's columns.

    Communication for each block: a reduction of partial sums in a process row, and a bcast of x in a process column.
    """
    problem, kernels, rows, columns, x = system.problem, system.kernels, system.rows, system.columns, system.x
    # With -1 as the entry for the column of y, one product gives U x - y.
    kernels.fill(x[columns.before(problem.n) :], -1.0)
    terms = len(tree_distances(problem.q)) + 1
    minus_ones, ones = system.memory["signs"][: 2 * terms].reshape(2, terms)
    kernels.fill(minus_ones, -1.0)
    kernels.fill(ones, 1.0)

    for block in reversed(range(problem.blocks)):
        first, stop = problem.span(block)
        owner, unknowns, known = columns.owner(block), columns.local(first, stop), columns.before(stop)
        if rows.owns(block):
            local_rows = rows.local(first, stop)
            sums = system.memory["partial_sums"][: terms * (stop - first)].reshape(terms, stop - first)
            for side in system.a.sides(known, len(x)):
                kernels.gemv(sums[0], system.a[local_rows, side], x[side], add=side.start > known)
            _reduce(system, sums, ones, owner)
            if columns.me == owner:
                kernels.gemv(x[unknowns], sums.T, minus_ones)  # y1 - U12 x2
                kernels.trsv(system.a[local_rows, unknowns], x[unknowns])  # x1 = U11^-1 (y1 - U12 x2)
        if columns.me == owner:
            system.grid.column_comm.bcast(x[unknowns], rows.owner(block))


def _reduce(system: System, sums: Array, ones: Array, root: int) -> None:
    """Pass the process row's `sums[0]` up a binomial tree, so that the rows of the root's `sums` add up to their total.

    The solver adds them, in a fixed order, so that no transport can change the bits.
    """
    q, me, comm, filled = system.problem.q, system.columns.me, system.grid.row_comm, 1
    place = (me - root) % q
    for level, distance in enumerate(tree_distances(q), 1):
        if place & distance:
            system.kernels.gemv(sums[level], sums[:filled].T, ones[:filled])
            comm.exchange([((me - distance) % q, sums[level])], [])
            return
        if place + distance < q:
            comm.exchange([], [((me + distance) % q, sums[level])])
            filled += 1
