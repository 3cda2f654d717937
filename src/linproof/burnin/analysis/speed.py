"""Units that are slow against their peers."""

import math
from collections.abc import Iterator

from linproof.burnin.analysis.causes import Causes
from linproof.burnin.analysis.outcomes import Asked, Found, Judged, Suspect, resume_command
from linproof.burnin.analysis.outliers import GAP, level, slow_levels
from linproof.burnin.analysis.peers import LEAST_RUNS, SHORTEST_SECONDS, Peers, Unit
from linproof.burnin.loads import Load
from linproof.burnin.log import Log, blame_hosts
from linproof.core.text import count_of

# A unit that is so far below the median fails, however much its peers differ among themselves.
DEFAULT_SLOW_PERCENT = 8
# Among fewer, scatter cannot be told from a fault, and a unit that is past the gap is a warning.
_FEW_UNITS = 10
# A gap within this many is one that the scatter between runs could give.
_STANDARD_ERRORS = 6
# Of so many runs, the later half confirms a gap as well as reruns do.
_MANY_RUNS = 10
NOT_RERUN = " It has not been run again, so it is only a suspect."


def _unjudged(peers: Peers) -> str | None:
    if peers.overlap:
        return "Some of these nodes are one machine"
    if not peers.is_timed:
        return f"Its runs take under {SHORTEST_SECONDS} s"
    if 2 * sum(len(unit.rates) >= LEAST_RUNS for unit in peers.units) < len(peers.units):
        return f"Most units have fewer than {LEAST_RUNS} runs"
    return None


def _without_judging(log: Log, peers: Peers, asked: Asked, reason: str) -> Iterator[Found]:
    """Only the speed of a unit's main load is required, unless the policy sets the gap."""
    fix = "Give each machine once." if peers.overlap else "Burn for longer."
    evidence = f"{peers.load.label} ({peers.title}): {reason}, so speed is not judged."
    yield blame_hosts((), "rates-not-judged", "info", evidence, fix)
    command = (
        resume_command(log)
        if peers.is_timed and peers.load is not Load.COMMAND
        else "linproof burn --duration 1h --out NEW"
    )
    for unit in peers.units if peers.units[1:] and not peers.overlap else ():
        if peers.load is log.main_load(unit.name[0]) and (asked.by_policy or peers.load is not Load.COMMAND):
            yield asked.not_shown(log, unit.name, f"{reason}.", command)


def _repeated_share(peers: Peers, unit: Unit) -> float | None:
    """Its share of the median when it was run again, if it was."""
    if unit.reruns:
        return level(unit.reruns) / peers.rerun_level
    return level(unit.rates[len(unit.rates) // 2 :]) / peers.level if len(unit.rates) >= _MANY_RUNS else None


def slow_units(log: Log, peers: Peers) -> Iterator[Found]:
    percent = log.campaign.policy.cluster.slow_percent
    limit = (percent or DEFAULT_SLOW_PERCENT) / 100
    asked = Asked(peers.load.speed, f"over {100 * (1 - limit):g}% of the median, and steady", bool(percent))
    if reason := _unjudged(peers):
        yield from _without_judging(log, peers, asked, reason)
        return
    units, causes, gap = peers.units, Causes(log, peers), min(GAP, limit)
    outliers = set(slow_levels([unit.level for unit in units]))
    source = f"From the rates of {len(units):,} like units." if units[1:] else "Only its steadiness can be judged."
    for place, unit in enumerate(units):
        share, again = unit.level / peers.level, _repeated_share(peers, unit)
        behind, measured = 1 - share, f"{share:.1%}" if units[1:] else "no peers"
        judged = asked.judged(log, unit.name, "met", measured, source, share)
        is_past_limit = behind >= limit
        is_slow = is_past_limit or place in outliers
        is_sure = behind > _STANDARD_ERRORS * peers.scatter / math.sqrt(len(unit.rates))
        is_confirmed = again is not None and again < 1 - gap / 2
        if (is_slow and again is None) or (is_past_limit and not (is_sure and is_confirmed)):
            reason = (
                "It is slow, and has not been run again."
                if again is None
                else "It is slow, but its runs differ too much to be sure."
            )
            longer = resume_command(log, *(() if again is None else ("--duration", f"{2 * log.spent:.0f}s")))
            judged = asked.not_shown(log, unit.name, reason, longer, measured)
        yield Judged(unit.name, judged.outcome, unit.level, peers.level * (1 - gap))
        if behind >= gap and not unit.reruns:
            yield Suspect(peers.load, unit.name[0])
        if not (is_slow or (behind >= gap and len(units) < _FEW_UNITS)):
            continue
        cause = causes.of(unit)
        evidence = f"{peers.load.label} gave {peers.load.format_rate(unit.level)}"
        evidence += (
            f" over {count_of(len(unit.rates), 'run')}, {behind:.1%} below the median of {len(units):,} like units"
        )
        evidence += "" if is_slow and is_sure else f", which are too {'unsteady' if is_slow else 'few'} to be sure"
        evidence += f".{cause.evidence}"
        if again is None:
            yield log.blame(unit.name, cause.id, "warn", evidence + NOT_RERUN, cause.fix)
        elif not is_confirmed:
            evidence += f" Run again, it gave {again:.1%} of the median."
            yield log.blame(unit.name, "unsteady", "warn", evidence, "Burn it for longer.")
        else:
            yield log.blame(unit.name, cause.id, "fail" if is_slow and is_sure else "warn", evidence, cause.fix)
