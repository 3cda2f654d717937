"""Progress on stderr: a live bar on a terminal, and sparse plain lines in a log."""

import sys
import time

from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn
from rich.progress import Progress as Bar

from linproof.core.units import format_seconds
from linproof.hpl.events import ANNOUNCED_ORDER, Advanced

_LINES_PER_TEST = 20
_MIN_SECONDS_BETWEEN_LINES = 5
_COLUMNS = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[state]}")


class ProgressDisplay:
    def __init__(self) -> None:
        self._bar: Bar | None = None
        self._last_line = time.monotonic()

    def show(self, event: Advanced) -> None:
        problem, state = event.problem, str(event.stage)
        expected = event.seconds / event.done if event.done else 0
        if event.stage == "solving" and event.done == 1 and problem.options.is_mixed:
            # The fraction counts only the LU, and the number of steps is not known in advance.
            state = "refining"
        elif event.stage == "solving" and event.done:
            left = expected - event.seconds
            state = f"about {format_seconds(left) if left >= 10 else f'{max(left, 1):.0f} s'} left"
        if event.stage == "solving" and not sys.stderr.isatty():
            state = f"{event.done:.0%} done, {state}"
        is_news = event.stage == "starting" and problem.n >= ANNOUNCED_ORDER
        title = f"HPL-MxP, {problem.label}" if problem.options.is_mixed else problem.label
        self.show_state(title, event.done, state, expected / _LINES_PER_TEST, is_news=is_news)

    def show_state(self, title: str, done: float, state: str, pause: float, *, is_news: bool) -> None:
        """Update the bar. In a log, write a line only if it `is_news`, or if `pause` seconds have passed."""
        if sys.stderr.isatty():
            if self._bar is None:
                self._bar = Bar(*_COLUMNS, console=Console(stderr=True), transient=True, redirect_stdout=False)
                self._bar.add_task("", total=1.0, state="")
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], description=title, completed=done, state=state)
        elif is_news or time.monotonic() - self._last_line >= max(_MIN_SECONDS_BETWEEN_LINES, pause):
            self._last_line = time.monotonic()
            sys.stderr.write(f"{title}: {state}\n")

    def clear(self) -> None:
        """Remove the bar. Call this before printing anything else."""
        if self._bar:
            self._bar.stop()
        self._bar = None
