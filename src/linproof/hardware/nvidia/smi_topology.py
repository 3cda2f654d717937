"""A machine as `nvidia-smi topo -m` describes it. Pasting changes its tabs and line ends, so it is read by cells."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from linproof.core.units import cpu_runs
from linproof.hardware.machine import Core, Distance, Gpu, Machine, Nic, Peer, link_domains
from linproof.hardware.nvidia.smi_affinity import Affinity, fused_rows, read_affinities
from linproof.hardware.saved_limits import check_count
from linproof.hardware.saved_output import Output, Source

_LINK = r"X|NV[0-9]{1,2}|PIX|PXB|PHB|NODE|SYS|SOC"
_NEXT_LINK = re.compile(rf"\s*({_LINK})")
_GPU = re.compile(r"GPU[0-9]{1,3}")
# The start of a row. With its line ends lost, a matrix has several in one line.
_ROW = re.compile(rf"(GPU[0-9]{{1,3}}|NIC[0-9]{{1,3}}|mlx[0-9]_\w{{1,12}}?) ?(?=(?:{_LINK})(?![a-z_]))")
# A line that holds only cells, or pieces of them, continues a wrapped row.
_WRAPPED = re.compile(r"[0-9,/ ABDEHINOPSVXY-]+")
_COLUMN_START = re.compile(r"(?=GPU[0-9]|NIC[0-9]|mlx[0-9]_)")
_AFFINITY_COLUMNS = ("CPUAffinity", "NUMAAffinity", "GPUNUMAID")
_MARKDOWN = re.compile(r"[|`*\\]|:?-{3,}:?")
_NIC_NAME = re.compile(r"\b(NIC[0-9]{1,3}): ?([a-z][\w.-]{0,60})")
_MOST_WRAPPED_LINES = 40
_MOST_LINES_BETWEEN_ROWS = 2


class _Row(NamedTuple):
    name: str
    line: int
    # Its text, with one piece for each line that it was wrapped over.
    pieces: list[str]


class _Matrix(NamedTuple):
    # The lines above its first row, its GPUs' rows, and the names that its legend gives to NICs.
    above: list[str]
    rows: list[_Row]
    legend: dict[str, str]


def _add_row(matrices: list[_Matrix], row: _Row, above: list[str]) -> None:
    """Add a GPU's row to the matrix that it follows. Otherwise it begins a new one, if its first cell is X."""
    is_near = bool(matrices) and len(above) <= _MOST_LINES_BETWEEN_ROWS
    if is_near and row.name != matrices[-1].rows[0].name:
        matrices[-1].rows.append(row)
    elif row.pieces[0].startswith("X"):
        matrices.append(_Matrix(above, [row], {}))
        check_count(len(matrices), "outputs of commands")


def _matrices(lines: Sequence[str]) -> list[_Matrix]:
    matrices, above, pieces = list[_Matrix](), list[str](), list[str]()
    # Every matrix has a GPU's row that begins with X. Other texts are spared the slow search.
    if not any("X" in line and "GPU" in line for line in lines):
        return []
    for number, line in enumerate(lines, 1):
        if not line:
            continue
        before, *rows = _ROW.split(" ".join(_MARKDOWN.sub(" ", line).split()))
        if before and pieces and _WRAPPED.fullmatch(before) and len(pieces) < _MOST_WRAPPED_LINES:
            pieces.append(before)
        elif before:
            above, pieces = [*above[-_MOST_WRAPPED_LINES:], before], []
        for name, text in zip(rows[::2], rows[1::2], strict=True):
            pieces = [text.partition("Legend")[0].removesuffix("NIC ")]
            if _GPU.fullmatch(name):
                _add_row(matrices, _Row(name, number, pieces), above)
            above = []
        if matrices:
            matrices[-1].legend.update(_NIC_NAME.findall(line))
    return matrices


def _is_peer_status(matrix: _Matrix) -> bool:
    """Return whether it comes from `topo -p2p`, whose other cells are OK, NS and the like."""
    first = " ".join(matrix.rows[0].pieces).removeprefix("X")
    return not _NEXT_LINK.match(first) and "Affinity" not in "".join(matrix.above) and not matrix.rows[1:]


def _headings(matrix: _Matrix) -> Iterator[tuple[list[str], int]]:
    """Yield the devices' columns and the number of further ones, for a wrap between words and for one within them."""
    first = re.compile(rf"{matrix.rows[0].name}(?![0-9])")
    starts = [(at, found.start()) for at, line in enumerate(matrix.above) if (found := first.search(line))]
    if not starts:
        raise ValueError("the line that names the columns is missing")
    at, column = starts[-1]
    pieces = [matrix.above[at][column:], *matrix.above[at + 1 :]]
    for glue in (" ", ""):
        text = glue.join(pieces)
        further = sum(name in text.replace(" ", "") for name in _AFFINITY_COLUMNS)
        yield _COLUMN_START.sub(" ", text.partition("CPU")[0]).split(), further


def _split_links(text: str, count: int, last: str | None) -> tuple[list[str], list[str]] | None:
    """Return a row's links and its other cells, or None if it does not have `count` links.

    `last` is the last link, if the matrix's symmetry gives it. It tells NV1 and 2-5 from NV12 where they are fused.
    """
    links, at = list[str](), 0
    while link := _NEXT_LINK.match(text, at):
        links.append(last if last and len(links) == count - 1 and link[1].startswith(last) else link[1])
        at = link.start(1) + len(links[-1])
    cells = text[at:].replace("N/A", " N/A ").replace(", ", ",").split()
    return (links, cells) if len(links) == count else None


def _read_row(row: _Row, columns: list[str], further: int, last: str | None) -> tuple[list[str], list[str]]:
    texts = (" ".join(row.pieces), "".join(row.pieces), row.pieces[0])
    readings = [each for text in texts if (each := _split_links(text, len(columns), last))]
    if not readings:
        raise ValueError(f"the row of {row.name}, in line {row.line}, does not have a link for each column")
    links, cells = next((each for each in readings if len(each[1]) <= further), readings[0])
    if [name for name, link in zip(columns, links, strict=True) if link == "X"] != [row.name]:
        raise ValueError(f"the row of {row.name}, in line {row.line}, does not have its X in its own column")
    return links, cells


def _read_rows(matrix: _Matrix, columns: list[str], further: int) -> dict[str, tuple[dict[str, str], list[str]]]:
    """Return each GPU's links by column, and its other cells."""
    names = list(filter(_GPU.fullmatch, columns))
    check_count(len(names), "GPUs")
    check_count(len(columns) - len(names), "NICs")
    if [row.name for row in matrix.rows] != names or len(set(columns)) < len(columns):
        raise ValueError("there is not one row for each GPU in the heading")
    mirrored, _ = _read_row(matrix.rows[-1], columns, further, None)
    rows = {}
    for row, mirror in zip(matrix.rows, mirrored, strict=False):
        links, cells = _read_row(row, columns, further, mirror if columns == names else None)
        rows[row.name] = dict(zip(columns, links, strict=True)), cells
    return rows


def _cores(cpus: tuple[int, ...], numa: int | None, cpu_count: int) -> list[Core]:
    """Guess the cores. Linux numbers a core's two threads half the CPU count apart, and the matrix does not say."""
    runs = cpu_runs(cpus)
    if len(runs) == 2 and [cpu + cpu_count // 2 for cpu in runs[0]] == runs[1]:
        return [Core(pair, numa) for pair in zip(*runs, strict=True)]
    return [Core((cpu,), numa) for cpu in cpus]


def _distance(link: str, is_same_node: bool) -> Distance:
    """Return a link's distance. Some drivers print SYS between two host bridges of one NUMA node."""
    distance = Distance.__members__.get(link, Distance.SYS)
    return Distance.NODE if distance == Distance.SYS and is_same_node else distance


def _peer(name: str, link: str, is_same_node: bool) -> Peer:
    index = int(name.removeprefix("GPU"))
    if link.startswith("NV"):
        return Peer(index, nvlink=True, p2p=True, nvlinks=int(link.removeprefix("NV")))
    return Peer(index, _distance(link, is_same_node), nvlink=False)


def _machine(links: dict[str, dict[str, str]], affinities: dict[str, Affinity], nics: dict[str, str]) -> Machine:
    names = list(links)
    pairs = [(a, b) for a, one in enumerate(names) for b, other in enumerate(names) if links[one][other][:2] == "NV"]
    domains = link_domains(len(names), pairs)
    # A NIC is on the node of the GPUs that are near it.
    near = {
        nic: {affinities[name] for name in names if _distance(links[name][nic], False) < Distance.SYS} for nic in nics
    }
    is_cut = any(each.is_cut for each in affinities.values())
    gpus = []
    for name, domain in zip(names, domains, strict=True):
        own, row = affinities[name], links[name]
        is_placed = own.numa is not None
        peers = (_peer(other, row[other], is_placed and own == affinities[other]) for other in names if other != name)
        gpus.append(
            Gpu(
                index=int(name.removeprefix("GPU")),
                numa=own.numa,
                cpus=None if is_cut else own.cpus,
                nic_distances={nics[nic]: _distance(row[nic], is_placed and own in near[nic]) for nic in nics},
                nvlink_domain=domain,
                peers=tuple(peers),
            )
        )
    localities = {gpu.cpus: gpu.numa for gpu in gpus if gpu.cpus}
    cpu_count = max((cpus[-1] + 1 for cpus in localities), default=0)
    cores = {core.cpus: core for cpus, numa in localities.items() for core in _cores(cpus, numa, cpu_count)}
    caveat = (
        "The matrix's lists of CPUs look cut, since nvidia-smi shows only the start of a long list, so the node's CPUs"
        " are not known. To add them: lstopo --of xml node.xml"
    )
    return Machine(
        cores=tuple(cores.values()),
        nics=tuple(map(Nic, nics.values())),
        gpus=tuple(gpus),
        caveats=(caveat,) if is_cut else (),
    )


def _output(matrix: _Matrix) -> Output:
    between_words, within_words = _headings(matrix)
    try:
        columns, further = between_words
        rows = _read_rows(matrix, columns, further)
    except ValueError:
        columns, further = within_words
        rows = _read_rows(matrix, columns, further)
    last_cells = {name: cells for name, (_, cells) in rows.items()}
    affinities = read_affinities(last_cells, further)
    nics = {name: matrix.legend.get(name, name) for name in columns if name not in rows}
    machine = _machine({name: links for name, (links, _) in rows.items()}, affinities, nics)
    if fused := fused_rows(last_cells, further, affinities):
        caveat = (
            f"The matrix lacks a cell for {', '.join(fused)}, and two numbers look fused, so the affinity there is not"
            " fully known. Save it straight to a file: nvidia-smi topo -m > topo.txt"
        )
        machine = replace(machine, caveats=(*machine.caveats, caveat))
    return Output(Source.SMI_TOPOLOGY, machine, True, tuple(row.line for row in matrix.rows))


def read_matrices(lines: Sequence[str]) -> Iterator[Output]:
    return (_output(matrix) for matrix in _matrices(lines) if not _is_peer_status(matrix))
