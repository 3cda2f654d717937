"""A unit against itself: slowing as it warms, and runs that fall far below its others."""

import math
from collections.abc import Iterator
from statistics import fmean, median_high

from linproof.burnin.analysis.causes import THERMAL
from linproof.burnin.analysis.outcomes import Suspect
from linproof.burnin.analysis.peers import LEAST_RUNS, Peers, Unit
from linproof.burnin.analysis.speed import NOT_RERUN
from linproof.burnin.log import Log
from linproof.burnin.records import Work
from linproof.cluster.records import AttributedFinding
from linproof.core.text import count_of
from linproof.core.units import format_seconds
from linproof.health.rules.heat import COOLING

_LEAST_DEGREES = 5
# A sound GPU at its power limit loses 2 or 3% as it warms, since it leaks more.
_LEAST_DECLINE = 0.06
# In standard errors: enough to try it again, and to be sure among 10,000.
_SUSPECT_SIGMAS, _SURE_SIGMAS = 2.5, 5
# A dip is this many times the scatter between runs, within these shares of the rate.
_DIP_SIGMAS, _DIP = 7, (0.1, 0.25)
_LEAST_DIPS, _SHARE_OF_DIPS = 3, 0.1
_MOST_TIMES = 5


def slowing_as_it_warms(log: Log, peers: Peers, unit: Unit) -> Iterator[AttributedFinding | Suspect]:
    runs = [(run.temperature, run.rate, run) for run in unit.own_runs if run.temperature is not None and run.rate]
    if len(runs) < LEAST_RUNS:
        return
    (coolest, _, cool), (hottest, _, hot) = (end(runs, key=lambda run: run[0]) for end in (min, max))
    if hottest - coolest < _LEAST_DEGREES:
        return
    centre = fmean(degrees for degrees, _, _ in runs)
    squares = sum((degrees - centre) ** 2 for degrees, _, _ in runs)
    slope = sum((degrees - centre) * math.log(rate) for degrees, rate, _ in runs) / squares
    decline, sigmas = -math.expm1(slope * (hottest - coolest)), -slope * math.sqrt(squares) / (peers.scatter or 1e-9)
    # Heat acts through the clocks. A rival process slows a GPU and leaves them up.
    fell = not (cool.clock_mhz and hot.clock_mhz) or hot.clock_mhz < cool.clock_mhz * (1 - _LEAST_DECLINE / 2)
    is_throttled = bool(hot.clock_events & THERMAL)
    if decline < _LEAST_DECLINE or sigmas < _SUSPECT_SIGMAS or not (fell or is_throttled):
        return
    evidence = f"Its rate fell by {decline:.0%} as it warmed from {coolest:.0f} to {hottest:.0f} C"
    if cool.clock_mhz and hot.clock_mhz:
        evidence += f", and its clock from {cool.clock_mhz:,.0f} to {hot.clock_mhz:,.0f} MHz"
    evidence += ". The driver gives heat as the reason." if is_throttled else "."
    if not unit.reruns:
        yield Suspect(peers.load, unit.name[0])
        evidence += NOT_RERUN
    if is_throttled or sigmas >= _SURE_SIGMAS:
        yield log.blame(unit.name, "cooling", "fail" if unit.reruns else "warn", evidence, COOLING)


def _usual_rate(unit: Unit) -> float:
    """The upper quartile, so that a unit that was slow for most of the time is still held to its good runs."""
    rates = sorted(unit.rates)
    return median_high(rates[len(rates) // 2 :]) if len(rates) > 2 * LEAST_RUNS else median_high(rates)


def slow_runs(peers: Peers, unit: Unit) -> list[Work]:
    if not peers.is_timed or len(unit.runs) < LEAST_RUNS:
        return []
    least = _usual_rate(unit) * (1 - min(max(_DIP_SIGMAS * peers.scatter, _DIP[0]), _DIP[1]))
    return [run for run in unit.runs if (run.rate or 0) < least]


def _when(runs: list[Work]) -> str:
    times = ", ".join(format_seconds(run.at) for run in runs[:_MOST_TIMES])
    return f"ending at {times}" + (" and later" if len(runs) > _MOST_TIMES else "")


def unsteadiness(log: Log, peers: Peers, unit: Unit) -> Iterator[AttributedFinding | Suspect]:
    dips = slow_runs(peers, unit)
    if shared := [run for run in unit.runs if run.shared]:
        slow = [run for run in dips if run.shared]
        evidence = f"Another process was on it during {len(shared):,} of {count_of(len(unit.runs), 'run')}"
        evidence += f", and {len(slow):,} of those were slow, {_when(slow)}." if slow else "."
        fix = "Keep other work off the GPUs during a burn. Those runs do not count for its rate."
        yield log.blame(unit.name, "gpu-shared", "warn", evidence, fix)
    if not (dips := [run for run in dips if not run.shared]):
        return
    usual, worst = _usual_rate(unit), min(run.rate or 0 for run in dips)
    evidence = f"{len(dips):,} of {count_of(len(unit.runs), 'run')} fell from its usual"
    evidence += f" {peers.load.format_rate(usual)} to as low as {peers.load.format_rate(worst)}, {_when(dips)}."
    fix = "Look for other work on the node, and in the BMC's log for power or thermal events at those times."
    # Where all runs of all units scatter widely, no one unit is to blame.
    is_frequent = (
        len(dips) >= max(_LEAST_DIPS, _SHARE_OF_DIPS * len(unit.runs)) and _DIP_SIGMAS * peers.scatter < _DIP[1]
    )
    if is_frequent and not unit.reruns:
        yield Suspect(peers.load, unit.name[0])
    is_sure = is_frequent and any(run.rerun for run in dips)
    yield log.blame(unit.name, "unsteady", "fail" if is_sure else "warn", evidence, fix)
