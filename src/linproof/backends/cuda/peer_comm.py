"""Messages through peers' memory. The host only queues them, and no kernel waits for another rank.

A receiver copies from the sender's workspace. Streams wait for counters that the other ranks write.
"""

from collections.abc import Callable, Iterable, Sequence

from linproof.backends.comm.base import HostComm, Message, Transport, allgather_by_exchange
from linproof.backends.cuda.gpu import Flag, Gpu
from linproof.backends.cuda.peer_memory import LEAST_SHARED_WORDS, PeerMemory, zeros
from linproof.backends.cuda.peer_rows import PeerRowKernels
from linproof.backends.device import Array, Job

# The counters that each peer has here: of messages that are ready there, of those that it has taken, and of barriers.
_READY, _TAKEN, _BARRIER = _KINDS = range(3)
_COUNTER_BYTES = 128
# A broadcast goes round a ring in pieces, so that all links work at once.
_MOST_PIECES, _LEAST_PIECE_WORDS = 8, 1 << 22


class PeerComm(PeerRowKernels):
    """A `DeviceComm` and `PeerRows`. Its calls must follow one another on the GPU too."""

    route: Transport = "peer"

    def __init__(self, gpu: Gpu, comm: HostComm, workspace: Callable[[], PeerMemory]) -> None:
        super().__init__(gpu, comm, workspace)
        self._comm = comm
        self._others = [(comm.rank + turn) % comm.size for turn in range(1, comm.size)]
        self._counters = PeerMemory.shared(gpu, comm, zeros(gpu, LEAST_SHARED_WORDS))
        self._base = gpu.address(self._counters.own)
        self._signalled, self._awaited = ([[0] * comm.size for _ in _KINDS] for _ in range(2))

    def close(self) -> None:
        self._counters.unmap(self._comm)

    def _next(self, counts: list[list[int]], kind: int, peer: int, writer: int) -> Flag:
        counts[kind][peer] += 1
        return self._base + (writer * len(_KINDS) + kind) * _COUNTER_BYTES, counts[kind][peer]

    def _signal_and_wait(self, kind: int, to: Iterable[int], of: Iterable[int]) -> None:
        """Raise this rank's counter on the peers `to`, and wait until the peers `of` have raised theirs here."""
        signals = []
        for peer in to:
            address, value = self._next(self._signalled, kind, peer, self._rank)
            signals.append((address + self._counters.offsets[peer], value))
        self._gpu.signal_and_wait(signals, [self._next(self._awaited, kind, peer, peer) for peer in of])

    def barrier(self) -> None:
        self._signal_and_wait(_BARRIER, self._others, self._others)

    def bcast(self, vector: Array, root: int) -> Job:
        senders = [] if self._rank == root else self._others[-1:]
        receivers = [] if self._others[0] == root else self._others[:1]
        step = max(-(-len(vector) // _MOST_PIECES), _LEAST_PIECE_WORDS) if self._size > 2 else max(len(vector), 1)
        for first in range(0, len(vector), step):
            piece = vector[first : first + step]
            for sender in senders:
                self._signal_and_wait(_READY, (), senders)
                self._gpu.copy_from_peer(piece, self._workspace().address(sender, piece))
            self._signal_and_wait(_READY, receivers, ())
        arrived = self._gpu.mark()
        self._signal_and_wait(_TAKEN, senders, receivers)
        return arrived

    def allgather(self, parts: Array) -> None:
        allgather_by_exchange(self, self._rank, parts)

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        receivers, senders = ({peer for peer, vector in each if len(vector)} for each in (sends, receives))
        self._signal_and_wait(_READY, receivers, senders)
        for peer, vector in receives:
            if len(vector):
                self._gpu.copy_from_peer(vector, self._workspace().address(peer, vector))
        self._signal_and_wait(_TAKEN, senders, receivers)
