"""The layout of a matrix: its block-cyclic distribution, and views of flat memory."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from linproof.backends.memory import ALIGNMENT, WORD

if TYPE_CHECKING:  # The planner uses this module, and must not load NumPy.
    from linproof.backends.device import Array


class Axis(NamedTuple):
    """The block-cyclic distribution of the rows (or columns) over `procs` processes, as process `me` sees it."""

    nb: int
    procs: int
    me: int

    def owner(self, block: int) -> int:
        return block % self.procs

    def owns(self, block: int) -> bool:
        return self.owner(block) == self.me

    def before(self, stop: int) -> int:
        """Return how many global indices below `stop` are local. That is the local index at which `stop` falls."""
        rounds, rest = divmod(stop, self.nb * self.procs)
        return rounds * self.nb + min(max(rest - self.me * self.nb, 0), self.nb)

    def local_indices(self, indices: Array) -> Array:
        """Return the local index of each of these global indices, on the process that has it."""
        local: Array = indices // (self.nb * self.procs) * self.nb + indices % self.nb
        return local

    def local(self, first: int, stop: int) -> slice:
        """Return the local part of the global indices [first, stop), as local indices."""
        return slice(self.before(first), self.before(stop))

    def runs(self, stop: int) -> list[range]:
        """Return this process's global indices below `stop`, as one range for each block."""
        starts = range(self.me * self.nb, stop, self.nb * self.procs)
        return [range(first, min(first + self.nb, stop)) for first in starts]

    def seen_by(self, process: int) -> Axis:
        return self._replace(me=process)


def aligned(words: int) -> int:
    return -(-words // ALIGNMENT) * ALIGNMENT


def padded_stride(length: int, entry_bytes: int = WORD) -> int:
    """Return an aligned stride, in words. It is no multiple of 4 KiB, which would put a column in one cache set."""
    stride = aligned(max(-(-length * entry_bytes // WORD), 1))
    return stride + ALIGNMENT if stride % 512 == 0 else stride


def carve(memory: Array, sizes: Sequence[int]) -> list[Array]:
    return [memory[stop - size : stop] for size, stop in zip(sizes, accumulate(sizes), strict=True)]


def cuts(length: int, most: int) -> list[slice]:
    return [slice(first, min(first + most, length)) for first in range(0, length, most)]


def row_major(memory: Array, rows: int, columns: int, entry_bytes: int = WORD) -> Array:
    stride = padded_stride(columns, entry_bytes) * WORD // entry_bytes
    return memory.view(f"f{entry_bytes}")[: rows * stride].reshape(rows, stride)[:, :columns]


def column_major(memory: Array, rows: int, columns: int) -> Array:
    return row_major(memory, columns, rows).T


class SplitMatrix:
    """A matrix whose columns before `border` are in host memory. A view cannot cross the border."""

    def __init__(self, left: Array | None, right: Array) -> None:
        self._left, self._right = right[:, :0] if left is None else left, right
        self.border = self._left.shape[1]
        self.shape = len(right), self.border + right.shape[1]

    def __getitem__(self, place: tuple[slice, slice]) -> Array:
        rows, columns = place
        first, stop, _ = columns.indices(self.shape[1])
        if first >= self.border:
            return self._right[rows, first - self.border : stop - self.border]
        assert stop <= self.border
        return self._left[rows, first:stop]

    def is_on_host(self, columns: slice) -> bool:
        return bool(columns.start < self.border)

    def sides(self, first: int, stop: int) -> list[slice]:
        """Return the columns [first, stop) as one slice, or as two if they cross the border."""
        if first < self.border < stop:
            return [slice(first, self.border), slice(self.border, stop)]
        return [slice(first, stop)]
