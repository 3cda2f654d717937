"""HPL-MxP on one GPU, beside the FP16 update that the GPU holds: python benchmarks/mixed.py

Then a 2x2 grid on shares of the GPU, under MPS, beside one rank at the same N and NB.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import median_low

from gpu import HELD_ORDER, HELD_SECONDS, in_own_process
from mps import mps_daemon

import linproof
from linproof.hardware.live import read_machine
from linproof.hardware.nvidia.visibility import visible_gpus
from linproof.hpl.dat.layout import format_dat
from linproof.hpl.dat.record import Dat

DEPTH = 4096


def update_gflops() -> float:
    """Time FP16 into FP32 on uniform random data, once the card is at its power limit."""
    import numpy as np

    from linproof.backends.cuda.cupy_import import cupy
    from linproof.backends.cuda.device import CudaDevice

    device, chance = CudaDevice(), np.random.default_rng(0)
    a, b = (cupy.asarray((chance.random((HELD_ORDER, DEPTH), "f4") - 0.5).astype("f2")) for _ in range(2))
    c = cupy.zeros((HELD_ORDER, HELD_ORDER), "f4")
    cupy.cuda.Device().synchronize()
    for _ in ("warming up", "timed"):
        start, products = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < HELD_SECONDS:
            for _ in range(4):
                device.kernels.mixed.gemm(c, a, b.T, 1.0, 1.0)
            device.synchronize()
            products += 4
    return 2 * c.size * DEPTH * products / seconds / 1e9


def median_run(runs, grid=(1, 1), **options):
    """Run the planner's choice several times in one job, and return the result with the median rate."""
    options |= {"math": "mixed", "grid": grid, "ranks_per_gpu": grid[0] * grid[1], "here": True}
    [test] = linproof.plan(**options).tests
    with tempfile.TemporaryDirectory() as folder:
        dat = Path(folder, "HPL.dat")
        dat.write_text(format_dat(Dat((test.n,) * runs, (test.nb,), (grid,), pmap="column")))
        results = linproof.run(dat, **{name: value for name, value in options.items() if name != "size"})
    assert [each.passed for each in results] == [True] * runs
    assert len({each.digest for each in results}) == 1
    middle = median_low(each.gflops for each in results)
    return next(each for each in results if each.gflops == middle)


def show(name, result, peer):
    print(
        f"| {name} | {result.n:,} | {result.nb} | {result.gflops / 1e3:.0f} | {result.lu_gflops / 1e3:.0f} "
        f"| {result.iterations} | {result.residual:.2g} | {result.gflops / peer:.3f} "
        f"| {result.gflops_per_watt or 0:.0f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each case, of which the median counts")
    runs = parser.parse_args().repeats
    gpu = visible_gpus(read_machine(), os.environ.get("CUDA_VISIBLE_DEVICES"))[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu.key

    largest, held = median_run(runs, size="max"), in_own_process(update_gflops)
    print(f"{gpu.name} holds {held / 1e3:.0f} TFLOP/s in the FP16 update, at k = {DEPTH}.")
    print("| Run | N | NB | Whole solve | LU | Steps | Residual | Ratio | GFLOP/s per watt |\n" + "|---" * 9 + "|")
    show("`--size max`", largest, held)
    with mps_daemon():
        grid = median_run(runs, (2, 2), size="max", nb=largest.nb)
    one = median_run(runs, size=grid.n, nb=grid.nb)
    show("One rank", one, held)
    show("2x2 on shares, over one rank", grid, one.gflops)


if __name__ == "__main__":
    main()
