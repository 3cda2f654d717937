"""Reporting a running burn to a `progress` callback: how far it is, its latest figures, and each new failure."""

from collections.abc import Sequence

from linproof.burnin.records import Campaign, Checkup, Entry, Incident, StoredRun, Trace
from linproof.core.finding import Finding
from linproof.core.text import count_of, name_hosts
from linproof.core.units import format_seconds
from linproof.workloads.measurement import Measurement, OnProgress, Progress


class BurnProgress:
    def __init__(self, campaign: Campaign, callback: OnProgress) -> None:
        self._campaign, self._callback = campaign, callback
        nodes = f"{count_of(len(campaign.hosts), 'node')} ({name_hosts(campaign.hosts)})"
        self._title = f"A burn of {format_seconds(campaign.duration)} on {nodes}"
        self._stage = self._rate = self._heat = ""
        self._runs = self._faults = 0

    def update(
        self, stage: str, spent: float, nodes_up: int, entries: Sequence[Entry], measurements: Sequence[Measurement]
    ) -> None:
        duration, nodes = self._campaign.duration, len(self._campaign.hosts)
        self._stage, self._rate = stage, self._rate if stage == self._stage else ""
        found = tuple(each for entry in entries for each in self._take(entry) if each.severity == "fail")
        self._faults += len(found)
        parts = (
            f"{format_seconds(spent)} of {format_seconds(duration)}",
            count_of(self._runs, "run"),
            self._rate,
            self._heat,
            f"{nodes_up:,} of {nodes:,} nodes up" if nodes > 1 else "",
            count_of(self._faults, "fault") if self._faults else "",
        )
        detail, done = ", ".join(filter(None, parts)), min(spent / duration, 1)
        self._callback(Progress(self._title, stage, detail, done, duration, found, tuple(measurements)))

    def _take(self, entry: Entry) -> list[Finding]:
        """Note an entry's figures, and return its findings."""
        match entry:
            case StoredRun():
                self._runs += 1
                if trouble := entry.error or (entry.wrong and f"It gave {entry.wrong}."):
                    where = name_hosts(entry.hosts) + (f", {entry.gpu}" if entry.gpu else "")
                    return [Finding("run-failed", "fail", where, f"{entry.load.label_of(entry.variant)}: {trouble}")]
                if entry.rate:
                    self._rate = f"last {entry.load.format_rate(entry.rate)}"
                if entry.lu_rate:
                    steps = count_of(entry.iterations or 0, "step")
                    self._rate += f" in HPL-MxP (LU {entry.load.format_rate(entry.lu_rate)}, {steps})"
            case Incident(attributed=found):
                return [found.finding]
            case Checkup(when="before"):
                return [each.finding for each in entry.findings]
            case Trace(points=points):
                degrees = [each.temperature for own in points.values() for each in own if each.temperature]
                self._heat = f"hottest {max(degrees):.0f} C" if degrees else ""
        return []
