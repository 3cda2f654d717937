"""Views of flat memory as matrices."""

from collections.abc import Sequence
from itertools import accumulate

from linproof.backends.device import Array
from linproof.hpl.solver.workspace import leading_dimension


def carve(memory: Array, sizes: Sequence[int]) -> list[Array]:
    return [memory[stop - size : stop] for size, stop in zip(sizes, accumulate(sizes), strict=True)]


def cuts(length: int, most: int) -> list[slice]:
    return [slice(first, min(first + most, length)) for first in range(0, length, most)]


def row_major(memory: Array, rows: int, columns: int) -> Array:
    stride = leading_dimension(columns)
    return memory[: rows * stride].reshape(rows, stride)[:, :columns]


def column_major(memory: Array, rows: int, columns: int) -> Array:
    return row_major(memory, columns, rows).T


class SplitMatrix:
    """A matrix whose first columns, if any, lie in another memory. No view reaches across the border."""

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

    def is_left(self, columns: slice) -> bool:
        return bool(columns.start < self.border)

    def sides(self, first: int, stop: int) -> list[slice]:
        """The columns [first, stop), as one slice or two."""
        if first < self.border < stop:
            return [slice(first, self.border), slice(self.border, stop)]
        return [slice(first, stop)]
