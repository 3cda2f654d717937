"""The kernels that move rows through peers' memory."""

from collections.abc import Callable, Sequence

from linproof.backends.comm.base import HostComm, RowMoves
from linproof.backends.cuda.gpu import Gpu
from linproof.backends.cuda.kernel_launch import element_strides
from linproof.backends.cuda.peer_memory import PeerMemory
from linproof.backends.device import Array
from linproof.backends.memory import PEER_BLOCKS

# These must match kernels/swaps.cu.
_THREADS, _IN_FLIGHT = 512, 8


class PeerRowKernels:
    """`PeerRows` without its barrier."""

    def __init__(self, gpu: Gpu, comm: HostComm, workspace: Callable[[], PeerMemory]) -> None:
        self._gpu, self._workspace, self._rank, self._size = gpu, workspace, comm.rank, comm.size

    def _launch(self, name: str, rows: int, columns: int, *arguments: int | Array) -> None:
        blocks = min(-(-rows * columns // (_THREADS * _IN_FLIGHT)), PEER_BLOCKS)
        self._gpu.load("swaps", name)((blocks,), (_THREADS,), rows, columns, *arguments)

    def _operands(self, moves: RowMoves, a: Array, *buffers: Array) -> list[int | Array]:
        operands: list[int | Array] = [moves.nb, self._size, self._rank, moves.first, len(a), a, *element_strides(a)]
        return operands + [each for buffer in buffers for each in (buffer, element_strides(buffer)[0])]

    def send_rows(self, moves: RowMoves, a: Array, arrived: Array, displaced: Array, slice_width: int) -> None:
        shape, lists = (len(moves.sources), a.shape[1]), (moves.sources, moves.targets, moves.top)
        operands = self._operands(moves, a, arrived, displaced)
        self._launch("send_rows", *shape, *lists, *operands, slice_width, self._workspace().offsets_on_gpu)

    def place_rows(self, moves: RowMoves, a: Array, arrived: Array, displaced: Array, pivot_rows: Array | None) -> None:
        to: Sequence[int | Array] = (0, 0, 0) if pivot_rows is None else (pivot_rows, *element_strides(pivot_rows))
        operands = self._operands(moves, a, arrived, displaced)
        self._launch("place_rows", len(moves.targets), a.shape[1], moves.targets, *operands, *to)

    def get_slices(self, to: Array, own: Array) -> None:
        rows, columns = to.shape
        matrices = to, element_strides(to)[0], own, own.shape[1]
        self._launch("get_slices", rows, columns, *matrices, self._workspace().offsets_on_gpu)
