"""Right-looking LU of [A | b] with partial pivoting and look-ahead, on any grid and device."""

from collections.abc import Iterator

from linproof.hpl.solver.exchange import RowExchange
from linproof.hpl.solver.panel import Panel
from linproof.hpl.solver.panel_factor import factor_panel
from linproof.hpl.solver.system import System
from linproof.hpl.solver.updates import Updates


def eliminate(system: System, blocks: range) -> Iterator[Panel]:
    """Eliminate these block columns, yielding each panel once its update is queued.

    After all of them the matrix holds U, and b has become L^-1 P b. L is not kept, so its rows need no swaps.
    The foreground does all that the next panel waits for, and every message; the background does the rest.
    """
    problem, updates = system.problem, Updates(system)
    look_ahead = problem.look_ahead and updates.overlap
    for block in blocks:
        panel = Panel(system, block)
        if system.columns.owns(block):
            factor_panel(system, panel)  # P [A11; A21] = [L11; L21] U11
        system.grid.row.broadcast(panel.message, system.columns.owner(block))
        swaps = RowExchange(system, panel, 0, panel.width)

        ahead_stop = problem.span(block + 1)[1] if look_ahead else panel.stop
        for first, stop, update in ((panel.stop, ahead_stop, updates.now), (ahead_stop, problem.n + 1, updates.start)):
            for columns in updates.chunks(first, stop):
                updates.finish(columns)
                swaps.apply(system.a[panel.active, columns], system.u[: panel.width, columns])
                update(panel, columns)  # U12 = L11^-1 A12, and A22 -= L21 U12

        if not look_ahead:
            updates.finish_all()
        system.device.pace()
        yield panel
    updates.finish_all()
