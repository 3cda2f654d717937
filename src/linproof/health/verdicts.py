"""What a health check found."""

from collections.abc import Iterable
from functools import cached_property

import msgspec

from linproof.core.files import Document
from linproof.core.finding import Finding
from linproof.hardware.machine import Gpu, Machine
from linproof.policy.requirement import FinalVerdict, Outcome, Requirement, requirements_of, verdict_on
from linproof.workloads.base import Level
from linproof.workloads.measurement import Measurement


class Verdict(msgspec.Struct, frozen=True):
    """Of one check on one GPU, or on the node."""

    check: str
    subject: str
    gpu: Gpu | None = None
    finding: Finding | None = None
    # Why the check could not be made.
    skipped: str | None = None
    # None for a check that only advises, and for one that the policy switches off.
    outcome: Outcome | None = None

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


def not_checked(verdicts: Iterable[Verdict]) -> tuple[NotChecked, ...]:
    return tuple(NotChecked(each.check, each.subject, each.skipped) for each in verdicts if each.skipped)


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
    level: Level
    machine: Machine
    verdicts: tuple[Verdict, ...]
    measurements: tuple[Measurement, ...] = ()
    # What is not about the node's health: mistakes in the policy, and what came of draining.
    notes: tuple[Finding, ...] = ()

    @cached_property
    def requirements(self) -> list[Requirement]:
        return requirements_of(each.outcome for each in self.verdicts if each.outcome)

    @property
    def verdict(self) -> FinalVerdict:
        return verdict_on(self.requirements)

    @property
    def findings(self) -> list[Finding]:
        found = (verdict.finding for verdict in self.verdicts if verdict.finding)
        return sorted(found, key=lambda finding: ("fail", "warn", "info").index(finding.severity))

    def document(self) -> CheckDocument:
        return CheckDocument(
            findings=(*self.findings, *self.notes),
            verdict=self.verdict,
            requirements=tuple(self.requirements),
            level=self.level,
            skipped=not_checked(self.verdicts),
            passed=tuple(Passed(each.check, each.subject) for each in self.verdicts if each.passed),
            measurements=self.measurements,
            machine=self.machine,
        )
