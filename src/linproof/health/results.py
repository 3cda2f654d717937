"""The results of a health check, and its JSON document."""

from collections.abc import Iterable
from functools import cached_property

import msgspec

from linproof.core.files import Document
from linproof.core.finding import Finding
from linproof.hardware.machine import Gpu, Machine
from linproof.policy.requirement import FinalVerdict, Outcome, Requirement, requirements_of, verdict_on
from linproof.workloads.base import Level
from linproof.workloads.measurement import Measurement

# The title of a check in its progress reports.
TITLE = "Health check"


class CheckResult(msgspec.Struct, frozen=True):
    """The result of one check on one GPU, or on the node."""

    check: str
    subject: str
    gpu: Gpu | None = None
    finding: Finding | None = None
    # Why the check could not be made.
    skipped: str | None = None
    # It is None if the check only gives advice, or if the policy switches it off.
    outcome: Outcome | None = None
    # The line of a log that first shows the finding.
    line: int | None = None

    @property
    def passed(self) -> bool:
        return self.skipped is None and self.finding is None


class Passed(msgspec.Struct, frozen=True):
    check: str
    subject: str


class NotChecked(msgspec.Struct, frozen=True):
    check: str
    subject: str
    reason: str


def findings_of(results: Iterable[CheckResult]) -> list[Finding]:
    """Return each finding once, though it may explain many results."""
    return list(dict.fromkeys(each.finding for each in results if each.finding))


def not_checked(results: Iterable[CheckResult]) -> tuple[NotChecked, ...]:
    return tuple(NotChecked(each.check, each.subject, each.skipped) for each in results if each.skipped)


class CheckDocument(Document, frozen=True, kw_only=True):
    COMMANDS = "`linproof check`"
    OPTIONAL_KEYS = ("verdict", "requirements")

    verdict: FinalVerdict
    requirements: tuple[Requirement, ...]
    level: Level
    findings: tuple[Finding, ...]
    skipped: tuple[NotChecked, ...]
    passed: tuple[Passed, ...]
    measurements: tuple[Measurement, ...]
    machine: Machine


class Health(msgspec.Struct, frozen=True, dict=True):
    """Everything that one run of `linproof check` found."""

    level: Level
    machine: Machine
    results: tuple[CheckResult, ...]
    measurements: tuple[Measurement, ...] = ()
    # Findings that are not about the node's health: mistakes in the policy, and the result of draining.
    notes: tuple[Finding, ...] = ()

    @cached_property
    def requirements(self) -> list[Requirement]:
        return requirements_of(each.outcome for each in self.results if each.outcome)

    @property
    def verdict(self) -> FinalVerdict:
        return verdict_on(self.requirements)

    @property
    def findings(self) -> list[Finding]:
        return sorted(findings_of(self.results), key=lambda finding: ("fail", "warn", "info").index(finding.severity))

    def document(self) -> CheckDocument:
        return CheckDocument(
            findings=(*self.findings, *self.notes),
            verdict=self.verdict,
            requirements=tuple(self.requirements),
            level=self.level,
            skipped=not_checked(self.results),
            passed=tuple(Passed(each.check, each.subject) for each in self.results if each.passed),
            measurements=self.measurements,
            machine=self.machine,
        )
