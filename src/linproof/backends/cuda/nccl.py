"""Messages between GPUs over NCCL.

Rows and columns share the foreground stream and one thread, so every rank issues its calls in one global
order, and none runs beside the panel's getrf. Either could otherwise deadlock.
"""

from collections.abc import Sequence

from linproof.backends.comm.base import HostComm, Message
from linproof.backends.cuda.cupy_import import load_nccl
from linproof.backends.cuda.device import CudaDevice
from linproof.backends.cuda.libraries import address
from linproof.backends.device import Array

nccl = load_nccl()


class NcclDeviceComm:
    def __init__(self, team: HostComm, device: CudaDevice) -> None:
        self._stream = device.stream.ptr
        identity = team.bcast(nccl.get_unique_id() if team.rank == 0 else None)
        self._comm = nccl.NcclCommunicator(team.size, identity, team.rank)
        self._connect(team, device)

    def _connect(self, team: HostComm, device: CudaDevice) -> None:
        """NCCL connects two peers at their first message: send those now, not under the clock."""
        words = 1 << 20
        outgoing, incoming = device.allocate(2 * words).reshape(2, words)
        device.kernels.fill(outgoing, 0.0)
        for distance in range(1, team.size):
            to, sender = (team.rank + distance) % team.size, (team.rank - distance) % team.size
            self.exchange([(to, outgoing)], [(sender, incoming)])
        self.broadcast(outgoing, 0)
        device.synchronize()

    def broadcast(self, vector: Array, root: int) -> None:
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
