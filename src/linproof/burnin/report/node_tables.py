"""The page's table for each node, and its table of the fleet's settings."""

from collections.abc import Iterator
from typing import NamedTuple

from linproof.burnin.loads import Load, Scope
from linproof.burnin.log import grouped
from linproof.burnin.report.figures import Series, port_load, port_title, scale_of
from linproof.burnin.report.nodes import STATE_SHADES, Cell, Node, Nodes, cell_of
from linproof.burnin.report.summaries import UnitSummary
from linproof.hardware.configuration import COMPARED, GROUPS, Setting

_MARKED = ("low", "lowest", "failed", "unshown")
# Each node's table repeats these settings. Of the others, it has those that differ.
_REPEATED = ("server", "serial", "board-serial", "gpu-model", *GROUPS["firmware"], "driver", "ofed", "kernel")
_CONDITIONS = {"temperature": ("heat", "°C"), "watts": ("power", "W"), "clock_mhz": ("clock", "MHz")}


class Entry(NamedTuple):
    text: str
    # The shade of a figure that needs attention, or "differs".
    mark: str = ""
    title: str = ""


class NodeTable(NamedTuple):
    # Each column's title and unit.
    heading: list[tuple[str, str]]
    rows: list[tuple[UnitSummary, list[Entry]]]
    # The figures of the whole node, and its settings.
    figures: list[Entry]
    settings: list[Entry]


class SettingRow(NamedTuple):
    label: str
    # Each value with the hosts that have it, the most common first.
    values: list[tuple[Entry, list[str]]]
    unread: int


def _mark(cell: Cell) -> str:
    return cell.shade if cell.shade in _MARKED else ""


def _with_unit(title: str, load: Load, cell: Cell) -> Entry:
    return Entry(load.format_rate(cell.figure.rate) if cell.figure else "nothing", _mark(cell), title)


class NodeTables:
    """All nodes with GPUs have the same columns, and so have all without."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes, units = nodes, nodes.report.units.values()
        self._conditions = [name for name in _CONDITIONS if any(getattr(each, name) is not None for each in units)]
        self._has_shares = any(each.of_median for each in units) and len(units) > 1
        self._scales = {
            each: scale_of(
                each.load, max((own.rate for own in nodes.figures.of_units.get(each, {}).values()), default=0)
            )
            for each in nodes.series
        }

    def _number(self, series: Series, cell: Cell) -> Entry:
        return Entry(self._scales[series].number(cell.figure.rate) if cell.figure else "", _mark(cell))

    def _settings(self, node: Node) -> Iterator[Entry]:
        by_name, differing = grouped(node.settings, lambda each: each.name), {each.name for each in node.differences}
        for each in node.differences:
            parts = f" on {', '.join(each.parts)}" if each.parts and not each.hosts[1:] else ""
            yield Entry(f"{each.value}{parts} (others: {each.usual})", "differs", each.label)
        for own in (by_name[name] for name in _REPEATED if name in by_name and name not in differing):
            yield Entry(", ".join(dict.fromkeys(each.value for each in own)), "", own[0].label)

    def of(self, node: Node) -> NodeTable:
        nodes = self._nodes
        series = [each for each in nodes.series if each.runs_on(node.has_gpus)]
        # The second figure of a copy, and the count of power swings, have no column.
        plain = (each for each in series if each.load is not Load.SWING and not each.is_secondary)
        columns = [each for each in plain if each.load.scope is Scope.GPU or not node.has_gpus]
        conditions = self._conditions if node.has_gpus else []
        heading = [(each.title, self._scales[each].unit) for each in columns] + [("of median", "%")] * self._has_shares
        rows = []
        for name in node.units:
            unit = nodes.report.units[name]
            entries = [self._number(each, nodes.cell(each, node, name)) for each in columns]
            entries += [Entry(f"{100 * unit.of_median:.1f}" if unit.of_median else "")] * self._has_shares
            entries += (Entry("" if (value := getattr(unit, each)) is None else f"{value:,.0f}") for each in conditions)
            state = Entry(unit.state, "" if unit.state == "passed" else STATE_SHADES[unit.state])
            rows.append((unit, [*entries, state]))
        cells = ((each, nodes.cell(each, node)) for each in series if each not in columns)
        figures = [
            _with_unit(each.title, each.load, cell)
            for each, cell in cells
            if each.load.scope is not Scope.GPU or _mark(cell)
        ]
        ports = nodes.figures.ports.get(node.host, {}).items()
        figures += (_with_unit(port_title(port), port_load(port), cell_of(figure)) for port, figure in ports)
        heading += (*(_CONDITIONS[name] for name in conditions), ("verdict", ""))
        return NodeTable(heading, rows, figures, list(self._settings(node)))


def _by_value(owned: list[tuple[str, Setting]]) -> list[tuple[str, list[str]]]:
    """Return each value with its hosts, the most common first. Amounts that agree count as the first of them."""
    amounts, hosts = list[Setting](), dict[str, dict[str, None]]()
    for host, setting in owned:
        like = next((each for each in amounts if each.agrees_with(setting)), None) if setting.amount else setting
        amounts += [] if like else [setting]
        hosts.setdefault((like or setting).value, {})[host] = None
    return sorted(((value, list(own)) for value, own in hosts.items()), key=lambda each: -len(each[1]))


def setting_rows(nodes: Nodes) -> list[SettingRow]:
    """Return a row for each setting that was read on any node."""
    owned = grouped(((node.host, each) for node in nodes.all for each in node.settings), lambda each: each[1].name)
    rows = []
    for name in (name for name in COMPARED if name in owned):
        odd = {host for each in nodes.differences if each.name == name for host in each.hosts}
        values = [
            (Entry(value, "differs" if place and odd.issuperset(hosts) else ""), hosts)
            for place, (value, hosts) in enumerate(_by_value(owned[name]))
        ]
        rows.append(SettingRow(COMPARED[name], values, len(nodes.all) - len({host for host, _ in owned[name]})))
    return rows
