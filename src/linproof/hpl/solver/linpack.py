"""The timed solve, its warm-up, and the residual check."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from linproof.backends.device import HostArray
from linproof.hpl.result import EPSILON, Norms
from linproof.hpl.solver.lu import eliminate
from linproof.hpl.solver.substitution import substitute
from linproof.hpl.solver.system import System

# The warm-up runs the last steps up to this order: well under a second on a data-centre GPU.
_WARM_UP_ORDER = 16384


class Refinement(NamedTuple):
    lu_seconds: float
    iterations: int


class Solution(NamedTuple):
    x: HostArray
    seconds: float
    refinement: Refinement | None = None


def solve(
    system: System, on_progress: Callable[[float], None] = lambda done: None, threshold: float = 16.0
) -> Solution:
    """Solve the system. `on_progress` gets the fraction of the work that is done.

    The time is netlib's: from a barrier to the end of back substitution, on the slowest rank.
    """
    problem, comm = system.problem, system.grid.comm
    system.device.synchronize()
    comm.barrier()
    start = time.perf_counter()
    system.tracer.start()
    for panel in eliminate(system, range(problem.blocks)):
        on_progress(1 - (1 - panel.first / problem.n) ** 3)
    with system.tracer.span("substitution", problem.blocks):
        substitute(system)
    system.device.synchronize()
    seconds = time.perf_counter() - start
    return Solution(collect_solution(system), max(comm.allgather(seconds)))


def warm_up(system: System, on_step: Callable[[], None] = lambda: None) -> None:
    """Run the first step and the last steps once, on a matrix that is then discarded.

    CUDA loads a kernel at its first use, and the libraries choose kernels by shape. That must not be timed.
    """
    problem = system.problem
    tail = max(problem.blocks - -(-_WARM_UP_ORDER // problem.nb), 0)
    for blocks in (range(min(tail, 1)), range(tail, problem.blocks)):
        system.generate()
        for _ in eliminate(system, blocks):
            on_step()
    substitute(system)
    system.device.synchronize()


def collect_solution(system: System) -> HostArray:
    """Return all of x on every rank's host, by one allreduce."""
    x = np.zeros(system.problem.n + 1)
    if system.rows.me == 0:
        x[system.global_columns] = system.device.download(system.x)
    system.grid.comm.allreduce(x)
    return x[:-1]


def verify(system: System, x: HostArray) -> tuple[float, Norms]:
    """Return the scaled residual ||Ax - b|| / (eps (||A|| ||x|| + ||b||) N), and its norms. NaNs carry through.

    A is generated again, over its factors. Communication: four allreduces of N words.
    """
    n, kernels, device = system.problem.n, system.kernels, system.device
    height, width = system.a.shape
    a_columns = system.columns.before(n)
    rows, columns = system.global_rows, system.global_columns

    def product(first: int, stop: int, vector: HostArray, *, transposed: bool = False) -> HostArray:
        """Return the global product, to which this rank adds that of its local columns [first, stop)."""
        total = np.zeros(n)
        for side in system.a.sides(first, stop):
            matrix = system.a[:, side].T if transposed else system.a[:, side]
            operand, result = system.vectors(*reversed(matrix.shape))
            device.upload(operand, vector if transposed else vector[side])
            kernels.gemv(result, matrix, operand)
            total[columns[side] if transposed else rows] += device.download(result)
        system.grid.comm.allreduce(total)
        return total

    def largest(vector: HostArray) -> float:
        return float(np.abs(vector).max(initial=0.0))

    system.generate()
    residual = product(0, width, np.append(x, -1.0)[columns])
    for side in system.a.sides(0, width):
        kernels.absolute(system.a[:, side])
    norms = Norms(
        a_inf=largest(product(0, a_columns, np.ones(width))),
        a_1=largest(product(0, a_columns, np.ones(height), transposed=True)),
        x_inf=largest(x),
        x_1=float(np.abs(x).sum()),
        b_inf=largest(product(a_columns, width, np.ones(width))),
        r_inf=largest(residual),
    )
    if n == 0:
        return 0.0, norms
    return norms.r_inf / (EPSILON * (norms.a_inf * norms.x_inf + norms.b_inf) * n), norms
