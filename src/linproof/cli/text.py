"""Records as plain text for a terminal or a log."""

from collections.abc import Sequence

from linproof.core.finding import Finding
from linproof.core.text import printable

_LABELS = {"fail": "error", "warn": "warning", "info": "note"}
_MOST_ROWS = 64


def finding_text(finding: Finding) -> str:
    text = f"{_LABELS[finding.severity]}: {printable(finding.subject)}: {printable(finding.evidence)}\n"
    return text + (f"  fix: {printable(finding.fix)}\n" if finding.fix else "")


def table(heading: Sequence[str], rows: Sequence[Sequence[object]], most_rows: int | None = _MOST_ROWS) -> str:
    shown = [heading, *([printable("-" if cell is None else str(cell)) for cell in row] for row in rows[:most_rows])]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    if most_rows and len(rows) > most_rows:
        lines.append(f"and {len(rows) - most_rows:,} more, which --json lists")
    return "".join(f"{line}\n" for line in lines)
