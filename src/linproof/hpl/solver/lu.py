"""Right-looking LU with look-ahead, on any grid and device, and in any precision."""

from collections.abc import Iterator

from linproof.hpl.solver.factor import factor_panel
from linproof.hpl.solver.panel import Panel
from linproof.hpl.solver.schedule import Schedule
from linproof.hpl.solver.swaps import row_exchange
from linproof.hpl.solver.system import System


def eliminate(system: System, blocks: range) -> Iterator[Panel]:
    """Eliminate these block columns. Yield each panel once its update is queued, and its buffer released.

    At the end the matrix holds U, and b has become L^-1 P b. L is not kept, so its rows need no swaps. A mixed solve
    differs as `block_lu` says. The host only queues the work. The schedule puts each part in its own queue, and makes
    it wait for just what it needs.

    Communication in each step: that of `factor_panel`, a bcast of the panel along the process row, and that of
    `RowExchange.laswp` for each chunk of columns.
    """
    problem, schedule, last = system.problem, Schedule(system), system.problem.stored_columns
    for block in blocks:
        panel = Panel(system, block)
        if system.columns.owns(block):
            with schedule.factoring(panel):
                factor_panel(system, panel)  # P [A11; A21] = [L11; L21] U11
        schedule.broadcast(panel)
        swaps = row_exchange(system, panel)

        ahead_stop = problem.span(block + 1)[1] if schedule.looks_ahead else panel.stop
        parts = (panel.stop, ahead_stop, schedule.update_ahead), (ahead_stop, last, schedule.update_behind)
        for first, stop, update in parts:
            for columns in schedule.chunks(first, stop):
                with schedule.swapping(panel, columns):
                    swaps.laswp(columns)
                update(panel, columns)  # U12 = L11^-1 A12, and A22 -= L21 U12

        schedule.end_step()
        yield panel
    schedule.finish()
