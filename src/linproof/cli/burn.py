"""`linproof burn`."""

import shlex
import sys
from collections import Counter

from linproof import api
from linproof.burnin.options import BurnOptions
from linproof.cli.parameters import command
from linproof.cli.progress import ProgressDisplay
from linproof.cli.report import report_text
from linproof.cli.streams import print_findings
from linproof.core.errors import Interrupted
from linproof.core.text import printable
from linproof.workloads.measurement import Progress

_LINES_PER_BURN = 100
_MOST_OF_A_KIND = 5


class BurnDisplay(ProgressDisplay):
    """Shows how far a burn is on stderr, and each fault at once."""

    def __init__(self) -> None:
        super().__init__()
        self._stage: str | None = None
        self._shown, self._named = Counter[str](), set[tuple[str, str]]()

    def __call__(self, progress: Progress) -> None:
        if progress.done is not None and self._stage is None:
            sys.stderr.write(f"{printable(progress.title)}.\n")
        # A board that is wrong in every run must not use up the lines of its kind.
        for finding in (each for each in progress.findings if (each.id, each.subject) not in self._named):
            self._named.add((finding.id, finding.subject))
            self._shown[finding.id] += 1
            if self._shown[finding.id] <= _MOST_OF_A_KIND:
                self.clear()
                print_findings(finding)
        if progress.done is not None:
            is_news, self._stage = progress.stage != self._stage, progress.stage
            pause = (progress.total_seconds or 0) / _LINES_PER_BURN
            self.show_state(progress.stage, progress.done, progress.detail, pause, is_news=is_news)


@command(BurnOptions)
def burn(options: BurnOptions) -> int:
    """Burn in this node, this Slurm job's nodes or a list of hosts, and name what is faulty."""
    display = BurnDisplay()
    try:
        answer = api.burn.with_options(options, display)
    except Interrupted as interruption:
        display.clear()
        print_findings(
            interruption.finding("the burn", f"Continue with: linproof burn --resume --out {shlex.quote(options.out)}")
        )
        raise
    finally:
        display.clear()
    answer.write(report_text(answer.found))
    return int(answer.found.verdict != "passed")
