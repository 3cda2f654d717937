"""Messages between GPUs that NCCL cannot serve: through pinned host memory and any MPI."""

from collections.abc import Sequence
from itertools import zip_longest

from linproof.backends.comm.base import Message
from linproof.backends.comm.mpi import MpiDeviceComm, MpiHostComm, pieces
from linproof.backends.device import Array, Device, HostArray

SLOT_WORDS = 1 << 20


def slots_needed(line_size: int) -> int:
    """The busiest exchange sends each peer two messages and takes one from it."""
    return 3 * (line_size - 1)


class StagedDeviceComm:
    """Long messages go in rounds, a slot's worth of each at a time, so the host's memory stays small."""

    def __init__(self, team: MpiHostComm, device: Device, slots: Sequence[HostArray]) -> None:
        self._rank = team.rank
        self._hosts = MpiDeviceComm(team)
        self._device = device
        self._slots = slots

    def broadcast(self, vector: Array, root: int) -> None:
        for piece in pieces(vector, SLOT_WORDS):
            slot = self._slots[0][: len(piece)].view(piece.dtype)
            if self._rank == root:
                self._device.download(piece, slot)
            self._hosts.broadcast(slot, root)
            if self._rank != root:
                self._device.upload(piece, slot)

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        messages = [*sends, *receives]
        for this_round in zip_longest(*(pieces(vector, SLOT_WORDS) for _, vector in messages)):
            outgoing, incoming, arrivals = [], [], []
            for number, piece in enumerate(this_round):
                if piece is None:
                    continue
                peer, slot = messages[number][0], self._slots[number][: len(piece)].view(piece.dtype)
                if number < len(sends):
                    outgoing.append((peer, self._device.download(piece, slot)))
                else:
                    incoming.append((peer, slot))
                    arrivals.append((piece, slot))
            self._hosts.exchange(outgoing, incoming)
            for piece, slot in arrivals:
                self._device.upload(piece, slot)
