"""Starting MPI, in a way that leaves this process's other threads running."""

import ctypes
import os
import re
import select
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mpi4py

from linproof.core.text import KEEP_BYTES

_OFFERED, _REDUCED = b"vallen_max=1024", b"vallen_max=768"


def start_mpi() -> None:
    """Start MPI through ctypes. mpi4py's own call holds the GIL, so no timeout could end a wait for a missing rank."""
    mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
    from mpi4py import MPI

    if not MPI.Is_initialized():
        provided = ctypes.c_int()
        ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, MPI.THREAD_MULTIPLE, ctypes.byref(provided))
        MPI.COMM_WORLD.Set_errhandler(MPI.ERRORS_RETURN)
        MPI.COMM_WORLD.Barrier()
        _unlink_shared_memory()


def _unlink_shared_memory() -> None:
    """Remove the names of MPICH's shared memory, once all ranks have mapped it.

    A killed job would leave them behind, and a later job with the same number would attach to them and hang.
    """
    maps = Path("/proc/self/maps").read_text(errors=KEEP_BYTES)
    for name in set(re.findall(r"/dev/shm/mpich_(?:shm|vci)_\w+", maps)):
        Path(name).unlink(missing_ok=True)


@contextmanager
def short_pmi_values(pmi_fd: int) -> Iterator[None]:
    """Relay the PMI-1 messages between Slurm and MPICH while MPI starts, and lower the limit that Slurm offers.

    Slurm offers values of 1,024 bytes, but reads no longer line. MPICH would use that length, and the job would hang.
    """
    slurm = socket.socket(fileno=os.dup(pmi_fd))
    ours, theirs = socket.socketpair()

    def relay() -> None:
        while True:
            [source, *_], _, _ = select.select([ours, slurm], [], [])
            if not (data := source.recv(1 << 16)):
                ours.shutdown(socket.SHUT_RDWR)
                return
            (slurm if source is ours else ours).sendall(data.replace(_OFFERED, _REDUCED))

    with slurm, ours, theirs:
        os.dup2(theirs.fileno(), pmi_fd)
        thread = threading.Thread(target=relay, daemon=True)
        thread.start()
        try:
            yield
        finally:
            os.dup2(slurm.fileno(), pmi_fd)
            theirs.close()
            thread.join()
