"""A run as the user sees it: HPL's report, notes and progress on stderr, and JSON."""

import sys
import threading
from contextlib import nullcontext
from typing import TextIO

from msgspec.structs import replace

from linproof import __version__
from linproof.cli import text
from linproof.cli.outputs import attempt_each, json_text
from linproof.cli.overwriting import STDOUT
from linproof.cli.progress import ProgressDisplay
from linproof.cli.run_files import ReportDevice, RunJson
from linproof.cli.streams import put, say, tell
from linproof.core.errors import LinproofError
from linproof.core.finding import Finding
from linproof.core.text import printable
from linproof.health.site_policy import policy_for_rates
from linproof.hpl import report
from linproof.hpl.events import Ended, Event, Noted, Outcome, Planned, Progress, Skipped, Solved, Started, Stopped
from linproof.hpl.plan.record import Plan
from linproof.hpl.rate import judge_rate
from linproof.hpl.request import Request

_MOST_NOTES_OF_A_KIND = 5
# Once its plan is accepted, a run that ends with one of these has failed, and was not refused.
_FAILURES_OF_RANKS = ("rank-failed", "rank-lost", "rank-hung")


class RunDisplay:
    """Rank 0's listener. Everything is flushed as it comes, since the process may be killed at any time."""

    def __init__(self, outcome: Outcome, request: Request, json: str | None, *, drop_in: bool) -> None:
        self._outcome, self._json_name = outcome, json
        self._inputs = request.dat_path, request.hostfile
        self._json: RunJson | None = None
        self._device: ReportDevice | None = None
        self._report: TextIO | None = None
        # xhpl's stdout holds netlib's layout and nothing else.
        self._summary_is_a_note = drop_in or json == STDOUT
        self._progress = ProgressDisplay()
        self._started = self._closed = self._saving_failed = False
        self._rate_verdict: Finding | None = None
        # The watchdog and the signal thread speak too.
        self._lock = threading.RLock()

    def check_json(self) -> None:
        """Under a launcher this waits for the plan, with which an error reaches the other ranks too."""
        if self._json is None and self._json_name is not None:
            self._json = RunJson(self._json_name, *self._inputs)

    def __call__(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, Progress):
                self._progress.show(event)
                return
            self._progress.clear()
            self._outcome(event)
            self._show(event)

    def _show(self, event: Event) -> None:
        outcome = self._outcome
        match event:
            case Planned(plan):
                self._announce(plan)
            case Started():
                self._start()
            case Solved(result):
                self._report_result(report.result_block(result, first=len(outcome.results) == 1))
            case Skipped():
                self._to_report(report.SKIPPED_TEST)
            case Noted(finding):
                if sum(each.id == finding.id for each in outcome.findings[-1000:]) <= _MOST_NOTES_OF_A_KIND:
                    say(finding)
            case Stopped(finding):
                say(*event.findings)
                self._close(was_refused=not (self._started or (outcome.plan and finding.id in _FAILURES_OF_RANKS)))
            case Ended():
                self._end()
        self._save_so_far()

    def _announce(self, plan: Plan) -> None:
        self.check_json()
        if plan.refused or plan.dat is None:
            say(*(finding for finding in plan.findings if finding.severity != "info"))
            self._close(was_refused=True)
            return
        if not (self._json_name == STDOUT and plan.dat.output == "stdout"):
            self._device = ReportDevice(plan.dat.output, self._json, *self._inputs)
        say(*plan.findings)
        tell(text.headline(plan) + text.binding_table(plan.placements))
        if plan.dat.output not in ("stdout", "stderr"):
            tell(f"The report goes to {printable(plan.dat.output)}.\n")

    def _start(self) -> None:
        """No file is changed before this, so a run that is refused leaves the last run's."""
        plan = self._outcome.plan
        assert plan and plan.dat
        with self._device.opening() if self._device else nullcontext() as stream:
            if self._json and not self._closed:
                self._json.save_so_far(self._document)
        self._report, self._started = stream, True
        self._to_report(report.preamble(plan.dat, __version__, printable(plan.hardware), plan.moduli))

    def _end(self) -> None:
        outcome, plan = self._outcome, self._outcome.plan
        assert plan and plan.dat
        self._judge_rate(plan)
        closing = report.closing(plan.dat, outcome.results, outcome.skipped)
        summary = "\n" + text.summary(plan, outcome.results, outcome.skipped, self._rate_verdict)
        attempt_each(
            self._close,
            lambda: self._to_report(closing),
            lambda: tell(summary) if self._summary_is_a_note else put(sys.stdout, summary),
        )

    def _judge_rate(self, plan: Plan) -> None:
        if best := text.best_result(self._outcome.results):
            policy, cautions = policy_for_rates()
            say(*cautions)
            self._rate_verdict = judge_rate(policy, plan, best)
            self._outcome.findings += (each for each in (*cautions, self._rate_verdict) if each.severity == "warn")

    def _to_report(self, lines: str) -> None:
        if self._report:
            put(self._report, lines)

    def _report_result(self, block: str) -> None:
        """It may have taken hours, so it goes to stderr rather than nowhere."""
        try:
            self._to_report(block)
        except LinproofError:
            tell(block)
            raise

    def _save_so_far(self) -> None:
        """Once the tests have begun they go on: their report is whole, and there may be room again by the end."""
        try:
            if self._json and self._started and not self._closed:
                self._json.save_so_far(self._document)
        except LinproofError as error:
            if not self._saving_failed:
                say(*(replace(each, severity="warn") for each in error.findings))
            self._saving_failed = True

    def _document(self) -> str:
        outcome = self._outcome
        return json_text(
            complete=outcome.complete,
            results=outcome.results,
            ranks=outcome.plan.placements if outcome.plan else [],
            findings=outcome.findings,
            rate_verdict=self._rate_verdict,
        )

    def _close(self, *, was_refused: bool = False) -> None:
        """A refused run writes no file. Stdout or a pipe still gets its findings."""
        if not self._closed:
            self._closed = True
            self.check_json()
            if self._json and not (was_refused and self._json.is_file):
                self._json.save(self._document())
