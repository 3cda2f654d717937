"""The JSON of `linproof run` as a side."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import median, stdev

import msgspec
from msgspec.structs import replace

from linproof.changes.records import Extent, Figure, Kind
from linproof.comparison.side import Side, is_a_rate
from linproof.core.finding import Finding, failures
from linproof.hardware.machine import NO_NUMBER, Gpu, Machine
from linproof.hardware.readings import Readings
from linproof.hardware.recorded import RecordedNode, recorded_node
from linproof.hpl.notices import slow_refinement
from linproof.hpl.result import GpuUsage, Result, shape
from linproof.launch.binding import Placement
from linproof.results.documents import Parsed
from linproof.results.own_json import StoredResult, with_watts

# A shorter run says more about the operating system than about the hardware, and is taken to scatter this much more.
SHORT_SECONDS, SHORT_UNSTEADINESS = 0.5, 3
_MAPPINGS = {"R": "by row", "C": "by column"}


class _Run(msgspec.Struct, frozen=True):
    version: str
    complete: bool
    results: tuple[StoredResult, ...]
    ranks: tuple[Placement, ...] = ()
    findings: tuple[Finding, ...] = ()
    configuration: tuple[RecordedNode, ...] = ()


def _gpu(usage: GpuUsage, numbers: dict[tuple[str, str | None], int | None]) -> Gpu:
    index = numbers.get((usage.host, usage.uuid)) if usage.index is None else usage.index
    limits = {name: getattr(usage, name) for name in ("vbios", "power_limit_watts", "max_memory_clock_mhz")}
    identity = NO_NUMBER if index is None else index, usage.uuid, usage.name, usage.serial, usage.pci_address
    return Gpu(*identity, max_clock_mhz=usage.max_clock_mhz, readings=Readings(**limits))


def _nodes(run: _Run) -> dict[str, RecordedNode]:
    """Return each node with the GPUs that the run used."""
    numbers = {(each.host, each.gpu_uuid): each.gpu for each in run.ranks}
    settings = {each.host: each.settings for each in run.configuration}
    used: dict[str, dict[str | None, GpuUsage]] = {each.host: {} for each in run.ranks}
    for usage in (usage for result in run.results for usage in result.gpus):
        used.setdefault(usage.host, {}).setdefault(usage.uuid, usage)
    nodes = {}
    for host, own in used.items():
        driver = next((each.driver_version for each in own.values()), None)
        gpus = recorded_node(host, Machine(gpus=tuple(_gpu(each, numbers) for each in own.values()))).gpus
        nodes[host] = RecordedNode(host, settings.get(host, {}) | ({"driver": driver} if driver else {}), gpus)
    return nodes


def _kind(result: Result) -> Kind:
    models = sorted(Counter(gpu.name or "GPU" for gpu in result.gpus).items())
    math = "mixed" if result.mixed_precision else result.math
    parameters = {
        "N": f"{result.n:,}",
        "NB": f"{result.nb}",
        "grid": f"{result.p}x{result.q}",
        "math": f"emulated with {result.moduli} moduli" if result.moduli else math or "fp64",
        "matrix": result.matrix or "",
        "hardware": " + ".join(f"{count} x {name}" for name, count in models) or "CPUs",
        # Of the T/V code, linproof's solver follows only the mapping and this digit.
        "depth": (result.variant or "")[2:3],
        "columns on the host": f"{result.host_columns:,}" if result.host_columns else "",
    }
    extent: Extent = "all-gpus" if result.gpus[1:] else "gpu" if result.gpus else "hosts"
    variant = "HPL-MxP" if result.mixed_precision else ""
    return Kind("linpack", variant, tuple(each for each in parameters.items() if each[1]), "GFLOP/s", extent)


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return median(known) if known else None


def _figure(kind: Kind, results: Sequence[Result], hosts: tuple[str, ...]) -> Figure:
    rates, gpus = [each.gflops for each in results], results[0].gpus
    return Figure(
        kind,
        tuple(sorted({gpu.host for gpu in gpus})) or hosts or ("node",),
        (gpus[0].uuid or str(gpus[0].index),) if kind.extent == "gpu" else (),
        median(rates),
        len(rates),
        stdev(rates) / median(rates) if rates[1:] else None,
        unsteadiness=SHORT_UNSTEADINESS if (_median(each.seconds for each in results) or 0) < SHORT_SECONDS else 1,
        watts=_median(with_watts(each).watts for each in results),
        # The slowest GPU sets the pace.
        clock_mhz=_median(min((gpu.clock_mhz or 0 for gpu in each.gpus), default=0) for each in results),
        temperature=_median(max((gpu.temperature or 0 for gpu in each.gpus), default=0) for each in results),
    )


def _methods(result: Result) -> dict[str, str]:
    methods = {
        "math library": (result.numerics or "").partition("; ")[2],
        "MPI library": result.mpi_library if result.transport else None,
        "transport": result.transport,
        "mapping of ranks": _MAPPINGS.get((result.variant or "")[1:2]) if 1 not in (result.p, result.q) else None,
        "route of NCCL": ", ".join(result.nccl_routes),
    }
    return {label: text for label, text in methods.items() if text}


def _add_refinement(side: Side, whole: Figure, results: Sequence[Result]) -> None:
    """Add the steps of some like solves of HPL-MxP, and the rate of their LU as a figure of its own."""
    if steps := [each.iterations for each in results if each.iterations is not None]:
        side.iterations[whole.kind] = max(steps)
    if lus := [replace(each, gflops=each.lu_gflops or 0) for each in results if is_a_rate(each.lu_gflops)]:
        kind = whole.kind._replace(variant=f"{whole.kind.variant} LU")
        side.figures.append(_figure(kind, lus, whole.hosts))
        side.methods[kind] = side.methods[whole.kind]


def run_side(document: Parsed) -> Side:
    run: _Run = document.convert(_Run)
    started = min((each.started for each in run.results if each.started), default=None)
    # A run's warnings are about its plan, and say nothing of what has changed.
    side = Side(document.file, "run", run.version, started, nodes=_nodes(run), findings=failures(run.findings))
    alike: dict[Kind, list[Result]] = {}
    for result in run.results:
        if result.passed is False:
            side.add_wrong_result(shape(result), "HPL-MxP" if result.mixed_precision else "Linpack")
        elif is_a_rate(result.gflops):
            alike.setdefault(_kind(result), []).append(result)
    for kind, results in alike.items():
        ranks = run.ranks[: (results[0].p or 1) * (results[0].q or 1)]
        side.figures.append(_figure(kind, results, tuple(sorted({each.host for each in ranks}))))
        side.methods[kind] = _methods(results[0])
        _add_refinement(side, side.figures[-1], results)
        for each in results:
            if each.numerics and each.digest:
                side.digests.setdefault((kind, each.numerics), set()).add(each.digest)
    is_checked = run.complete and all(each.passed for each in run.results)
    side.verdict = "failed" if side.findings else "passed" if is_checked else "incomplete"
    side.findings += filter(None, map(slow_refinement, run.results))
    return side
