"""Messages between hosts' memories. Import it once MPI has been started."""

import re
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

from mpi4py import MPI

from linproof.backends.comm.base import Message, T

if TYPE_CHECKING:
    from linproof.backends.device import Array, HostArray

# Open MPI refuses a message of 2^31 elements.
_PIECE_WORDS = 1 << 27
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

    def split(self, group: int, order: int) -> "MpiHostComm":
        return MpiHostComm(cast(MPI.Intracomm, self.comm.Split(group, order)))

    def free(self) -> None:
        self.comm.Free()

    def barrier(self) -> None:
        self.comm.Barrier()

    def idle_barrier(self) -> None:
        everyone = self.comm.Ibarrier()
        while not everyone.Test():
            time.sleep(0.002)

    def node(self) -> int:
        neighbours = self.comm.Split_type(MPI.COMM_TYPE_SHARED, self.rank)
        lowest: int = neighbours.bcast(self.rank)
        neighbours.Free()
        return lowest

    def library(self) -> str:
        return " ".join(re.split(r"[\n,\0]", MPI.Get_library_version())[0].replace("Version:", "").split())

    def gather(self, mine: T) -> list[T]:
        return self.comm.gather(mine) or []

    def allgather(self, mine: T) -> list[T]:
        return self.comm.allgather(mine)

    def bcast(self, value: T | None) -> T:
        return cast(T, self.comm.bcast(value))

    def allreduce(self, vector: "HostArray") -> None:
        self.comm.Allreduce(MPI.IN_PLACE, vector)


class MpiDeviceComm:
    def __init__(self, team: MpiHostComm) -> None:
        self._team = team
        self._comm = team.comm

    def broadcast(self, vector: "Array", root: int) -> None:
        for piece in pieces(vector):
            self._comm.Bcast(piece, root)

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        comm = self._comm
        requests = [comm.Irecv(part, peer, _EXCHANGE) for peer, vector in receives for part in pieces(vector)]
        requests += [comm.Isend(part, peer, _EXCHANGE) for peer, vector in sends for part in pieces(vector)]
        MPI.Request.Waitall(requests)


class RingDeviceComm(MpiDeviceComm):
    """A row of CPU ranks: the panel goes round a ring, and whoever has to wait gets on with its update."""

    def __init__(self, team: MpiHostComm, work_a_little: Callable[[], bool]) -> None:
        super().__init__(team)
        self._work_a_little = work_a_little

    def _work_until(self, happened: Callable[[], bool]) -> None:
        """Or until there is no work left."""
        while not any(happened() for _ in range(_POLLS_BETWEEN_JOBS)) and self._work_a_little():
            pass

    def broadcast(self, vector: "Array", root: int) -> None:
        comm, me, size = self._comm, self._team.rank, self._team.size
        before, after = (me - 1) % size, (me + 1) % size
        if me != root:
            self._work_until(lambda: comm.Iprobe(before, _PANEL))
            # Some transports move nothing unless the sender is inside MPI too: call it back from its work.
            comm.Send(b"", before, _READY)
            for piece in pieces(vector):
                comm.Recv(piece, before, _PANEL)
        if after != root:
            sent = [comm.Isend(piece, after, _PANEL) for piece in pieces(vector)]
            ready = comm.Irecv(bytearray(), after, _READY)
            self._work_until(ready.Test)
            MPI.Request.Waitall([ready, *sent])
