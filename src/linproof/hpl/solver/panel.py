"""A panel: its buffer, its factorization with exact partial pivoting, and its row swaps."""

from itertools import accumulate, pairwise

import numpy as np

from linproof.backends.comm.base import Message
from linproof.backends.device import Array
from linproof.hpl.solver.matrix import aligned, column_major, padded_stride
from linproof.hpl.solver.system import System
from linproof.hpl.solver.workspace import FOREGROUND, STRIP


class Panel:
    """Views of the buffer that holds this rank's rows of block column `block`, from the diagonal down.

    The rows of a panel have *stacked* numbers. The rows of the process row that holds the diagonal block (the root)
    come first, then those of each following process row. Partial pivoting needs only that the diagonal block is on
    top, and in this order the rows of each rank are consecutive.
    """

    def __init__(self, system: System, block: int) -> None:
        problem, rows = system.problem, system.rows
        self.first, self.stop = problem.span(block)
        self.width = width = self.stop - self.first
        self.root = rows.owner(block)
        self.is_root = rows.me == self.root
        # These are local rows of the matrix: from the diagonal block down, and below that block.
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
        self.local = stack if self.is_root else self.below
        self.message = memory[: aligned(width) + padded_stride(self._height) * width]

    def stack_in(self, memory: dict[str, Array]) -> Array:
        """Return `top` and `below` as one matrix, in the device's buffers or in the host's."""
        return column_major(memory[self._buffer][aligned(self.width) :], self._height, self.width)


class RowExchange:
    """The swaps of `panel.pivots[first:stop]`, for any columns. A new one overwrites the buffers of the last."""

    def __init__(self, system: System, panel: Panel, first: int, stop: int) -> None:
        self._system, self._panel, self._first, self._stop = system, panel, first, stop
        count = stop - first
        moves = system.memory["moves"].view(np.int64)
        self._sources, self._targets = moves[:count], moves[count : 2 * count]
        system.kernels.trace_swaps(panel.pivots[first:stop], first, self._sources, self._targets)
        if system.problem.p > 1:
            self._route(moves[: 2 * count], moves[2 * count :])

    def _route(self, moves: Array, lists: Array) -> None:
        """Sort the moves by rank. Message sizes depend on the pivots, so the host waits for the device here."""
        system, panel = self._system, self._panel
        sources, targets = system.device.download(moves).reshape(2, -1)
        self._turn = turn = panel.stacking.index(system.rows.me)

        arrivals = np.argsort(sources)
        self._pivot_bounds = np.searchsorted(sources[arrivals], panel.bounds).tolist()
        departures = np.argsort(targets)[np.count_nonzero(targets < 0) :]
        self._displaced_bounds = np.searchsorted(targets[departures], panel.bounds).tolist()

        own_sources = sources[arrivals[slice(*self._pivot_bounds[turn : turn + 2])]] - panel.bounds[turn]
        own_targets = targets[departures[slice(*self._displaced_bounds[turn : turn + 2])]] - panel.bounds[turn]
        indices = [own_sources, own_targets, arrivals, departures + self._first]
        stops = np.cumsum([len(each) for each in indices]).tolist()
        system.device.upload(lists[: stops[-1]], np.concatenate(indices))
        self._sources, self._targets, self._arrivals, self._departures = (
            lists[stop - len(each) : stop] for each, stop in zip(indices, stops, strict=True)
        )

    def laswp(self, local: Array, pivot_rows: Array) -> None:
        """Swap the rows of `local`, this rank's rows of the stack, and collect all pivot rows in order on every rank.

        Each row moves once. Unlike dlaswp, this does not write the pivot rows to the top of `local`.
        Communication: one exchange in the process column, of pivot rows all to all and displaced rows from the root.
        """
        kernels = self._system.kernels
        if self._system.problem.p == 1:
            kernels.gather_rows(pivot_rows, local, self._sources)
            kernels.scatter_rows(local, self._targets, local[self._first : self._stop])
            return

        panel, memory, width = self._panel, self._system.memory, local.shape[1]

        def segments(buffer: str, bounds: list[int]) -> list[Array]:
            return [memory[buffer][first * width : stop * width] for first, stop in pairwise(bounds)]

        def as_rows(buffer: Array, count: int) -> Array:
            return buffer[: count * width].reshape(count, width)

        packed = segments("packed", self._pivot_bounds)
        displaced = segments("displaced", self._displaced_bounds)
        me = self._turn
        others = [(turn, process) for turn, process in enumerate(panel.stacking) if turn != me]

        kernels.gather_rows(as_rows(packed[me], len(self._sources)), local, self._sources)
        sends: list[Message] = [(process, packed[me]) for _, process in others]
        receives: list[Message] = [(process, packed[turn]) for turn, process in others]
        if panel.is_root:
            kernels.gather_rows(as_rows(memory["displaced"], len(self._departures)), local, self._departures)
            sends += [(process, displaced[turn]) for turn, process in others]
        else:
            receives.append((panel.root, displaced[me]))
        self._system.grid.column_comm.exchange(sends, receives)
        kernels.scatter_rows(local, self._targets, as_rows(displaced[me], len(self._targets)))
        kernels.scatter_rows(pivot_rows, self._arrivals, as_rows(memory["packed"], len(self._arrivals)))


def factor_panel(system: System, panel: Panel) -> None:
    """Factor P [A11; A21] = [L11; L21] U11 from the matrix into the panel's buffer. U11 goes back to the matrix.

    Communication: none if P = 1, and otherwise that of `_factor_strip` for each STRIP columns.
    """
    kernels = system.kernels
    columns = system.columns.local(panel.first, panel.stop)
    in_matrix = system.a[panel.active, columns]
    if system.a.is_on_host(columns):
        for rows, tile in system.queues[FOREGROUND].staged(kernels, in_matrix):
            kernels.copy(panel.local[rows], tile)
    else:
        kernels.copy(panel.local, in_matrix)
    if system.problem.p == 1:
        kernels.getrf(panel.local, panel.pivots, 0)
    else:
        # A pivot search among ranks for every column would be too slow from Python. A strip needs only a few large
        # messages, and limits the memory of the rank that gathers it.
        for first in range(0, panel.width, STRIP):
            _factor_strip(system, panel, first, min(first + STRIP, panel.width))
    if panel.is_root:
        kernels.copy(in_matrix[: panel.width], panel.top)


def _factor_strip(system: System, panel: Panel, first: int, stop: int) -> None:
    """Factor columns [first, stop) of the panel on the root, and update the rest of the panel on every rank.

    Communication in the process column: a gather and a scatter of the strip, bcasts of its diagonal block and of its
    pivots, and one laswp.
    """
    kernels, comm = system.kernels, system.grid.column_comm
    width = stop - first
    pivots = panel.pivots[first:stop]
    local_strip = panel.local[first if panel.is_root else 0 :, first:stop]
    diagonal = system.memory["send_buffer"][: width * width]

    if panel.is_root:
        factored = column_major(system.memory["strip"], panel.bounds[-1] - first, width)
        # These are each other rank's rows of the strip, and the contiguous buffers in which they are sent.
        parts = [factored[top - first : bottom - first] for top, bottom in pairwise(panel.bounds[1:])]
        buffers = [_send_buffer(system, width, top - first, bottom - top) for top, bottom in pairwise(panel.bounds[1:])]
        messages = list(zip(panel.stacking[1:], buffers, strict=True))
        comm.exchange([], messages)
        kernels.copy(factored[: len(local_strip)], local_strip)
        for part, buffer in zip(parts, buffers, strict=True):
            kernels.copy(part, _as_matrix(buffer, width))
        kernels.getrf(factored, pivots, first)
        for part, buffer in zip(parts, buffers, strict=True):
            kernels.copy(_as_matrix(buffer, width), part)
        kernels.copy(_as_matrix(diagonal, width), factored[:width])
        comm.exchange(messages, [])
        result = factored[: len(local_strip)]
    else:
        buffer = _send_buffer(system, width, width, len(local_strip))
        result = _as_matrix(buffer, width)
        kernels.copy(result, local_strip)
        comm.exchange([(panel.root, buffer)], [])
        comm.exchange([], [(panel.root, buffer)])
    comm.bcast(diagonal, panel.root)
    comm.bcast(pivots, panel.root)

    # Swap whole rows of the panel. Then overwrite the strip with the result of getrf, which is swapped already.
    RowExchange(system, panel, first, stop).laswp(panel.local, panel.top[first:stop])
    kernels.copy(local_strip, result)
    l11, u12 = panel.top[first:stop, first:stop], panel.top[first:stop, stop:]
    kernels.copy(l11, _as_matrix(diagonal, width))
    rest = panel.local[stop if panel.is_root else 0 :]
    kernels.trsm(l11, u12)  # U12 = L11^-1 A12
    kernels.gemm(rest[:, stop:], rest[:, first:stop], u12)  # A22 -= L21 U12


def _send_buffer(system: System, width: int, rows_before: int, rows: int) -> Array:
    return system.memory["send_buffer"][rows_before * width : (rows_before + rows) * width]


def _as_matrix(buffer: Array, width: int) -> Array:
    return buffer.reshape(width, len(buffer) // width).T
