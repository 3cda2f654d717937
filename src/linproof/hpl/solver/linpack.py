"""The timed solve, its warm-up, and the residual check."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from linproof.backends.device import HostArray
from linproof.hpl.result import USUAL_THRESHOLD, Norms
from linproof.hpl.solver.check import measure_norms, scaled_residual
from linproof.hpl.solver.lu import eliminate
from linproof.hpl.solver.refinement import Operators, refine
from linproof.hpl.solver.substitution import substitute
from linproof.hpl.solver.system import System

# The warm-up runs the last steps up to this order: well under a second on a data-centre GPU.
_WARM_UP_ORDER = 16384
_USUAL_ITERATIONS = 3


class Refinement(NamedTuple):
    lu_seconds: float
    iterations: int


class Solution(NamedTuple):
    x: HostArray
    seconds: float
    refinement: Refinement | None = None


def solve(
    system: System, on_progress: Callable[[float], None] = lambda done: None, threshold: float = USUAL_THRESHOLD
) -> Solution:
    """Solve the system. `on_progress` gets the fraction of the work that is done.

    The time is netlib's: from a barrier until x is known, on the slowest rank. A mixed solve is refined until it passes
    the usual check, or that of a lower `threshold`.
    """
    problem, comm, iterations = system.problem, system.grid.comm, 0
    system.device.synchronize()
    comm.barrier()
    start = time.perf_counter()

    def elapsed() -> float:
        system.device.synchronize()
        return time.perf_counter() - start

    system.tracer.start()
    for panel in eliminate(system, range(problem.blocks)):
        on_progress(1 - (1 - panel.first / problem.n) ** 3)
    lu_seconds = elapsed() if system.mixed else 0.0
    with system.tracer.span("substitution", problem.blocks):
        if system.mixed:
            target = threshold if 0 < threshold < USUAL_THRESHOLD else USUAL_THRESHOLD
            iterations = refine(system, target, lambda: on_progress(1.0))
        else:
            substitute(system)
    seconds, lu_seconds = map(max, zip(*comm.allgather((elapsed(), lu_seconds)), strict=True))
    return Solution(collect_solution(system), seconds, Refinement(lu_seconds, iterations) if system.mixed else None)


def rehearse_finish(system: System) -> None:
    """Do the work that usually follows the LU. The matrix need not be factored, and the answer is of no use."""
    if not system.mixed:
        substitute(system)
        return
    operators = Operators(system)
    for _ in range(_USUAL_ITERATIONS):
        operators.precondition(operators.b)
    for _ in range(_USUAL_ITERATIONS + 1):
        operators.multiply(operators.b)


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
    rehearse_finish(system)
    system.device.synchronize()


def collect_solution(system: System) -> HostArray:
    """Return all of x on every rank's host, by one allreduce."""
    x = np.zeros(system.problem.n + 1)
    if system.rows.me == 0:
        x[system.global_columns] = system.device.download(system.x)
    system.grid.comm.allreduce(x)
    return x[:-1]


def verify(system: System, x: HostArray) -> tuple[float, Norms]:
    """Return the scaled residual, and its norms."""
    norms = measure_norms(system, x)
    return scaled_residual(system.problem.n, norms.r_inf, norms.a_inf, norms.x_inf, norms.b_inf), norms
