"""A machine as `nvidia-smi topo -m` describes it. Pasting mangles its spacing, so it is read by words."""

import re

from linproof.core.units import cpu_runs, parse_cpus
from linproof.hardware.machine import Core, Distance, Gpu, Machine, Nic, Peer, link_domains
from linproof.hardware.saved_limits import check_count

# Pasting often drops the escape character.
_UNDERLINING = re.compile(r"\x1b?\[[0-9;]{1,8}m")
_LINK = re.compile(r"X|NV[0-9]+|PIX|PXB|PHB|NODE|SYS|SOC")
_GPU = re.compile(r"GPU[0-9]+")


def _rows(text: str) -> list[list[str]]:
    check_count(text.count("\n"), "lines")
    return [line.split() for line in _UNDERLINING.sub(" ", text).splitlines() if line.strip()]


def _is_gpu_row(row: list[str]) -> bool:
    return len(row) > 1 and bool(_GPU.fullmatch(row[0]) and _LINK.fullmatch(row[1]))


def is_topology_matrix(text: str) -> bool:
    return any(map(_is_gpu_row, _rows(text)))


def _cores(cpus: tuple[int, ...], numa: int | None, cpu_count: int) -> list[Core]:
    """Guess the cores. Linux numbers a core's two threads half the CPU count apart, and the matrix does not say."""
    runs = cpu_runs(cpus)
    if len(runs) == 2 and [cpu + cpu_count // 2 for cpu in runs[0]] == runs[1]:
        return [Core(pair, numa) for pair in zip(*runs, strict=True)]
    return [Core((cpu,), numa) for cpu in cpus]


def _peer(name: str, path: str) -> Peer:
    index = int(name.removeprefix("GPU"))
    if path.startswith("NV"):
        return Peer(index, nvlink=True, p2p=True)
    return Peer(index, Distance.__members__.get(path, Distance.SYS), nvlink=False)


def parse_topology_matrix(text: str) -> Machine:
    rows = _rows(text)
    header = next((row for row in rows if _GPU.fullmatch(row[0]) and not _is_gpu_row(row)), None)
    if header is None:
        raise ValueError("the line that names the columns is missing")
    columns = header[: header.index("CPU")] if "CPU" in header else header
    legend = {row[0].removesuffix(":"): row[1] for row in rows if len(row) == 2 and row[0].endswith(":")}
    nics = {place: legend.get(name, name) for place, name in enumerate(columns) if not _GPU.fullmatch(name)}
    gpu_rows = list(filter(_is_gpu_row, rows))
    if [row[0] for row in gpu_rows] != list(filter(_GPU.fullmatch, columns)):
        raise ValueError("there is not one row for each GPU in the heading")

    check_count(len(gpu_rows), "GPUs")
    check_count(len(nics), "NICs")
    among_gpus = (row[1 : 1 + len(gpu_rows)] for row in gpu_rows)
    links = [(one, other) for one, row in enumerate(among_gpus) for other, link in enumerate(row) if link[:2] == "NV"]
    domains = link_domains(len(columns), links)
    gpus = []
    for number, (name, *words) in enumerate(gpu_rows):
        paths, (cpus, numa, *_) = words[: len(columns)], [*words[len(columns) :], "N/A", "N/A"]
        if len(paths) < len(columns) or not all(map(_LINK.fullmatch, paths)):
            raise ValueError(f"the row of {name} does not have a link for each column")
        local = None if cpus == "N/A" else parse_cpus(cpus)
        check_count(max(local or (0,)) + 1, "CPUs")
        gpus.append(
            Gpu(
                index=int(name.removeprefix("GPU")),
                numa=int(numa) if numa.isdigit() else None,
                cpus=local,
                nic_distances={nic: Distance.__members__.get(paths[at], Distance.SYS) for at, nic in nics.items()},
                nvlink_domain=domains[number],
                peers=tuple(_peer(row[0], path) for row, path in zip(gpu_rows, paths, strict=False) if path != "X"),
            )
        )
    localities = {gpu.cpus: gpu.numa for gpu in gpus if gpu.cpus}
    cpu_count = max((cpus[-1] + 1 for cpus in localities), default=0)
    cores = {core.cpus: core for cpus, numa in localities.items() for core in _cores(cpus, numa, cpu_count)}
    return Machine(cores=tuple(cores.values()), nics=tuple(map(Nic, nics.values())), gpus=tuple(gpus))
