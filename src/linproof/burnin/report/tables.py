"""The tables that the terminal and the page share. A column with nothing in it is left out."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from linproof.burnin.report.history import Board
from linproof.burnin.report.replacements import Replacement
from linproof.burnin.report.report import BoardToPull
from linproof.burnin.report.summaries import LoadSummary, UnitSummary
from linproof.core.units import format_bytes


class Table(NamedTuple):
    heading: Sequence[str]
    rows: Sequence[Sequence[object]]


def _table(records: Iterable[dict[str, object]]) -> Table:
    rows = list(records)
    heading = [name for name in next(iter(rows), ()) if any(row[name] is not None for row in rows)]
    return Table(heading, [[row[name] for name in heading] for row in rows])


def _shown(form: str, value: float | None) -> str | None:
    return None if value is None else form.format(value)


def _rate(unit: UnitSummary) -> str | None:
    return unit.load.format_rate(unit.rate) if unit.load and unit.rate else None


def pull_table(boards: Iterable[BoardToPull]) -> Table:
    return _table(
        {
            "host": board.host,
            "GPU": board.gpu,
            "serial": board.serial,
            "UUID": board.uuid,
            "PCI": board.pci_address,
            "why": ", ".join(dict.fromkeys(board.reasons)),
        }
        for board in boards
    )


def replacement_table(replacements: Iterable[Replacement]) -> Table:
    return _table(
        {
            "host": each.host,
            "GPU": each.gpu,
            "PCI": each.pci_address,
            "old serial": each.old_serial or each.old_uuid,
            "new serial": each.new_serial or each.new_uuid,
            "the old board's failures": ", ".join(each.reasons) or None,
            "moved to": each.moved_to,
        }
        for each in replacements
    )


def unit_table(units: Iterable[UnitSummary]) -> Table:
    return _table(
        {
            "host": unit.host,
            "GPU": unit.gpu,
            "serial": unit.serial,
            "runs": unit.runs if unit.load else None,
            "rate": _rate(unit),
            "of median": _shown("{:.1%}", unit.of_median),
            "heat": _shown("{:.0f} C", unit.temperature),
            "power": _shown("{:.0f} W", unit.watts),
            "clock": _shown("{:,.0f} MHz", unit.clock_mhz),
            "verdict": unit.state,
        }
        for unit in units
    )


def load_table(loads: Iterable[LoadSummary]) -> Table:
    return _table(
        {
            "load": each.load.label_of(each.variant),
            "on": format_bytes(each.memory_bytes) if each.memory_bytes else each.hardware or None,
            "N": _shown("{:,}", each.n),
            "route": each.route,
            "runs": f"{each.runs:,}" + (f" ({each.bad_runs:,} bad)" if each.bad_runs else ""),
            "digests": each.digests or None,
            "median": each.median and each.load.format_rate(each.median),
            "slowest": each.load.format_rate(each.slowest) if each.slowest and each.units > 1 else None,
            "LU alone": each.lu_median and each.load.format_rate(each.lu_median),
            "steps": each.iterations,
        }
        for each in loads
    )


def history_table(boards: Iterable[Board]) -> Table:
    return _table(
        {
            "serial": each.summary.serial,
            "UUID": each.summary.uuid,
            "burn": each.burn.began,
            "host": each.summary.host,
            "GPU": each.summary.gpu,
            "N": _shown("{:,}", each.summary.n),
            "rate": _rate(each.summary),
            "verdict": each.summary.state,
        }
        for board in boards
        for each in board
    )
