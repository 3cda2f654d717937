"""A sample for the monitor. It is taken in a child, so that between samples no GPU is held open against a reset."""

import time
from collections.abc import Iterator

from linproof.hardware.snapshot import Wanted
from linproof.health import passive
from linproof.health.monitor.metrics import Point, points_of
from linproof.health.rules.judge import judge
from linproof.health.verdicts import Health
from linproof.policy.site import Policy


def sample(site: Policy, patience: float) -> list[Point]:
    node = passive.look(site, Wanted(patience, profile=True))
    return list(points_of(Health("passive", node.machine, (*judge(node), *passive.remember(node)))))


def ticks(interval: float) -> Iterator[float]:
    """The monotonic time of each. One that comes late does not make the next come sooner."""
    while True:
        yield (began := time.monotonic())
        time.sleep(max(began + interval - time.monotonic(), interval / 10))
