"""One rank of the property tests over real MPI: `python -m mpi4py grid_worker.py DEVICE ROUTING GRID...`.

DEVICE is `cpu`, `gpu`, or `host-gpu` for the stand-in. ROUTING is a transport, and may go on with `distributed` and
`host`, for the panel and its pivots. A grid is written like `2x2`, or `2x2 hybrid`.
"""

import hashlib
import os
import sys

from host_gpu import HostGpu
from lapack_oracle import assert_agrees_with_lapack, problems
from msgspec.structs import replace

from linproof.backends.backend import open_grid
from linproof.backends.comm import mpi
from linproof.backends.comm.base import Routing
from linproof.backends.comm.mpi import MpiHostComm
from linproof.backends.cpu.backend import CpuBackend
from linproof.backends.cuda import peer_comm
from linproof.backends.cuda.backend import CudaBackend, allow_shared_gpus
from linproof.hardware.nvidia import nvml
from linproof.hpl.solver.system import System


class HostGpuBackend(CudaBackend):
    def __init__(self, rank):
        self.device, self._uuid = HostGpu(os.environ["KERNEL_FOLDER"], rank), str(rank)
        # Most messages then take several rounds or pieces.
        mpi.SLOT_WORDS, peer_comm._LEAST_PIECE_WORDS = 1000, 300


def backend_for(device, transport, world):
    if device == "gpu":
        allow_shared_gpus(world.rank, on_one_node=True)
        uuid = nvml.read_driver().gpus[0].uuid
        return CudaBackend(uuid, with_nccl=transport == "nccl", share=(world.rank, world.size))
    return HostGpuBackend(world.rank) if device == "host-gpu" else CpuBackend()


def main(device, route, *grids):
    world, transport = MpiHostComm(), route.split()[0]
    backend = backend_for(device, transport, world)
    routing = Routing((transport,), "host" if "host" in route else "auto", "distributed" in route)

    for shape, _, mode in (grid.partition(" ") for grid in grids):
        p, q = map(int, shape.split("x"))
        cases = problems(p, q, count={"cpu": 8, "gpu": 4, "host-gpu": 2}[device], most_blocks=12, mode=mode)
        if device == "host-gpu" and routing.distributed_panel:
            # The kernel is slow on the host, so the large case has just two strips.
            cases = [replace(each, n=170, nb=140, host_blocks=0) if each.n > 200 else each for each in cases]
        with open_grid(world, (p, q), cases[0].position(world.rank), backend, routing) as grid:
            for problem in cases if grid else ():
                assert {grid.row_comm.route, grid.column_comm.route} <= {transport, None}, grid.finding
                assert bool(grid.pivot_comm) == (routing.distributed_panel and p > 1), grid.finding
                system = System(replace(problem, distributed_panel=routing.distributed_panel), backend.device, grid)
                x = assert_agrees_with_lapack(system)
                if world.rank == 0:
                    print("agrees:", problem.shape, hashlib.sha256(x.tobytes()).hexdigest(), flush=True)
            world.idle_barrier()


main(*sys.argv[1:])
