"""`linproof run`, `xhpl` and `xhpl_mxp`: the report, notes and progress on stderr, and JSON."""

import os
import sys
import threading
from contextlib import nullcontext
from typing import TextIO

from msgspec.structs import replace

from linproof import api
from linproof.cli import hpl_mxp_sh, hpl_sh, run_text, trace_text
from linproof.cli.binding_text import binding_table
from linproof.cli.parameters import Version, command, parameter
from linproof.cli.progress import ProgressDisplay
from linproof.cli.run_files import ReportDevice, RunJson
from linproof.cli.signals import exit_on_signal
from linproof.cli.streams import print_findings
from linproof.core.errors import Interrupted, LinproofError, UsageError
from linproof.core.finding import failures
from linproof.core.outputs import attempt_each
from linproof.core.overwriting import STDOUT
from linproof.core.streams import put
from linproof.core.text import printable
from linproof.core.version import __version__
from linproof.hpl import mxp_report, report
from linproof.hpl.events import Advanced, Ended, Event, Noted, Planned, RunLog, Skipped, Solved, Started, Stopped
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.record import Plan
from linproof.hpl.result import Result
from linproof.launch.launchers import world_to_join

_MAX_NOTES_PER_ID = 5
# Once its plan is accepted, a run that ends with one of these has failed, and was not refused.
_RANK_FAILURES = ("rank-failed", "rank-lost", "rank-hung")


class RunDisplay:
    """Rank 0's listener. Everything is flushed as it comes, since the process may be killed at any time."""

    def __init__(self, log: RunLog, options: RunOptions) -> None:
        self._log, self._json_name, self._trace_name = log, options.json, options.trace
        self._inputs = options.dat, options.hostfile
        self._json: RunJson | None = None
        self._report_device: ReportDevice | None = None
        self._report: TextIO | None = None
        self._is_mxp_layout, self._loops = options.program == "xhpl_mxp", options.test_loop
        # The stdout of a drop-in holds its report and nothing else.
        self._summary_to_stderr = options.program in ("xhpl", "xhpl_mxp") or options.json == STDOUT
        self._progress = ProgressDisplay()
        self._started = self._closed = self._saving_failed = False
        # The watchdog and the signal thread send events too.
        self._lock = threading.RLock()

    def check_json(self) -> None:
        """Check the JSON file. Under a launcher this is done with the plan, so that an error reaches all ranks."""
        if self._json is None and self._json_name is not None:
            self._json = RunJson(self._json_name, *self._inputs)

    def __call__(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, Advanced):
                self._progress.show(event)
                return
            self._progress.clear()
            self._log(event)
            self._show(event)

    def _show(self, event: Event) -> None:
        match event:
            case Planned(plan):
                self._show_plan(plan)
            case Started():
                self._start()
            case Solved(result):
                self._report_result(self._block(result))
            case Skipped(problem):
                self._to_report(mxp_report.skipped_block(problem) if self._is_mxp_layout else report.SKIPPED_TEST)
            case Noted(finding):
                if sum(each.id == finding.id for each in self._log.findings[-1000:]) <= _MAX_NOTES_PER_ID:
                    print_findings(finding)
            case Stopped(finding):
                print_findings(*event.findings)
                self._close(was_refused=not (self._started or (self._log.plan and finding.id in _RANK_FAILURES)))
            case Ended():
                self._end()
        self._save_so_far()

    def _show_plan(self, plan: Plan) -> None:
        self.check_json()
        if plan.refused or plan.dat is None:
            print_findings(*(finding for finding in plan.findings if finding.severity != "info"))
            self._close(was_refused=True)
            return
        if not (self._json_name == STDOUT and plan.dat.output == "stdout"):
            self._report_device = ReportDevice(plan.dat.output, self._json, *self._inputs)
        print_findings(*plan.findings)
        sys.stderr.write(run_text.headline(plan) + binding_table(plan.placements))
        if plan.dat.output not in ("stdout", "stderr"):
            sys.stderr.write(f"The report goes to {printable(plan.dat.output)}.\n")

    def _start(self) -> None:
        """Open the files. None is changed before this, so a refused run leaves the last run's files."""
        plan = self._log.plan
        assert plan and plan.dat
        with self._report_device.opening() if self._report_device else nullcontext() as stream:
            if self._json and not self._closed:
                self._json.save_so_far(self._document)
        self._report, self._started = stream, True
        about = plan.dat, __version__, printable(plan.hardware), plan.solver
        self._to_report(mxp_report.preamble(*about, self._loops) if self._is_mxp_layout else report.preamble(*about))

    def _block(self, result: Result) -> str:
        plan, earlier = self._log.plan, len(self._log.results) - 1
        assert plan and plan.dat
        if self._is_mxp_layout:
            return mxp_report.result_block(result, plan.dat.threshold, earlier % self._loops + 1, self._loops)
        return report.result_block(result, first=not earlier)

    def _end(self) -> None:
        log, plan = self._log, self._log.plan
        assert plan and plan.dat
        closing = mxp_report.CLOSING if self._is_mxp_layout else report.closing(plan.dat, log.results, log.skipped)
        summary = "\n" + run_text.summary(plan, log.results, log.skipped, log.rate_verdict) + self._trace_text(plan)
        attempt_each(
            self._close,
            lambda: self._to_report(closing),
            lambda: sys.stderr.write(summary) if self._summary_to_stderr else put(sys.stdout, summary),
        )

    def _trace_text(self, plan: Plan) -> str:
        log, name = self._log, self._trace_name
        if name is None:
            return trace_text.advice_to_trace(plan, log.results)
        is_written = not any(each.subject == name for each in failures(log.findings))
        return trace_text.summary(name, log.results, log.traces, is_written=is_written)

    def _to_report(self, lines: str) -> None:
        if self._report:
            put(self._report, lines)

    def _report_result(self, block: str) -> None:
        """Write a result to the report. If that fails, write it to stderr, since it may have taken hours."""
        try:
            self._to_report(block)
        except LinproofError:
            sys.stderr.write(block)
            raise

    def _save_so_far(self) -> None:
        """Update the JSON file. A failure only warns, since the report is intact and there may be room again later."""
        try:
            if self._json and self._started and not self._closed:
                self._json.save_so_far(self._document)
        except LinproofError as error:
            if not self._saving_failed:
                print_findings(*(replace(each, severity="warn") for each in error.findings))
            self._saving_failed = True

    def _document(self) -> str:
        return self._log.document().to_json()

    def _close(self, *, was_refused: bool = False) -> None:
        """Write the final JSON. A refused run writes no file, but stdout or a pipe still gets its findings."""
        if not self._closed:
            self._closed = True
            self.check_json()
            if self._json and not (was_refused and self._json.is_file):
                self._json.save(self._document())


@command(RunOptions, hpl_sh.PARAMETERS, hpl_sh.take_dat_option)
def run(options: RunOptions) -> int:
    """Run Linpack. With no arguments: on all the GPUs of this node or job, for about a minute."""
    return _run(options)


@command(RunOptions, (parameter("version", Version, False), *hpl_sh.PARAMETERS), hpl_sh.take_dat_option)
def xhpl(options: RunOptions) -> int:
    """Run the tests of ./HPL.dat, as netlib's xhpl does. With no launcher it starts the ranks itself."""
    return _run(replace(options, dat=options.dat or "HPL.dat", program="xhpl"))


@command(hpl_mxp_sh.MxpOptions, hpl_mxp_sh.PARAMETERS, hpl_mxp_sh.translate_flags)
def xhpl_mxp(options: hpl_mxp_sh.MxpOptions) -> int:
    """Run HPL-MxP with the flags of NVIDIA's hpl-mxp.sh. Its tuning flags are accepted, and have no effect."""
    if options.ucx_tls:
        os.environ["UCX_TLS"] = options.ucx_tls
    return _run(options.part(RunOptions))


def _run(options: RunOptions) -> int:
    log, launcher = RunLog(), world_to_join(os.environ)
    prints = launcher is None or launcher.rank == 0

    def on_other_ranks(event: Event) -> None:
        log(event)
        # Rank 0 prints the results, but only this rank knows why it ends the job.
        if isinstance(event, Stopped):
            print_findings(*event.findings)

    display = RunDisplay(log, options)
    listener = display if prints else on_other_ranks
    if launcher:
        exit_on_signal(lambda finding: listener(Stopped(finding)) if prints else None)
    else:
        display.check_json()
    try:
        api.run_with_listener(options, listener)
    except Interrupted as interruption:
        listener(Stopped(interruption.finding()))
        raise
    except UsageError as error:
        print_findings(*(error.findings if prints else ()))
        return error.exit_status
    except LinproofError as error:
        if prints:
            listener(Stopped(error.findings[-1], error.findings[:-1]))
        return error.exit_status
    return int(not log.passed)
