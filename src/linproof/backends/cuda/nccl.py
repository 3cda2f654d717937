"""Messages between GPUs over NCCL.

To avoid deadlock, every rank makes its calls in one global order, and no call runs beside the panel's kernel.
"""

import threading
from collections.abc import Sequence
from typing import Any, Self, cast

from linproof.backends.comm.base import HostComm, Message, Transport
from linproof.backends.cuda.cupy_import import load_nccl
from linproof.backends.cuda.device import CudaDevice
from linproof.backends.cuda.gpu import Gpu
from linproof.backends.cuda.libraries import address
from linproof.backends.device import Array

nccl = load_nccl()
_ABORT_SECONDS = 10


class NcclDeviceComm:
    route: Transport = "nccl"

    def __init__(self, comm: HostComm, gpu: Gpu) -> None:
        self._gpu, self._rank, self._size = cast(CudaDevice, gpu), comm.rank, comm.size
        self._comm: Any = None
        self._identity = comm.bcast(_new_identity() if comm.rank == 0 else None)

    def connect(self) -> Self:
        """Start NCCL. This makes no call to MPI, so it can run on a thread that is given a deadline."""
        if isinstance(self._identity, RuntimeError):
            raise self._identity
        self._comm = nccl.NcclCommunicator(self._size, self._identity, self._rank)
        return self

    def bcast(self, vector: Array, root: int) -> None:
        where = address(vector)
        self._comm.broadcast(where, where, len(vector), nccl.NCCL_FLOAT64, root, self._gpu.stream.ptr)

    def allgather(self, parts: Array) -> None:
        own = parts[self._rank]
        self._comm.allGather(address(own), address(parts), len(own), nccl.NCCL_FLOAT64, self._gpu.stream.ptr)

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        stream = self._gpu.stream.ptr
        nccl.groupStart()
        for post, messages in ((self._comm.send, sends), (self._comm.recv, receives)):
            for peer, vector in messages:
                if len(vector):
                    post(address(vector), len(vector), nccl.NCCL_FLOAT64, peer, stream)
        nccl.groupEnd()

    def abort(self) -> None:
        """End any kernel that still waits. That can hang too, so it is left behind after some seconds."""
        if self._comm:
            thread = threading.Thread(target=self._comm.abort, daemon=True)
            thread.start()
            thread.join(_ABORT_SECONDS)

    def close(self) -> None:
        self._comm.destroy()


def _new_identity() -> object:
    """Return NCCL's unique id, or the error, which all ranks must hear of."""
    try:
        return nccl.get_unique_id()
    except RuntimeError as error:
        return RuntimeError(str(error))
