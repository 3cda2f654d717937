"""The rates that the cost model is fed with, each measured alone: python benchmarks/grid_rates.py

Eight ranks share one GPU under MPS, each on its own multiprocessors, and all of them work at once. No solve is timed.
"""

import os
import subprocess
import sys
import time
from statistics import median

from mps import mps_daemon

from linproof.backends.backend import open_grid
from linproof.backends.comm.base import Routing
from linproof.backends.cuda.backend import CudaBackend
from linproof.hardware.nvidia import nvml
from linproof.hpl.problem import Problem
from linproof.hpl.solver.factor import factor_panel
from linproof.hpl.solver.lu import eliminate
from linproof.hpl.solver.panel import Panel
from linproof.hpl.solver.swaps import row_exchange
from linproof.hpl.solver.system import System
from linproof.launch.mpi_library import embedded_program

RANKS = 8


def report(line):
    if world.rank == 0:
        print(line, flush=True)


def seconds(work, repeats=3):
    """Return the slowest rank's time for one call, as the median of three rounds after a first."""
    rounds = []
    for _ in range(4):
        device.synchronize()
        world.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        device.synchronize()
        rounds.append(max(world.allgather(time.perf_counter() - start)) / repeats)
    return median(rounds[1:])


def systems(p, pivots="auto"):
    """Yield a system for each NB, with 32,768 rows and columns in all."""
    routing, shape = Routing(("peer",), pivots, distributed_panel=True), Problem(0, 1, p, RANKS // p, column_major=True)
    with open_grid(world, (p, shape.q), shape.position(world.rank), backend, routing) as grid:
        for nb in (512, 1024):
            system = System(Problem(32768, nb, p, shape.q, column_major=True, distributed_panel=True), device, grid)
            system.generate()
            yield system


def panel_seconds(system, rows):
    """Time a panel with about this many rows on each rank, in every process column at once."""
    problem = system.problem
    block = max(problem.blocks - rows * problem.p // problem.nb - problem.q, 0) // problem.q * problem.q
    panel = Panel(system, block + system.columns.me)

    def factor():
        with device.on_queue(system.panel_queue):
            factor_panel(system, panel)

    return max(world.allgather(len(panel.local))), seconds(factor)


def report_panels(system, pivots):
    timings = (panel_seconds(system, rows) for rows in (0, 4096, 16384, 32768)[: 2 if system.problem.p > 2 else 4])
    shown = ", ".join(f"{rows} rows {time * 1e3:.2f} ms" for rows, time in dict(timings).items())
    report(f"panel, NB {system.problem.nb}, P {system.problem.p}, pivots {pivots}: {shown}")


def report_parts(system):
    problem, panel, kernels = system.problem, Panel(system, 0), device.kernels
    nb, width = problem.nb, 2048
    kernels.copy(panel.below, system.a[panel.trailing, :nb])
    c, u = system.a[panel.trailing, :width], system.u[:, 0:width]
    kernels.copy(u, system.a[:nb, :width])
    gemm = seconds(lambda: kernels.gemm(c, panel.below, u), 200_000_000_000 * 6 // (2 * c.size * nb))
    report(f"gemm, NB {nb}: {2 * c.size * nb / gemm / 1e12:.2f} TFLOP/s on {device.multiprocessors} multiprocessors")
    kernels.copy(panel.top, system.a[:nb, :nb])
    for columns in (32, width):
        trsm = seconds(lambda columns=columns: kernels.trsm(panel.top, u[:, :columns]))
        report(f"trsm, NB {nb}, {columns} columns: {trsm * 1e6:.0f} us")

    system.generate()
    steps, issuing = 2 * problem.q, []
    device.limit_run_ahead = lambda: None
    for _ in range(4):
        device.synchronize()
        world.barrier()
        start = time.perf_counter()
        *_, panel = eliminate(system, range(steps))
        issuing.append(max(world.allgather(time.perf_counter() - start)) / steps)
    del device.limit_run_ahead
    report(
        f"Python, NB {nb}, {problem.p}x{problem.q}: {median(issuing[1:]) * 1e6:.0f} us to queue one of the first steps"
    )
    swaps = row_exchange(system, panel)
    for columns in (64, width):
        exchange = seconds(lambda columns=columns: swaps.laswp(slice(0, columns)))
        report(f"row exchange with its trsm, NB {nb}, P {problem.p}, {columns} columns: {exchange * 1e6:.0f} us")
    for words in (16, len(panel.message)):
        bcast = seconds(lambda words=words: system.grid.row_comm.bcast(panel.message[:words], 0), 1)
        report(f"broadcast, Q {problem.q}, {8 * words:,} bytes: {bcast * 1e6:.0f} us")


if sys.argv[1:] != ["rank"]:
    with mps_daemon():
        command = [embedded_program("mpiexec.gforker"), "-n", str(RANKS), sys.executable, "-m", "mpi4py", __file__]
        environment = os.environ | {"UCX_TLS": "self,sm", "PYTHONPATH": os.path.dirname(__file__)}
        sys.exit(subprocess.run([*command, "rank"], env=environment).returncode)

from linproof.backends.comm.mpi import MpiHostComm  # noqa: E402 (this starts MPI)

world = MpiHostComm()
backend = CudaBackend(nvml.read_driver().gpus[0].uuid, share=(world.rank, RANKS))
device = backend.device
for p, pivots in ((1, "auto"), (2, "auto"), (4, "auto"), (8, "auto"), (2, "host"), (4, "host"), (8, "host")):
    for system in systems(p, pivots):
        report_panels(system, pivots)
        if pivots == "auto" and p in (1, 2, 8):
            report_parts(system)
