"""Like with like: the units that ran the same load, on the same hardware, at the same size."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import median, median_high

from linproof.burnin.analysis.outliers import level, run_scatter
from linproof.burnin.loads import Load, Scope
from linproof.burnin.log import Log
from linproof.burnin.records import UnitName, Work
from linproof.hardware.readings import Readings

# The rate of a shorter run says more about the operating system than about the hardware.
SHORTEST_SECONDS = 0.5
LEAST_RUNS = 3
# Those whose units are compared, from the narrowest scope up.
_LOADS = sorted((load for load in Load if load.if_slow), key=lambda load: load.scope.value)
# So many with other settings are a second configuration. Fewer are held against the rest, with that as the cause.
_LEAST_OF_A_CONFIGURATION, _SHARE_OF_A_CONFIGURATION = 4, 0.25


@dataclass(eq=False)
class Unit:
    name: UnitName
    # Those with a right answer, in order.
    runs: list[Work]

    @cached_property
    def own_runs(self) -> list[Work]:
        """Without those in which another process had the GPU too."""
        return [run for run in self.runs if not run.shared] or self.runs

    @cached_property
    def rates(self) -> list[float]:
        return [run.rate for run in self.own_runs if run.rate]

    @cached_property
    def level(self) -> float:
        return level(self.rates)

    @cached_property
    def reruns(self) -> list[float]:
        return [run.rate for run in self.own_runs if run.rerun and run.rate]

    def typical(self, condition: str) -> float | None:
        values = [value for run in self.own_runs if (value := getattr(run, condition)) is not None]
        return median(values) if values else None


@dataclass(eq=False)
class Peers:
    load: Load
    hardware: str
    n: int | None
    units: list[Unit]
    # Their power, where like hardware has more than one.
    configuration: str = ""
    # Whether they take turns on the same CPUs.
    overlap: bool = False

    @cached_property
    def level(self) -> float:
        return median_high(unit.level for unit in self.units)

    @cached_property
    def rerun_level(self) -> float:
        """All run again beside a suspect, and so meet the same conditions."""
        levels = [level(unit.reruns) for unit in self.units if unit.reruns]
        return median_high(levels) if 2 * len(levels) > len(self.units) else self.level

    @cached_property
    def scatter(self) -> float:
        return run_scatter([unit.rates for unit in self.units])

    @cached_property
    def is_timed(self) -> bool:
        return not self.overlap and median(unit.runs[0].seconds for unit in self.units) >= SHORTEST_SECONDS

    @cached_property
    def conditions(self) -> dict[str, float | None]:
        def typical(name: str) -> float | None:
            values = [value for unit in self.units if (value := unit.typical(name)) is not None]
            return median(values) if values else None

        return {name: typical(name) for name in ("temperature", "watts", "clock_mhz")}

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.hardware, self.configuration, f"N = {self.n:,}" if self.n else "")))


def readings_of(log: Log, unit: UnitName) -> Readings:
    return (log.gpus[unit].readings if unit in log.gpus else None) or Readings()


def configuration_of(log: Log, unit: UnitName) -> str:
    """Of a node, it is that of its first GPU."""
    checkup = log.first.get(unit[0])
    gpu = log.gpus.get(unit) or next(iter(checkup.gpus if checkup else ()), None)
    if not (checkup and gpu and gpu.readings):
        return ""
    watts, ecc = gpu.readings.power_limit_watts, "off" if gpu.readings.ecc is False else "on"
    return (f"{watts:g} W, " if watts else "") + f"ECC {ecc}, driver {checkup.machine.driver_version}"


def common_kinds(kinds: Iterable[str]) -> list[str]:
    """Those that enough units have to be a group of their own, the commonest first."""
    counts = Counter(kinds)
    least = max(_LEAST_OF_A_CONFIGURATION, _SHARE_OF_A_CONFIGURATION * counts.total())
    return [kind for kind, count in counts.most_common() if count >= least]


def _power_class(log: Log, unit: UnitName) -> str:
    """Boards of one name may be built for different power. A limit below the default makes no class: it is a fault."""
    gpu = log.gpus.get(unit) or next(iter(log.gpus_of(unit[0])), None)
    readings = (gpu.readings if gpu else None) or Readings()
    default = readings.default_power_limit_watts
    return f"{max(default, readings.power_limit_watts or 0):g} W" if default else ""


def _by_power(log: Log, peers: Peers) -> list[Peers]:
    classes = {unit: _power_class(log, unit.name) if peers.load.scope is not Scope.HOST else "" for unit in peers.units}
    common = common_kinds(classes.values())
    if len(common) < 2:
        return [peers]
    groups: dict[str, list[Unit]] = {kind: [] for kind in common}
    for unit, kind in classes.items():
        groups.get(kind, groups[common[0]]).append(unit)
    return [Peers(peers.load, peers.hardware, peers.n, units, kind) for kind, units in groups.items()]


def _hardware(log: Log, work: Work) -> str:
    """A command does not say on what it ran."""
    if work.load is not Load.COMMAND or (checkup := log.first.get(work.hosts[0])) is None:
        return work.hardware
    gpus = Counter(gpu.name for gpu in checkup.gpus)
    return ", ".join(f"{count} x {name}" for name, count in gpus.items()) or checkup.machine.cpu_model or ""


def peer_groups(log: Log) -> list[Peers]:
    groups: dict[tuple[Load, str, int | None], dict[UnitName, list[Work]]] = {}
    for work in log.works:
        if work.load in _LOADS and work.is_good:
            runs = groups.setdefault((work.load, _hardware(log, work), work.n), {})
            runs.setdefault((work.hosts[0], work.gpu), []).append(work)
    found = []
    for (load, hardware, n), runs in sorted(
        groups.items(), key=lambda group: (_LOADS.index(group[0][0]), group[0][2] or 0)
    ):
        overlap = load.scope is Scope.HOST and log.share_a_machine(host for host, _ in runs)
        found += _by_power(log, Peers(load, hardware, n, [Unit(*each) for each in runs.items()], "", overlap))
    return found
