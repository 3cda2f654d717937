"""Where a solve's time goes on one GPU: python benchmarks/gpu_profile.py N NB [fp64|emulated|mixed]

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
    "update": ("gemm", "multiply"),
    "rebuilding": ("subtract_rebuilt",),
    "residues": ("exponents", "residues"),
    "panel": ("getrf",),
    "triangular solve": ("trsm",),
    "row moves and copies": ("trace_swaps", "gather_rows", "scatter_rows", "copy"),
    "back substitution": ("gemv", "trsv"),
}
MIXED_PARTS = {
    "update, and the product for L21": ("gemm",),
    "inverting the diagonal blocks": ("invert",),
    "rounding to FP16": ("round",),
    "refinement: the factors": ("gemv",),
    "refinement: generating A": ("multiply_generated",),
}

n, nb = map(int, sys.argv[1:3])
options = SolverOptions.parse(math=sys.argv[3]) if sys.argv[3:] else SolverOptions()
device, seconds, running = CudaDevice(), Counter(), []
system = System(Problem(n, nb, options=options, half_operands=True), device, ONE_BY_ONE)
warm_up(system)
system.generate()


def timed(part, step):
    def run(*arguments, **keywords):
        """Time the step, unless it runs inside another: then it counts for the outer one."""
        if running:
            return step(*arguments, **keywords)
        running.append(time.perf_counter())
        step(*arguments, **keywords)
        device.synchronize()
        seconds[part] += time.perf_counter() - running.pop()
        return None

    return run


owners = [device.kernels.mixed] if options.is_mixed else [device.kernels, device.kernels.integers]
for part, names in (MIXED_PARTS if options.is_mixed else PARTS).items():
    for name in names:
        kind = next(type(owner) for owner in owners if hasattr(owner, name))
        setattr(kind, name, timed(part, getattr(kind, name)))
whole = solve(system).seconds
print(f"N = {n:,}, NB = {nb}, {options.math}: {whole:.3f} s")
print(*(f"{part}: {spent / whole:.1%}" for part, spent in seconds.most_common()), sep="\n")
