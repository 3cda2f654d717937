"""Row swaps. They are combined into one permutation, so that each row moves once.

If the ranks of a process column share the triangular solve, each gets a slice of the pivot rows' columns,
solves it, and sends it to the others.
"""

from itertools import pairwise
from typing import Protocol

import numpy as np

from linproof.backends.comm.base import Message, PeerRows, RowMoves
from linproof.backends.device import Array
from linproof.hpl.solver.block_lu import RowBroadcast
from linproof.hpl.solver.matrix import cuts
from linproof.hpl.solver.panel import Panel
from linproof.hpl.solver.system import System
from linproof.hpl.solver.workspace import slice_width


class RowExchange(Protocol):
    def laswp(self, columns: slice) -> None:
        """Swap the rows of these local columns, and put the pivot rows in `system.u`.

        If `system.shares_solve` is set, they are solved too. Unlike dlaswp, this does not write them to the matrix.
        """


def row_exchange(system: System, panel: Panel) -> RowExchange:
    """Prepare a panel's swaps. This overwrites the buffers of the previous panel's."""
    if system.mixed:
        return RowBroadcast(system, panel)
    moves = _moves(system, panel, "moves", 0, panel.width)
    if system.problem.p == 1:
        return _LocalExchange(system, panel, moves)
    if system.grid.peer_rows:
        return _PeerExchange(system, panel, moves, system.grid.peer_rows)
    return _MessageExchange(system, panel, moves, "moves")


def swap_strip(system: System, panel: Panel, left: int, right: int) -> None:
    """Apply a strip's swaps to all columns of the panel. Every rank gets the pivot rows, in `panel.top`.

    Communication in the process column: pivot rows from all to all, and displaced rows from the root.
    """
    moves, pivot_rows = _moves(system, panel, "strip_moves", left, right), panel.top[left:right]
    buffers = system.memory["strip_arrived"], system.memory["strip_displaced"]
    if system.grid.panel_channel:
        # All ranks have taken part in this strip's factorization, so they are done with the last strip's buffers.
        _PeerExchange(system, panel, moves, system.grid.panel_channel[1]).swap(panel.local, pivot_rows, *buffers)
    else:
        _MessageExchange(system, panel, moves, "strip_moves").swap(panel.local, pivot_rows, *buffers)


def _moves(system: System, panel: Panel, buffer: str, left: int, right: int) -> RowMoves:
    sources, targets = _rows(system.memory[buffer].view(np.int64), 2, right - left)
    system.kernels.trace_swaps(panel.pivots[left:right], panel.first + left, sources, targets)
    return RowMoves(sources, targets, panel.first + left, system.problem.nb, panel.active.start)


def _rows(buffer: Array, count: int, width: int) -> Array:
    return buffer[: count * width].reshape(count, width)


def _solve(system: System, panel: Panel, u12: Array) -> None:
    with system.tracer.span("solve", panel.block):
        system.kernels.trsm(panel.top, u12)  # U12 = L11^-1 A12


class _LocalExchange:
    def __init__(self, system: System, panel: Panel, moves: RowMoves) -> None:
        self._system, self._panel, self._moves = system, panel, moves

    def laswp(self, columns: slice) -> None:
        system, panel, a = self._system, self._panel, self._system.a[:, columns]
        system.kernels.gather_rows(system.u[: panel.width, columns], a, self._moves.sources)
        system.kernels.scatter_rows(a, self._moves.targets, a[panel.first : panel.stop])


class _PeerExchange:
    """Kernels move the rows through peers' memory. Communication for each call: a write, two barriers and a read."""

    def __init__(self, system: System, panel: Panel, moves: RowMoves, peers: PeerRows) -> None:
        self._system, self._panel, self._moves, self._peers = system, panel, moves, peers

    def swap(self, a: Array, pivot_rows: Array, arrived: Array, displaced: Array) -> None:
        """Swap the rows of `a` through these two buffers, and give all ranks the whole pivot rows."""
        arrived, displaced = _rows(arrived, *pivot_rows.shape), _rows(displaced, *pivot_rows.shape)
        self._peers.send_rows(self._moves, a, arrived, displaced, 0)
        self._peers.barrier()
        self._peers.place_rows(self._moves, a, arrived, displaced, pivot_rows)

    def laswp(self, columns: slice) -> None:
        system, panel, peers = self._system, self._panel, self._peers
        a, u = system.a[panel.active, columns], system.u[: panel.width, columns]
        if not system.shares_solve:
            self.swap(a, u, system.memory["packed"], system.memory["displaced"])
            peers.barrier()
            return
        width = slice_width(system.problem, u.shape[1])
        arrived = _rows(system.memory["arrived"], panel.width, width)
        displaced = _rows(system.memory["displaced"], panel.width, width * system.problem.p)
        peers.send_rows(self._moves, a, arrived, displaced, width)
        peers.barrier()
        peers.place_rows(self._moves, a, arrived, displaced, None)
        # The next call's rows may arrive while other ranks still read this slice, so it is solved in another buffer.
        own = slice(u[:, system.rows.me * width :][:, :width].shape[1])
        solved = _rows(system.memory["packed"], panel.width, width)
        system.kernels.copy(solved[:, own], arrived[:, own])
        _solve(system, panel, solved[:, own])
        peers.barrier()
        peers.get_slices(u, solved)


class _MessageExchange:
    """Rows are packed into messages. Their sizes depend on the pivots, so the host reads those once, at the start."""

    def __init__(self, system: System, panel: Panel, moves: RowMoves, buffer: str) -> None:
        self._system, self._panel = system, panel
        rows, count, lists = system.rows, len(moves.sources), system.memory[buffer].view(np.int64)
        self._others = [process for process in range(rows.procs) if process != rows.me]
        sources, targets = system.device.download(lists[: 2 * count]).reshape(2, count)

        def by_process(global_rows: Array) -> tuple[Array, list[slice], Array]:
            """Sort the rows by their process. Return the order, each process's part of it, and the local rows here."""
            owners = np.where(global_rows < 0, rows.procs, global_rows // rows.nb % rows.procs)
            order = np.argsort(owners, kind="stable")
            bounds = np.searchsorted(owners[order], np.arange(rows.procs + 1)).tolist()
            parts = [slice(*ends) for ends in pairwise(bounds)]
            return order[: bounds[-1]], parts, rows.local_indices(global_rows[order[parts[rows.me]]]) - moves.first

        arrivals, self._pivot_parts, own_sources = by_process(sources)
        departures, self._displaced_parts, own_targets = by_process(targets)
        indices = [own_sources, own_targets, arrivals, departures + (moves.top - panel.first)]
        bounds = np.cumsum([2 * count, *map(len, indices)]).tolist()
        system.device.upload(lists[bounds[0] : bounds[-1]], np.concatenate(indices))
        self._sources, self._targets, self._arrivals, self._departures = (lists[i:j] for i, j in pairwise(bounds))

    def _exchange(self, a: Array, sends: list[Message], arrived: Array, buffer: Array) -> None:
        """Send the packed pivot rows, and receive the others' in `arrived`. Move the displaced rows meanwhile."""
        system, panel = self._system, self._panel
        displaced = _rows(buffer, len(self._departures), a.shape[1])
        own = displaced[self._displaced_parts[system.rows.me]]
        receives = [(process, arrived[self._pivot_parts[process]].reshape(-1)) for process in self._others]
        if panel.is_root:
            system.kernels.gather_rows(displaced, a, self._departures)
            sends += [(process, displaced[self._displaced_parts[process]].reshape(-1)) for process in self._others]
        else:
            receives.append((panel.root, own.reshape(-1)))
        system.grid.column_comm.exchange(sends, receives)
        system.kernels.scatter_rows(a, self._targets, own)

    def swap(self, a: Array, pivot_rows: Array, arrived: Array, displaced: Array) -> None:
        """Swap the rows of `a` through these two buffers, and give all ranks the whole pivot rows."""
        system, arrived = self._system, _rows(arrived, *pivot_rows.shape)
        own = arrived[self._pivot_parts[system.rows.me]]
        system.kernels.gather_rows(own, a, self._sources)
        self._exchange(a, [(process, own.reshape(-1)) for process in self._others], arrived, displaced)
        system.kernels.scatter_rows(pivot_rows, self._arrivals, arrived)

    def laswp(self, columns: slice) -> None:
        """Communication in the process column: one exchange, and an allgather of the solved slices."""
        system, panel, kernels, me = self._system, self._panel, self._system.kernels, self._system.rows.me
        a, u = system.a[panel.active, columns], system.u[: panel.width, columns]
        if not system.shares_solve:
            self.swap(a, u, system.memory["packed"], system.memory["displaced"])
            return
        width = slice_width(system.problem, u.shape[1])
        slices = cuts(u.shape[1], width)
        parts = _rows(system.memory["packed"], system.problem.p, panel.width * width)
        own_width = u[:, me * width : (me + 1) * width].shape[1]
        arrived, sends = _rows(system.memory["arrived"], panel.width, own_width), list[Message]()
        for process, part in enumerate(slices):
            if process == me:
                kernels.gather_rows(arrived[self._pivot_parts[me]], a[:, part], self._sources)
            else:
                packed = _rows(parts[process], len(self._sources), part.stop - part.start)
                kernels.gather_rows(packed, a[:, part], self._sources)
                sends.append((process, packed.reshape(-1)))
        self._exchange(a, sends, arrived, system.memory["displaced"])

        own = _rows(parts[me], panel.width, width)[:, :own_width]
        kernels.scatter_rows(own, self._arrivals, arrived)
        _solve(system, panel, own)
        system.grid.column_comm.allgather(parts)
        for process, part in enumerate(slices):
            kernels.copy(u[:, part], _rows(parts[process], panel.width, width)[:, : part.stop - part.start])
