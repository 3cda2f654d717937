"""Turning what the agents report into a campaign's entries, timed by the coordinator's count of seconds under load."""

import time
from typing import Literal

from msgspec.structs import replace

from linproof.burnin.records import Checkup, Entry, Incident, StoredRun, Trace
from linproof.burnin.store import Attempt
from linproof.cluster.messages import Alert, NodeReport, Points
from linproof.cluster.records import Point
from linproof.workloads.measurement import Measurement

# Sound runs wait this long to share a file. So a day has at most 43,200 such files, and a kill loses only that much.
SECONDS_PER_FILE = 2.0


class Recorder:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self.log = attempt, attempt.log
        # The entries that are not yet stored, and those that `tick` has not yet returned.
        self._unstored: list[Entry] = []
        self._new: list[Entry] = []
        self._store_at = 0.0
        # The first digest of each problem, and the units that have had a bad run of a load.
        self._digests: dict[tuple[str, str], str | None] = {}
        self._faulty: set[object] = set()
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

    def _is_new_fault(self, run: StoredRun) -> bool:
        """Return whether a run is its unit's first bad one. If each had a file, a bad fleet would flood the folder."""
        usual = self._digests.setdefault((run.hardware, run.numerics), run.digest) if run.numerics else run.digest
        unit = run.load, run.hosts, run.gpu
        if is_new := bool(run.wrong or run.error or run.digest != usual) and unit not in self._faulty:
            self._faulty.add(unit)
        return is_new

    def record(self, entry: Entry, *measurements: Measurement) -> None:
        entry = replace(entry, at=round(self.spent, 3))
        if self._is_new_fault(entry) if isinstance(entry, StoredRun) else not isinstance(entry, Trace):
            self._store_at = 0
        self._unstored.append(entry)
        self._new.append(entry)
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

    def store(self) -> None:
        """Store all that has been recorded. Only then does the log have it."""
        entries, self._unstored = self._unstored, []
        if entries:
            self._store_at = time.monotonic() + SECONDS_PER_FILE
            self._attempt.store(entries)

    def tick(self) -> tuple[list[Entry], list[Measurement]]:
        """Store what is due: sound runs and telemetry may wait. Return the new entries and their measurements."""
        if time.monotonic() > self._last_trace + self.log.campaign.seconds_per_point:
            self.record_trace()
        if time.monotonic() >= self._store_at:
            self.store()
        entries, measurements, self._new, self._measurements = self._new, self._measurements, [], []
        return entries, measurements
