"""Compare `tune`'s estimates from its shortest windows with whole solves, on CPU ranks of one thread each.

mpiexec -n RANKS python tools/tuning_accuracy.py N NB PxQ
"""

import math
import sys
from statistics import median

from linproof.backends.backend import open_grid
from linproof.backends.comm.base import Routing
from linproof.backends.cpu.device import CpuBackend
from linproof.hpl.problem import Problem
from linproof.hpl.solver.system import System
from linproof.hpl.tune import windows
from linproof.hpl.tune.search import Allowance
from linproof.hpl.tune.trial import Trial
from linproof.launch.world import join_world

PAIRS = 5


def main(n, nb, shape):
    problem = Problem(int(n), int(nb), *map(int, shape.split("x")))
    world, backend = join_world(60, sys.exit), CpuBackend(1)
    with open_grid(world, (problem.p, problem.q), problem.position(world.rank), backend, Routing()) as grid:
        system = System(problem, backend.device, grid)

        def seconds(steps):
            return Trial(system, lambda: math.inf, lambda: None).run(Allowance(math.inf, steps)).seconds

        pairs = [(seconds(windows.lengths(problem)[0]), seconds(0)) for _ in range(PAIRS)]
    estimate, whole = map(median, zip(*pairs, strict=True))
    if world.rank == 0:
        each = ", ".join(f"{one:.2f}/{other:.2f}" for one, other in pairs)
        sys.stdout.write(f"{problem.label}: {estimate:.2f} s for {whole:.2f} s, {estimate / whole - 1:+.1%} ({each})\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
