"""Turning what the agents report into a campaign's entries, timed by the coordinator's count of seconds under load."""

import time
from typing import Literal

from msgspec.structs import replace

from linproof.burnin.records import Checkup, Entry, Incident, Trace
from linproof.burnin.store import Attempt
from linproof.cluster.messages import Alert, NodeReport, Points
from linproof.cluster.records import Point
from linproof.workloads.measurement import Measurement


class Recorder:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self.log = attempt, attempt.log
        self._unstored: list[Entry] = []
        self._measurements: list[Measurement] = []
        self._points: dict[str, tuple[Point, ...]] = {}
        self._last_trace = time.monotonic()
        self._inspected: set[str] = set()
        self._spent = attempt.log.spent
        self._loading_since: float | None = None

    @property
    def spent(self) -> float:
        """Seconds under load, over all attempts."""
        return self._spent + (0 if self._loading_since is None else time.monotonic() - self._loading_since)

    def run_clock(self, running: bool) -> None:
        self._spent, self._loading_since = self.spent, time.monotonic() if running else None

    def record(self, entry: Entry, *measurements: Measurement) -> None:
        self._unstored.append(replace(entry, at=round(self.spent, 3)))
        self._measurements += measurements

    def on_message(self, host: str, message: NodeReport | Alert | Points) -> None:
        match message:
            case NodeReport(machine, findings, gpus, measurements, earlier_ids):
                when: Literal["before", "after"] = "after" if host in self._inspected else "before"
                self._inspected.add(host)
                self.record(Checkup(host, when, machine, gpus, findings, measurements, earlier_ids), *measurements)
            case Alert(finding):
                self.record(Incident(finding))
            case Points(points):
                if host in self._points:
                    self.record_trace()
                self._points[host] = points

    def record_trace(self) -> None:
        """Record the latest points of all nodes as one entry."""
        if self._points:
            self.record(Trace(self._points))
        self._points, self._last_trace = {}, time.monotonic()

    def flush(self) -> tuple[list[Entry], list[Measurement]]:
        """Store what has been recorded since the last call. Return those entries and their measurements."""
        if time.monotonic() > self._last_trace + self.log.campaign.seconds_per_point:
            self.record_trace()
        entries, measurements, self._unstored, self._measurements = self._unstored, self._measurements, [], []
        if entries:
            self._attempt.store(entries)
        return entries, measurements
