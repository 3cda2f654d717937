"""linproof against cuSOLVER's Xgetrf on one GPU, back to back: python benchmarks/gpu.py [N ...]

linproof's time is its whole solve, and cuSOLVER's the factorization alone. Both are given HPL's flop count,
netlib's matrix and a warm-up. Each runs in a process of its own, so that it has all of the GPU's memory.
"""

import argparse
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import linproof
from linproof.backends.comm.base import ONE_BY_ONE
from linproof.hardware.live import read_machine
from linproof.hardware.nvidia import nvml
from linproof.hardware.nvidia.visibility import visible_gpus
from linproof.hpl.problem import Problem

WARM_UP_ORDER = 16384
HELD_ORDER, HELD_SECONDS = 32768, 1.5
HYBRID_ORDER = 114_688
EMULATED = {"size": 90_112, "nb": 4096, "math": "emulated"}


def cusolver_gflops(n: int) -> float:
    import numpy as np

    from linproof.backends.cuda.device import CudaDevice
    from linproof.hpl.solver.system import System

    device = CudaDevice()
    system = System(Problem(n, 1), device, ONE_BY_ONE)
    # The transpose, with the contiguous columns that cuSOLVER wants.
    matrix, pivots = system.a[:, :n].T, device.allocate(n).view(np.int64)
    for order in (min(n, WARM_UP_ORDER), n):
        device.kernels.cusolver.reserve(order, order)
        system.generate()
        device.synchronize()
        start = time.perf_counter()
        device.kernels.cusolver.getrf(matrix[:order, :order], pivots)
        device.synchronize()
        seconds = time.perf_counter() - start
    assert device.download(pivots)[-1] == n, "the factorization did not finish"
    return system.problem.flops / seconds / 1e9


def dgemm_gflops(n: int, nb: int) -> float:
    """Time the first step's update, up to HELD_ORDER rows and columns, once the card is at its power limit."""
    from linproof.backends.cuda.device import CudaDevice
    from linproof.hpl.solver.panel import Panel
    from linproof.hpl.solver.system import System

    system = System(Problem(min(n, HELD_ORDER + nb), nb), CudaDevice(), ONE_BY_ONE)
    system.generate()
    rest, kernels = slice(nb, system.problem.n), system.kernels
    l21, u12, a22 = Panel(system, 0).below, system.a[:nb, rest], system.a[rest, rest]
    kernels.copy(l21, system.a[rest, :nb])
    # Waiting after each small product would leave the card idle.
    batch = max(HELD_ORDER**2 // a22.size, 1)
    for _ in ("warming up", "timed"):
        start, products = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < HELD_SECONDS:
            for _ in range(batch):
                kernels.gemm(a22, l21, u12)
            system.device.synchronize()
            products += batch
    return 2 * a22.size * nb * products / seconds / 1e9


def in_own_process(measure, *arguments) -> float:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


def compare_modes() -> None:
    """Run each mode once, and plain FP64 for comparison."""
    cases = [{"size": "max"}, {"size": HYBRID_ORDER, "hybrid": True}]
    cases += (EMULATED | {"moduli": moduli} for moduli in range(12, 16))
    print("| Options | N | NB | TFLOP/s | Residual | GFLOP/s per watt |\n|---|---|---|---|---|---|")
    for options in cases:
        [result] = linproof.run(**options, here=True)
        print(
            f"| {options} | {result.n:,} | {result.nb} | {result.gflops / 1e3:.1f} | {result.residual:.4f} "
            f"| {result.gflops_per_watt:.1f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", default=["4096", "8192", "16384", "32768", "92160"], metavar="N|max")
    parser.add_argument("--repeats", type=int, default=3, help="alternating runs, of which the median counts")
    parser.add_argument("--modes", action="store_true", help="compare emulated and hybrid runs with FP64 instead")
    parser.add_argument("--math", choices=("fp64", "emulated"), default="fp64", help="linproof's arithmetic")
    arguments = parser.parse_args()

    gpu = visible_gpus(read_machine(), os.environ.get("CUDA_VISIBLE_DEVICES"))[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu.key
    if arguments.modes:
        compare_modes()
        return
    print("| N | NB | linproof, TFLOP/s | cuSOLVER | Ratio | DGEMM | Residual | GFLOP/s per watt | Matrix, of memory |")
    print("|---|---|---|---|---|---|---|---|---|")
    for size in arguments.sizes:
        results, peers = [], []
        for _ in range(arguments.repeats):
            results += linproof.run(size=size, math=arguments.math, here=True)
            peers.append(in_own_process(cusolver_gflops, results[-1].n))
        assert all(result.passed for result in results)
        ours = sorted(results, key=lambda result: result.gflops)[(len(results) - 1) // 2]
        peer = statistics.median_low(peers)
        efficiency = f"{ours.gflops_per_watt:.1f}" if ours.gflops_per_watt else "-"
        print(
            f"| {ours.n:,} | {ours.nb} | {ours.gflops / 1e3:.1f} | {peer / 1e3:.1f} | {ours.gflops / peer:.2f} "
            f"| {in_own_process(dgemm_gflops, ours.n, ours.nb) / 1e3:.1f} "
            f"| {ours.residual:.4f} | {efficiency} | {8 * ours.n**2 / gpu.memory_bytes:.1%} |",
            flush=True,
        )
    print(f"\n{gpu.name}, driver {nvml.read_driver().version}; {ours.numerics.partition('; ')[2]}")


if __name__ == "__main__":
    main()
