"""Finding the table in a power log: its separator, its headings below any preamble, and its columns of time."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

from linproof.core.errors import bad_usage
from linproof.core.files import read_start
from linproof.core.text import KEEP_BYTES
from linproof.submission.log_numbers import number_in, unit_in, unit_named
from linproof.submission.log_times import CLOCK, Stamp, numeric_stamp, written_stamp
from linproof.submission.options import LogOptions

MOST_BYTES = 64 << 20
_KIND = "a meter's CSV log"
# A comma comes last, since files with another separator may have it in their numbers.
_SEPARATORS = "\t;|,"
# The table must begin within this many rows. Three rows of readings in a row are no preamble.
_SAMPLE_ROWS, _LEAST_ROWS = 200, 3
_TIME_HEADING = re.compile(r"time|date|epoch|unix|zeit|datum|^(ts?|[0-9]+)$", re.IGNORECASE)
_NOT_A_TIME_OF_DAY = re.compile(r"elapsed|^etime|duration|up ?time", re.IGNORECASE)
_END = re.compile(r"(?<![a-z])(end|stop)", re.IGNORECASE)
_MILLISECONDS = re.compile(r"milliseconds?|msec|time ?[(\[]ms[)\]]", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Table(NamedTuple):
    separator: str
    # A column without a heading has its number, from 1.
    headings: list[str]
    # The rows that have a time, and those times.
    rows: list[Row]
    stamps: list[Stamp]
    time_columns: tuple[int, ...]
    # The line and column of a cell in which the file may have been cut off, leaving 12 of 1200.
    cut_cell: tuple[int, int] | None


def plain(text: str) -> str:
    """Return a cell without padding, and with plain spaces and digits in place of typographic ones."""
    return " ".join((text if text.isascii() else unicodedata.normalize("NFKC", text).lstrip("\ufeff")).split())


def _text(log: LogOptions) -> str:
    data = read_start(log.file, MOST_BYTES + 1, _KIND)
    if len(data) > MOST_BYTES:
        raise bad_usage(log.file, f"Over {MOST_BYTES >> 20} MiB, the limit for a log.", "Export only the run's hours.")
    try:
        text = data.decode(log.encoding or "utf-8-sig", KEEP_BYTES)
    except UnicodeError:
        raise bad_usage(log.file, f"It is not text in {log.encoding}.", "Check --encoding.") from None
    if "\0" in text[:1024]:
        fix = "For UTF-16, add --encoding utf-16. Save a workbook as CSV."
        raise bad_usage(log.file, "Not plain text: it is binary, or UTF-16.", fix)
    return text


def _rows(text: str, separator: str) -> Iterator[Row]:
    """Yield the rows that are not empty. Raises csv.Error."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if any(cells := [plain(cell) for cell in cells]):
            yield Row(reader.line_num, cells)


def _has_time(row: Row) -> bool:
    return any(written_stamp(cell) or numeric_stamp(cell) for cell in row.cells)


def _is_reading(row: Row) -> bool:
    numbers = [cell for cell in row.cells if number_in(cell)]
    if any(written_stamp(cell) for cell in row.cells):
        return bool(numbers)
    return len(numbers) > 1 and any(map(numeric_stamp, numbers))


def _first_readings(text: str, separator: str) -> list[Row]:
    """Return the first rows of readings that follow each other, with this separator."""
    try:
        sample = list(islice(_rows(text, separator), _SAMPLE_ROWS))
    except csv.Error:
        return []
    runs = [list(rows) for is_reading, rows in groupby(sample, _is_reading) if is_reading]
    return max(runs, key=lambda rows: min(len(rows), _LEAST_ROWS), default=[])


def _width(row: Row) -> int:
    return max(at + 1 for at, cell in enumerate(row.cells) if cell)


def _heading_rows(above: Sequence[Row], width: int) -> list[Row]:
    """Return the row of headings, and the row of units if that is a separate one."""
    rows = [
        row
        for row in above
        if 2 * sum(any(map(str.isalpha, cell)) for cell in row.cells) >= width
        and _width(row) > 1
        and not _has_time(row)
    ]

    def has_units(row: Row) -> bool:
        return any(unit_named(cell.strip("()[] ")) for cell in row.cells)

    is_pair = rows[1:] and has_units(rows[-1]) and _width(rows[-2]) >= _width(rows[-1])
    return rows[-2 if is_pair else -1 :]


def _time_columns(headings: Sequence[str], sample: Sequence[Row], file: str) -> tuple[int, ...]:
    """Return the column with the date and time, or that of the date and that of the time."""
    first, whole, dates, clocks = sample[0], list[int](), list[int](), list[int]()
    for at, heading in enumerate(headings):
        cell, varies = first.cell(at), len({row.cell(at) for row in sample}) > 1
        stamp = written_stamp(cell) or (numeric_stamp(cell) if _TIME_HEADING.search(heading) else None)
        if stamp and (stamp.seconds is None or (not stamp.seconds and not varies)):
            dates.append(at)
        elif (stamp or CLOCK.fullmatch(cell)) and not _NOT_A_TIME_OF_DAY.search(heading):
            (whole if stamp else clocks).append(at)

    def preference(at: int) -> tuple[bool, bool]:
        """Prefer a time that moves, and of an interval's two times its end."""
        return len({row.cell(at) for row in sample}) > 1, bool(_END.search(headings[at]))

    if not (candidates := whole + (clocks if dates else [])):
        fix = "Export the log with the date and the time of day of each reading."
        raise bad_usage(f"{file}, line {first.line}", "It has no date together with a time of day.", fix)
    best = max(candidates, key=preference)
    return (best,) if best in whole else (min(dates, key=lambda at: abs(at - best)), best)


def _stamp(row: Row, columns: tuple[int, ...], zone: str, milliseconds: int | None) -> Stamp | None:
    text = row.cell(columns[0])
    if columns[1:]:
        # A spreadsheet may write a date as a number, or with a time of 00:00.
        day = numeric_stamp(text)
        text = f"{day.dates['ymd'] if day else CLOCK.sub('', text)} {row.cell(columns[1])}"
    stamp = written_stamp(text) or numeric_stamp(text)
    if stamp is None or stamp.seconds is None:
        return None
    fraction = row.cell(milliseconds) if milliseconds is not None else ""
    seconds = stamp.seconds + (int(fraction) / 1000 if re.fullmatch("[0-9]{1,3}", fraction) else 0)
    return Stamp(stamp.dates, seconds, stamp.zone or zone)


def _is_other_heading(row: Row, titles: Sequence[Row], time_columns: Sequence[int]) -> bool:
    """Return whether a row heads other columns, as in two joined files. A second preamble does not."""
    first, names = titles[0], set(filter(None, row.cells))
    if first.cell(time_columns[-1]) not in names or any(row.cells == each.cells for each in titles):
        return False
    return any(map(unit_in, names)) or names >= set(filter(None, first.cells))


def _cut_cell(text: str, rows: Sequence[Row]) -> tuple[int, int] | None:
    """Return the last cell's line and column, if no line end follows it and it is shorter than the one above."""
    last, column = rows[-1], len(rows[-1].cells) - 1
    is_shorter = rows[1:] and len(last.cell(column)) < len(rows[-2].cell(column))
    return (last.line, column) if is_shorter and not text.endswith(("\n", "\r")) else None


def read_table(log: LogOptions) -> Table:
    """Read a log. Rows without a time, such as comments and totals, are passed over."""
    text = _text(log)
    separator, sample = max(
        ((each, _first_readings(text, each)) for each in _SEPARATORS), key=lambda pair: len(pair[1])
    )
    if not sample:
        evidence = f"None of its first {_SAMPLE_ROWS} rows has a date, a time of day and a number."
        fix = "Export one reading a row, with commas, semicolons or tabs between the cells."
        raise bad_usage(log.file, evidence if text.strip() else "It is empty.", fix)
    try:
        rows = list(_rows(text, separator))
    except csv.Error as error:
        raise bad_usage(log.file, f"It is not CSV: {error}.", "Look for a quote that is not closed.") from None
    width = max(map(_width, sample))
    titles = _heading_rows([row for row in rows[:_SAMPLE_ROWS] if row.line < sample[0].line], width)
    width = max(map(_width, titles), default=width)
    headings = [" ".join(row.cell(at) for row in titles).strip("# ") or str(at + 1) for at in range(width)]
    columns = _time_columns(headings, sample, log.file)
    zone = re.search(r"(?<![A-Z])(UTC|GMT)( ?[+-][0-9:]+)?(?![A-Z])", headings[columns[-1]].upper())
    milliseconds = next((at for at, each in enumerate(headings) if _MILLISECONDS.fullmatch(each)), None)
    table = Table(separator, headings, [], [], columns, _cut_cell(text, rows))
    for row in (row for row in rows if not titles or row.line > titles[-1].line):
        if stamp := _stamp(row, columns, zone[0] if zone else "", milliseconds):
            if _width(row) > width:
                evidence = f"It has {_width(row)} cells, and the table has {width} columns."
                fix = "If its numbers have commas, save the log with semicolons between the cells."
                raise bad_usage(f"{log.file}, line {row.line}", evidence, fix)
            table.rows.append(row)
            table.stamps.append(stamp)
        elif titles and _is_other_heading(row, titles, columns):
            evidence = f"It begins a table with other headings than line {titles[0].line}."
            raise bad_usage(f"{log.file}, line {row.line}", evidence, "Save each table in a file of its own.")
    return table
