"""The agent's side of the sensors: it starts them again if they die, and reports any stretch that they missed."""

import time
from collections.abc import Callable

from linproof.fleet.children import Child
from linproof.fleet.on_node.checkup import driver_patience
from linproof.fleet.on_node.samples import Samples
from linproof.fleet.orders import Points, Stored, Watch
from linproof.fleet.records import LONGEST_UNWATCHED_SECONDS, Blame, Incident
from linproof.records.finding import Finding
from linproof.records.notation import describe_gpu

_MOST_STARTS = 10


class SensorSupervisor:
    def __init__(
        self,
        order: Watch,
        samples: Samples,
        start: Callable[[Watch, Child], Child],
        on_incident: Callable[[Incident], None],
    ) -> None:
        self._order, self._samples, self._start, self._on_incident = order, samples, start, on_incident
        self._began = self._ticked = time.monotonic()
        # Of each GPU that has given a sample: the seconds since its last one.
        self._silent: dict[str, float] = {}
        self._starts, self._told = 0, set[str]()
        self._start_sensors()

    @property
    def is_ready(self) -> bool:
        """Whether the loads may begin: every GPU is being watched, or it is no use to wait."""
        is_late = time.monotonic() > self._began + driver_patience(self._order.terms)
        return len(self._silent) == len(self._order.gpus) or self._starts > 1 or is_late

    def tick(self) -> None:
        """A second at most counts for each call, so that a job that was suspended is not taken for unwatched."""
        now = time.monotonic()
        seconds, self._ticked = min(now - self._ticked, 1), now
        for key in self._silent:
            self._silent[key] += seconds
            if self._silent[key] > LONGEST_UNWATCHED_SECONDS and key not in self._told:
                self._told.add(key)
                self._warn("sensors-silent", f"Its sensors gave nothing for over {LONGEST_UNWATCHED_SECONDS} s.", key)

    def _start_sensors(self) -> None:
        self._starts += 1
        self._start(self._order, Child(Points | Stored, self._hear, self._ended, driver_patience(self._order.terms)))

    def _hear(self, message: Points | Stored) -> None:
        if isinstance(message, Stored):
            assert isinstance(message.entry, Incident)
            self._on_incident(message.entry)
            return
        for point in message.points:
            self._samples.add(point)
            has_answered = (point.temperature, point.clock_events) != (None, None)
            self._silent[point.gpu] = 0 if has_answered else self._silent.get(point.gpu, 0)

    def _ended(self, trouble: str | None) -> None:
        self._warn("sensors-ended", f"The process that reads its sensors ended. {trouble or ''}".strip())
        if self._starts < _MOST_STARTS:
            self._start_sensors()

    def _warn(self, kind: str, evidence: str, key: str | None = None) -> None:
        host, index = self._order.terms.host, self._order.gpus.get(key or "")
        subject = next((describe_gpu(host, gpu) for gpu in self._order.machine.gpus if gpu.index == index), host)
        fix = "Look in the kernel's log for an out-of-memory kill or a stuck driver."
        self._on_incident(Incident(Blame(Finding(kind, "warn", subject, evidence, fix), (host,), key)))
