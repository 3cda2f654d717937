"""The page's heat maps: the fleet by workload, the links between nodes, and those between GPUs."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from linproof.burnin.loads import Load
from linproof.burnin.records import UnitName
from linproof.burnin.report.figures import Figure, Link, Series, port_load, port_title
from linproof.burnin.report.nodes import BANDS, STATE_SHADES, Cell, Node, Nodes, cell_of
from linproof.core.text import count_of

# Up to this many columns have room for their numbers.
FEW_COLUMNS = 16
_MOST_IN_A_MATRIX = 64
_MOST_GPU_MATRICES, _MOST_SLOW_LINKS = 4, 16
_PEER = Series(Load.PEER)


class Row(NamedTuple):
    title: str
    # None where there is nothing to measure, as from a GPU to itself.
    cells: Sequence[Cell | None]
    # The load whose unit the rates are in. A row of verdicts has none.
    load: Load | None = None


class HeatMap(NamedTuple):
    caption: str
    columns: Sequence[str]
    rows: Sequence[Row]


def _lowest(figures: Iterable[Figure | None]) -> Figure | None:
    return min(filter(None, figures), key=lambda each: each.rank, default=None)


def _of_odd_and_all(nodes: Nodes, caption: str, rows: Callable[[Sequence[Node]], list[Row]]) -> list[HeatMap]:
    """Return a map of all nodes. If that has no room for numbers, one of the worst nodes comes before it."""
    whole = HeatMap(caption, [node.host for node in nodes.all], rows(nodes.all))
    lowest: dict[str, float] = {}
    for node, cell in (each for row in whole.rows for each in zip(nodes.all, row.cells, strict=True)):
        if cell and (cell.shade in ("failed", "low", "lowest") or (cell.shade == "unshown" and node.state != "passed")):
            lowest[node.host] = min(lowest.get(node.host, 1), cell.figure.rank[0] if cell.figure else 1)
    odd = [node for node in nodes.odd_first if node.host in lowest]
    odd.sort(key=lambda node: 0 if node.state in ("failed", "not tested") else lowest[node.host])
    if len(nodes.all) <= FEW_COLUMNS or not odd:
        return [whole]
    shown = odd[:FEW_COLUMNS]
    count = f"The worst {len(shown)} of {len(odd):,} nodes" if odd[FEW_COLUMNS:] else count_of(len(odd), "node")
    return [HeatMap(f"{count} with a mark, from the next map", [node.host for node in shown], rows(shown)), whole]


def workload_maps(nodes: Nodes) -> list[HeatMap]:
    def by_node(shown: Sequence[Node]) -> list[Row]:
        rows = (Row(each.title, [nodes.cell(each, node) for node in shown], each.load) for each in nodes.series)
        return [Row("Verdict", [Cell(STATE_SHADES[node.state]) for node in shown]), *rows]

    units = [(node, unit) for node in nodes.all for unit in node.units]
    if len(units) > FEW_COLUMNS:
        lowest = " A node has the figure of its lowest GPU." * any(node.has_gpus for node in nodes.all)
        return _of_odd_and_all(nodes, f"Each node.{lowest}", by_node)
    summaries = [nodes.report.units[unit] for _, unit in units]
    titles = [each.host if each.gpu is None else f"{each.host} GPU {each.gpu}" for each in summaries]
    if len(nodes.all) == 1:
        titles = [title.removeprefix(f"{nodes.all[0].host} ") for title in titles]
    rows = [Row(each.title, [nodes.cell(each, *unit) for unit in units], each.load) for each in nodes.series]
    verdicts = Row("Verdict", [Cell(STATE_SHADES[each.state]) for each in summaries])
    shared = " A figure of a whole node stands under each of its GPUs." * (len(units) > len(nodes.all))
    return [HeatMap(f"Each unit.{shared}", titles, [verdicts, *rows])]


def _port_rows(nodes: Nodes, shown: Sequence[Node]) -> list[Row]:
    ports = nodes.figures.ports
    # Shorter names first, so that mlx5_2 comes before mlx5_10.
    names = sorted({port for own in ports.values() for port in own} - {None}, key=lambda name: (len(name or ""), name))

    def cells(port: str | None) -> list[Cell]:
        return [cell_of(ports.get(node.host, {}).get(port)) for node in shown]

    def judged(load: Load, node: Node) -> Cell:
        own = (figure for port, figure in ports.get(node.host, {}).items() if port_load(port) is load)
        cell = nodes.judged((load.answers, load.floor), (node.host, None), _lowest(own))
        # The ports have their own rows, and one verdict for all.
        return Cell(cell.shade if cell.shade in ("failed", "unshown") else "passed") if load is Load.LINK else cell

    rows = [Row(port_title(port), cells(port), Load.LINK) for port in names]
    required = {each.name for each in nodes.report.requirements}
    if required & {Load.LINK.answers, Load.LINK.floor}:
        rows.insert(0, Row("Verdict on its ports", [judged(Load.LINK, node) for node in shown]))
    if Load.PAIR.answers in required:
        rows.append(Row(port_title(None), [judged(Load.PAIR, node) for node in shown], Load.PAIR))
    return rows


def _pair_matrix(nodes: Nodes, links: list[tuple[Link, Figure]]) -> HeatMap:
    """Return each node against each other. In a large fleet, a cell stands for two runs of neighbours."""
    hosts = [node.host for node in nodes.all]
    size = -(-len(hosts) // _MOST_IN_A_MATRIX)
    places, titles = {host: number // size for number, host in enumerate(hosts)}, hosts[::size]
    lowest: dict[tuple[int, int], Figure] = {}
    for link, figure in links:
        one, other = map(places.__getitem__, link.hosts)
        if (one, other) not in lowest or figure.rank < lowest[one, other].rank:
            lowest[one, other] = lowest[other, one] = figure

    def cell(row: int, column: int) -> Cell | None:
        return None if row == column and size == 1 else cell_of(lowest.get((row, column)))

    rows = [Row(title, [cell(row, each) for each in range(len(titles))], Load.LINK) for row, title in enumerate(titles)]
    what = "Each pair of nodes" if size == 1 else f"Each pair of blocks of {size} nodes, named by their first nodes"
    return HeatMap(f"{what}: the slowest link that was measured between them, in GB/s.", titles, rows)


def node_link_maps(nodes: Nodes) -> tuple[list[HeatMap], list[tuple[Link, Figure]]]:
    """Return the maps of the links between nodes, and the slowest of the links that are far below the median."""
    if not _port_rows(nodes, ()):
        return [], []
    maps = _of_odd_and_all(nodes, "Each port of each node: the median over its partners.", partial(_port_rows, nodes))
    links = [each for each in nodes.figures.links if each[0].port is not None and each[0].ends[1:]]
    slow = sorted((each for each in links if each[1].rank[0] < BANDS["low"]), key=lambda each: each[1].rank)
    return maps + ([_pair_matrix(nodes, links)] if links and nodes.all[2:] else []), slow[:_MOST_SLOW_LINKS]


def _gpu_matrix(nodes: Nodes, node: Node) -> HeatMap:
    copies = nodes.figures.between_gpus.get(node.host, {})
    titles = [f"GPU {nodes.report.units[unit].gpu}" for unit in node.units]

    def cells(source: UnitName) -> list[Cell | None]:
        return [None if each == source else cell_of(copies.get((source[1], each[1]))) for each in node.units]

    rows = [Row(f"from {title}", cells(unit), Load.PEER) for title, unit in zip(titles, node.units, strict=True)]
    return HeatMap(f"{node.host}: copies one way, from each GPU to each other, in GB/s.", titles, rows)


def gpu_link_maps(nodes: Nodes) -> list[HeatMap]:
    """Return a map of the nodes' GPUs, and the matrices of the few nodes that have the slowest copies."""
    if _PEER not in nodes.series:
        return []
    linked = [node for node in nodes.all if node.host in nodes.figures.between_gpus]
    # A matrix only compares the copies with each other, so it does not show that all have failed.
    if len(nodes.all) <= 2 and all(nodes.cell(_PEER, node).shade not in ("failed", "unshown") for node in nodes.all):
        return [_gpu_matrix(nodes, node) for node in linked]
    units = {(each.host, each.gpu): name for name, each in nodes.report.units.items()}
    numbers = sorted({number for _, number in units if number is not None})

    def cell(node: Node, number: int) -> Cell:
        return nodes.cell(_PEER, node, unit) if (unit := units.get((node.host, number))) else Cell("unshown")

    rows = [Row(f"from GPU {number}", [cell(node, number) for node in nodes.all], Load.PEER) for number in numbers]
    whole = HeatMap(
        "Each GPU's slowest copy to another GPU of its node, in GB/s.", [node.host for node in nodes.all], rows
    )
    lowest = {node.host: min(each.rank for each in nodes.figures.between_gpus[node.host].values()) for node in linked}
    slow = sorted(
        (node for node in linked if lowest[node.host][0] < BANDS["low"] or not linked[2:]),
        key=lambda node: lowest[node.host],
    )
    return [*(_gpu_matrix(nodes, node) for node in slow[:_MOST_GPU_MATRICES]), whole]
