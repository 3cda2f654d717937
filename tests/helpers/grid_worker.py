"""One rank of the property tests over real MPI: `python -m mpi4py grid_worker.py DEVICE TRANSPORT GRID...`.

A grid is written like `2x2`, or `2x2 hybrid`.
"""

import hashlib
import sys

from lapack_oracle import assert_agrees_with_lapack, problems

from linproof.backends.backend import open_grid
from linproof.backends.comm import mpi
from linproof.backends.comm.base import Routing
from linproof.backends.comm.mpi import MpiHostComm
from linproof.backends.cpu.device import CpuBackend
from linproof.backends.cuda.backend import CudaBackend, allow_shared_gpus
from linproof.hardware.nvidia import nvml
from linproof.hpl.solver.system import System


class StagingCpuBackend(CpuBackend):
    """Uses the GPUs' staged communicator, with slots so small that most messages take several rounds."""

    def device_comm(self, comm, is_row, closing):
        mpi.SLOT_WORDS = 1000
        slots = [self.device.allocate(mpi.SLOT_WORDS) for _ in range(mpi.slots_needed(comm.size))]
        return mpi.StagedDeviceComm(comm, self.device, slots)


def main(device, transport, *grids):
    world = MpiHostComm()
    if device == "gpu":
        allow_shared_gpus(world.rank, on_one_node=True)
        backend = CudaBackend(nvml.read_driver().gpus[0].uuid, transport)
    else:
        backend = (StagingCpuBackend if transport == "staged" else CpuBackend)()

    for shape, _, mode in (grid.partition(" ") for grid in grids):
        cases = problems(*map(int, shape.split("x")), count=4 if device == "gpu" else 8, most_blocks=12, mode=mode)
        with open_grid(world, (cases[0].p, cases[0].q), cases[0].position(world.rank), backend, Routing()) as grid:
            for problem in cases if grid else ():
                x = assert_agrees_with_lapack(System(problem, backend.device, grid))
                if world.rank == 0:
                    print("agrees:", problem.shape, hashlib.sha256(x.tobytes()).hexdigest(), flush=True)
            world.idle_barrier()


main(*sys.argv[1:])
