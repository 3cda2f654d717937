"""Applying a panel's row swaps across a process column. Each row moves once."""

from itertools import pairwise

import numpy as np

from linproof.backends.comm.base import Message
from linproof.backends.device import Array
from linproof.hpl.solver.panel import Panel
from linproof.hpl.solver.system import System


class RowExchange:
    """The swaps that `panel.pivots[first:stop]` call for, ready for any columns. One at a time is valid."""

    def __init__(self, system: System, panel: Panel, first: int, stop: int) -> None:
        self._system, self._panel, self._first, self._stop = system, panel, first, stop
        count = stop - first
        moves = system.memory["moves"].view(np.int64)
        self._sources, self._targets = moves[:count], moves[count : 2 * count]
        system.kernels.trace_swaps(panel.pivots[first:stop], first, self._sources, self._targets)
        if system.problem.p > 1:
            self._route(moves[: 2 * count], moves[2 * count :])

    def _route(self, moves: Array, lists: Array) -> None:
        """Sort the moves by rank. Message sizes depend on the pivots, so here the host waits for them."""
        system, panel = self._system, self._panel
        sources, targets = system.device.download(moves).reshape(2, -1)
        self._turn = turn = panel.stacking.index(system.rows.me)

        arrivals = np.argsort(sources)
        self._pivot_bounds = np.searchsorted(sources[arrivals], panel.bounds).tolist()
        departures = np.argsort(targets)[np.count_nonzero(targets < 0) :]
        self._displaced_bounds = np.searchsorted(targets[departures], panel.bounds).tolist()

        my_sources = sources[arrivals[slice(*self._pivot_bounds[turn : turn + 2])]] - panel.bounds[turn]
        my_targets = targets[departures[slice(*self._displaced_bounds[turn : turn + 2])]] - panel.bounds[turn]
        indices = [my_sources, my_targets, arrivals, departures + self._first]
        stops = np.cumsum([len(each) for each in indices]).tolist()
        system.device.upload(lists[: stops[-1]], np.concatenate(indices))
        self._sources, self._targets, self._arrivals, self._departures = (
            lists[stop - len(each) : stop] for each, stop in zip(indices, stops, strict=True)
        )

    def apply(self, mine: Array, pivot_rows: Array) -> None:
        """`mine` is this rank's rows of the stack. Every rank ends with all the pivot rows, in order.

        The rows that they displace are put in their places. The pivot rows' own places in `mine` go stale.
        """
        kernels = self._system.kernels
        if self._system.problem.p == 1:
            kernels.gather_rows(pivot_rows, mine, self._sources)
            kernels.scatter_rows(mine, self._targets, mine[self._first : self._stop])
            return

        panel, memory, width = self._panel, self._system.memory, mine.shape[1]

        def segments(buffer: str, bounds: list[int]) -> list[Array]:
            return [memory[buffer][first * width : stop * width] for first, stop in pairwise(bounds)]

        def as_rows(buffer: Array, count: int) -> Array:
            return buffer[: count * width].reshape(count, width)

        packed = segments("packed", self._pivot_bounds)
        displaced = segments("displaced", self._displaced_bounds)
        me = self._turn
        others = [(turn, process) for turn, process in enumerate(panel.stacking) if turn != me]

        kernels.gather_rows(as_rows(packed[me], len(self._sources)), mine, self._sources)
        sends: list[Message] = [(process, packed[me]) for _, process in others]
        receives: list[Message] = [(process, packed[turn]) for turn, process in others]
        if panel.is_root:
            kernels.gather_rows(as_rows(memory["displaced"], len(self._departures)), mine, self._departures)
            sends += [(process, displaced[turn]) for turn, process in others]
        else:
            receives.append((panel.root, displaced[me]))
        self._system.grid.column.exchange(sends, receives)
        kernels.scatter_rows(mine, self._targets, as_rows(displaced[me], len(self._targets)))
        kernels.scatter_rows(pivot_rows, self._arrivals, as_rows(memory["packed"], len(self._arrivals)))
