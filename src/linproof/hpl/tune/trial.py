"""One trial on the ranks of a grid: it times parts of a solve, and starts no part that the budget cannot hold."""

import time
from collections.abc import Callable

from linproof.hpl.solver.linpack import rehearse_finish, solve
from linproof.hpl.solver.lu import eliminate
from linproof.hpl.solver.system import System
from linproof.hpl.tune import windows
from linproof.hpl.tune.search import SAFETY_FACTOR, Allowance, Timing

# A whole solve is more exact, so it is preferred even if it takes this many times as long as the windows.
_WORTH_OF_WHOLE = 1.5


class _OutOfTime(Exception):
    def __init__(self, needed_seconds: float) -> None:
        self.needed_seconds = needed_seconds


class Trial:
    """All ranks of the grid take the same path, since they share every time that decides it."""

    def __init__(self, system: System, seconds_left: Callable[[], float], on_step: Callable[[], None]) -> None:
        """Only rank 0's `seconds_left` counts."""
        self._system, self._problem, self._comm = system, system.problem, system.grid.comm
        self._seconds_left, self._on_step = seconds_left, on_step
        self._generating = self._solving = 0.0

    def run(self, allowance: Allowance) -> Timing:
        try:
            singles = {} if allowance.steps == 0 else self._single_steps()
            steps = self._choose_steps(singles, allowance.seconds) if allowance.steps is None else allowance.steps
            seconds = self._windows(singles, steps) if steps else self._whole()
        except _OutOfTime as error:
            return Timing(None, None, self._solving, error.needed_seconds)
        return Timing(seconds, steps, self._solving)

    def _has_time_for(self, seconds: float) -> bool:
        return SAFETY_FACTOR * seconds <= self._comm.bcast(self._seconds_left())

    def _need(self, seconds: float) -> None:
        if not self._has_time_for(seconds):
            raise _OutOfTime(seconds)

    def _timed(self, work: Callable[[], None]) -> float:
        """Return the time on the slowest rank. All ranks are idle before and after."""
        self._comm.barrier()
        start = time.perf_counter()
        work()
        self._system.device.synchronize()
        seconds = max(self._comm.allgather(time.perf_counter() - start))
        self._on_step()
        return seconds

    def _generate(self) -> None:
        self._generating = self._timed(self._system.generate)

    def _eliminate(self, first: int, count: int) -> float:
        def work() -> None:
            for _ in eliminate(self._system, range(first, first + count)):
                self._on_step()

        self._generate()
        seconds = self._timed(work)
        self._solving += seconds
        return seconds

    def _single_steps(self) -> dict[int, float]:
        """Time the first step of each window alone. Each bounds the next one's time, so no model is trusted."""
        singles: dict[int, float] = {}
        for block in windows.first_blocks(self._problem):
            if singles:
                last, seconds = next(reversed(singles.items()))
                growth = windows.order_at(self._problem, block) / windows.order_at(self._problem, last)
                self._need(self._generating + seconds * growth**2)
            singles[block] = self._eliminate(block, 1)
        return singles

    def _cost(self, singles: dict[int, float], steps: int) -> float:
        return sum(self._generating + (steps + 1) * seconds for seconds in singles.values())

    def _choose_steps(self, singles: dict[int, float], allowed: float) -> int:
        """Return the length of the windows, or 0 for a whole solve."""
        whole = self._generating + windows.without_overlap(self._problem, singles)
        if lengths := windows.lengths(self._problem):
            steps = max((each for each in lengths if self._cost(singles, each) <= allowed), default=lengths[0])
            cost = self._cost(singles, steps)
            if whole > cost and not (whole <= max(allowed, _WORTH_OF_WHOLE * cost) and self._has_time_for(whole)):
                return steps
        self._need(whole)
        return 0

    def _windows(self, singles: dict[int, float], steps: int) -> float:
        timed: dict[int, float] = {}
        for block in singles:
            self._need(self._cost({each: singles[each] for each in singles.keys() - timed.keys()}, steps))
            timed[block] = self._eliminate(block, 1 + steps)
        finish = self._timed(lambda: rehearse_finish(self._system))
        return windows.with_overlap(self._problem, singles, timed, steps) + finish

    def _whole(self) -> float:
        self._generate()
        seconds = solve(self._system, lambda done: self._on_step()).seconds
        self._solving += seconds
        return seconds
