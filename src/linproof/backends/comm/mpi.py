"""Communicators over MPI. Import this module only after MPI has been started."""

import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, cast

from mpi4py import MPI

from linproof.backends.comm.base import Message, T, Transport, allgather_by_exchange

if TYPE_CHECKING:  # A rank imports this module before it is bound, and NumPy must load after that.
    from linproof.backends.device import Array, Device, HostArray

# Open MPI refuses a message of 2^31 elements.
_PIECE_WORDS = 1 << 27
# The size of one buffer of a staged communicator. With more than this many, the buffers get smaller.
SLOT_WORDS, _MOST_SLOTS = 1 << 20, 32
_EXCHANGE, _PANEL, _READY = range(3)
# A message that has arrived shows only after MPI has been called a few times.
_POLLS_BETWEEN_JOBS = 8


def pieces(vector: "Array", words: int = _PIECE_WORDS) -> list["Array"]:
    return [vector[first : first + words] for first in range(0, len(vector), words)]


class MpiHostComm:
    def __init__(self, comm: MPI.Intracomm = MPI.COMM_WORLD) -> None:
        self.comm = comm
        self.rank = comm.Get_rank()
        self.size = comm.Get_size()

    def split(self, color: int, key: int) -> "MpiHostComm":
        return MpiHostComm(cast(MPI.Intracomm, self.comm.Split(color, key)))

    def free(self) -> None:
        self.comm.Free()

    def barrier(self) -> None:
        self.comm.Barrier()

    def idle_barrier(self) -> None:
        request = self.comm.Ibarrier()
        while not request.Test():
            time.sleep(0.002)

    def node(self) -> int:
        neighbours = self.comm.Split_type(MPI.COMM_TYPE_SHARED, self.rank)
        lowest: int = neighbours.bcast(self.rank)
        neighbours.Free()
        return lowest

    def library(self) -> str:
        return " ".join(re.split(r"[\n,\0]", MPI.Get_library_version())[0].replace("Version:", "").split())

    def gather(self, value: T) -> list[T]:
        return self.comm.gather(value) or []

    def allgather(self, value: T) -> list[T]:
        return self.comm.allgather(value)

    def bcast(self, value: T | None) -> T:
        return cast(T, self.comm.bcast(value))

    def allreduce(self, vector: "HostArray") -> None:
        self.comm.Allreduce(MPI.IN_PLACE, vector)

    def allgather_into(self, own: "HostArray", everyones: "HostArray") -> Callable[[], None]:
        """Return a function that gathers all ranks' words on every rank. It does as little as it can for each call."""
        return partial(self.comm.Allgather, (own, MPI.UINT64_T), (everyones, MPI.UINT64_T))

    def combine_bits(self, words: "HostArray") -> None:
        """Replace each rank's words with the bitwise OR of them all."""
        self.comm.Allreduce(MPI.IN_PLACE, words, MPI.BOR)


class MpiDeviceComm:
    """A `DeviceComm` for vectors in host memory."""

    route: Transport = "mpi"

    def __init__(self, comm: MpiHostComm) -> None:
        self._comm = comm.comm

    def allgather(self, parts: "Array") -> None:
        allgather_by_exchange(self, self._comm.Get_rank(), parts)

    def bcast(self, vector: "Array", root: int) -> None:
        for piece in pieces(vector):
            self._comm.Bcast(piece, root)

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        comm = self._comm
        requests = [comm.Irecv(part, peer, _EXCHANGE) for peer, vector in receives for part in pieces(vector)]
        requests += [comm.Isend(part, peer, _EXCHANGE) for peer, vector in sends for part in pieces(vector)]
        MPI.Request.Waitall(requests)


class RingDeviceComm(MpiDeviceComm):
    """A row of CPU ranks. A panel goes round a ring, and a rank that must wait runs its own update meanwhile."""

    def __init__(self, comm: MpiHostComm, run_one_job: Callable[[], bool]) -> None:
        super().__init__(comm)
        self._run_one_job = run_one_job

    def _work_until(self, happened: Callable[[], bool]) -> None:
        """Run background jobs until the event has happened, or until no job is left."""
        while not any(happened() for _ in range(_POLLS_BETWEEN_JOBS)) and self._run_one_job():
            pass

    def bcast(self, vector: "Array", root: int) -> None:
        comm, me, size = self._comm, self._comm.Get_rank(), self._comm.Get_size()
        before, after = (me - 1) % size, (me + 1) % size
        if me != root:
            self._work_until(lambda: comm.Iprobe(before, _PANEL))
            # Some transports move data only while the sender is inside MPI too, so tell it to stop working.
            comm.Send(b"", before, _READY)
            for piece in pieces(vector):
                comm.Recv(piece, before, _PANEL)
        if after != root:
            sent = [comm.Isend(piece, after, _PANEL) for piece in pieces(vector)]
            ready = comm.Irecv(bytearray(), after, _READY)
            self._work_until(ready.Test)
            MPI.Request.Waitall([ready, *sent])


class StagedDeviceComm:
    """GPUs that cannot use NCCL. Data goes through small slots of pinned host memory, in as many rounds as it takes."""

    route: Transport = "mpi"

    def __init__(self, comm: MpiHostComm, device: "Device", allocate: "Callable[[int], HostArray]") -> None:
        self._rank = comm.rank
        self._hosts = MpiDeviceComm(comm)
        self._device = device
        # An exchange has at most two messages to each peer, and one from it. Or it is the other way round.
        count = 3 * (comm.size - 1)
        self._slot_words = min(SLOT_WORDS, _MOST_SLOTS * SLOT_WORDS // count)
        self._slots = allocate(count * self._slot_words).reshape(count, -1)

    def allgather(self, parts: "Array") -> None:
        allgather_by_exchange(self, self._rank, parts)

    def bcast(self, vector: "Array", root: int) -> None:
        for piece in pieces(vector, self._slot_words):
            slot = self._slots[0][: len(piece)].view(piece.dtype)
            if self._rank == root:
                self._device.download(piece, slot)
            self._hosts.bcast(slot, root)
            if self._rank != root:
                self._device.upload(piece, slot)

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        messages = [*sends, *receives]
        for this_round in zip_longest(*(pieces(vector, self._slot_words) for _, vector in messages)):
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
