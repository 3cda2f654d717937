"""Summaries of one campaign: its figures for each unit, each load and each kind of node."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import cached_property
from operator import attrgetter
from statistics import median

import msgspec
import numpy as np

from linproof.burnin.analysis.coverage import units_of
from linproof.burnin.analysis.health import replaced_boards
from linproof.burnin.analysis.judge import Assessment, State, states_of
from linproof.burnin.analysis.outcomes import Judged
from linproof.burnin.analysis.outliers import median_of, spread
from linproof.burnin.analysis.peers import Peers, Unit, typical
from linproof.burnin.analysis.speed import slow_runs
from linproof.burnin.loads import MAIN_LOADS, Load
from linproof.burnin.log import Log, grouped
from linproof.burnin.records import Checkup, StoredRun, UnitName
from linproof.burnin.report.refinement import refinement_of
from linproof.burnin.runs import CONDITIONS, Runs
from linproof.core.text import count_of
from linproof.hardware.machine import Gpu
from linproof.policy.requirement import WORST_FIRST


class SlowRun(msgspec.Struct, frozen=True):
    at: float
    rate: float | None
    shared: bool


class UnitSummary(msgspec.Struct, frozen=True):
    """The figures of a GPU, or of a node that has none."""

    host: str
    state: State
    gpu: int | None = None
    model: str | None = None
    serial: str | None = None
    uuid: str | None = None
    pci_address: str | None = None
    power_limit_watts: float | None = None
    # The rest is about its main load.
    load: Load | None = None
    n: int | None = None
    runs: int = 0
    rate: float | None = None
    of_median: float | None = None
    digests: tuple[str, ...] = ()
    slow_runs: tuple[SlowRun, ...] = ()
    # The medians over its runs.
    temperature: float | None = None
    watts: float | None = None
    clock_mhz: float | None = None


class LoadSummary(msgspec.Struct, frozen=True):
    load: Load
    hardware: str
    n: int | None
    units: int
    runs: int
    bad_runs: int
    digests: int
    # These compare the median rates of the units.
    slowest: float | None
    median: float | None
    fastest: float | None
    # The least host memory that was tested on any node.
    memory_bytes: int | None
    # Such as the precision of a GEMM, or the name of a collective.
    variant: str = ""
    # The routes of a collective.
    route: str | None = None
    # For HPL-MxP: the median rate of the LU alone, and the most steps of refinement in a good run.
    lu_median: float | None = None
    iterations: int | None = None


class Level(msgspec.Struct, frozen=True, gc=False):
    """The good runs of one load and variant on one GPU, node, pair of GPUs, port of a pair of nodes, or group."""

    load: Load
    variant: str
    hardware: str
    n: int | None
    hosts: tuple[str, ...]
    gpu: str | None
    # The GPU that `gpu` copied to.
    peer: str | None
    port: str | None
    runs: int
    # The median rate, and the standard deviation of the runs as a share of it. One run has no scatter.
    rate: float
    scatter: float | None
    # The medians of its GPU's state.
    temperature: float | None
    watts: float | None
    clock_mhz: float | None


class Configuration(msgspec.Struct, frozen=True):
    hosts: tuple[str, ...]
    facts: dict[str, str]


def blank_summary(host: str, state: State, gpu: Gpu | None) -> UnitSummary:
    if gpu is None:
        return UnitSummary(host, state)
    number, limit = gpu.index if gpu.index >= 0 else None, gpu.readings.power_limit_watts if gpu.readings else None
    return UnitSummary(host, state, number, gpu.name, gpu.serial, gpu.uuid, gpu.pci_address, limit)


def _is_absent(kind: StoredRun) -> bool:
    return kind.absent


def _size(kind: StoredRun) -> float:
    return kind.memory_bytes or 0


def _kinds(series: Sequence[Runs]) -> list[StoredRun]:
    """Return the kinds of these runs, each once, in the order of their first runs in the campaign."""
    kinds = series[0].table.kinds
    used = np.zeros(len(kinds), np.bool_)
    for runs in series:
        used[runs.kinds] = True
    return [kinds[number] for number in np.flatnonzero(used).tolist()]


def _with_runs(summary: UnitSummary, peers: Peers, unit: Unit) -> UnitSummary:
    return msgspec.structs.replace(
        summary,
        model=summary.model or peers.hardware,
        load=peers.load,
        n=peers.n,
        runs=len(unit.runs),
        rate=unit.level,
        of_median=unit.level / peers.level,
        digests=tuple(dict.fromkeys(kind.digest for kind in _kinds([unit.runs]) if kind.digest)),
        slow_runs=tuple(SlowRun(run.at, run.rate, run.shared) for run in slow_runs(peers, unit)),
        **{name: unit.typical(name) for name in CONDITIONS},
    )


def _load_summary(series: list[Runs]) -> LoadSummary:
    good, figure, kinds = list(filter(None, (runs.good() for runs in series))), series[0].figure, _kinds(series)
    levels, count = [median_of(runs.rates) for runs in good], sum(map(len, series))
    refinement = refinement_of(good if figure.load.is_mixed else ())
    return LoadSummary(
        figure.load,
        figure.hardware,
        figure.n,
        units=len(series),
        runs=count,
        bad_runs=count - sum(map(len, good)),
        digests=len({kind.digest for kind in kinds if kind.digest}),
        slowest=min(levels, default=None),
        median=median(levels) if levels else None,
        fastest=max(levels, default=None),
        memory_bytes=min((kind.memory_bytes for kind in kinds if kind.memory_bytes), default=None),
        variant=figure.variant,
        route="; ".join(dict.fromkeys(kind.route for kind in kinds if kind.route)) or None,
        lu_median=refinement.lu_rate,
        iterations=refinement.iterations,
    )


def _counted(values: list[object]) -> str:
    return ", ".join(f"{count} x {value}" for value, count in Counter(values).items())


def _facts(checkup: Checkup) -> dict[str, str]:
    machine, readings = checkup.machine, [gpu.readings for gpu in checkup.machine.gpus if gpu.readings]

    def gpu_values(name: str, form: str = "{}") -> str:
        values = (getattr(each, name) for each in readings)
        words = (("off", "on")[value] if isinstance(value, bool) else value for value in values if value is not None)
        return ", ".join(sorted({form.format(word) for word in words}))

    nics = [f"{nic.gigabits or 0:g} Gb/s {nic.link_layer or ''}".strip() for nic in machine.nics if nic.active]
    facts = {
        "GPUs": _counted([gpu.name or "unknown" for gpu in machine.gpus]),
        "Driver": machine.driver_version,
        "VBIOS": gpu_values("vbios"),
        "Power limit": gpu_values("power_limit_watts", "{:g} W"),
        "ECC": gpu_values("ecc"),
        "PCIe width": gpu_values("pcie_width", "x{}"),
        "CPUs": machine.cpu_model and f"{count_of(len(machine.cores), 'core')} of {machine.cpu_model}",
        "Kernel": machine.system and machine.system.kernel,
        "Active ports": _counted(list(nics)),
    }
    return {name: value for name, value in facts.items() if value}


def has_uuid(unit: UnitName) -> bool:
    """Return whether a unit is a GPU that can be followed. One that gave no UUID is known only by its number."""
    return (unit[1] or "").startswith(("GPU-", "MIG-"))


class CampaignReport(Assessment):
    """One campaign's part of a report."""

    def __init__(self, log: Log, fleet: Sequence[Log]) -> None:
        super().__init__(log, fleet)
        self.began = f"{datetime.fromtimestamp(log.campaign.started, UTC):%Y-%m-%d %H:%M} UTC"
        self.states = states_of(log, units_of(log), self.outcomes.values(), self.findings)
        self.seconds, self.replaced = log.seconds_under_load(), replaced_boards(log)
        # Every GPU that the campaign has seen, loaded or not, and where each is by its UUID.
        self.installed = {(each.host, gpu.key) for each in log.checkups for gpu in (*each.machine.gpus, *each.gpus)}
        self.place_of = {key: (host, key) for host, key in self.installed if has_uuid((host, key))}
        wrong = (each for each in self.broken if each.gpu and each.finding.id == "silent-corruption")
        self.wrong_boards = {key for each in wrong for key in self.broken[each]}
        bad_ports = (each for each in self.broken if each.finding.id.startswith(("port", "nic")))
        self.with_bad_ports = {host for each in bad_ports for host in each.hosts}

    @cached_property
    def units(self) -> dict[UnitName, UnitSummary]:
        summaries = {name: blank_summary(name[0], state, self.log.gpu(name)) for name, state in self.states.items()}
        for peers in (each for load in MAIN_LOADS for each in self.groups if each.load is load):
            for unit in peers.units:
                if unit.name in summaries and summaries[unit.name].load is None:
                    summaries[unit.name] = _with_runs(summaries[unit.name], peers, unit)
        return summaries

    @cached_property
    def loads(self) -> list[LoadSummary]:
        summaries: list[LoadSummary] = []
        for load in Load:
            series = filter(
                None, (runs if runs.is_plain else runs[~runs.each(_is_absent)] for runs in self.log.runs.series([load]))
            )
            summaries += map(
                _load_summary, grouped(series, attrgetter("figure.variant", "figure.hardware", "figure.n")).values()
            )
        return summaries

    def levels(self, *loads: Load) -> Iterator[Level]:
        """Yield the levels of these loads, or of all. A large fleet has over half a million."""
        for runs in filter(None, (each.good().unshared() for each in self.log.runs.series(loads or Load))):
            (load, variant, hardware, n, port), rates = runs.figure, runs.rates
            figures = len(runs), median_of(rates), spread(rates) if len(runs) > 1 else None
            state = (typical(runs, name) if runs.gpu else None for name in CONDITIONS)
            yield Level(load, variant, hardware, n, runs.hosts, runs.gpu, runs.peer, port, *figures, *state)

    @cached_property
    def configurations(self) -> list[Configuration]:
        """The kinds of node, the most common first."""
        kinds = grouped(self.log.first, lambda host: tuple(_facts(self.log.first[host]).items()))
        found = (Configuration(tuple(hosts), dict(facts)) for facts, hosts in kinds.items())
        return sorted(found, key=lambda each: -len(each.hosts))

    @cached_property
    def sizes(self) -> dict[UnitName, dict[tuple[Load, str | None], int]]:
        """For each GPU and node, by load and port: the largest order N that it ran, or the most memory tested."""
        sizes: dict[UnitName, dict[tuple[Load, str | None], int]] = {}
        for runs in self.log.runs.series():
            kind, size = (runs.load, runs.figure.port), runs.figure.n or int(runs.each(_size).max())
            for unit in {(host, key) for host in runs.hosts for key in (None, runs.gpu)}:
                own = sizes.setdefault(unit, {})
                own[kind] = max(own.get(kind, 0), size)
        return sizes

    @cached_property
    def _gpu_outcomes(self) -> dict[tuple[str, str], list[Judged]]:
        outcomes = (each for each in self.outcomes.values() if each.unit[1])
        return grouped(outcomes, lambda each: (each.outcome.name, each.unit[0]))

    def outcome_for(self, name: str, unit: UnitName) -> Judged | None:
        """Return a unit's outcome. A GPU without one has its node's, and a node has its worst GPU's."""
        outcomes, by_gpu = self.outcomes, self._gpu_outcomes.get((name, unit[0]), [])
        if (name, unit) in outcomes or not by_gpu:
            return outcomes.get((name, unit)) or outcomes.get((name, (unit[0], None)))
        own = [each for each in by_gpu if unit[1] is None or self.log.board_of(each.unit) == unit]
        return min(own, key=lambda each: WORST_FIRST.index(each.outcome.status), default=None)
