"""One thing that a rule has to say."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

import msgspec

Severity: TypeAlias = Literal["fail", "warn", "info"]


class Finding(msgspec.Struct, frozen=True):
    id: str
    severity: Severity
    subject: str
    evidence: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.subject}: {self.evidence}" + (f" Fix: {self.fix}" if self.fix else "")


def failures(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "fail"]
