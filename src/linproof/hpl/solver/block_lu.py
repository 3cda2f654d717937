"""The panel and the block row of a mixed-precision solve, which does not pivot.

It is a block LU: L21 = A21 A11^-1, and U12 = A12. That takes as many operations as two triangular solves, and all
of them are in one GEMM. The matrix keeps L21, U12 and A11^-1, in FP32.
"""

from linproof.hpl.solver.matrix import row_major
from linproof.hpl.solver.mixed_matrix import Scales
from linproof.hpl.solver.panel import Panel
from linproof.hpl.solver.system import System
from linproof.hpl.solver.workspace import operand_words


def factor_without_pivoting(system: System, panel: Panel) -> None:
    """Compute L21, and round it into the panel's buffer. Communication in the process column: a bcast of A11^-1."""
    problem, kernels, scales, width = system.problem, system.kernels.mixed, Scales.of(system.problem), panel.width
    columns = system.columns.local(panel.first, panel.stop)
    a11, a21 = system.a[panel.active, columns][:width], system.a[panel.trailing, columns]
    if panel.is_root:
        kernels.invert(a11, row_major(system.memory["inversion"], width, width, problem.entry_bytes))
    if panel.stop == problem.n:
        return
    inverse = row_major(system.memory["diagonal"], width, width, problem.operand_bytes).T
    if panel.is_root:
        kernels.round(inverse, a11, scales.inverse)
    kernels.round(panel.below, a21, 1.0)
    system.panel_comm.bcast(system.memory["diagonal"], panel.root)
    kernels.gemm(a21, panel.below, inverse, 1 / scales.inverse, 0.0)
    kernels.round(panel.below, a21, scales.lower)


class RowBroadcast:
    """The row exchange where no rows are swapped. Communication in the process column: a bcast for each call."""

    def __init__(self, system: System, panel: Panel) -> None:
        self._system, self._panel = system, panel

    def laswp(self, columns: slice) -> None:
        system, panel, words = self._system, self._panel, operand_words(self._system.problem)
        if panel.is_root:
            system.kernels.mixed.round(system.u[:, columns], system.a[panel.active, columns][: panel.width], 1.0)
        message = system.memory["rounded_u"][columns.start * words : columns.stop * words]
        system.grid.column_comm.bcast(message, panel.root)
