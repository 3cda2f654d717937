"""The tables that the terminal and the page share. A column with nothing in it is left out."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from linproof.burnin.loads import Load
from linproof.burnin.report.boards import Board
from linproof.burnin.report.report import Pull
from linproof.burnin.report.tallies import Configuration, LoadTally, UnitTally
from linproof.core.text import name_hosts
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


def of_pulls(pulls: Iterable[Pull]) -> Table:
    return _table(
        {
            "host": board.host,
            "GPU": board.gpu,
            "serial": board.serial,
            "UUID": board.uuid,
            "PCI": board.pci_address,
            "why": ", ".join(dict.fromkeys(finding.id for finding in findings)),
        }
        for board, findings in pulls
    )


def of_units(units: Iterable[UnitTally], *, with_uuids: bool = False) -> Table:
    return _table(
        {
            "host": unit.host,
            "GPU": unit.gpu,
            "serial": unit.serial,
            "UUID": unit.uuid if with_uuids else None,
            "runs": unit.runs if unit.load else None,
            "rate": unit.load.format_rate(unit.rate) if unit.load and unit.rate else None,
            "of median": _shown("{:.1%}", unit.of_median),
            "heat": _shown("{:.0f} C", unit.temperature),
            "power": _shown("{:.0f} W", unit.watts),
            "clock": _shown("{:,.0f} MHz", unit.clock_mhz),
            "verdict": unit.state,
        }
        for unit in units
    )


def of_loads(loads: Iterable[LoadTally]) -> Table:
    return _table(
        {
            "load": each.load.label,
            "on": format_bytes(each.memory_bytes) if each.memory_bytes else each.hardware or None,
            "N": _shown("{:,}", each.n),
            "runs": f"{each.runs:,}" + (f" ({each.bad_runs:,} bad)" if each.bad_runs else ""),
            "digests": each.digests or None,
            "median": each.median and each.load.format_rate(each.median),
            "slowest": each.load.format_rate(each.slowest) if each.slowest and each.units > 1 else None,
        }
        for each in loads
    )


def of_history(boards: Iterable[Board]) -> Table:
    return _table(
        {
            "serial": stay.tally.serial,
            "UUID": stay.tally.uuid,
            "burn": stay.chapter.began,
            "host": stay.tally.host,
            "GPU": stay.tally.gpu,
            "N": _shown("{:,}", stay.tally.n),
            "rate": stay.tally.rate and Load.GPU.format_rate(stay.tally.rate),
            "verdict": stay.tally.state,
        }
        for board in boards
        for stay in board
    )


def of_configurations(kinds: Sequence[Configuration]) -> Table:
    names = dict.fromkeys(name for kind in kinds for name in kind.facts)
    return _table({"nodes": name_hosts(kind.hosts), **{name: kind.facts.get(name) for name in names}} for kind in kinds)
