"""The public functions that plan, run and tune Linpack, and read its reports."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from linproof.api.functions import Answer, answer_of, in_python_terms, public
from linproof.core.children import pass_to_stderr
from linproof.core.errors import LinproofError, UsageError
from linproof.core.finding import failures
from linproof.core.options import path as parse_path
from linproof.core.outputs import Outputs
from linproof.core.overwriting import json_kind
from linproof.core.text import encode
from linproof.hpl.options import PlanOptions, RunOptions, TuneOptions
from linproof.launch.launchers import world_to_join
from linproof.workloads.measurement import OnProgress, Progress

if TYPE_CHECKING:
    from linproof.doctor.output_capture import OutputCapture
    from linproof.hpl.events import Listener, RunLog
    from linproof.hpl.plan.answer import PlanDocument, Planning
    from linproof.hpl.result import Result, Results
    from linproof.hpl.tune.answer import TuneDocument, Tuning
    from linproof.hpl.tune.record import TuneListener


@contextmanager
def _explaining_failures() -> "Iterator[tuple[OutputCapture, Callable[[bytes], None]]]":
    """Yield a capture of the ranks' output, and the callback that feeds it. Add its causes to an error."""
    from linproof.doctor.output_capture import OutputCapture

    capture = OutputCapture()

    def on_output(data: bytes) -> None:
        capture.add(data)
        pass_to_stderr(data)

    try:
        yield capture, on_output
    except LinproofError as error:
        if isinstance(error, UsageError) or not (causes := capture.causes_of(error.findings[-1])):
            raise
        raise LinproofError(*causes, *error.findings) from None


def run_with_listener(options: RunOptions, listener: "Listener") -> None:
    """Run Linpack, and pass each event to the listener. Add the causes to a failure, and the verdict to the end."""
    from linproof.health.site_policy import policy_for_rates
    from linproof.hpl.events import Ended, Event, Noted, RunLog, Stopped
    from linproof.hpl.rate import judge_rate
    from linproof.hpl.result import best_result
    from linproof.workloads.linpack_run import run_linpack

    log = RunLog()

    def on_event(event: Event) -> None:
        log(event)
        if isinstance(event, Stopped):
            event = Stopped(event.finding, (*capture.causes_of(event.finding), *event.causes))
        elif isinstance(event, Ended) and log.plan and (best := best_result(log.results)):
            policy, warnings = policy_for_rates()
            for warning in warnings:
                listener(Noted(warning))
            event = Ended(judge_rate(policy, log.plan, best))
        listener(event)

    with _explaining_failures() as (capture, on_output):
        run_linpack(options, on_event, on_output)


@public(RunOptions)
def run(options: RunOptions, progress: OnProgress) -> "Answer[RunLog, Results]":
    """Run Linpack as `linproof run` does, but write no report. Return a list of `Result` that also has `findings`.

    A test that fails its residual check is returned, with `passed` False. Raises UsageError for a bad argument or
    file, and LinproofError if a test could not run. That error's `results` are the tests that did.
    """
    from linproof.hpl.events import Event, RunDocument, RunLog, Stopped
    from linproof.hpl.result import Results
    from linproof.workloads.linpack_run import progress_of

    log, launcher = RunLog(), world_to_join(os.environ)
    json = options.json if launcher is None or launcher.rank == 0 else None
    outputs = Outputs(options.dat, options.hostfile, json=(json, json_kind(RunDocument)))

    def listener(event: Event) -> None:
        known = len(log.findings)
        log(event)
        if launcher and isinstance(event, Stopped):
            # This process is about to be ended, so no exception can say why.
            pass_to_stderr(encode(f"linproof: {in_python_terms(RunOptions, LinproofError(*event.findings))}\n"))
        progress(progress_of(event, options, log.plan.hardware if log.plan else "", log.findings[known:]))

    def results() -> Results:
        if not log.complete:
            error = LinproofError(*failures(log.findings))
            error.results = log.results
            raise error
        return Results(log.results, tuple(log.findings), log.rate_verdict, tuple(log.traces))

    try:
        run_with_listener(replace(options, program="linproof.run"), listener)
    except LinproofError as error:
        error.results = log.results
        raise
    # A refused run must not replace the last run's file.
    return Answer(log, results, answer_of(log, log.document, outputs if log.results else Outputs()).write)


def read_results(path: str | os.PathLike[str]) -> "list[Result]":
    """Return the results in the report of any HPL or in the JSON of `run`, in order, whatever their verdicts.

    Raises UsageError if the file cannot be read, is not text, or is past a limit.
    """
    from linproof.hpl.report_reader import Reported
    from linproof.results.answer import read_file

    return [each.result for each in read_file(parse_path("path", path)) if isinstance(each, Reported)]


@public(PlanOptions)
def plan(options: PlanOptions, progress: OnProgress) -> "Answer[Planning, PlanDocument]":
    """Work out what `run` would do with these arguments, on this node, this job's nodes or a saved `machine`.

    A plan that cannot run is returned too, with a finding of severity "fail". With `emit`, `emitted` holds the text.
    """
    from linproof.hpl.plan.answer import PlanDocument, plan_run

    outputs = Outputs(
        options.dat, *options.machine or (), options.hostfile, json=(options.json, json_kind(PlanDocument))
    )
    planning = plan_run(options)
    return answer_of(planning, planning.document, outputs)


def tune_with_listener(tuning: "Tuning", listener: "TuneListener") -> None:
    """Tune, and pass each event to `tuning` and then to the listener. Add the causes to a failure."""
    from linproof.hpl.events import Stopped
    from linproof.hpl.tune.record import TuneEvent
    from linproof.workloads.linpack_tuning import tune_linpack

    if tuning.launcher is None:
        tuning.check_outputs()
    with _explaining_failures() as (capture, on_output):

        def on_event(event: TuneEvent) -> None:
            if isinstance(event, Stopped):
                event = Stopped(event.finding, (*capture.causes_of(event.finding), *event.causes))
            tuning(event)
            listener(event)

        tune_linpack(tuning.options, tuning.began + tuning.options.budget, on_event, on_output)


@public(TuneOptions)
def tune(options: TuneOptions, progress: OnProgress) -> "Answer[Tuning, TuneDocument]":
    """Find the fastest NB, grid, rank order and transport within `budget`, by timing shortened solves.

    The rates are estimates, and not results. A tuning that was refused, had too little time or lost a rank is returned
    too, with a finding of severity "fail". With `emit`, `emitted` holds the HPL.dat.
    """
    from linproof.hpl.events import Stopped
    from linproof.hpl.tune.answer import Tuning
    from linproof.hpl.tune.record import Trying, TuneEvent

    tuning, known = Tuning(replace(options, program="linproof.tune")), 0

    def listener(event: TuneEvent) -> None:
        nonlocal known
        if tuning.launcher and isinstance(event, Stopped):
            # This process is about to be ended, so no exception can say why.
            pass_to_stderr(encode(f"linproof: {in_python_terms(TuneOptions, LinproofError(*event.findings))}\n"))
        new, known = tuple(tuning.findings[known:]), len(tuning.findings)
        title = f"Tuning on {tuning.plan.hardware}" if tuning.plan and tuning.plan.hardware else "Tuning"
        detail = event.setting.label if isinstance(event, Trying) else ""
        done = min(tuning.spent_seconds / options.budget, 1.0)
        progress(Progress(title, type(event).__name__.lower(), detail, done, options.budget, new))

    tune_with_listener(tuning, listener)
    document = tuning.document()
    return Answer(tuning, lambda: document, partial(tuning.write, document))
