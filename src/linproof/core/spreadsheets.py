"""CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from linproof.core.overwriting import MOST_DATA_BYTES, Kind, content_up_to, first_bytes
from linproof.core.text import printable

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


def csv_kind(name: str, *headings: Sequence[str]) -> Kind:
    """Return the kind of a CSV with one of these headings. A file with several appended tables is the user's own."""
    lines = tuple(csv_text(heading, ()).encode() for heading in headings)

    def is_in(file: BinaryIO) -> bool:
        return first_bytes(file).startswith(lines) and sum(map(content_up_to(file, MOST_DATA_BYTES).count, lines)) == 1

    return Kind(name, is_in)
