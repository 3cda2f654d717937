"""Heartbeats, which the watchdog threads of all ranks send round a ring."""

import contextlib

from mpi4py import MPI

_ALIVE, _LEAVING = range(2)


class Heartbeat:
    def __init__(self) -> None:
        self._comm = MPI.COMM_WORLD.Dup()
        rank, size = self._comm.Get_rank(), self._comm.Get_size()
        self.watched, self._watcher = (rank - 1) % size, (rank + 1) % size
        # Without this, only the main thread may call MPI.
        self._allowed = MPI.Query_thread() == MPI.THREAD_MULTIPLE

    def beat(self) -> bool:
        """Send a heartbeat. Return whether the watched rank has sent one since the last call."""
        if not self._allowed:
            return True
        received = False
        # Either call may fail if a peer is dead. The missing heartbeats will report that.
        with contextlib.suppress(MPI.Exception):
            self._comm.Isend(b"", self._watcher, _ALIVE).Free()
        with contextlib.suppress(MPI.Exception):
            while self._comm.Iprobe(self.watched, _ALIVE) or self._comm.Iprobe(self.watched, _ALIVE):
                self._comm.Recv(bytearray(), self.watched, _ALIVE)
                received = True
        return received

    def close(self) -> None:
        """Receive the remaining heartbeats, so that MPI ends with no unread message."""
        leaving, status = self._comm.Isend(b"", self._watcher, _LEAVING), MPI.Status()
        while status.Get_tag() != _LEAVING:
            self._comm.Recv(bytearray(), self.watched, MPI.ANY_TAG, status)
        leaving.Wait()
        self._comm.Free()

    def abort(self) -> None:
        MPI.COMM_WORLD.Abort(1)
