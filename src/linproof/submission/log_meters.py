"""The meters in a power log: which columns and rows belong to each, and its readings in watts or joules."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from linproof.core.errors import bad_usage
from linproof.hardware.power_average import Reading
from linproof.submission.log_numbers import Unit, decimal_mark, number_in, unit_in, unit_named
from linproof.submission.log_table import Table, plain, read_table
from linproof.submission.log_times import date_order, unix_times
from linproof.submission.options import LogOptions, SubmitOptions

_POWER = re.compile(r"power|pwr|energy|leistung|^p$", re.IGNORECASE)
_NO_MEAN_POWER = re.compile(
    r"(?<![a-z])(max|min(imum)?(?![a-z])|peak|limit|cap(?![a-z])|rated|factor|apparent|reactive|k?var?h?(?![a-z]))",
    re.IGNORECASE,
)
# The columns of nvidia-smi, DCGM, turbostat and the like.
_PART_OF_A_NODE = re.compile(
    r"power\.draw|dcgm_fi|rapl|pkgwatt|(?<![a-z])[gc]pus?[ _-]?[0-9]*[ _-]*(board[ _])?(power|pwr|energy|[(\[]?k?w)",
    re.IGNORECASE,
)
_METER_NAME = re.compile(
    r"(host|node|device|pdu|outlet|inlet|meter|rack|sensor|channel|phase|feed|source|instance|serial|ip|name|label"
    r"|server|chassis|circuit|port|unit)"
    r"[ _.]?(name|id|no\.?|number|address)?|id|index",
    re.IGNORECASE,
)
# Meters write a number such as 9.9E+37 for a reading that failed.
_FAILED_READING = 1e30
_MOST_NAMED, _SAMPLE_ROWS = 8, 200


class LoggedMeter(NamedTuple):
    log: LogOptions
    # Its column, after its name in `--meter-column` if there is one.
    name: str
    is_counter: bool
    # They are sorted by time, which is the run's.
    readings: list[Reading]
    # The watts or joules in the log's unit.
    scale: float


def _listed(table: Table, columns: Sequence[int]) -> str:
    more = f" and {len(columns) - _MOST_NAMED} more" if columns[_MOST_NAMED:] else ""
    return ", ".join(repr(table.headings[at][:60]) for at in columns[:_MOST_NAMED]) + more


def _named(table: Table, name: str) -> list[int]:
    """Return the columns with this heading, in any case and with `*` for any text, or else with this number."""
    pattern = re.compile(".*?".join(map(re.escape, re.split(r"\*+", plain(name), maxsplit=4))), re.IGNORECASE)
    found = [at for at, heading in enumerate(table.headings) if pattern.fullmatch(heading[:200])]
    found = found or [at for at in range(len(table.headings)) if str(at + 1) == name]
    return [at for at in found if at not in table.time_columns]


def _unit_of(table: Table, column: int) -> Unit | None:
    """Return the unit that a column's heading names, or else its first number."""
    first = next(filter(None, (number_in(row.cell(column)) for row in table.rows[:_SAMPLE_ROWS])), None)
    return unit_in(table.headings[column]) or (unit_named(first.unit) if first else None)


def _only_column(table: Table, file: str) -> int:
    columns = [at for at in range(len(table.headings)) if at not in table.time_columns]
    # A meter that never answered must not drop out unseen, so a column with a unit counts even without a number.
    numeric = [
        at for at in columns if unit_in(table.headings[at]) or any(number_in(row.cell(at)) for row in table.rows)
    ]
    means = [at for at in numeric if not _NO_MEAN_POWER.search(table.headings[at])]
    units = {at: _unit_of(table, at) for at in means}
    # A PDU's counter is often too coarse for a short solve, so its power is preferred.
    powers = [at for at, unit in units.items() if (not unit.is_energy if unit else _POWER.search(table.headings[at]))]
    found = powers or [at for at, unit in units.items() if unit] or (means if len(numeric) == 1 else [])
    if len(found) == 1:
        return found[0]
    if found:
        fix = "Name the total with --column NAME, or repeat that for each column to add up."
        raise bad_usage(file, f"Several columns may be the power: {_listed(table, found)}.", fix)
    fix = "Name the column of real power or energy with --column NAME."
    raise bad_usage(file, f"No column is headed as a mean power or an energy. It has {_listed(table, columns)}.", fix)


def _refuse_mixed_meters(table: Table, file: str) -> None:
    """Refuse rows of several meters. Taken for one meter's, they would give their mean in place of their sum."""
    for at, heading in enumerate(table.headings):
        cells = [row.cell(at) for row in table.rows]
        names = set(filter(None, cells))
        if at in table.time_columns or not 1 < len(names) <= len(cells) / 2:
            continue
        are_names = not unit_in(heading) and not any(number_in(each) and each[2:] for each in names)
        take_turns = are_names and cells[len(names) :] == cells[: -len(names)]
        if take_turns or _METER_NAME.fullmatch(heading):
            evidence = f"Its column {heading[:60]!r} seems to name {len(names):,} meters, such as {min(names)[:60]!r}."
            fix = "To add them up, name that column with --meter-column NAME. Otherwise remove the other meters' rows."
            raise bad_usage(file, evidence, fix)


def _rows_by_meter(table: Table, meter_column: str | None, file: str) -> dict[str, list[int]]:
    if not (columns := _named(table, meter_column) if meter_column else []):
        _refuse_mixed_meters(table, file)
    rows: dict[str, list[int]] = {}
    for at, row in enumerate(table.rows):
        rows.setdefault(" ".join(map(row.cell, columns)), []).append(at)
    return rows


def _values(table: Table, column: int, log: LogOptions) -> tuple[Unit, list[float | None]]:
    """Return a column's unit, and each row's watts or joules. A lacking, failed or cut-off reading is None."""
    heading, stated = table.headings[column][:60], unit_named(log.unit or "")
    if _PART_OF_A_NODE.search(heading):
        evidence = f"{heading!r} is the power of GPUs or CPUs alone, and the lists ask for that of whole nodes."
        raise bad_usage(log.file, evidence, "Give the log of a PDU or meter. If this is one, rename the column.")
    if (unit := _unit_of(table, column) or stated) is None:
        raise bad_usage(log.file, f"The column {heading!r} names no clear unit.", "Add it, as in --unit kW.")
    if stated not in (None, unit):
        raise bad_usage(log.file, f"The column {heading!r} is not in {log.unit}.", "Correct --unit, or leave it out.")
    cells = [(row.line, row.cell(column)) for row in table.rows]
    others = (cell for row in table.rows[:_SAMPLE_ROWS] for cell in row.cells)
    mark = decimal_mark(cells, others, table.separator, log)
    values: list[float | None] = []
    for line, cell in cells:
        number = number_in(cell)
        # A dashboard writes 950 W in one row and 1.2 kW in the next.
        own = unit_named(number.unit) if number and number.unit else unit
        if own is None or own.is_energy != unit.is_energy:
            evidence = f"{cell[:60]!r} is not {'an energy' if unit.is_energy else 'a real power'}."
            raise bad_usage(f"{log.file}, line {line}", evidence, "Correct it, or choose another --column.")
        if number and 0 <= number.values[mark] < _FAILED_READING and (line, column) != table.cut_cell:
            values.append(number.values[mark] * own.scale)
        else:
            values.append(None)
    return unit, values


def _refuse_second_pass(rows: Sequence[tuple[float, int, float]], file: str) -> None:
    """Refuse a log that goes over a time again with other readings, as two meters' files do when they are joined."""
    lines = {time: line for time, line, _ in reversed(rows)}
    times = sorted(lines, key=lines.__getitem__)
    rises = [later > earlier for earlier, later in pairwise(times)]
    is_rising = 2 * sum(rises) >= len(rises)
    passes = dict(zip(times, accumulate((each != is_rising for each in rises), initial=0), strict=False))
    changes = [later for earlier, later in pairwise(sorted(times)) if passes[earlier] != passes[later]]
    # Rows that are only out of order have about as many passes as changes between them.
    if len(changes) > 4 * len(set(passes.values())):
        evidence = "It goes over a time that other lines have covered: it has several meters, or its clock was set."
        raise bad_usage(f"{file}, line {lines[changes[0]]}", evidence, "Give each meter's log its own --power.")


def _sorted_readings(rows: list[tuple[float, int, float]], file: str) -> list[Reading]:
    """Sort rows of time, line and value. A row that is repeated, as in exports that overlap, counts once."""
    _refuse_second_pass(rows, file)
    rows.sort()
    for (time, first, value), (next_time, line, next_value) in pairwise(rows):
        if time == next_time and value != next_value:
            fix = "Save the times with their seconds. If the rows are of several meters, add --meter-column NAME."
            raise bad_usage(f"{file}, line {line}", f"It has the time of line {first}, and another value.", fix)
    return list(dict.fromkeys(Reading(time, value) for time, _, value in rows))


def _meters(table: Table, columns: Sequence[int], meter_column: str | None, log: LogOptions) -> Iterator[LoggedMeter]:
    values = {column: _values(table, column, log) for column in columns}
    if len({unit.is_energy for unit, _ in values.values()}) > 1:
        evidence = f"Power and energy would count the same load twice: {_listed(table, columns)}."
        raise bad_usage(log.file, evidence, "Name only one kind with --column NAME.")
    stamps = [(row.line, stamp) for row, stamp in zip(table.rows, table.stamps, strict=True)]
    order = date_order(stamps, log)
    for meter, rows in _rows_by_meter(table, meter_column, log.file).items():
        times = unix_times([stamps[at] for at in rows], order, log)
        for column, (unit, cells) in values.items():
            timed = zip(times, rows, strict=True)
            known = [(time, table.rows[at].line, value) for time, at in timed if (value := cells[at]) is not None]
            name = f"{meter} {table.headings[column]}".strip()
            yield LoggedMeter(log, name, unit.is_energy, _sorted_readings(known, log.file), unit.scale)


def read_meters(options: SubmitOptions) -> list[LoggedMeter]:
    """Return the meters of all logs, whose powers add up. Raises UsageError."""
    meters: list[LoggedMeter] = []
    contents: dict[int, str] = {}
    tables = [(log, read_table(log)) for log in options.logs()]
    for name in (name for name in options.column if not any(_named(table, name) for _, table in tables)):
        log, table = tables[0]
        evidence = f"No log has a column {name[:60]!r}. {log.file} has {_listed(table, range(len(table.headings)))}."
        raise bad_usage("--column", evidence, "Copy a heading, or give its number.")
    for log, table in tables:
        if (first := contents.setdefault(hash(tuple(tuple(row.cells) for row in table.rows)), log.file)) != log.file:
            raise bad_usage(log.file, f"It is a copy of {first}, and would count twice.", "Name each log once.")
        columns = sorted({at for name in options.column for at in _named(table, name)})
        meters += _meters(table, columns or [_only_column(table, log.file)], options.meter_column, log)
    return meters
