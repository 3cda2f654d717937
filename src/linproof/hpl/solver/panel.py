"""One block column on its way through the factorization."""

from itertools import accumulate

import numpy as np

from linproof.backends.device import Array
from linproof.hpl.solver.matrix import column_major
from linproof.hpl.solver.system import System
from linproof.hpl.solver.workspace import aligned, leading_dimension


class Panel:
    """Views of the buffer that holds block column `block`, from the diagonal down, on this rank.

    The rows of a panel have *stacked* numbers: the rows of the process row that holds the diagonal block
    (the root) come first, then those of each following process row in turn. Partial pivoting needs only that
    the diagonal block is on top, and in this order each rank's rows are one run.
    """

    def __init__(self, system: System, block: int) -> None:
        problem, rows = system.problem, system.rows
        self.block = block
        self.first, self.stop = problem.span(block)
        self.width = width = self.stop - self.first
        self.root = rows.owner(block)
        self.is_root = rows.me == self.root
        # Local rows of the matrix: mine from the diagonal block down, and mine below that block.
        self.active = rows.local(self.first, problem.n)
        self.trailing = rows.local(self.stop, problem.n)

        self.stacking = [(self.root + turn) % problem.p for turn in range(problem.p)]
        shares = (rows.seen_by(process).local(self.first, problem.n) for process in self.stacking)
        # Process row stacking[t] holds the stacked rows [bounds[t], bounds[t + 1]).
        self.bounds = [0, *accumulate(share.stop - share.start for share in shares)]

        self._buffer = "odd_panel" if block % 2 else "even_panel"
        self._height = width + self.trailing.stop - self.trailing.start
        memory, stack = system.memory[self._buffer], self.stack_in(system.memory)
        self.pivots = memory[:width].view(np.int64)
        # Every rank keeps the diagonal block, L11 \ U11, above its own rows of L21.
        self.top, self.below = stack[:width], stack[width:]
        self.mine = stack if self.is_root else self.below
        self.message = memory[: aligned(width) + leading_dimension(self._height) * width]

    def stack_in(self, memory: dict[str, Array]) -> Array:
        """`top` over `below`, in the device's buffers or the host's."""
        return column_major(memory[self._buffer][aligned(self.width) :], self._height, self.width)
