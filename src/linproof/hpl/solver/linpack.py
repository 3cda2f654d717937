"""The timed solve, and the warm-up that keeps first uses out of it."""

import time
from collections.abc import Callable
from typing import NamedTuple

from linproof.backends.device import HostArray
from linproof.hpl.solver.lu import eliminate
from linproof.hpl.solver.substitution import collect_solution, substitute
from linproof.hpl.solver.system import System

# The warm-up runs the last steps up to this order: well under a second on a data-centre GPU.
_WARM_UP_ORDER = 16384


class Solution(NamedTuple):
    x: HostArray
    seconds: float


def solve(system: System, progress: Callable[[float], None] = lambda done: None) -> Solution:
    """Solve the system as it stands. `progress` hears what share of the work is done.

    Timed as netlib times it: from a barrier to the end of back substitution, on the slowest rank.
    """
    problem, team = system.problem, system.grid.team
    system.device.synchronize()
    team.barrier()
    start = time.perf_counter()
    for panel in eliminate(system, range(problem.blocks)):
        progress(1 - (1 - panel.first / problem.n) ** 3)
    substitute(system)
    system.device.synchronize()
    seconds = time.perf_counter() - start
    return Solution(collect_solution(system), max(team.allgather(seconds)))


def warm_up(system: System, stepped: Callable[[], None] = lambda: None) -> None:
    """CUDA loads a kernel at its first use, and the libraries pick kernels by shape.

    So run the tallest steps and the shortest ones, on a matrix that is then thrown away.
    """
    problem = system.problem
    tail = max(problem.blocks - -(-_WARM_UP_ORDER // problem.nb), 0)
    for blocks in (range(min(tail, 1)), range(tail, problem.blocks)):
        system.generate()
        for _ in eliminate(system, blocks):
            stepped()
    substitute(system)
    system.device.synchronize()
