"""The description of the system that a result ran on, from what the run recorded."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from linproof.hpl.result import GpuUsage, Result
from linproof.submission.document import NodeType, SystemDescription
from linproof.submission.run_file import Run

# The TOP500's form asks for these, and no node knows them.
_ONLY_THE_SITE_KNOWS = ("manufacturer", "system name", "site", "location", "year", "field of application")


def _number(text: str | None) -> float | None:
    """Return the number at the start of a setting such as `2,015.5 GiB` or `112 cores with 224 threads`."""
    match = re.match(r"[0-9][0-9,]{0,12}(\.[0-9]+)?", text or "")
    return float(match[0].replace(",", "")) if match else None


def _distinct(values: Iterable[str | None]) -> str | None:
    return ", ".join(sorted(set(filter(None, values)))) or None


def _node(host: str, settings: dict[str, str], gpus: Sequence[GpuUsage]) -> NodeType:
    cores, adapters = _number(settings.get("cpu-count")), settings.get("nics")
    if adapters not in (None, "none") and "ports" in settings:
        adapters = f"{adapters}, with active ports of {settings['ports']}"
    models = Counter(gpu.name or "unknown GPU" for gpu in gpus)
    return NodeType(
        (host,),
        settings.get("server"),
        settings.get("cpu"),
        int(cores) if cores else None,
        _number(settings.get("memory")),
        ", ".join(f"{count} x {name}" for name, count in sorted(models.items())) or None,
        len(gpus),
        None if adapters == "none" else adapters,
    )


def describe_system(run: Run, result: Result) -> SystemDescription:
    """Describe the nodes of the result's grid. A run may have had more ranks than that."""
    hosts = {each.node: each.host for each in run.ranks[: result.p * result.q]}.values()
    recorded = {each.host: each.settings for each in run.configuration}
    gpus: dict[str, list[GpuUsage]] = {}
    for gpu in result.gpus:
        gpus.setdefault(gpu.host, []).append(gpu)
    # Containers on several nodes may have one name, and the GPUs under it are then shared out.
    namesakes = Counter(hosts)
    nodes = [_node(host, recorded.get(host, {}), gpus.get(host, [])[:: namesakes[host]]) for host in hosts]
    alike: dict[tuple[object, ...], list[NodeType]] = {}
    for node in nodes:
        alike.setdefault((node.server, node.processor, node.cores, node.accelerator), []).append(node)
    cores, memory = [each.cores or 0 for each in nodes], [each.memory_gib or 0 for each in nodes]
    return SystemDescription(
        len(nodes),
        sum(cores) if all(cores) else None,
        len(result.gpus),
        round(sum(memory), 1) if all(memory) else None,
        tuple(replace(own[0], hosts=tuple(each.hosts[0] for each in own)) for own in alike.values()),
        _distinct(recorded.get(host, {}).get("kernel") for host in hosts),
        _distinct(gpu.driver_version for gpu in result.gpus),
        result.mpi_library,
        (result.numerics or "").partition("; ")[2] or None,
    )


def fields_to_fill_in(system: SystemDescription, rpeak: float | None) -> tuple[str, ...]:
    """Return the fields of the form that the run cannot give."""
    is_lacking = {
        "system model": not all(each.server for each in system.node_types),
        "processors": not all(each.processor for each in system.node_types),
        "cores": system.cores is None,
        "accelerator cores": system.accelerators > 0,
        "memory": system.memory_gib is None,
        "interconnect": system.nodes > 1,
        "operating system": True,
        "Rpeak": rpeak is None,
    }
    return (*_ONLY_THE_SITE_KNOWS, *(name for name, lacks in is_lacking.items() if lacks))
