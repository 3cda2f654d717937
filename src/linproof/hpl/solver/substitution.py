"""Back substitution: x = U^-1 y, from the last block row to the first."""

import numpy as np

from linproof.backends.device import HostArray
from linproof.hpl.solver.system import System


def substitute(system: System) -> None:
    """Leave in `system.x` the entries of x that go with this rank's columns."""
    problem, kernels, rows, columns, x = system.problem, system.kernels, system.rows, system.columns, system.x
    # With -1 against the column of y, one product gives U x - y.
    kernels.fill(x[columns.before(problem.n) :], -1.0)
    scratch = system.memory["partial_sums"]
    minus_ones, inbox = scratch[: problem.q], scratch[problem.q :]
    kernels.fill(minus_ones, -1.0)

    for block in reversed(range(problem.blocks)):
        first, stop = problem.span(block)
        owner, unknowns, known = columns.owner(block), columns.local(first, stop), columns.before(stop)
        if rows.owns(block):
            mine = rows.local(first, stop)
            sums = inbox[: problem.q * (stop - first)].reshape(problem.q, stop - first)
            for side in system.a.sides(known, len(x)):
                kernels.multiply_vector(sums[columns.me], system.a[mine, side], x[side], add=side.start > known)
            if columns.me == owner:
                # Gathered and added here, in one order, so that no transport can change the bits.
                system.grid.row.exchange([], [(q, sums[q]) for q in range(problem.q) if q != owner])
                kernels.multiply_vector(x[unknowns], sums.T, minus_ones)  # y1 - U12 x2
                kernels.solve_upper(system.a[mine, unknowns], x[unknowns])  # x1 = U11^-1 (y1 - U12 x2)
            else:
                system.grid.row.exchange([(owner, sums[columns.me])], [])
        if columns.me == owner:
            system.grid.column.broadcast(x[unknowns], rows.owner(block))


def collect_solution(system: System) -> HostArray:
    """All of x, on every rank's host."""
    x = np.zeros(system.problem.n + 1)
    if system.rows.me == 0:
        x[system.global_columns] = system.device.download(system.x)
    system.grid.team.allreduce(x)
    return x[:-1]
