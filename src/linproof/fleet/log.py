"""All that a campaign has recorded, in memory."""

import math
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from linproof.fleet.records import Blame, Campaign, Checkup, Ending, Entry, Incident, Load, Trace, UnitName, Work
from linproof.machine.visibility import board_of
from linproof.records.finding import Finding, Severity
from linproof.records.machine import Gpu
from linproof.records.notation import describe_gpu, format_rate, format_seconds

# What is kept of each point of telemetry, after its time.
TRACED = ("temperature", "watts", "clock_mhz", "busy_percent")
_MOST_NAMED = 4


def name_hosts(hosts: tuple[str, ...] | list[str]) -> str:
    more = len(hosts) - _MOST_NAMED
    return ", ".join(hosts[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


class Log:
    def __init__(self, campaign: Campaign, folder: str = "") -> None:
        self.campaign, self.folder = campaign, folder
        self.works: list[Work] = []
        self.checkups: list[Checkup] = []
        self.incidents: list[Incident] = []
        # Of each host: its first checkup, and its latest.
        self.first: dict[str, Checkup] = {}
        self.latest: dict[str, Checkup] = {}
        self.gpus: dict[UnitName, Gpu] = {}
        # Rows of a time and TRACED, flat and in single precision: a large fleet has millions.
        self.traces: dict[UnitName, array[float]] = defaultdict(lambda: array("f"))
        self.spent = 0.0
        self.ending: Ending | None = None
        # Files that cannot be read, or that are absent from the sequence.
        self.damaged: list[str] = []

    def add(self, entry: Entry) -> None:
        self.spent = max(self.spent, entry.at)
        self.ending = entry if isinstance(entry, Ending) else None
        match entry:
            case Work():
                shared = {
                    name: sys.intern(text)
                    for name in ("hardware", "digest", "numerics")
                    if (text := getattr(entry, name))
                }
                self.works.append(replace(entry, hosts=tuple(map(sys.intern, entry.hosts)), **shared))
            case Checkup():
                self.checkups.append(entry)
                self.first.setdefault(entry.host, entry)
                self.latest[entry.host] = entry
                for gpu in entry.gpus:
                    self.gpus.setdefault((entry.host, gpu.key), gpu)
            case Incident():
                self.incidents.append(entry)
            case Trace():
                for host, points in entry.points.items():
                    for point in points:
                        row = entry.at, point.temperature, point.watts, point.clock_mhz, point.busy_percent
                        self.traces[host, point.gpu].extend([math.nan if value is None else value for value in row])

    def series(self, unit: UnitName, name: str) -> tuple["array[float]", "array[float]"]:
        """The times and the values of one of TRACED."""
        rows, width = self.traces.get(unit, array("f")), 1 + len(TRACED)
        return rows[::width], rows[1 + TRACED.index(name) :: width]

    def gpu(self, unit: UnitName) -> Gpu | None:
        """Also one that took no part, such as the board of a MIG device."""
        if unit in self.gpus or unit[1] is None:
            return self.gpus.get(unit)
        seen = (checkups[unit[0]].machine for checkups in (self.first, self.latest) if unit[0] in checkups)
        return next((gpu for machine in seen for gpu in machine.gpus if gpu.key == unit[1]), None)

    def board_of(self, unit: UnitName) -> UnitName:
        return (unit[0], board_of(self.first[unit[0]].machine, self.gpus[unit]).key) if unit in self.gpus else unit

    def share_a_machine(self, hosts: Iterable[str]) -> bool:
        """As containers do, or one host under two names."""
        systems = (self.first[host].machine.system for host in set(hosts) if host in self.first)
        boots = [system.boot_id for system in systems if system and system.boot_id]
        return len(set(boots)) < len(boots)

    def describe(self, unit: UnitName) -> str:
        return describe_gpu(unit[0], gpu) if (gpu := self.gpu(unit)) else unit[0]

    def blame(self, unit: UnitName, kind: str, severity: Severity, evidence: str, fix: str = "") -> Blame:
        finding = Finding(kind, severity, self.describe(unit), evidence, fix.replace("{gpu}", unit[1] or ""))
        return Blame(finding, unit[:1], unit[1])


def format_load_rate(load: Load, rate: float) -> str:
    if load == "command":
        return f"one run in {format_seconds(3600 / rate)}"
    return f"{rate:,.1f} GB/s" if load in ("memory", "link") else format_rate(rate)


def blame_hosts(hosts: tuple[str, ...], kind: str, severity: Severity, evidence: str, fix: str = "") -> Blame:
    return Blame(Finding(kind, severity, name_hosts(hosts) or "the fleet", evidence, fix), hosts)
