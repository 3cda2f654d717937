"""The buffer that holds a panel."""

import numpy as np

from linproof.backends.device import Array
from linproof.hpl.solver.matrix import aligned, column_major, padded_stride, row_major
from linproof.hpl.solver.system import System
from linproof.hpl.solver.workspace import operand_words


class Panel:
    """Views of the buffer that holds this rank's rows of block column `block`, from the diagonal down."""

    def __init__(self, system: System, block: int) -> None:
        problem, rows = system.problem, system.rows
        self.block = block
        self.first, self.stop = problem.span(block)
        self.width = width = self.stop - self.first
        # The process row that has the diagonal block.
        self.root = rows.owner(block)
        self.is_root = rows.me == self.root
        # These are local rows of the matrix: from the diagonal block down, and below that block.
        self.active = rows.local(self.first, problem.n)
        self.trailing = rows.local(self.stop, problem.n)

        self._buffer = "odd_panel" if block % 2 else "even_panel"
        height, memory = self.trailing.stop - self.trailing.start, system.memory[self._buffer]
        if system.mixed:
            # There are no pivots, and only the rounded L21 is sent.
            self.below = row_major(memory, height, width, problem.operand_bytes)
            self.message = memory[: height * operand_words(problem)]
            return
        self._height = width + height
        stack = self.stack_in(system.memory)
        # The pivots are global rows, as in LAPACK.
        self.pivots = memory[:width].view(np.int64)
        # Every rank keeps the diagonal block, L11 \ U11, above its own rows of L21.
        self.top, self.below = stack[:width], stack[width:]
        self.local = stack if self.is_root else self.below
        self.message = memory[: aligned(width) + padded_stride(self._height) * width]

    def stack_in(self, memory: dict[str, Array]) -> Array:
        """Return `top` and `below` as one matrix, in the device's buffers or in the host's."""
        return column_major(memory[self._buffer][aligned(self.width) :], self._height, self.width)

    def local_from(self, row: int) -> Array:
        """Return `local` without the first rows of the diagonal block."""
        return self.local[row:] if self.is_root else self.local
