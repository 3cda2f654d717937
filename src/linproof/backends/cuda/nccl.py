"""Messages between GPUs over NCCL.

To avoid deadlock, rows and columns share the foreground stream and one thread. So every rank makes its calls in one
global order, and no call runs beside the panel's getrf.
"""

from collections.abc import Sequence

from linproof.backends.comm.base import HostComm, Message
from linproof.backends.cuda.cupy_import import load_nccl
from linproof.backends.cuda.device import CudaDevice
from linproof.backends.cuda.libraries import address
from linproof.backends.device import Array

nccl = load_nccl()


class NcclDeviceComm:
    def __init__(self, comm: HostComm, device: CudaDevice) -> None:
        self._stream = device.stream.ptr
        identity = comm.bcast(nccl.get_unique_id() if comm.rank == 0 else None)
        self._comm = nccl.NcclCommunicator(comm.size, identity, comm.rank)
        self._connect(comm, device)

    def _connect(self, comm: HostComm, device: CudaDevice) -> None:
        """Send a message to each peer now. NCCL connects peers at their first message, which must not be timed."""
        words = 1 << 20
        outgoing, incoming = device.allocate(2 * words).reshape(2, words)
        device.kernels.fill(outgoing, 0.0)
        for distance in range(1, comm.size):
            to, sender = (comm.rank + distance) % comm.size, (comm.rank - distance) % comm.size
            self.exchange([(to, outgoing)], [(sender, incoming)])
        self.bcast(outgoing, 0)
        device.synchronize()

    def bcast(self, vector: Array, root: int) -> None:
        where = address(vector)
        self._comm.broadcast(where, where, len(vector), nccl.NCCL_FLOAT64, root, self._stream)

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        nccl.groupStart()
        for post, messages in ((self._comm.send, sends), (self._comm.recv, receives)):
            for peer, vector in messages:
                if len(vector):
                    post(address(vector), len(vector), nccl.NCCL_FLOAT64, peer, self._stream)
        nccl.groupEnd()

    def close(self) -> None:
        self._comm.destroy()
