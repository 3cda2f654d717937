"""What a health check found."""

from functools import cached_property
from typing import Literal, TypeAlias

import msgspec

from linproof.core.finding import Finding
from linproof.hardware.machine import Gpu, Machine
from linproof.policy.requirement import FinalVerdict, Outcome, Requirement, requirements_of, verdict_on
from linproof.workloads.base import Measurement

Level: TypeAlias = Literal["passive", "quick", "extended"]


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


class Health(msgspec.Struct, frozen=True, dict=True):
    level: Level
    machine: Machine
    verdicts: tuple[Verdict, ...]
    measurements: tuple[Measurement, ...] = ()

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
