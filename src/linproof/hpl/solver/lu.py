"""Right-looking LU of [A | b] with partial pivoting and look-ahead, on any grid and device."""

from collections.abc import Iterator

from linproof.hpl.solver.panel import Panel, RowExchange, factor_panel
from linproof.hpl.solver.system import System
from linproof.hpl.solver.updates import Updates


def eliminate(system: System, blocks: range) -> Iterator[Panel]:
    """Eliminate these block columns. Yield each panel once its update is queued.

    At the end the matrix holds U, and b has become L^-1 P b. L is not kept, so its rows need no swaps. The foreground
    does all messages and all that the next panel waits for; the background does the rest.

    Communication in each step: that of `factor_panel`, a bcast of the panel along the process row, and that of
    `RowExchange.laswp` for each chunk of columns.
    """
    problem, updates = system.problem, Updates(system)
    look_ahead = problem.look_ahead and updates.overlap
    for block in blocks:
        panel = Panel(system, block)
        if system.columns.owns(block):
            with system.tracer.span("panel", block):
                factor_panel(system, panel)  # P [A11; A21] = [L11; L21] U11
        with system.tracer.span("broadcast", block):
            system.grid.row_comm.bcast(panel.message, system.columns.owner(block))
        swaps = RowExchange(system, panel, 0, panel.width)

        ahead_stop = problem.span(block + 1)[1] if look_ahead else panel.stop
        parts = (panel.stop, ahead_stop, updates.run_now), (ahead_stop, problem.n + 1, updates.start)
        for first, stop, update in parts:
            for columns in updates.chunks(first, stop):
                updates.finish(columns)
                with system.tracer.span("swap", block):
                    swaps.laswp(system.a[panel.active, columns], system.u[: panel.width, columns])
                update(panel, columns)  # U12 = L11^-1 A12, and A22 -= L21 U12

        if not look_ahead:
            updates.finish_all()
        system.device.limit_run_ahead()
        yield panel
    updates.finish_all()
