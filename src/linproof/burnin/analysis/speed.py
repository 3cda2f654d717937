"""Units that are slower than their peers, that slow down as they warm, or whose runs are unsteady."""

import math
from collections.abc import Iterator

import numpy as np

from linproof.burnin.analysis.outcomes import Asked, Found, Judged, Suspect, resume_command
from linproof.burnin.analysis.outliers import GAP, level, slow_levels
from linproof.burnin.analysis.peers import LEAST_RUNS, SHORTEST_SECONDS, THERMAL, Causes, Peers, Unit
from linproof.burnin.loads import Load
from linproof.burnin.log import Log
from linproof.burnin.runs import Runs, is_rerun, is_shared
from linproof.cluster.records import AttributedFinding, hosts_finding
from linproof.core.text import count_of
from linproof.core.units import format_seconds
from linproof.health.rules.heat import COOLING

# A unit that is this far below the median fails, however much its peers differ among themselves.
DEFAULT_SLOW_PERCENT = 8
# Among fewer units, scatter looks like a fault. There a unit that is beyond the gap gets a warning.
_FEW_UNITS = 10
# The scatter between runs could cause a gap of up to this many standard errors.
_STANDARD_ERRORS = 6
# With this many runs, the later half confirms a gap as well as reruns do.
_MANY_RUNS = 10
NOT_RERUN = " It has not been run again, so it is only a suspect."
_LEAST_DEGREES = 5
# A good GPU at its power limit loses 2 or 3% as it warms, since more current leaks.
_LEAST_DECLINE = 0.06
# The standard errors of a decline that make a unit a suspect, and that make it certain among 10,000 units.
_SUSPECT_SIGMAS, _SURE_SIGMAS = 2.5, 5
# A dip is this many times the scatter between runs, within these shares of the rate.
_DIP_SIGMAS, _DIP = 7, (0.1, 0.25)
_LEAST_DIPS, _SHARE_OF_DIPS = 3, 0.1
_MOST_TIMES = 5


def _unjudged(peers: Peers) -> str | None:
    if peers.overlap:
        return "Some of these nodes are one machine"
    if not peers.is_timed:
        return f"Its runs take under {SHORTEST_SECONDS} s"
    if 2 * sum(len(unit.own_runs) >= LEAST_RUNS for unit in peers.units) < len(peers.units):
        return f"Most units have fewer than {LEAST_RUNS} runs"
    return None


def _without_judging(log: Log, peers: Peers, asked: Asked, reason: str) -> Iterator[Found]:
    """Yield why speed is not judged. It is required of a main load: of a command, only if the policy asks."""
    fix = "Give each machine once." if peers.overlap else "Burn for longer."
    evidence = f"{peers.label} ({peers.title}): {reason}, so speed is not judged."
    yield hosts_finding((), "rates-not-judged", "info", evidence, fix)
    is_command = peers.load is Load.COMMAND
    command = "linproof burn --duration 1h --out NEW" if is_command or not peers.is_timed else resume_command(log)
    for unit in peers.units if peers.units[1:] and not peers.overlap else ():
        if peers.load is log.main_load(unit.name[0]) and (asked.by_policy or not is_command):
            yield asked.not_shown(unit.name, f"{reason}.", command)


def _repeated_share(peers: Peers, unit: Unit) -> float | None:
    """Return a unit's share of the median in its reruns, or None if it has not been run again."""
    if unit.rerun_level:
        return unit.rerun_level / peers.rerun_level
    count = len(unit.own_runs)
    return level(unit.rates[count // 2 :]) / peers.level if count >= _MANY_RUNS else None


def slow_units(log: Log, peers: Peers) -> Iterator[Found]:
    percent = log.campaign.policy.cluster.slow_percent
    limit = (percent or DEFAULT_SLOW_PERCENT) / 100
    asked = Asked(log, peers.speed, f"over {100 * (1 - limit):g}% of the median, and steady", bool(percent))
    if reason := _unjudged(peers):
        yield from _without_judging(log, peers, asked, reason)
        return
    units, causes, gap = peers.units, Causes(log, peers), min(GAP, limit)
    outliers = set(slow_levels([unit.level for unit in units]))
    source = f"From the rates of {len(units):,} like units." if units[1:] else "Only its steadiness can be judged."
    for place, unit in enumerate(units):
        share = unit.level / peers.level
        behind, measured = 1 - share, f"{share:.1%}" if units[1:] else "no peers"
        judged = asked.judged(unit.name, "met", measured, source, share)
        is_past_limit = behind >= limit
        is_slow = is_past_limit or place in outliers
        again = _repeated_share(peers, unit) if is_slow or behind >= gap else None
        is_sure = behind > _STANDARD_ERRORS * peers.scatter / math.sqrt(len(unit.own_runs))
        is_confirmed = again is not None and again < 1 - gap / 2
        if is_slow and again is None:
            judged = asked.not_shown(unit.name, "It is slow, and has not been run again.", measured=measured)
        elif is_past_limit and not (is_sure and is_confirmed):
            longer = resume_command(log, "--duration", f"{2 * log.spent:.0f}s")
            judged = asked.not_shown(unit.name, "It is slow, but its runs vary too much to be sure.", longer, measured)
        yield Judged(unit.name, judged.outcome, unit.level, peers.level * (1 - gap))
        if behind >= gap and not unit.rerun_level:
            yield Suspect(peers.load, unit.name[0])
        if not (is_slow or (behind >= gap and len(units) < _FEW_UNITS)):
            continue
        cause, runs = causes.explain(unit), count_of(len(unit.own_runs), "run")
        evidence = f"{peers.label} gave {peers.load.format_rate(unit.level)} over {runs}"
        evidence += f", {behind:.1%} below the median of {len(units):,} like units"
        evidence += "" if is_slow and is_sure else f", which are too {'unsteady' if is_slow else 'few'} to be sure"
        evidence += f".{cause.evidence}"
        if again is None:
            yield log.unit_finding(unit.name, cause.id, "warn", evidence + NOT_RERUN, cause.fix)
        elif not is_confirmed:
            evidence += f" Run again, it gave {again:.1%} of the median."
            yield log.unit_finding(unit.name, "unsteady", "warn", evidence, "Burn it for longer.")
        else:
            yield log.unit_finding(unit.name, cause.id, "fail" if is_slow and is_sure else "warn", evidence, cause.fix)


def slowing_as_it_warms(log: Log, peers: Peers, unit: Unit) -> Iterator[AttributedFinding | Suspect]:
    degrees = unit.own_runs.column("temperature")
    runs, degrees = unit.own_runs[was_read := np.isfinite(degrees)], degrees[was_read]
    if len(runs) < LEAST_RUNS:
        return
    coolest, hottest = float(degrees.min()), float(degrees.max())
    if hottest - coolest < _LEAST_DEGREES:
        return
    offsets = degrees - degrees.mean()
    squares = float((offsets**2).sum())
    slope = float((offsets * np.log(runs.rates)).sum()) / squares
    decline, sigmas = -math.expm1(slope * (hottest - coolest)), -slope * math.sqrt(squares) / (peers.scatter or 1e-9)
    if decline < _LEAST_DECLINE or sigmas < _SUSPECT_SIGMAS:
        return
    cool, hot = runs[int(degrees.argmin())], runs[int(degrees.argmax())]
    # Heat lowers the clocks. Another process slows a GPU too, but leaves its clocks high.
    fell = not (cool.clock_mhz and hot.clock_mhz) or hot.clock_mhz < cool.clock_mhz * (1 - _LEAST_DECLINE / 2)
    is_throttled = bool(hot.clock_events & THERMAL)
    if not (fell or is_throttled):
        return
    evidence = f"Its rate fell by {decline:.0%} as it warmed from {coolest:.0f} to {hottest:.0f} C"
    if cool.clock_mhz and hot.clock_mhz:
        evidence += f", and its clock from {cool.clock_mhz:,.0f} to {hot.clock_mhz:,.0f} MHz"
    evidence += ". The driver gives heat as the reason." if is_throttled else "."
    if not unit.rerun_level:
        yield Suspect(peers.load, unit.name[0])
        evidence += NOT_RERUN
    if is_throttled or sigmas >= _SURE_SIGMAS:
        yield log.unit_finding(unit.name, "cooling", "fail" if unit.rerun_level else "warn", evidence, COOLING)


def _usual_rate(unit: Unit) -> float:
    """Return the upper quartile of its rates, so that a unit that was mostly slow is compared with its good runs."""
    rates = np.sort(unit.rates)
    upper = rates[len(rates) // 2 :] if len(rates) > 2 * LEAST_RUNS else rates
    return float(upper[len(upper) // 2])


def slow_runs(peers: Peers, unit: Unit) -> Runs:
    if not peers.is_timed or len(unit.runs) < LEAST_RUNS:
        return unit.runs[:0]
    least = _usual_rate(unit) * (1 - min(max(_DIP_SIGMAS * peers.scatter, _DIP[0]), _DIP[1]))
    return unit.runs[unit.runs.rates < least]


def _when(runs: Runs) -> str:
    times = ", ".join(format_seconds(run.at) for run in runs[:_MOST_TIMES])
    return f"ending at {times}" + (" and later" if len(runs) > _MOST_TIMES else "")


def unsteadiness(log: Log, peers: Peers, unit: Unit) -> Iterator[AttributedFinding | Suspect]:
    dips = slow_runs(peers, unit)
    if shared := 0 if unit.runs.is_plain else int(np.count_nonzero(unit.runs.each(is_shared))):
        slow = dips[dips.each(is_shared)]
        evidence = f"Another process was on it during {shared:,} of {count_of(len(unit.runs), 'run')}"
        evidence += f", and {len(slow):,} of those were slow, {_when(slow)}." if slow else "."
        fix = "Keep other work off the GPUs during a burn. Those runs do not count for its rate."
        yield log.unit_finding(unit.name, "gpu-shared", "warn", evidence, fix)
    if not (dips := dips and dips[~dips.each(is_shared)]):
        return
    usual, worst = _usual_rate(unit), float(dips.rates.min())
    of = " of HPL-MxP" if peers.load.is_mixed else ""
    evidence = f"{len(dips):,} of {count_of(len(unit.runs), 'run')}{of} fell from its usual"
    evidence += f" {peers.load.format_rate(usual)} to as low as {peers.load.format_rate(worst)}, {_when(dips)}."
    fix = "Look for other work on the node, and in the BMC's log for power or thermal events at those times."
    # If the runs of all units scatter widely, no single unit is at fault.
    are_peers_steady = _DIP_SIGMAS * peers.scatter < _DIP[1]
    is_frequent = are_peers_steady and len(dips) >= max(_LEAST_DIPS, _SHARE_OF_DIPS * len(unit.runs))
    if is_frequent and not unit.rerun_level:
        yield Suspect(peers.load, unit.name[0])
    is_sure = is_frequent and dips.each(is_rerun).any()
    yield log.unit_finding(unit.name, "unsteady", "fail" if is_sure else "warn", evidence, fix)
