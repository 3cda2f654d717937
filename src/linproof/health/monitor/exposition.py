"""Metrics in Prometheus's text format, and the latest sample of them."""

import re
import socket
import time
from collections.abc import Iterable
from typing import NamedTuple

from prometheus_client import Metric as Family
from prometheus_client import generate_latest

from linproof.health.monitor.metrics import Metric, Point, host_labels, is_fault

_TIME = Metric("linproof_sample_timestamp_seconds", "gauge", "When the latest sample was taken.")
_INTERVAL = Metric("linproof_sample_interval_seconds", "gauge", "How often a sample is due.")
_STALE = Metric("linproof_sample_stale", "gauge", "1 if a sample is overdue; the readings are then left out.")
# How late a sample may be. Without persistence mode, the driver takes seconds to start.
_GRACE_SECONDS = 10


class _Families(NamedTuple):
    families: Iterable[Family]

    def collect(self) -> Iterable[Family]:
        return self.families


def exposition(points: Iterable[Point]) -> bytes:
    families: dict[Metric, Family] = {}
    for metric, labels, value in points:
        name = metric.name.removesuffix("_total")
        families.setdefault(metric, Family(name, metric.help, metric.kind)).add_sample(metric.name, labels, value)
    text: bytes = generate_latest(_Families(families.values()))
    # The library ends a counter's name in _total, and dcgm-exporter does not.
    return re.sub(rb"(?m)^(# (?:HELP|TYPE) DCGM_\w+)_total ", rb"\1 ", text)


class Latest:
    """Written by the sampler and read by scrapes, which never wait for the driver."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._stale = self._about(time.time(), stale=True)
        self._fresh = (self._stale, 0.0)

    def _about(self, taken: float, *, stale: bool) -> bytes:
        host = host_labels(socket.gethostname())
        values = ((_TIME, taken), (_INTERVAL, self._interval), (_STALE, stale))
        return exposition(Point(metric, host, value) for metric, value in values)

    def update(self, points: list[Point], age: float) -> None:
        """`age` is the time since the sample began: one stuck GPU holds up the readings of the others."""
        taken = time.time() - age
        # A fault stands until a sample says otherwise, or its alert would come and go.
        self._stale = self._about(taken, stale=True) + exposition(filter(is_fault, points))
        until = time.monotonic() + self._interval + min(_GRACE_SECONDS, 2 * self._interval)
        self._fresh = (self._about(taken, stale=False) + exposition(points), until)

    def text(self) -> bytes:
        fresh, until = self._fresh
        return fresh if time.monotonic() < until else self._stale
