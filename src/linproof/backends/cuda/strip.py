"""The kernel that factors a strip of a panel, on Ampere and later."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from linproof.backends.cuda.kernel_launch import Kernel, Loader
from linproof.backends.device import Array
from linproof.backends.memory import LONG_UPDATE, STRIP

# These must match kernels/bids.cuh.
_THREADS, _MOST_BLOCKS = 256, 160
# The scratch holds the row moves, and two mailboxes of 16-byte packets.
_SCRATCH_WORDS = STRIP + 2 * _MOST_BLOCKS * 33 * 2


class Shape(NamedTuple):
    """The rows and columns that a thread holds in registers, and whether it works on further rows in memory."""

    rows: int
    width: int
    spills: bool = False


# The first that has room for the strip is the fastest. The last has room for any.
_SHAPES = (Shape(1, 32), Shape(2, 32), Shape(3, 32), Shape(6, 16), Shape(4, 16, spills=True))
# Beside a long update, a distributed panel takes this shape or a later one. It is slower, but leaves multiprocessors to
# the update while it waits for other ranks.
_DENSE = 2
# The kernel's arguments that describe the process column, for a rank that is alone in it.
_ALONE = (0,) * 7


@cache
def _macros(*values: int) -> list[str]:
    return [
        f"-D{name}={value:d}" for name, value in zip(("ROWS", "WIDTH", "SPILLS", "DISTRIBUTED"), values, strict=True)
    ]


class StripKernel:
    def __init__(self, load: Loader, multiprocessors: int, zeros: Callable[[int], Array], *, distributed: bool) -> None:
        """`zeros` allocates that many words on the GPU, and sets them to zero."""
        self._load, self._zeros, self._distributed = load, zeros, distributed
        scratch = zeros(_SCRATCH_WORDS)
        self.moves, self._mailboxes = scratch[:STRIP], scratch[STRIP:]
        self._places = zeros(1).view(np.int32)
        # All blocks must run at once.
        self._blocks = min(multiprocessors, _MOST_BLOCKS)
        # The number of the next column, counted over all launches.
        self.tag = 1

    def shape_for(self, rows: int, update_columns: int = 0) -> Shape:
        """Choose a shape for a strip, beside which an update of this many columns is to run."""
        shapes = _SHAPES[_DENSE:] if rows * update_columns >= LONG_UPDATE * self._blocks else _SHAPES
        return next(each for each in shapes if each.spills or rows <= each.rows * _THREADS * self._blocks)

    def kernel(self, shape: Shape, name: str = "factor_strip") -> Kernel:
        return self._load("panel", name, *_macros(*shape, self._distributed), cooperative=name == "factor_strip")

    def prepare(self, rows: int, most_columns: int = 0) -> None:
        """Compile the kernels for strips up to this height, and allocate their scratch."""
        last = self.shape_for(rows, most_columns)
        for shape in _SHAPES[: _SHAPES.index(last) + 1]:
            self.kernel(shape)
        if last.spills and len(self._places) < rows:
            self._places = self._zeros(rows // 2 + 1).view(np.int32)

    def factor(
        self, shape: Shape, a: Array, pivots: Array, first: int, column: tuple[Array | int, ...] = _ALONE
    ) -> None:
        """Factor a column-major strip. Its rows stay where they are."""
        rows, columns = a.shape
        blocks = min(max(-(-rows // (_THREADS * shape.rows)), 1), self._blocks)
        strip = rows, columns, a, a.strides[1] // a.itemsize, pivots, first
        self.kernel(shape)((blocks,), (_THREADS,), *strip, self.moves, self._places, self._mailboxes, self.tag, *column)
        self.tag += columns
