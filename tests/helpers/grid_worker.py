"""One rank of the property tests over real MPI: `python -m mpi4py grid_worker.py DEVICE ROUTINGS GRID...`.

DEVICE is `cpu`, `gpu`, or `host-gpu` for the stand-in. ROUTINGS are separated by ", ". Each is a transport, and may go
on with `distributed` and `host`, for the panel and its pivots. A grid is like `2x2`, `2x2 hybrid` or `2x1 panels`.
"""

import hashlib
import os
import sys
from contextlib import nullcontext
from itertools import product
from unittest import mock

from host_gpu import HostGpu
from lapack_oracle import assert_agrees_with_lapack, assert_first_panel_agrees_with_lapack, problems
from msgspec.structs import replace

from linproof.backends.backend import open_grid
from linproof.backends.comm import mpi
from linproof.backends.comm.base import Routing
from linproof.backends.comm.mpi import MpiHostComm
from linproof.backends.cpu.backend import CpuBackend
from linproof.backends.cuda import peer_comm
from linproof.backends.cuda.backend import CudaBackend, allow_shared_gpus
from linproof.hardware.nvidia import nvml
from linproof.hpl.problem import Problem
from linproof.hpl.solver.system import System


class HostGpuBackend(CudaBackend):
    def __init__(self, rank):
        self.device, self._uuid = HostGpu(os.environ["KERNEL_FOLDER"], rank), str(rank)
        # Most messages then take several rounds or pieces.
        mpi.SLOT_WORDS, peer_comm._LEAST_PIECE_WORDS = 1000, 300


def backend_for(device, with_nccl, world):
    if device == "gpu":
        allow_shared_gpus(world.rank, on_one_node=True)
        uuid = nvml.read_driver().gpus[0].uuid
        return CudaBackend(uuid, with_nccl=with_nccl, share=(world.rank, world.size))
    return HostGpuBackend(world.rank) if device == "host-gpu" else CpuBackend()


def cases_for(device, p, q, mode, distributed):
    if mode == "panels":
        # On one multiprocessor, these fill a dense shape of the kernel, and then need rows in memory.
        return [Problem(rows * p, 37, p, q) for rows in (700, 1700)]
    cases = problems(p, q, count={"cpu": 8, "gpu": 4, "host-gpu": 2}[device], most_blocks=12, mode=mode)
    if device == "host-gpu" and distributed:
        # The kernel is slow on the host, so the large case has just two strips.
        return [replace(each, n=150, nb=135, host_blocks=0) if each.n > 200 else each for each in cases]
    return cases


def main(device, routings, *grids):
    world = MpiHostComm()
    backend = backend_for(device, "nccl" in routings, world)
    for route, (shape, _, mode) in product(routings.split(", "), (grid.partition(" ") for grid in grids)):
        (p, q), transport = map(int, shape.split("x")), route.split()[0]
        routing = Routing((transport,), "host" if "host" in route else "auto", "distributed" in route)
        cases = cases_for(device, p, q, mode, routing.distributed_panel)
        check = assert_first_panel_agrees_with_lapack if mode == "panels" else assert_agrees_with_lapack
        few = (
            mock.patch.object(backend.device, "multiprocessors", 1, create=True) if mode == "panels" else nullcontext()
        )
        with few, open_grid(world, (p, q), cases[0].position(world.rank), backend, routing) as grid:
            for problem in cases if grid else ():
                assert {grid.row_comm.route, grid.column_comm.route} <= {transport, None}, grid.finding
                assert bool(grid.pivot_comm) == (routing.distributed_panel and p > 1), grid.finding
                x = check(System(replace(problem, distributed_panel=routing.distributed_panel), backend.device, grid))
                if world.rank == 0:
                    print("agrees:", problem.shape, hashlib.sha256(x.tobytes()).hexdigest(), flush=True)
            world.idle_barrier()


main(*sys.argv[1:])
