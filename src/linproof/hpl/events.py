"""The events of a run. A listener gets them in this process or through a pipe."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import msgspec

from linproof.core.files import Document
from linproof.core.finding import Finding, failures
from linproof.hardware.recorded import RecordedNode
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.record import Plan
from linproof.hpl.problem import Problem
from linproof.hpl.result import Result
from linproof.hpl.trace.record import TraceSummary, Track
from linproof.launch.binding import Placement

Stage: TypeAlias = Literal["starting", "warming up", "generating", "solving", "checking"]
# Tests with a smaller N finish too quickly for a user to read their stages.
ANNOUNCED_ORDER = 4000


class Planned(msgspec.Struct, frozen=True, tag=True):
    plan: Plan


class Started(msgspec.Struct, frozen=True, tag=True):
    """All ranks are bound, and the first test comes next. Before this event the run may still be refused."""

    configuration: tuple[RecordedNode, ...] = ()


class Advanced(msgspec.Struct, frozen=True, tag=True):
    problem: Problem
    stage: Stage
    # The fraction of the solve that is done, and the seconds that it took.
    done: float = 0.0
    seconds: float = 0.0


class Solved(msgspec.Struct, frozen=True, tag=True):
    result: Result


class TrackPart(msgspec.Struct, frozen=True, tag=True):
    """Some spans of one rank, in the test that was solved last. Only rank 0 sends these."""

    rank: int
    track: Track


class Traced(msgspec.Struct, frozen=True, tag=True):
    """All spans of the test that was solved last have been sent."""

    summary: TraceSummary


class Skipped(msgspec.Struct, frozen=True, tag=True):
    problem: Problem


class Noted(msgspec.Struct, frozen=True, tag=True):
    finding: Finding


class Stopped(msgspec.Struct, frozen=True, tag=True):
    """The last event of a process that is about to end the job. Any rank may send it, from any thread."""

    finding: Finding
    # These findings led to it, where that is known.
    causes: tuple[Finding, ...] = ()

    @property
    def findings(self) -> tuple[Finding, ...]:
        return *self.causes, self.finding


class Ended(msgspec.Struct, frozen=True, tag=True):
    """Every test has been run or skipped."""

    # Whether the best rate is good. The ranks leave this to the process that has the site's policy.
    rate_verdict: Finding | None = None


Event: TypeAlias = Planned | Started | Advanced | Solved | TrackPart | Traced | Skipped | Noted | Stopped | Ended
Listener: TypeAlias = Callable[[Event], None]


class Order(msgspec.Struct, frozen=True):
    """The instructions for the ranks that linproof starts."""

    options: RunOptions
    # If this is None, the ranks agree on a plan.
    plan: Plan | None = None
    # Each test is repeated until it has run this often, and the ranks have lived for about this many seconds.
    least_runs: int = 1
    seconds: float = 0.0
    # Whether the ranks only describe their nodes.
    survey: bool = False
    # Whether they tune for `seconds`, in place of running the tests.
    tunes: bool = False


class RunDocument(Document, frozen=True, kw_only=True):
    COMMANDS = "`linproof run` or `xhpl`"
    OPTIONAL_KEYS = ("traces", "configuration")

    complete: bool
    results: tuple[Result, ...]
    ranks: tuple[Placement, ...]
    findings: tuple[Finding, ...]
    rate_verdict: Finding | None
    traces: tuple[TraceSummary, ...] = ()
    # The settings of each node. Those of the GPUs are in each result.
    configuration: tuple[RecordedNode, ...] = ()


class RunLog:
    """A listener that collects the events of a run."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.results: list[Result] = []
        self.traces: list[TraceSummary] = []
        self.findings: list[Finding] = []
        self.configuration: tuple[RecordedNode, ...] = ()
        self.skipped = 0
        self.ended = False
        self.stopped = False
        self.rate_verdict: Finding | None = None

    def __call__(self, event: Event) -> None:
        match event:
            case Planned(plan):
                self.plan = plan
                self.findings += plan.findings
            case Started(configuration):
                self.configuration = configuration
            case Solved(result):
                self.results.append(result)
            case Traced(summary):
                self.traces.append(summary)
            case Skipped():
                self.skipped += 1
            case Noted(finding):
                self.findings.append(finding)
            case Stopped():
                self.findings += event.findings
                self.stopped = True
            case Ended(verdict):
                self.ended, self.rate_verdict = True, verdict
                self.findings += [verdict] if verdict and verdict.severity == "warn" else []

    @property
    def complete(self) -> bool:
        """Whether every test ran, whatever its verdict."""
        return self.ended and not self.skipped

    @property
    def passed(self) -> bool:
        return self.complete and not failures(self.findings)

    def document(self) -> RunDocument:
        return RunDocument(
            findings=tuple(self.findings),
            complete=self.complete,
            results=tuple(self.results),
            ranks=self.plan.placements if self.plan else (),
            rate_verdict=self.rate_verdict,
            traces=tuple(self.traces),
            configuration=self.configuration,
        )
