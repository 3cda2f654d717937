"""Peers are units that ran the same load on the same hardware at the same size. How a slow one differs shows why."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median, median_high
from typing import Any, NamedTuple

import numpy as np

from linproof.burnin.analysis.outliers import level, median_of, run_scatter
from linproof.burnin.loads import Load, Scope
from linproof.burnin.log import Log, grouped
from linproof.burnin.records import StoredRun, UnitName
from linproof.burnin.runs import CONDITIONS, Floats, Runs, is_rerun
from linproof.hardware.machine import RESEAT
from linproof.hardware.readings import ClockEvent, Readings
from linproof.health.rules.heat import COOLING, POWER
from linproof.health.rules.settings import CONFIG

# The rate of a shorter run says more about the operating system than about the hardware.
SHORTEST_SECONDS = 0.5
LEAST_RUNS = 3
# The loads whose units are compared, from the narrowest scope up.
_LOADS = sorted((load for load in Load if load.if_slow), key=lambda load: load.scope.value)
# This many units with other settings form a group of their own. Fewer are compared with the rest.
_LEAST_OF_A_CONFIGURATION, _SHARE_OF_A_CONFIGURATION = 4, 0.25
THERMAL = ClockEvent.SW_THERMAL | ClockEvent.HW_THERMAL
_EVENT_BITS = (1 << 32) - 1
_HOTTER_DEGREES = 8
_LOWER = 0.97
_SAME = f"Give it the settings of its peers. With those in the policy, {CONFIG}"
# The reading, its name and unit, the id of the finding for a lower value, and the fix.
_COMPARED = (
    ("power_limit_watts", "power limit", " W", "slow-by-setting", _SAME),
    ("max_memory_clock_mhz", "greatest memory clock", " MHz", "slow-unit", ""),
    ("pcie_width", "PCIe width", "", "slow-unit", RESEAT),
    ("pcie_max_generation", "PCIe generation", "", "slow-unit", RESEAT),
    ("nvlinks_up", "count of NVLinks", "", "slow-unit", RESEAT),
)


def _known_median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def typical(runs: Runs, condition: str) -> float | None:
    """Return the median of one of the CONDITIONS, over the runs in which it was read."""
    values = runs.column(condition)
    known = values[np.isfinite(values)]
    return median_of(known) if known.size else None


class Unit:
    __slots__ = ("level", "name", "own_runs", "rerun_level", "runs")

    def __init__(self, runs: Runs) -> None:
        """`runs` are its runs that gave a right answer."""
        self.name: UnitName = runs.hosts[0], runs.gpu
        self.runs, self.own_runs = runs, runs.unshared()
        rates = self.rates
        reruns = rates[self.own_runs.each(is_rerun)]
        self.level, self.rerun_level = level(rates), level(reruns) if reruns.size else None

    @property
    def rates(self) -> Floats:
        return self.own_runs.rates

    def typical(self, condition: str) -> float | None:
        return typical(self.own_runs, condition)


@dataclass(eq=False)
class Peers:
    load: Load
    hardware: str
    n: int | None
    units: list[Unit]
    # Their power class, if like hardware has more than one.
    configuration: str = ""
    # Whether they share the same CPUs.
    overlap: bool = False
    # The precision of a GEMM.
    variant: str = ""

    @property
    def label(self) -> str:
        return self.load.label_of(self.variant)

    @property
    def speed(self) -> str:
        """The name of the requirement that a unit keeps up with the others."""
        return self.load.speed(self.variant)

    @cached_property
    def level(self) -> float:
        return median_high(unit.level for unit in self.units)

    @cached_property
    def rerun_level(self) -> float:
        """The median rate of the reruns. All peers run again beside a suspect, under the same conditions."""
        levels = [unit.rerun_level for unit in self.units if unit.rerun_level]
        return median_high(levels) if 2 * len(levels) > len(self.units) else self.level

    @cached_property
    def scatter(self) -> float:
        return run_scatter([unit.own_runs for unit in self.units])

    @cached_property
    def is_timed(self) -> bool:
        return not self.overlap and median(unit.runs[0].seconds for unit in self.units) >= SHORTEST_SECONDS

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.hardware, self.configuration, f"N = {self.n:,}" if self.n else "")))


def readings_of(log: Log, unit: UnitName) -> Readings:
    return (log.gpus[unit].readings if unit in log.gpus else None) or Readings()


def configuration_of(log: Log, unit: UnitName) -> str:
    """Return a GPU's power limit, ECC mode and driver in words. A node has those of its first GPU."""
    checkup = log.first.get(unit[0])
    gpu = log.gpus.get(unit) or next(iter(checkup.gpus if checkup else ()), None)
    if not (checkup and gpu and gpu.readings):
        return ""
    watts, ecc = gpu.readings.power_limit_watts, "off" if gpu.readings.ecc is False else "on"
    return (f"{watts:g} W, " if watts else "") + f"ECC {ecc}, driver {checkup.machine.driver_version}"


def common_kinds(kinds: Iterable[str]) -> list[str]:
    """Return the kinds that enough units have to form a group of their own, the most common first."""
    counts = Counter(kinds)
    least = max(_LEAST_OF_A_CONFIGURATION, _SHARE_OF_A_CONFIGURATION * counts.total())
    return [kind for kind, count in counts.most_common() if count >= least]


def _power_class(log: Log, unit: UnitName) -> str:
    """Return the power that a board is built or set for. A limit below the default is a fault, not a class."""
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
    return [replace(peers, units=units, configuration=kind) for kind, units in groups.items()]


def _hardware(log: Log, runs: Runs) -> str:
    """Return the hardware of some runs. The site's command does not name it, so it comes from the checkup."""
    if runs.load is not Load.COMMAND or (checkup := log.first.get(runs.hosts[0])) is None:
        return runs.figure.hardware
    gpus = Counter(gpu.name for gpu in checkup.gpus)
    return ", ".join(f"{count} x {name}" for name, count in gpus.items()) or checkup.machine.cpu_model or ""


def peer_groups(log: Log) -> list[Peers]:
    good = filter(None, (runs.good() for runs in log.runs.series(_LOADS)))
    groups, found = (
        grouped(good, lambda runs: (runs.load, _hardware(log, runs), runs.figure.n, runs.figure.variant)),
        [],
    )
    for key in sorted(groups, key=lambda key: (_LOADS.index(key[0]), key[2] or 0)):
        (load, hardware, n, variant), units = key, list(map(Unit, groups[key]))
        overlap = load.scope is Scope.HOST and log.share_a_machine(unit.name[0] for unit in units)
        found += _by_power(log, Peers(load, hardware, n, units, "", overlap, variant))
    return found


class Cause(NamedTuple):
    id: str
    evidence: str
    fix: str = ""


def _clock_events(kind: StoredRun) -> int:
    return kind.clock_events & _EVENT_BITS


def has_events(unit: Unit, events: int) -> bool:
    """Return whether it had any of these clock events in at least a third of its runs."""
    return 3 * int(np.count_nonzero(unit.own_runs.each(_clock_events) & int(events))) >= len(unit.own_runs)


class Causes:
    """Explains why a unit is slow, by how its settings, links and state under load differ from its peers'."""

    def __init__(self, log: Log, peers: Peers) -> None:
        self._log, self._peers = log, peers

    def _facts(self, unit: UnitName) -> dict[str, Any]:
        """Return a unit's settings. A node has the lowest value of any of its GPUs."""
        checkup = self._log.first.get(unit[0])
        keys = [gpu.key for gpu in checkup.gpus] if checkup and self._peers.load.scope is not Scope.HOST else []
        readings = [readings_of(self._log, (unit[0], key)) for key in ([unit[1]] if unit[1] else keys)]
        names = (*(each[0] for each in _COMPARED), "vbios", "ecc")
        facts = {
            name: min((v for each in readings if (v := getattr(each, name)) is not None), default=None)
            for name in names
        }
        return facts | {"driver": checkup.machine.driver_version if checkup and readings else None}

    @cached_property
    def _usual(self) -> dict[str, Any]:
        """The median of each condition, and the most common value of each setting (in a tie, the fastest unit's)."""
        units = sorted(self._peers.units, key=lambda unit: -unit.level)
        facts = [self._facts(unit.name) for unit in units]
        settings = {name: Counter(each[name] for each in facts).most_common(1)[0][0] for name in facts[0]}
        return settings | {name: _known_median(unit.typical(name) for unit in units) for name in CONDITIONS}

    def _all(self, unit: Unit) -> Iterator[Cause]:
        own, usual = self._facts(unit.name), self._usual
        degrees, usual_degrees = unit.typical("temperature"), usual["temperature"]
        against = f" at {degrees:.0f} C, against {usual_degrees:.0f} C" if degrees and usual_degrees else ""
        if is_throttled := has_events(unit, THERMAL):
            yield Cause("cooling", f"Heat held its clocks down{against}.", COOLING)
        if has_events(unit, ClockEvent.HW_POWER_BRAKE):
            yield Cause("slow-unit", "The server's power brake held its clocks down.", POWER)
        for name, title, suffix, kind, fix in _COMPARED:
            if own[name] is not None and usual[name] is not None and own[name] < usual[name]:
                yield Cause(kind, f"Its {title} is {own[name]:g}{suffix}, against {usual[name]:g}{suffix}.", fix)
        if has_events(unit, ClockEvent.APPLICATION_CLOCKS):
            yield Cause("slow-by-setting", "A setting held its clocks down.", "Unlock them: nvidia-smi -i {gpu} -rgc")
        if not is_throttled and degrees and usual_degrees and degrees >= usual_degrees + _HOTTER_DEGREES:
            yield Cause("cooling", f"It ran{against}.", COOLING)
        for name, title in (("vbios", "VBIOS"), ("driver", "driver"), ("ecc", "ECC mode")):
            if None not in (own[name], usual[name]) and own[name] != usual[name]:
                mine, others = ({True: "on", False: "off"}.get(each[name], each[name]) for each in (own, usual))
                yield Cause("slow-unit", f"Its {title} is {mine}, against {others}.")
        for name, words in (("clock_mhz", "ran at {:,.0f} MHz"), ("watts", "drew {:,.0f} W")):
            if (value := unit.typical(name)) and (typical := usual[name]) and value < _LOWER * typical:
                yield Cause("slow-unit", f"It {words.format(value)}, against {typical:,.0f}.")

    def explain(self, unit: Unit) -> Cause:
        """Return the id and the fix of the most likely cause, with the evidence of all causes."""
        causes = list(self._all(unit))
        likeliest = next((cause for cause in causes if cause.fix), Cause("slow-unit", "", self._peers.load.if_slow))
        return likeliest._replace(evidence="".join(f" {cause.evidence}" for cause in causes))
