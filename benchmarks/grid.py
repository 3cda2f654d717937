"""Grids on shares of one GPU, beside one rank on all of it: python benchmarks/grid.py

Under MPS each rank has its own multiprocessors, so a rank that waits leaves them idle, and the schedule's losses show.
It says nothing of NVLink, a network or NCCL.
"""

import os
import tempfile
from pathlib import Path
from statistics import median

from mps import mps_daemon

import linproof
from linproof.hardware.live import read_machine
from linproof.hardware.nvidia.visibility import visible_gpus
from linproof.hpl.dat.layout import format_dat
from linproof.hpl.dat.record import Dat

RUNS = 3
# N, NB, and the grids. Those with the same number of ranks share one job.
CASES = ((65536, 1024, [[(2, 2)], [(2, 4), (8, 1)]]), (32768, 512, [[(2, 2)], [(2, 4)]]))


def measure(n, nb, grids, **options):
    """Return for each grid its median rate, the model's rate, and the digest of its solution."""
    options |= {"ranks_per_gpu": grids[0][0] * grids[0][1], "here": True}
    with tempfile.TemporaryDirectory() as folder:
        dat = Path(folder, "HPL.dat")
        dat.write_text(format_dat(Dat((n,) * RUNS, (nb,), tuple(grids), pmap="column")))
        forecasts, results = linproof.plan(dat, **options).tests, linproof.run(dat, **options)
    figures = {}
    for forecast in forecasts:
        runs = [each for each in results if (each.p, each.q) == (forecast.p, forecast.q)]
        [digest] = {each.digest for each in runs}
        assert [each.passed for each in runs] == [True] * RUNS
        assert set(runs[0].pivot_routes) <= {"host" if options.get("pivots") == "host" else "peer"}
        figures[forecast.p, forecast.q] = median(each.gflops for each in runs), forecast.gflops, digest
    return figures


def main():
    print("| N, NB | One rank | Grid | Share | Model | With the relay | Model |\n" + "|---" * 7 + "|")
    for n, nb, jobs in CASES:
        one, one_modelled, _ = measure(n, nb, [(1, 1)])[1, 1]
        with mps_daemon():
            for grids in jobs:
                direct, relayed = (measure(n, nb, grids, pivots=pivots) for pivots in ("auto", "host"))
                for p, q in grids:
                    assert direct[p, q][2] == relayed[p, q][2]
                    shares = (
                        f"{each[p, q][0] / one:.3f} | {each[p, q][1] / one_modelled:.3f}" for each in (direct, relayed)
                    )
                    print(f"| {n:,}, {nb} | {one / 1e3:.1f} TFLOP/s | {p}x{q} | {' | '.join(shares)} |", flush=True)


os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus(read_machine(), os.environ.get("CUDA_VISIBLE_DEVICES"))[0].key
main()
