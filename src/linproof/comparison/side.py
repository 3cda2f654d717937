"""One of the two things that are compared, in the same form whichever command made it."""

import math
from dataclasses import dataclass, field

from linproof.changes.records import Figure, Kind
from linproof.core.finding import Finding
from linproof.hardware.recorded import RecordedNode
from linproof.policy.requirement import FinalVerdict


@dataclass
class Side:
    file: str
    # "run", "bench", "check", "inventory" or "burn".
    command: str
    version: str
    # The Unix time at which it began, and the uptime of each boot that it saw. Either may tell which side is older.
    started: float | None = None
    uptimes: dict[str, float] = field(default_factory=dict)
    # The nodes that answered, and the names of those that did not.
    nodes: dict[str, RecordedNode] = field(default_factory=dict)
    silent: set[str] = field(default_factory=set)
    figures: list[Figure] = field(default_factory=list)
    # For each collective and its hosts: the figure of each size in bytes. One size is chosen for both sides.
    sweeps: dict[tuple[Kind, tuple[str, ...]], dict[int, Figure]] = field(default_factory=dict)
    # The software and routes of a kind of figure, by their labels.
    methods: dict[Kind, dict[str, str]] = field(default_factory=dict)
    # The digests of a kind's solves, by their `numerics`.
    digests: dict[tuple[Kind, str], set[str]] = field(default_factory=dict)
    # The most steps of refinement that a kind's solves needed, in HPL-MxP.
    iterations: dict[Kind, int] = field(default_factory=dict)
    verdict: FinalVerdict | None = None
    verdicts: dict[str, FinalVerdict] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    # The level of a check.
    level: str | None = None

    def add_wrong_result(self, subject: str, title: str) -> None:
        """Note a wrong answer, unless a failure is known already. Its rate is never compared."""
        if not any(each.severity == "fail" for each in self.findings):
            self.findings.append(Finding("wrong-result", "fail", subject, f"{title} gave a wrong answer."))


def is_a_rate(value: float | None) -> bool:
    return value is not None and 0 < value < math.inf
