"""All that a run has told so far."""

from linproof.records.events import Ended, Event, Noted, Planned, Skipped, Solved, Stopped
from linproof.records.finding import Finding, failures
from linproof.records.plan import Plan
from linproof.records.result import Result


class Outcome:
    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.results: list[Result] = []
        self.findings: list[Finding] = []
        self.skipped = 0
        self.ended = False
        self.stopped = False

    def __call__(self, event: Event) -> None:
        match event:
            case Planned(plan):
                self.plan = plan
                self.findings += plan.findings
            case Solved(result):
                self.results.append(result)
            case Skipped():
                self.skipped += 1
            case Noted(finding):
                self.findings.append(finding)
            case Stopped():
                self.findings += event.findings
                self.stopped = True
            case Ended():
                self.ended = True

    @property
    def complete(self) -> bool:
        """Whether every test ran, whatever its verdict."""
        return self.ended and not self.skipped

    @property
    def passed(self) -> bool:
        return self.complete and not failures(self.findings)
