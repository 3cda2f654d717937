"""Factoring one panel with exact partial pivoting, across the ranks of a process column."""

from itertools import pairwise

from linproof.backends.device import Array
from linproof.hpl.solver.exchange import RowExchange
from linproof.hpl.solver.matrix import column_major
from linproof.hpl.solver.panel import Panel
from linproof.hpl.solver.system import System
from linproof.hpl.solver.workspace import FOREGROUND, STRIP


def factor_panel(system: System, panel: Panel) -> None:
    """P [A11; A21] = [L11; L21] U11, from the matrix into the panel's buffer. U11 goes back to the matrix."""
    kernels = system.kernels
    columns = system.columns.local(panel.first, panel.stop)
    in_matrix = system.a[panel.active, columns]
    if system.a.is_left(columns):
        for rows, tile in system.lanes[FOREGROUND].staged(kernels, in_matrix):
            kernels.copy(panel.mine[rows], tile)
    else:
        kernels.copy(panel.mine, in_matrix)
    if system.problem.p == 1:
        kernels.factor(panel.mine, panel.pivots, 0)
    else:
        # A pivot search among ranks for every column would be too slow from Python. A strip takes a few
        # large messages, and bounds the memory of the rank that gathers it.
        for first in range(0, panel.width, STRIP):
            _factor_strip(system, panel, first, min(first + STRIP, panel.width))
    if panel.is_root:
        kernels.copy(in_matrix[: panel.width], panel.top)


def _factor_strip(system: System, panel: Panel, first: int, stop: int) -> None:
    """Gather columns [first, stop) on the root, factor them there, and update the rest where it lives."""
    kernels, column = system.kernels, system.grid.column
    width = stop - first
    pivots = panel.pivots[first:stop]
    my_part = panel.mine[first if panel.is_root else 0 :, first:stop]
    diagonal = system.memory["strip_mail"][: width * width]

    if panel.is_root:
        factored = column_major(system.memory["strip"], panel.bounds[-1] - first, width)
        # Each other rank's rows of the strip, and the contiguous letter in which they travel.
        parts = [factored[top - first : bottom - first] for top, bottom in pairwise(panel.bounds[1:])]
        letters = [_letter(system, width, top - first, bottom - top) for top, bottom in pairwise(panel.bounds[1:])]
        mail = list(zip(panel.stacking[1:], letters, strict=True))
        column.exchange([], mail)
        kernels.copy(factored[: len(my_part)], my_part)
        for part, letter in zip(parts, letters, strict=True):
            kernels.copy(part, _opened(letter, width))
        kernels.factor(factored, pivots, first)
        for part, letter in zip(parts, letters, strict=True):
            kernels.copy(_opened(letter, width), part)
        kernels.copy(_opened(diagonal, width), factored[:width])
        column.exchange(mail, [])
        my_result = factored[: len(my_part)]
    else:
        letter = _letter(system, width, width, len(my_part))
        my_result = _opened(letter, width)
        kernels.copy(my_result, my_part)
        column.exchange([(panel.root, letter)], [])
        column.exchange([], [(panel.root, letter)])
    column.broadcast(diagonal, panel.root)
    column.broadcast(pivots, panel.root)

    # Swap whole rows of the panel, then lay the strip, which getrf has swapped already, over them.
    RowExchange(system, panel, first, stop).apply(panel.mine, panel.top[first:stop])
    kernels.copy(my_part, my_result)
    l11, u12 = panel.top[first:stop, first:stop], panel.top[first:stop, stop:]
    kernels.copy(l11, _opened(diagonal, width))
    rest = panel.mine[stop if panel.is_root else 0 :]
    kernels.solve_lower(l11, u12)  # U12 = L11^-1 A12
    kernels.subtract_product(rest[:, stop:], rest[:, first:stop], u12)  # A22 -= L21 U12


def _letter(system: System, width: int, rows_before: int, rows: int) -> Array:
    return system.memory["strip_mail"][rows_before * width : (rows_before + rows) * width]


def _opened(letter: Array, width: int) -> Array:
    return letter.reshape(width, len(letter) // width).T
