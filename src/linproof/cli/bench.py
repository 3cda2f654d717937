"""`linproof bench`."""

import sys

from linproof import api
from linproof.benchmark.options import BenchOptions
from linproof.cli.bench_text import bench_text
from linproof.cli.parameters import command
from linproof.cli.progress import ProgressDisplay
from linproof.core.text import printable
from linproof.workloads.measurement import Progress


class _Display(ProgressDisplay):
    def __init__(self) -> None:
        super().__init__()
        self._stage: str | None = None

    def __call__(self, progress: Progress) -> None:
        if self._stage is None:
            sys.stderr.write(f"{printable(progress.title)}.\n")
        is_news, self._stage = progress.stage != self._stage, progress.stage
        self.show_state(progress.stage, progress.done or 0, progress.detail, 0, is_news=is_news)


@command(BenchOptions)
def bench(options: BenchOptions) -> int:
    """Measure matrix products, copies and collectives, check their data, and say whether each figure is good."""
    display = _Display()
    try:
        answer = api.bench.with_options(options, display)
    finally:
        display.clear()
    answer.write(bench_text(answer.found))
    return int(answer.found.verdict != "passed")
