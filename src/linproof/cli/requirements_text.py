"""The table of requirements as text."""

from collections.abc import Sequence

from linproof.cli.text import table
from linproof.core.text import name_subjects, printable
from linproof.policy.requirement import TABLE_HEADING, Requirement, table_row


def requirements_text(requirements: Sequence[Requirement]) -> str:
    """The table, and below it why something was not shown and what would show it."""
    gaps: dict[tuple[str, str], dict[str, None]] = {}
    subjects: dict[tuple[str, str], dict[str, None]] = {}
    for row in requirements:
        if row.status == "not-shown":
            gaps.setdefault(why := (row.evidence, row.command or ""), {})[row.name] = None
            subjects.setdefault(why, {}).update(dict.fromkeys(row.subjects))
    lines = [
        line
        for (reason, command), names in gaps.items()
        for line in (
            f"not shown: {', '.join(names)}: {name_subjects(list(subjects[reason, command]))}: {reason}",
            f"  to show it: {command}",
        )
    ]
    notes = "".join(f"{printable(line)}\n" for line in lines)
    return table(TABLE_HEADING, list(map(table_row, requirements)), None) + (f"\n{notes}" if notes else "")
