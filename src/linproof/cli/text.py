"""Records as plain text for a terminal or a log."""

import csv
import io
from collections.abc import Iterable, Sequence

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


# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@")


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or isinstance(value, int | float):
        return value
    text = printable(str(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def csv_text(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a CSV table. None is an empty cell, and truth values are `true` and `false`, as in JSON."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_cell(value) for value in row] for row in (heading, *rows))
    return text.getvalue()
