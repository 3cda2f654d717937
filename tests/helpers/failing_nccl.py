"""One rank of a grid whose NCCL fails: `python -m mpi4py failing_nccl.py gpu|host-gpu FAULT ROUTE...`.

On a GPU it is the real NCCL. It "refuses" two ranks of one GPU, and "hangs" in a broadcast that has no sender.
"""

import os
import sys
import threading
from types import SimpleNamespace

from host_gpu import HostGpu
from lapack_oracle import assert_agrees_with_lapack

from linproof import LinproofError
from linproof.backends.backend import open_grid
from linproof.backends.comm.base import NoPeers, Routing
from linproof.backends.comm.mpi import MpiHostComm
from linproof.backends.cuda.backend import CudaBackend, allow_shared_gpus
from linproof.hardware.nvidia import nvml
from linproof.hpl.problem import Problem
from linproof.hpl.solver.system import System

(device, fault, *routes), world = sys.argv[1:], MpiHostComm()


class StandIn(NoPeers):
    """It delivers nothing."""

    def __init__(self, comm, gpu):
        self.abort = lambda: None

    def connect(self):
        if world.rank and fault == "refuses":
            raise RuntimeError("NCCL_ERROR_INVALID_USAGE")
        if fault in ("refuses", "hangs"):
            threading.Event().wait()
        return self


if device == "gpu":
    if fault == "hangs":
        allow_shared_gpus(world.rank, on_one_node=True)
    backend = CudaBackend(nvml.read_driver().gpus[0].uuid, with_nccl=True, share=(world.rank, world.size))
    from linproof.backends.cuda.nccl import NcclDeviceComm

    bcast = NcclDeviceComm.bcast
    NcclDeviceComm.exchange = lambda self, sends, receives: bcast(self, receives[0][1], 1 - world.rank)
else:
    sys.modules["linproof.backends.cuda.nccl"] = SimpleNamespace(NcclDeviceComm=StandIn)
    backend = CudaBackend.__new__(CudaBackend)
    backend.device, backend._uuid = HostGpu(os.environ["KERNEL_FOLDER"]), str(world.rank)

routing = Routing(tuple(routes), deadline=8 if device == "gpu" else 1)
try:
    with open_grid(world, (1, 2), (0, world.rank), backend, routing) as grid:
        assert_agrees_with_lapack(System(Problem(100, 16, 1, 2), backend.device, grid))
    route, finding = grid.row_comm.route, grid.finding
except LinproofError as error:
    route, [finding] = None, error.findings
if world.rank == 0:
    print(route, finding.id, finding.severity, finding.evidence, flush=True)
