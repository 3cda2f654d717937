"""The JSON of `linproof bench`, `check` and `inventory` as sides."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from linproof.benchmark.record import BenchMeasurement
from linproof.changes.records import Extent, Figure, Kind
from linproof.comparison.runs import SHORT_SECONDS, SHORT_UNSTEADINESS
from linproof.comparison.side import Side, is_a_rate
from linproof.core.finding import Finding
from linproof.core.units import format_size
from linproof.hardware.machine import Machine
from linproof.hardware.recorded import RecordedGpu, RecordedNode, merged_nodes, recorded_node
from linproof.policy.requirement import FinalVerdict
from linproof.results.documents import Parsed
from linproof.workloads.measurement import Conditions, Measurement
from linproof.workloads.registry import WORKLOADS

# How `describe_gpu` names a GPU.
_SUBJECT = re.compile(r"GPU ([0-9]{1,4}) \((?:serial ([^,]*), )?((?:GPU|MIG)-[^,)]*)(?:, ([^,)]*))?\)")
# A collective of fewer bytes takes microseconds, so that any delay shows. It is taken to scatter this much more.
_SMALL_BYTES, _SMALL_UNSTEADINESS = 1 << 20, 8


class _Bench(msgspec.Struct, frozen=True):
    version: str
    verdict: FinalVerdict
    findings: tuple[Finding, ...]
    measurements: tuple[BenchMeasurement, ...]
    started: float | None = None
    configuration: tuple[RecordedNode, ...] = ()


class _Node(msgspec.Struct, frozen=True):
    """What a check or an inventory has of one node. The JSON of a single node has these keys itself."""

    host: str | None = None
    machine: Machine | None = None
    verdict: FinalVerdict | None = None
    measurements: tuple[Measurement, ...] = ()


class _Nodes(_Node, frozen=True):
    version: str = ""
    level: str | None = None
    findings: tuple[Finding, ...] = ()
    nodes: tuple[_Node, ...] | None = None


def _figure(kind: Kind, hosts: tuple[str, ...], gpus: tuple[str, ...], rate: float, state: Conditions | None) -> Figure:
    state = state or Conditions()
    own = gpus if kind.extent == "gpu" else ()
    return Figure(kind, hosts, own, rate, watts=state.watts, clock_mhz=state.clock_mhz, temperature=state.temperature)


def _kind(workload: str, variant: str, unit: str, extent: Extent, **parameters: Any) -> Kind:
    texts = ((name, f"{value:,}" if isinstance(value, int) else value) for name, value in parameters.items() if value)
    return Kind(workload, variant, tuple(texts), unit, extent)


def _add_collective(side: Side, figure: Figure, size: int, route: str | None) -> None:
    kind = figure.kind._replace(parameters=(*figure.kind.parameters, ("size", format_size(size))))
    sized = replace(figure, kind=kind, unsteadiness=_SMALL_UNSTEADINESS if size < _SMALL_BYTES else 1)
    side.sweeps.setdefault((figure.kind, figure.hosts), {})[size] = sized
    if route:
        side.methods[kind] = {"route of NCCL": route}


def _named_in(measurements: Iterable[BenchMeasurement]) -> tuple[RecordedNode, ...]:
    """Return the nodes of a bench that has no `configuration`, as far as its subjects name them."""

    def node(host: str, subject: str) -> RecordedNode:
        named = _SUBJECT.findall(subject)
        gpus = (
            RecordedGpu(int(index), None, uuid, serial or None, slot or None) for index, serial, uuid, slot in named
        )
        return RecordedNode(host, {}, tuple(gpus))

    return merged_nodes(node(host, each.subject) for each in measurements for host in each.hosts)


def bench_side(document: Parsed) -> Side:
    bench: _Bench = document.convert(_Bench)
    nodes = {each.host: each for each in bench.configuration or _named_in(bench.measurements)}
    side = Side(document.file, "bench", bench.version, bench.started, nodes=nodes, findings=list(bench.findings))
    side.verdict, has_gpus = bench.verdict, any(each.gpus for each in bench.measurements)
    for each in bench.measurements:
        if not each.correct:
            side.add_wrong_result(each.subject, each.workload)
        elif is_a_rate(each.value) and each.hosts:
            is_on_gpus = bool(each.gpus or (each.hosts[1:] and has_gpus))
            extent: Extent = "hosts" if not is_on_gpus else "all-gpus" if each.ranks else "gpu"
            variant = each.precision or each.variant or ("on all nodes" if each.hosts[1:] else "")
            hardware = "" if is_on_gpus else "CPUs"
            kind = _kind(each.workload, variant, each.unit, extent, hardware=hardware, ranks=each.ranks)
            figure = _figure(kind, each.hosts, each.gpus, each.value, each.conditions)
            if each.ranks and each.bytes is not None:
                _add_collective(side, figure, each.bytes, each.route)
            else:
                side.figures.append(figure)
    return side


def _add_measurement(side: Side, host: str, made: Measurement) -> None:
    workload = WORKLOADS.get(made.test)
    # A workload that has neither a floor nor peers is there to check answers, and its rate is no speed.
    if made.has_failed or not (workload and (workload.floor_key or workload.peer_shares)):
        return
    if made.value and is_a_rate(made.value):
        extent: Extent = "all-gpus" if made.ranks else "gpu" if made.gpus else "hosts"
        # Release 0.1.0 gave the direction of a copy only in words.
        variant = made.variant or (made.detail if len(made.gpus) == 1 and not (made.n or made.ranks) else "")
        kind = _kind(workload.bench_name or made.test, variant, workload.unit, extent, N=made.n, ranks=made.ranks)
        figure = _figure(kind, (host,), made.gpus, made.value, made.conditions)
        if made.ranks and made.bytes is not None:
            _add_collective(side, figure, made.bytes, None)
        else:
            is_short = made.n and (made.seconds or SHORT_SECONDS) < SHORT_SECONDS
            side.figures.append(replace(figure, unsteadiness=SHORT_UNSTEADINESS) if is_short else figure)


def nodes_side(document: Parsed) -> Side:
    """Read a check or an inventory, of one node or of many."""
    found: _Nodes = document.convert(_Nodes)
    side = Side(document.file, document.command or "", found.version, verdict=found.verdict, level=found.level)
    side.findings = list(found.findings)
    for node in (found,) if found.nodes is None else found.nodes:
        machine = node.machine
        host = node.host or (machine.host if machine else None) or "node"
        if node.verdict and found.nodes is not None:
            side.verdicts[host] = node.verdict
        if machine is None:
            side.silent.add(host)
            continue
        side.nodes[host] = recorded_node(host, machine)
        if (system := machine.system) and system.boot_id and system.uptime_seconds:
            side.uptimes[f"{host} {system.boot_id}"] = system.uptime_seconds
        for made in node.measurements:
            if made.wrong:
                side.add_wrong_result(host, made.test)
            _add_measurement(side, host, made)
            side.started = min(filter(None, (side.started, made.started)), default=None)
    return side
