"""The agent's side of the sensors: it keeps their recent samples, starts them again if they die, and reports gaps."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import or_
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from linproof.cluster.messages import Alert, Points, Watch
from linproof.cluster.records import LONGEST_UNWATCHED_SECONDS, AttributedFinding, Point
from linproof.core.children import Child, Exit
from linproof.core.finding import Finding
from linproof.hardware.machine import describe_gpu
from linproof.workloads.measurement import Conditions, Measurement

# The samples of one hour, which is longer than any solve and any point of telemetry.
_MOST_SAMPLES = 3600
_MOST_STARTS = 10


def _mean(values: list[float]) -> float:
    return round(fmean(values), 1)


_MERGED_BY: dict[str, Callable[[list[Any]], Any]] = {
    "temperature": max,
    "watts": _mean,
    "clock_mhz": _mean,
    "busy_percent": _mean,
    "clock_events": partial(reduce, or_),
    "corrected_errors": max,
    "uncorrected_errors": max,
    "processes": max,
    "xid_events": all,
}


def _merged(gpu: str, points: Sequence[Point]) -> Point:
    known = {name: [value for point in points if (value := getattr(point, name)) is not None] for name in _MERGED_BY}
    return Point(gpu, **{name: _MERGED_BY[name](values) for name, values in known.items() if values})


class Samples:
    def __init__(self) -> None:
        self._by_gpu: dict[str, deque[tuple[float, Point]]] = defaultdict(partial(deque, maxlen=_MOST_SAMPLES))

    def add(self, point: Point) -> None:
        self._by_gpu[point.gpu].append((time.time(), point))

    def _between(self, gpu: str, first: float, last: float) -> list[Point]:
        return [point for moment, point in self._by_gpu[gpu] if first < moment <= last]

    def between(self, first: float, last: float) -> tuple[Point, ...]:
        """Return one merged point for each GPU that gave samples between these Unix times."""
        return tuple(_merged(gpu, points) for gpu in self._by_gpu if (points := self._between(gpu, first, last)))

    def with_conditions(self, made: Measurement) -> Measurement:
        """Add the state of its GPU during the run, if it ran on one."""
        if len(made.gpus) != 1 or made.started is None:
            return made
        [gpu] = made.gpus
        during = _merged(gpu, self._between(gpu, made.started, made.started + (made.seconds or 0)))
        # The workload's own figures miss less: a short run may fall between two samples.
        own = made.conditions or Conditions()
        watts, clock = own.watts or during.watts, own.clock_mhz or during.clock_mhz
        shared = (during.processes or 0) > 1
        conditions = Conditions(during.temperature, watts, clock, during.clock_events or 0, shared)
        return replace(made, conditions=conditions)


class SensorSupervisor:
    def __init__(
        self,
        order: Watch,
        samples: Samples,
        start: Callable[[Watch, Child], Child],
        on_alert: Callable[[Alert], None],
    ) -> None:
        self._order, self._samples, self._start, self._on_alert = order, samples, start, on_alert
        self._began = self._ticked = time.monotonic()
        # For each GPU that has given a sample: the seconds since its last one.
        self._silent: dict[str, float] = {}
        self._starts, self._reported = 0, set[str]()
        self._start_sensors()

    @property
    def is_ready(self) -> bool:
        """Whether the loads may begin: every GPU is being watched, or it is no use to wait."""
        is_late = time.monotonic() > self._began + self._order.config.driver_timeout
        return len(self._silent) == len(self._order.gpus) or self._starts > 1 or is_late

    def tick(self) -> None:
        """Warn of silent GPUs. Each call counts at most a second, so that a suspended job does not seem unwatched."""
        now = time.monotonic()
        seconds, self._ticked = min(now - self._ticked, 1), now
        for key in self._silent:
            self._silent[key] += seconds
            if self._silent[key] > LONGEST_UNWATCHED_SECONDS and key not in self._reported:
                self._reported.add(key)
                self._warn("sensors-silent", f"Its sensors gave nothing for over {LONGEST_UNWATCHED_SECONDS} s.", key)

    def _start_sensors(self) -> None:
        self._starts += 1
        child = Child(Points | Alert, self._on_message, self._on_exit, self._order.config.driver_timeout)
        self._start(self._order, child)

    def _on_message(self, message: Points | Alert) -> None:
        if isinstance(message, Alert):
            self._on_alert(message)
            return
        for point in message.points:
            self._samples.add(point)
            has_answered = (point.temperature, point.clock_events) != (None, None)
            self._silent[point.gpu] = 0 if has_answered else self._silent.get(point.gpu, 0)

    def _on_exit(self, ending: Exit) -> None:
        self._warn("sensors-ended", f"The process that reads its sensors ended. {ending.error or ''}".strip())
        if self._starts < _MOST_STARTS:
            self._start_sensors()

    def _warn(self, kind: str, evidence: str, key: str | None = None) -> None:
        host, index = self._order.config.host, self._order.gpus.get(key or "")
        subject = next((describe_gpu(host, gpu) for gpu in self._order.machine.gpus if gpu.index == index), host)
        fix = "Look in the kernel's log for an out-of-memory kill or a stuck driver."
        self._on_alert(Alert(AttributedFinding(Finding(kind, "warn", subject, evidence, fix), (host,), key)))
