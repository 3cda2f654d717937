"""Where a solve's time goes on one GPU: python benchmarks/gpu_profile.py N NB [MODULI]

Each step waits for the GPU and is timed alone, so nothing overlaps, and the sum exceeds the time of a real run.
"""

import sys
import time
from collections import Counter

from linproof.backends.comm.base import ONE_BY_ONE
from linproof.backends.cuda.device import CudaDevice
from linproof.hpl.problem import Problem, SolverOptions
from linproof.hpl.solver.linpack import solve, warm_up
from linproof.hpl.solver.system import System

PARTS = {
    "update": ("subtract_product", "multiply"),
    "rebuilding": ("subtract_rebuilt",),
    "residues": ("exponents", "residues"),
    "panel": ("factor",),
    "triangular solve": ("solve_lower",),
    "row moves and copies": ("trace_swaps", "gather_rows", "scatter_rows", "copy"),
    "back substitution": ("multiply_vector", "solve_upper"),
}

n, nb, moduli = (*map(int, sys.argv[1:]), 0)[:3]
device, seconds, running = CudaDevice(), Counter(), []
system = System(
    Problem(n, nb, options=SolverOptions(math="emulated", moduli=moduli) if moduli else SolverOptions()),
    device,
    ONE_BY_ONE,
)
warm_up(system)
system.generate()


def timed(part, step):
    def run(*arguments, **options):
        """A step within another counts for the outer one."""
        if running:
            return step(*arguments, **options)
        running.append(time.perf_counter())
        step(*arguments, **options)
        device.synchronize()
        seconds[part] += time.perf_counter() - running.pop()
        return None

    return run


for kind in (type(device.kernels), type(device.kernels.integers)):
    for part, names in PARTS.items():
        for name in (name for name in names if hasattr(kind, name)):
            setattr(kind, name, timed(part, getattr(kind, name)))
whole = solve(system).seconds
print(f"N = {n:,}, NB = {nb}, {moduli} moduli: {whole:.3f} s")
print(*(f"{part}: {spent / whole:.1%}" for part, spent in seconds.most_common()), sep="\n")
