"""A finding: a failure, warning or note, with its evidence and its fix."""

from collections.abc import Callable, Iterable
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

    def rewritten(self, change: Callable[[str], str]) -> "Finding":
        """Return a copy with `change` applied to each of its texts."""
        return Finding(self.id, self.severity, change(self.subject), change(self.evidence), change(self.fix))


def failures(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "fail"]
