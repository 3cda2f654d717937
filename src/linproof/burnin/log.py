"""Everything that a campaign has recorded, in memory."""

import math
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec.structs import replace

from linproof.burnin.loads import Load
from linproof.burnin.records import CLUSTER, Campaign, Checkup, Ending, Entry, Incident, StoredRun, Trace, UnitName
from linproof.burnin.runs import RunRows, RunTable
from linproof.cluster.records import DANGEROUS_EVENTS, AttributedFinding, Point
from linproof.core.finding import Finding, Severity
from linproof.hardware.machine import Gpu, Machine, describe_gpu, share_a_machine
from linproof.hardware.nvidia.visibility import board_of

# What is kept of each point of telemetry, after its time.
TRACED = ("temperature", "watts", "clock_mhz", "busy_percent")
_Item = TypeVar("_Item")
_Key = TypeVar("_Key")


@dataclass
class AttemptLog:
    """What one attempt (a start or a resume) has recorded. Its times are the campaign's seconds under load."""

    start: float
    end: float
    # When it stored its first and its last entry, in seconds since 1970. Format 1 has only the start of the campaign.
    began: float | None = None
    ended: float | None = None
    before: dict[str, Checkup] = field(default_factory=dict)
    after: dict[str, Checkup] = field(default_factory=dict)
    ending: Ending | None = None
    # For each traced GPU: whether NVML's events were watched throughout, and its highest count of uncorrectable errors.
    xid_events: dict[UnitName, bool] = field(default_factory=dict)
    uncorrected_errors: dict[UnitName, int] = field(default_factory=dict)

    def units(self) -> Iterator[UnitName]:
        """Yield the nodes that took part, and the GPUs that they were to load."""
        for host, checkup in self.before.items():
            yield from ((host, key) for key in (None, *(gpu.key for gpu in checkup.gpus)))


class Log:
    def __init__(self, campaign: Campaign, folder: str = "") -> None:
        self.campaign, self.folder = campaign, folder
        # Where the policy comes from, if that is not the campaign's own.
        self.policy_file: str | None = None
        self.runs = RunTable()
        self.checkups: list[Checkup] = []
        self.incidents: list[AttributedFinding] = []
        self.attempts: list[AttemptLog] = []
        # The first and the latest checkup of each host.
        self.first: dict[str, Checkup] = {}
        self.latest: dict[str, Checkup] = {}
        self.gpus: dict[UnitName, Gpu] = {}
        # Rows of a time and TRACED, flat and in single precision: a large fleet has millions.
        self.traces: dict[UnitName, array[float]] = defaultdict(lambda: array("f"))
        # The times of the points with a hardware thermal slowdown or a power brake.
        self.slowdowns: dict[UnitName, list[float]] = {}
        self.spent = 0.0
        # Files that cannot be read, or that are missing from the sequence; and how many each attempt should have.
        self.damaged: list[str] = []
        self.entry_counts: list[int] = []
        self._parts: dict[Any, Any] = {}
        # Whether a new attempt has stored nothing yet.
        self._is_between_attempts = True

    @property
    def ending(self) -> Ending | None:
        return self.attempts[-1].ending if self.attempts else None

    @property
    def is_finished(self) -> bool:
        return self.ending is not None and self.ending.cut_by is None

    def was_checked_after(self, host: str) -> bool:
        return host in self.latest and self.latest[host].when == "after"

    def skips(self, host: str, check: str) -> bool:
        """Return whether the policy switches this check off on this host."""
        return check in (self.campaign.policy.for_host(host).skip or ())

    def begin_attempt(self) -> None:
        self._is_between_attempts = True

    def add(self, entry: Entry | RunRows, time: float | None = None) -> None:
        """Add an entry that was stored at this time, in seconds since 1970."""
        if self._is_between_attempts:
            began = time if self.attempts else self.campaign.started
            self.attempts.append(AttemptLog(self.spent, self.spent, began))
            self.runs.begin_attempt()
        attempt, self._is_between_attempts = self.attempts[-1], False
        self.spent = attempt.end = max(self.spent, entry.at)
        attempt.ending, attempt.ended = entry if isinstance(entry, Ending) else None, time
        match entry:
            case StoredRun() | RunRows():
                self.runs.add(entry)
            case Checkup():
                entry = replace(entry, machine=self._with_shared_parts(entry.machine))
                self.checkups.append(entry)
                self.first.setdefault(entry.host, entry)
                self.latest[entry.host] = entry
                (attempt.before if entry.when == "before" else attempt.after)[entry.host] = entry
                for gpu in entry.gpus:
                    self.gpus.setdefault((entry.host, gpu.key), gpu)
            case Incident():
                self.incidents.append(entry.attributed)
            case Trace():
                for host, points in entry.points.items():
                    for point in points:
                        self._add_point(attempt, (host, point.gpu), entry.at, point)

    def _with_shared_parts(self, machine: Machine) -> Machine:
        """Keep the cores, NICs and PCI devices once for all the nodes that have the same."""

        def shared(parts: tuple[_Item, ...]) -> tuple[_Item, ...]:
            return tuple(self._parts.setdefault(each, each) for each in parts)

        system = machine.system
        if system and system.pci:
            system = replace(system, pci=shared(system.pci))
        return replace(machine, cores=shared(machine.cores), nics=shared(machine.nics), system=system)

    def _add_point(self, attempt: AttemptLog, unit: UnitName, at: float, point: Point) -> None:
        row = at, point.temperature, point.watts, point.clock_mhz, point.busy_percent
        self.traces[unit].extend([math.nan if value is None else value for value in row])
        attempt.xid_events[unit] = bool(point.xid_events) and attempt.xid_events.get(unit, True)
        if point.uncorrected_errors:
            attempt.uncorrected_errors[unit] = max(point.uncorrected_errors, attempt.uncorrected_errors.get(unit, 0))
        if (point.clock_events or 0) & DANGEROUS_EVENTS:
            self.slowdowns.setdefault(unit, []).append(at)

    def seconds_under_load(self) -> dict[UnitName, float]:
        """Return how long each node and GPU took part. A board has the time of its MIG devices."""
        seconds: dict[UnitName, float] = defaultdict(float)
        for attempt in self.attempts:
            for unit in {name for each in attempt.units() for name in (each, self.board_of(each))}:
                seconds[unit] += attempt.end - attempt.start
        return seconds

    def gpus_of(self, host: str) -> tuple[Gpu, ...]:
        """Return the GPUs that a host was to load in its latest attempt."""
        return next((each.before[host].gpus for each in reversed(self.attempts) if host in each.before), ())

    def main_load(self, host: str) -> Load:
        """Return the load that has most of the time on this node, and by whose rate its units are compared."""
        if self.campaign.command:
            return Load.COMMAND
        phase = next(filter(self.campaign.runs, (Load.GPU, Load.GEMM, Load.GPU_MIXED)), Load.GEMM)
        return phase.on_node(self.gpus_of(host))

    def series(self, unit: UnitName, name: str) -> tuple["array[float]", "array[float]"]:
        """Return the times and the values of one of the TRACED quantities."""
        rows, width = self.traces.get(unit, array("f")), 1 + len(TRACED)
        return rows[::width], rows[1 + TRACED.index(name) :: width]

    def gpu(self, unit: UnitName) -> Gpu | None:
        """Return a unit's GPU, even if it took no part, as the board of a MIG device does not."""
        if unit in self.gpus or unit[1] is None:
            return self.gpus.get(unit)
        seen = (checkups[unit[0]].machine for checkups in (self.first, self.latest) if unit[0] in checkups)
        return next((gpu for machine in seen for gpu in machine.gpus if gpu.key == unit[1]), None)

    def board_of(self, unit: UnitName) -> UnitName:
        return (unit[0], board_of(self.first[unit[0]].machine, self.gpus[unit]).key) if unit in self.gpus else unit

    def share_a_machine(self, hosts: Iterable[str]) -> bool:
        return share_a_machine(self.first[host].machine for host in set(hosts) if host in self.first)

    def describe(self, unit: UnitName) -> str:
        if unit == CLUSTER:
            return "the cluster"
        return sys.intern(describe_gpu(unit[0], gpu)) if (gpu := self.gpu(unit)) else unit[0]

    def unit_finding(
        self, unit: UnitName, kind: str, severity: Severity, evidence: str, fix: str = "", breaks: str = ""
    ) -> AttributedFinding:
        """Return a finding about a GPU or node. `breaks` names the requirement that fails if this is a failure."""
        finding = Finding(kind, severity, self.describe(unit), evidence, fix.replace("{gpu}", unit[1] or ""))
        return AttributedFinding(finding, unit[:1], unit[1], breaks)


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
