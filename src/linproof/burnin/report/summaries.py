"""Summaries of one campaign: its figures for each unit, each load and each kind of node."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import cached_property
from operator import attrgetter
from statistics import median

import msgspec

from linproof.burnin.analysis.coverage import units_of
from linproof.burnin.analysis.health import replaced_boards
from linproof.burnin.analysis.judge import Assessment, State, states_of
from linproof.burnin.analysis.outcomes import Judged
from linproof.burnin.analysis.outliers import spread
from linproof.burnin.analysis.peers import CONDITIONS, Peers, Unit
from linproof.burnin.analysis.speed import slow_runs
from linproof.burnin.loads import MAIN_LOADS, Load
from linproof.burnin.log import Log, grouped
from linproof.burnin.records import Checkup, StoredRun, UnitName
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


def _with_runs(summary: UnitSummary, peers: Peers, unit: Unit) -> UnitSummary:
    return msgspec.structs.replace(
        summary,
        model=summary.model or peers.hardware,
        load=peers.load,
        n=peers.n,
        runs=len(unit.runs),
        rate=unit.level,
        of_median=unit.level / peers.level,
        digests=tuple(dict.fromkeys(run.digest for run in unit.runs if run.digest)),
        slow_runs=tuple(SlowRun(run.at, run.rate, run.shared) for run in slow_runs(peers, unit)),
        **{name: unit.typical(name) for name in CONDITIONS},
    )


def _load_summary(runs: list[StoredRun]) -> LoadSummary:
    units = grouped(runs, lambda run: (run.hosts, run.gpu, run.port, run.peer)).values()
    levels = [median(rates) for own in units if (rates := [run.rate for run in own if run.rate and run.is_good])]
    return LoadSummary(
        runs[0].load,
        runs[0].hardware,
        runs[0].n,
        units=len(units),
        runs=len(runs),
        bad_runs=sum(not run.is_good for run in runs),
        digests=len({run.digest for run in runs if run.digest}),
        slowest=min(levels, default=None),
        median=median(levels) if levels else None,
        fastest=max(levels, default=None),
        memory_bytes=min((run.memory_bytes for run in runs if run.memory_bytes), default=None),
        variant=runs[0].variant,
        route="; ".join(dict.fromkeys(run.route for run in runs if run.route)) or None,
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
        runs = (run for run in self.log.runs if not run.absent)
        groups = grouped(runs, lambda run: (run.load, run.variant, run.hardware, run.n))
        return sorted(map(_load_summary, groups.values()), key=lambda each: list(Load).index(each.load))

    def levels(self, *loads: Load) -> Iterator[Level]:
        """Yield the levels of these loads, or of all. A large fleet has over half a million."""
        good = (run for run in self.log.runs if run.is_good and (not loads or run.load in loads))
        place = attrgetter("load", "variant", "hardware", "n", "hosts", "gpu", "peer", "port")
        for key, runs in grouped(good, place).items():
            unit = Unit((runs[0].hosts[0], runs[0].gpu), runs)
            scatter = spread(unit.rates) if unit.rates[1:] else None
            yield Level(*key, len(unit.rates), median(unit.rates), scatter, *map(unit.typical, CONDITIONS))  # type: ignore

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
        for run in self.log.runs:
            for unit in {(host, key) for host in run.hosts for key in (None, run.gpu)}:
                own, kind = sizes.setdefault(unit, {}), (run.load, run.port)
                own[kind] = max(own.get(kind, 0), run.n or run.memory_bytes or 0)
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
