"""The two carriers of pivots within a process column: peers' memory, and a relay through the hosts and MPI."""

import os
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from linproof.backends.comm.base import ColumnWork
from linproof.backends.cuda.gpu import Gpu
from linproof.backends.cuda.liveness import robust_mutex
from linproof.backends.cuda.peer_memory import LEAST_SHARED_WORDS, PeerMemory, zeros
from linproof.backends.cuda.strip import Shape, StripKernel
from linproof.backends.device import Array
from linproof.backends.memory import STRIP

if TYPE_CHECKING:
    from linproof.backends.comm.mpi import MpiHostComm

# These sizes and places, in words, must match kernels/column.cuh.
_CANDIDATE, _REST = 2 * 33, 32 * STRIP
_REQUEST, _ANSWER, _RELAYED_REST = 0, 16, 32
_OWN_CANDIDATE = _RELAYED_REST + _REST


class _Pivots:
    def __init__(self, gpu: Gpu, comm: "MpiHostComm") -> None:
        self._comm, self._mutex = comm, robust_mutex(gpu)
        # All ranks must choose kernels of the same width.
        multiprocessors = min(comm.allgather(gpu.multiprocessors))
        self._strips = StripKernel(gpu.load, multiprocessors, partial(zeros, gpu), distributed=True)
        self._inbox = zeros(gpu, max(2 * _REST + 2 * comm.size * _CANDIDATE, LEAST_SHARED_WORDS))

    def prepare_getrf(self, most: ColumnWork) -> None:
        self._strips.prepare(*most)

    def _launch(
        self, a: Array, numbers: Array, pivots: Array, first: int, work: ColumnWork, *carrier: Array | int
    ) -> Shape:
        shape = self._strips.shape_for(*work)
        column = numbers, self._comm.rank, self._comm.size, self._inbox, *carrier, self._mutex
        self._strips.factor(shape, a, pivots, first, column)
        return shape


class PeerPivots(_Pivots):
    route = "peer"

    def __init__(self, gpu: Gpu, comm: "MpiHostComm") -> None:
        super().__init__(gpu, comm)
        self._inboxes = PeerMemory.shared(gpu, comm, self._inbox)

    def getrf(self, a: Array, numbers: Array, pivots: Array, first: int, work: ColumnWork) -> None:
        self._launch(a, numbers, pivots, first, work, self._inboxes.offsets_on_gpu, 0)

    def close(self) -> None:
        self._inboxes.unmap(self._comm)


class RelayedPivots(_Pivots):
    route = "host"

    def __init__(self, gpu: Gpu, comm: "MpiHostComm") -> None:
        super().__init__(gpu, comm)
        self._relay, on_host = gpu.allocate_mapped(_OWN_CANDIDATE + (1 + comm.size) * _CANDIDATE)
        words = on_host.view(np.uint64)
        words[:] = 0
        self._words, self._rest = memoryview(words.data), words[_RELAYED_REST:_OWN_CANDIDATE]
        self._allgather = comm.allgather_into(*np.split(words[_OWN_CANDIDATE:], [_CANDIDATE]))

    def getrf(self, a: Array, numbers: Array, pivots: Array, first: int, work: ColumnWork) -> None:
        """Launch the kernel, and serve its requests until it is done."""
        tag, columns = self._strips.tag, a.shape[1]
        width = self._launch(a, numbers, pivots, first, work, 0, self._relay).width
        # The waits yield the core, since a rank that has only one shares it with the threads of NCCL and MPI.
        words, allgather = self._words, self._allgather
        for left in range(0, columns, width):
            right = min(left + width, columns)
            for request in range(2 * (tag + left), 2 * (tag + right), 2):
                while words[_REQUEST] != request:
                    os.sched_yield()
                allgather()
                words[_ANSWER] = request
            if right < columns:
                request = 2 * (tag + left) + 1
                while words[_REQUEST] != request:
                    os.sched_yield()
                # Only one rank has each row. The others have written zeros.
                self._comm.combine_bits(self._rest[: width * (columns - right)])
                words[_ANSWER] = request
