"""A run as the user sees it: HPL's report, notes and progress on stderr, and JSON."""

import sys
import threading
from functools import cached_property
from typing import TextIO

from msgspec.structs import replace

from linproof import __version__
from linproof.api.outcome import Outcome
from linproof.api.site_policy import policy_for_rates
from linproof.cli import text
from linproof.cli.outputs import STDOUT, RunDestination, attempt_each, json_text, open_report
from linproof.cli.progress import ProgressDisplay
from linproof.cli.streams import put, say, tell
from linproof.formats import report
from linproof.records.errors import LinproofError
from linproof.records.events import Ended, Event, Noted, Planned, Progress, Skipped, Solved, Stopped
from linproof.records.finding import Finding
from linproof.records.plan import Plan
from linproof.records.request import Request
from linproof.rules.rate import judge_rate

_MOST_NOTES_OF_A_KIND = 5


class RunDisplay:
    """Rank 0's listener. Everything is flushed as it comes, since the process may be killed at any time."""

    def __init__(self, outcome: Outcome, request: Request, json: str | None, *, drop_in: bool) -> None:
        self._outcome, self._json_name = outcome, json
        self._inputs = request.dat_path, request.hostfile
        self._report: TextIO | None = None
        # xhpl's stdout holds netlib's layout and nothing else.
        self._summary_is_a_note = drop_in or json == STDOUT
        self._progress = ProgressDisplay()
        self._closed = self._saving_failed = False
        self._rate_verdict: Finding | None = None
        # The watchdog and the signal thread speak too.
        self._lock = threading.RLock()

    @cached_property
    def _json(self) -> RunDestination | None:
        """Not made at once: an error in its name has to reach the other ranks too."""
        return None if self._json_name is None else RunDestination("--json", self._json_name, *self._inputs)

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
                self._begin(plan)
            case Solved(result):
                self._report_result(report.result_block(result, first=len(outcome.results) == 1))
            case Skipped():
                self._to_report(report.SKIPPED_TEST)
            case Noted(finding):
                if sum(each.id == finding.id for each in outcome.findings[-1000:]) <= _MOST_NOTES_OF_A_KIND:
                    say(finding)
            case Stopped():
                say(*event.findings)
                self._close()
            case Ended():
                self._end()
        self._save_so_far()

    def _begin(self, plan: Plan) -> None:
        if self._json:
            self._json.save_so_far(self._document)
        if plan.refused or plan.dat is None:
            say(*(finding for finding in plan.findings if finding.severity != "info"))
            self._close()
            return
        if not (self._json_name == STDOUT and plan.dat.output == "stdout"):
            self._report = open_report(plan.dat.output, *self._inputs)
        say(*plan.findings)
        tell(text.headline(plan) + text.binding_table(plan.placements))
        if self._report not in (None, sys.stdout, sys.stderr):
            tell(f"The report goes to {text.printable(plan.dat.output)}.\n")
        self._to_report(report.preamble(plan.dat, __version__, text.printable(plan.hardware), plan.moduli))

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
            if self._json and not self._closed:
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

    def _close(self) -> None:
        if self._json and not self._closed:
            self._closed = True
            self._json.save(self._document())
