"""A 2x2 grid on one GPU beside one rank on it: python benchmarks/shared_gpu.py [N]

It shows that the distributed solver is right at a real size. It says nothing of the speed of four GPUs.
"""

import os
import sys

import linproof
from linproof.hardware.live import read_machine
from linproof.hardware.nvidia.visibility import visible_gpus

n, machine = int(sys.argv[1]) if sys.argv[1:] else 65536, read_machine()
os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus(machine, os.environ.get("CUDA_VISIBLE_DEVICES"))[0].key
print(f"N = {n:,}, {'with' if machine.mps_running else 'without'} MPS")
for transport in (None, "mpi", "nccl"):
    ranks = 4 if transport else 1
    [result] = linproof.run(size=n, nb=1024, ranks_per_gpu=ranks, transport=transport, here=True)
    print(
        f"{result.p}x{result.q} {transport or ''} {' '.join(result.nccl_routes)}: {result.gflops / 1e3:.1f} TFLOP/s, "
        f"residual {result.residual:.4f}, passed {result.passed}, digest {result.digest[:12]}",
        flush=True,
    )
