"""Solves that go wrong on purpose: `python corruption.py cpu|gpu` prints the verdict on each."""

import sys

import numpy as np

from linproof.backends.comm.base import ONE_BY_ONE
from linproof.hpl.problem import Problem
from linproof.hpl.solver.linpack import solve, verify
from linproof.hpl.solver.system import System

if sys.argv[1] == "gpu":
    from linproof.backends.cuda.device import CudaDevice

    device = CudaDevice()
else:
    from linproof.backends.cpu.device import CpuDevice

    device = CpuDevice(1)

for error in (0.0, 1e-6, np.nan, np.inf):
    system = System(Problem(600, 64), device, ONE_BY_ONE)
    system.generate()
    entry = system.a[:, :][411, 97:98]
    device.upload(entry, device.download(entry) + error)
    residual, _ = verify(system, solve(system).x)
    print("PASSED" if residual < 16 else "FAILED")
