"""Collectives on host memory, over MPI. Import this module only after MPI has been started."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from mpi4py import MPI

from linproof.backends.comm.collective import Operation
from linproof.backends.comm.mpi import MpiHostComm
from linproof.backends.comm.sweep import Values
from linproof.backends.device import Array

# A piece's temporary arrays stay in the cache.
_PIECE = 1 << 15
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


def _pieces(vector: Array, values: Values) -> Iterator[tuple[Array, Array]]:
    """Yield each piece of a vector, with the values that belong in it."""
    for start in range(0, len(vector), _PIECE):
        piece = vector[start : start + _PIECE]
        places = np.arange(start, start + len(piece), dtype=np.uint64)
        if values.stride:
            places = places // values.piece * values.stride + places % values.piece
        hashes = (places + np.uint64(values.first)) * _SPREAD >> 40
        yield piece, ((hashes & values.mask) * values.scale + values.offset).astype(np.float32)


class MpiCollectives:
    scatters_to_start = True

    def __init__(self, world: MpiHostComm, elements: int) -> None:
        self._comm, self.library = world.comm, world.library()
        self.send, self.receive = np.empty((2, elements), np.float32)

    def write(self, vector: Array, values: Values) -> None:
        for piece, expected in _pieces(vector, values):
            piece[:] = expected

    def count_wrong(self, vector: Array, values: Values) -> int:
        return sum(int(np.count_nonzero(piece != expected)) for piece, expected in _pieces(vector, values))

    def call(self, operation: Operation, send: Array, receive: Array, count: int, in_place: bool) -> Callable[[], None]:
        comm = self._comm
        functions: dict[Operation, Callable[..., None]] = {
            "all-reduce": comm.Allreduce,
            "all-gather": comm.Allgather,
            "reduce-scatter": comm.Reduce_scatter_block,
            "all-to-all": comm.Alltoall,
        }
        if in_place:
            return partial(functions[operation], MPI.IN_PLACE, send if operation == "reduce-scatter" else receive)
        return partial(functions[operation], send, receive)

    def synchronize(self) -> None:
        pass

    def routes(self) -> set[str]:
        return {"MPI"}

    def flush_log(self) -> None:
        pass

    def close(self) -> None:
        pass
