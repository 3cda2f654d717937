"""The trailing update, chunk by chunk: who does each, and the job that last touched it."""

from bisect import bisect_right
from functools import partial
from itertools import pairwise

from linproof.backends.device import Job, Kernels
from linproof.hpl.solver.cpu_share import CpuShare
from linproof.hpl.solver.lanes import Lane
from linproof.hpl.solver.panel import Panel
from linproof.hpl.solver.system import System
from linproof.hpl.solver.workspace import BACKGROUND, FOREGROUND, STREAMING, chunk_width


def _update(system: System, panel: Panel, columns: slice, lane: Lane, kernels: Kernels) -> None:
    u12, a22 = system.u[: panel.width, columns], system.a[panel.trailing, columns]
    kernels.solve_lower(panel.top, u12)  # U12 = L11^-1 A12
    is_on_host = system.a.is_left(columns)
    if panel.is_root:
        (kernels.transfer if is_on_host else kernels.copy)(system.a[panel.active, columns][: panel.width], u12)
    if not is_on_host:
        lane.subtract_product(kernels, a22, panel.below, u12)  # A22 -= L21 U12
        return
    for rows, tile in lane.staged(kernels, a22):
        lane.subtract_product(kernels, tile, panel.below[rows], u12)
        kernels.transfer(a22[rows], tile)


class Updates:
    """Chunks keep their borders from step to step. Each of the host's block columns is one."""

    def __init__(self, system: System) -> None:
        problem, border, width = system.problem, system.a.border, system.a.shape[1]
        # A lone CPU has nothing to hide its panel behind, and dgemm is fastest in one piece.
        self.overlap = system.device.concurrent or problem.ranks > 1
        step = chunk_width(problem, width) if self.overlap else problem.n + 1
        self._borders = [*range(0, border, problem.nb), *range(border, width, step)]
        self._system, self._cpu = system, CpuShare(system)
        self._jobs: dict[int, Job] = {}

    def _chunk_of(self, columns: slice) -> int:
        return bisect_right(self._borders, columns.start)

    def chunks(self, first: int, stop: int) -> list[slice]:
        """My part of the global columns [first, stop), cut at the borders."""
        mine = self._system.columns.local(first, stop)
        inner = (border for border in self._borders[self._chunk_of(mine) :] if border < mine.stop)
        return [slice(*ends) for ends in pairwise((mine.start, *inner, mine.stop)) if ends[0] < ends[1]]

    def now(self, panel: Panel, columns: slice) -> None:
        _update(self._system, panel, columns, self._system.lanes[FOREGROUND], self._system.kernels)

    def start(self, panel: Panel, columns: slice) -> None:
        system, chunk = self._system, self._chunk_of(columns)
        if self._cpu.takes(panel, columns):
            self._jobs[chunk] = self._cpu.start(panel, columns)
            return
        lane = STREAMING[chunk % len(STREAMING)] if system.a.is_left(columns) else BACKGROUND
        self._jobs[chunk] = system.device.fork(partial(_update, system, panel, columns, system.lanes[lane]), lane)

    def finish(self, columns: slice) -> None:
        if (job := self._jobs.pop(self._chunk_of(columns), None)) is not None:
            self._system.device.join(job)

    def finish_all(self) -> None:
        while self._jobs:
            self._system.device.join(self._jobs.popitem()[1])
