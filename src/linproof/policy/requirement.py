"""What must be true of a GPU, node, link or cluster, and whether that was shown. A verdict follows from these alone."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

import msgspec

Status: TypeAlias = Literal["met", "failed", "not-shown"]
FinalVerdict: TypeAlias = Literal["passed", "failed", "incomplete"]
WORST_FIRST: tuple[Status, ...] = ("failed", "not-shown", "met")
TABLE_HEADING = ("requirement", "required", "measured", "status")
NOTHING = "nothing"
_MOST_VALUES = 3


class Outcome(msgspec.Struct, frozen=True):
    """One requirement on one subject."""

    name: str
    subject: str
    status: Status
    required: str
    measured: str = NOTHING
    # Where the measurement comes from, what failed, or why there is no measurement.
    evidence: str = ""
    # The measurement as a number, to sort those of many subjects.
    value: float | None = None
    by_policy: bool = False
    # The command that would measure it, if it is not shown.
    command: str = ""


class Requirement(msgspec.Struct, frozen=True):
    """One row of the table: a requirement over all the subjects to which it applies."""

    name: str
    required: str
    measured: str
    status: Status
    # The subjects that do not meet it, and the number of all its subjects.
    subjects: tuple[str, ...]
    asked_of: int
    source: Literal["default", "policy"]
    evidence: str
    command: str | None


def _measured(outcomes: Sequence[Outcome]) -> str:
    """Return the range of the numbers, or else the first few different texts."""
    if all(each.value is not None for each in outcomes):
        ends = (end(outcomes, key=lambda each: each.value or 0).measured for end in (min, max))
        return " to ".join(dict.fromkeys(ends))
    texts = list(dict.fromkeys(each.measured for each in outcomes))
    return "; ".join(texts[:_MOST_VALUES]) + ("; ..." if texts[_MOST_VALUES:] else "")


def _row(outcomes: list[Outcome]) -> Requirement:
    outcomes.sort(key=lambda each: WORST_FIRST.index(each.status))
    worst = outcomes[0]
    # A retest of a few subjects does not speak for all that meet it.
    [(usual, _)] = Counter(each.evidence for each in outcomes).most_common(1)
    return Requirement(
        worst.name,
        worst.required,
        _measured([each for each in outcomes if each.status == worst.status]),
        worst.status,
        subjects=tuple(dict.fromkeys(each.subject for each in outcomes if each.status != "met")),
        asked_of=len({each.subject for each in outcomes}),
        source="policy" if worst.by_policy else "default",
        evidence=usual if worst.status == "met" else worst.evidence,
        command=next((each.command for each in outcomes if each.status == "not-shown"), None),
    )


def requirements_of(outcomes: Iterable[Outcome]) -> list[Requirement]:
    """Group outcomes into rows. The worst status comes first, and within a status the policy's requirements."""
    alike: dict[tuple[str, str, bool], list[Outcome]] = {}
    for each in outcomes:
        alike.setdefault((each.name, each.required, each.by_policy), []).append(each)
    return sorted(map(_row, alike.values()), key=lambda row: (WORST_FIRST.index(row.status), row.source != "policy"))


def verdict_on(requirements: Sequence[Requirement]) -> FinalVerdict:
    """Return "passed" only if there are requirements and all of them are met."""
    statuses = {each.status for each in requirements}
    return "failed" if "failed" in statuses else "passed" if statuses == {"met"} else "incomplete"


def table_row(row: Requirement) -> tuple[str, str, str, str]:
    """Return the cells under TABLE_HEADING, with a status such as "met" or "failed (62 of 64 meet it)"."""
    status = row.status.replace("-", " ")
    if row.subjects and row.asked_of > len(row.subjects):
        status += f" ({row.asked_of - len(row.subjects):,} of {row.asked_of:,} meet it)"
    return row.name + (" (policy)" if row.source == "policy" else ""), row.required, row.measured, status
