"""The public functions. Each imports its package when called, so that a check loads neither the solver nor a burn."""

import inspect
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar, cast

from msgspec.structs import replace

from linproof.benchmark.options import BenchOptions
from linproof.burnin.options import BurnOptions, ReportOptions
from linproof.core.children import pass_to_stderr
from linproof.core.errors import LinproofError, UsageError, bad_usage
from linproof.core.files import Document
from linproof.core.finding import failures
from linproof.core.options import Options, bad_value
from linproof.core.options import path as parse_path
from linproof.core.outputs import Outputs, attempt_each
from linproof.core.overwriting import json_kind, refuse_file_in_use
from linproof.core.streams import writing_to
from linproof.core.text import encode
from linproof.doctor.options import DoctorOptions
from linproof.health.options import CheckOptions, InventoryOptions
from linproof.hpl.options import PlanOptions, RunOptions, TuneOptions
from linproof.launch.launchers import world_to_join
from linproof.workloads.measurement import OnProgress, Progress

if TYPE_CHECKING:
    from linproof.benchmark.record import Bench, BenchDocument
    from linproof.burnin.report.document import ReportDocument
    from linproof.burnin.report.report import Report
    from linproof.doctor.answer import Diagnosed, DoctorDocument
    from linproof.doctor.output_capture import OutputCapture
    from linproof.health.inventory import InventoryDocument
    from linproof.health.results import CheckDocument, Health
    from linproof.hpl.events import Listener, RunLog
    from linproof.hpl.plan.answer import PlanDocument, Planning
    from linproof.hpl.result import Result, Results
    from linproof.hpl.tune.answer import TuneDocument, Tuning
    from linproof.hpl.tune.record import TuneListener

Asked = TypeVar("Asked", bound=Options)
Found = TypeVar("Found")
Returned = TypeVar("Returned")
Written = TypeVar("Written", bound=Document)


class Answer(NamedTuple, Generic[Found, Returned]):
    """The outcome of a function. Its output files are checked, but not yet written."""

    # The input of the command line's text, which says more than the JSON.
    found: Found
    # Makes what the Python function returns.
    record: Callable[[], Returned]
    # Writes the output files, and then this text to stdout.
    write: Callable[[str | bytes], None]


class Function(Protocol[Asked, Found, Returned]):
    # The command line calls this.
    with_options: Callable[[Asked, OnProgress], Answer[Found, Returned]]

    def __call__(self, *arguments: object, progress: OnProgress | None = None, **options: object) -> Returned: ...


def _public(
    kind: type[Asked],
) -> Callable[[Callable[[Asked, OnProgress], Answer[Found, Returned]]], Function[Asked, Found, Returned]]:
    """Turn a function that takes an options record into one that takes the record's fields as arguments."""
    argument = next((name for name, option in kind.declared().items() if option.is_argument), None)
    takes_many = argument is not None and kind.defaults().get(argument, ()) == ()

    def decorate(work: Callable[[Asked, OnProgress], Answer[Found, Returned]]) -> Function[Asked, Found, Returned]:
        @wraps(work, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
        def function(*arguments: object, progress: OnProgress | None = None, **options: object) -> Returned:
            try:
                if len(arguments) > (0 if argument is None or argument in options else math.inf if takes_many else 1):
                    raise bad_usage(work.__name__, "It has too many positional arguments.", "Pass options by name.")
                if not (progress is None or callable(progress)):
                    raise bad_value("progress", progress, "a function", "Pass one that takes a linproof.Progress.")
                if argument and arguments:
                    options[argument] = arguments if arguments[1:] else arguments[0]
                answer = work(kind.parse(**options), progress or (lambda progress: None))
                answer.write("")
                return answer.record()
            except LinproofError as error:
                _in_python_terms(kind, error)
                raise

        vars(function).update(with_options=work, __signature__=_signature(kind, takes_many))
        return cast(Function[Asked, Found, Returned], function)

    return decorate


def _in_python_terms(kind: type[Options], error: LinproofError) -> LinproofError:
    """Change an error so that it names arguments in place of flags."""
    error.args = error.findings = tuple(each.rewritten(kind.with_argument_names) for each in error.findings)
    return error


def _signature(kind: type[Options], takes_many: bool) -> inspect.Signature:
    parameter, defaults = inspect.Parameter, kind.defaults()
    parameters = []
    for name, option in kind.declared().items():
        if option.is_argument and takes_many:
            parameters.append(parameter(name, parameter.VAR_POSITIONAL))
        else:
            passed_as = parameter.POSITIONAL_OR_KEYWORD if option.is_argument else parameter.KEYWORD_ONLY
            parameters.append(parameter(name, passed_as, default=defaults.get(name, parameter.empty)))
    parameters.append(parameter("progress", parameter.KEYWORD_ONLY, default=None))
    return inspect.Signature(sorted(parameters, key=lambda each: each.kind))


def _answer(
    found: Found, document: Callable[[], Written], outputs: Outputs, **more: Callable[[], str]
) -> Answer[Found, Written]:
    document = cache(document)
    return Answer(found, document, partial(outputs.write, json=lambda: document().to_json(), **more))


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


@_public(RunOptions)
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
            pass_to_stderr(encode(f"linproof: {_in_python_terms(RunOptions, LinproofError(*event.findings))}\n"))
        progress(progress_of(event, log.plan.hardware if log.plan else "", log.findings[known:]))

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
    return Answer(log, results, _answer(log, log.document, outputs if log.results else Outputs()).write)


def read_results(path: str | os.PathLike[str]) -> "list[Result]":
    """Return the results in the report of any HPL, in order, whatever their verdicts.

    Raises UsageError if the file cannot be read, is not text, or is past a limit.
    """
    from linproof.hpl.report_reader import read_report

    return [each.result for each in read_report(parse_path("path", path))]


@_public(PlanOptions)
def plan(options: PlanOptions, progress: OnProgress) -> "Answer[Planning, PlanDocument]":
    """Work out what `run` would do with these arguments, on this node, this job's nodes or a saved `machine`.

    A plan that cannot run is returned too, with a finding of severity "fail". With `emit`, `emitted` holds the text.
    """
    from linproof.hpl.plan.answer import PlanDocument, plan_run

    outputs = Outputs(
        options.dat, *options.machine or (), options.hostfile, json=(options.json, json_kind(PlanDocument))
    )
    planning = plan_run(options)
    return _answer(planning, planning.document, outputs)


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


@_public(TuneOptions)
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
            pass_to_stderr(encode(f"linproof: {_in_python_terms(TuneOptions, LinproofError(*event.findings))}\n"))
        new, known = tuple(tuning.findings[known:]), len(tuning.findings)
        title = f"Tuning on {tuning.plan.hardware}" if tuning.plan and tuning.plan.hardware else "Tuning"
        detail = event.setting.label if isinstance(event, Trying) else ""
        done = min(tuning.spent_seconds / options.budget, 1.0)
        progress(Progress(title, type(event).__name__.lower(), detail, done, options.budget, new))

    tune_with_listener(tuning, listener)
    document = tuning.document()
    return Answer(tuning, lambda: document, partial(tuning.write, document))


@_public(BenchOptions)
def bench(options: BenchOptions, progress: OnProgress) -> "Answer[Bench, BenchDocument]":
    """Measure matrix products, copies and collectives on this node, this Slurm job's nodes or some `hosts`.

    Each figure is judged. A wrong answer or a low figure is a `verdict`, not an exception.
    """
    from linproof.benchmark.record import BenchDocument
    from linproof.benchmark.start import run_bench

    launcher = world_to_join(os.environ)
    if launcher and launcher.rank:
        found = run_bench(options, progress)
        return Answer(found, found.document, lambda text: None)
    outputs = Outputs(options.policy, options.hostfile, json=(options.json, json_kind(BenchDocument)))
    found = run_bench(options, progress)
    return _answer(found, found.document, outputs)


@_public(InventoryOptions)
def inventory(options: InventoryOptions, progress: OnProgress) -> "Answer[InventoryDocument, InventoryDocument]":
    """List the GPUs, CPUs and NICs of this node or of a saved `machine`, and how they are connected."""
    from linproof.health.inventory import InventoryDocument, take_inventory

    outputs = Outputs(*options.machine or (), json=(options.json, json_kind(InventoryDocument)))
    document = take_inventory(options)
    return _answer(document, lambda: document, outputs)


@_public(CheckOptions)
def check(options: CheckOptions, progress: OnProgress) -> "Answer[Health, CheckDocument]":
    """Check the health of this node or of a saved `machine`. A node that fails is a `verdict`, not an exception."""
    from linproof.health.check import run_check
    from linproof.health.results import CheckDocument

    inputs = *(options.machine or ()), options.kernel_log, options.policy
    outputs = Outputs(*inputs, json=(options.json, json_kind(CheckDocument)))
    health = run_check(options, progress)
    return _answer(health, health.document, outputs)


def _report_outputs(options: BurnOptions | ReportOptions, *inputs: str | None, to_come: str | None = None) -> Outputs:
    from linproof.burnin.report.document import ReportDocument
    from linproof.burnin.report.page import PAGE

    json, html = (options.json, json_kind(ReportDocument)), (options.html, PAGE)
    return Outputs(options.policy, *inputs, to_come=to_come, json=json, html=html)


def _report_answer(found: "Report", outputs: Outputs) -> "Answer[Report, ReportDocument]":
    from linproof.burnin.report.document import report_document
    from linproof.burnin.report.page import report_page

    return _answer(found, partial(report_document, found), outputs, html=partial(report_page, found))


@_public(BurnOptions)
def burn(options: BurnOptions, progress: OnProgress) -> "Answer[Report, ReportDocument]":
    """Burn in this node, this Slurm job's nodes or some `hosts`. Store the runs in the folder `out`, and judge them.

    After a KeyboardInterrupt, or an exception from `progress`, `resume=True` continues the burn.
    """
    from linproof.burnin.campaign import run_burn
    from linproof.burnin.store import campaign_file

    outputs = _report_outputs(options, options.hostfile, campaign_file(options.out), to_come=options.out)
    return _report_answer(run_burn(options, progress), outputs)


@_public(ReportOptions)
def report(options: ReportOptions, progress: OnProgress) -> "Answer[Report, ReportDocument]":
    """Judge the burns in these folders, the oldest first, and name the boards to pull."""
    from linproof.burnin.report.learning import learn_into, policy_to_learn_into
    from linproof.burnin.report.report import read_report
    from linproof.burnin.store import campaign_file

    outputs = _report_outputs(options, *map(campaign_file, options.folders), options.learn)
    if options.learn is not None:
        policy_to_learn_into(options.learn)
        refuse_file_in_use("--learn", options.learn)
    found = read_report(options.folders, options.policy)
    answer = _report_answer(found, outputs)

    def learn() -> None:
        if options.learn is not None:
            with writing_to(options.learn):
                found.learned = learn_into(options.learn, found)

    return Answer(found, answer.record, lambda text: attempt_each(partial(answer.write, text), learn))


@_public(DoctorOptions)
def diagnose(options: DoctorOptions, progress: OnProgress) -> "Answer[Diagnosed, DoctorDocument]":
    """Explain a failed or slow job from its logs, job script and HPL.dat, as `linproof doctor` does."""
    from linproof.doctor.answer import DoctorDocument, diagnose_files

    outputs = Outputs(*options.files, json=(options.json, json_kind(DoctorDocument)))
    diagnosed = diagnose_files(options.files)
    return _answer(diagnosed, diagnosed.document, outputs)
