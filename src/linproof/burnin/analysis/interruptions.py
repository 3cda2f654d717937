"""What interrupted a burn's load: a stop, a kill, or a node that restarted."""

from collections.abc import Iterator
from itertools import pairwise

import msgspec

from linproof.burnin.analysis.outcomes import Asked, Found
from linproof.burnin.log import AttemptLog, Log, grouped
from linproof.burnin.records import Checkup
from linproof.cluster.records import BMC_FIX, hosts_finding
from linproof.core.units import format_seconds

STAYS_UP = "node-stays-up"


class Interruption(msgspec.Struct, frozen=True):
    # The campaign's seconds under load until then.
    at: float
    cause: str
    # The nodes that had restarted when the burn went on.
    restarted: tuple[str, ...]


def has_restarted(before: Checkup, later: Checkup) -> bool:
    then, now = before.machine.system, later.machine.system
    if then is None or now is None:
        return False
    if then.boot_id and now.boot_id:
        return then.boot_id != now.boot_id
    return now.uptime_seconds is not None and now.uptime_seconds < (then.uptime_seconds or 0)


def _restarts(log: Log) -> Iterator[tuple[AttemptLog, str, bool]]:
    """Yield each restart: the attempt in or after which it came, the host, and whether its load stopped cleanly."""
    checkups = ((each, checkup) for each in log.attempts for checkup in (*each.before.values(), *each.after.values()))
    for host, own in grouped(checkups, lambda each: each[1].host).items():
        for (attempt, before), (following, later) in pairwise(own):
            if has_restarted(before, later):
                was_stopped = attempt.ending and following is not attempt and host not in attempt.ending.silent
                yield attempt, host, before.when == "after" or bool(was_stopped)


def interruptions_of(log: Log) -> list[Interruption]:
    """Return the end of each attempt that did not finish the burn."""
    restarts, found = list(_restarts(log)), []
    for attempt in log.attempts:
        is_last = attempt is log.attempts[-1]
        cause = attempt.ending.cut_by if attempt.ending else "a kill or a crash"
        if cause and (attempt.ending or not is_last):
            found.append(Interruption(attempt.end, cause, tuple(host for each, host, _ in restarts if each is attempt)))
    return found


def staying_up(log: Log) -> Iterator[Found]:
    asked = Asked(log, STAYS_UP, "no crash or restart under load")
    for host in log.campaign.hosts:
        if log.was_checked_after(host):
            yield asked.judged((host, None), "met", "none", "From its heartbeats and its boot ids.")
        else:
            yield asked.not_shown((host, None), "It was not checked after the load.")
    for attempt, host, was_stopped in _restarts(log):
        if not was_stopped:
            evidence = f"It restarted under load with no clean stop, by {format_seconds(attempt.end)} or soon after."
            yield hosts_finding((host,), "node-restarted", "fail", evidence, BMC_FIX, STAYS_UP)
    for each in interruptions_of(log):
        evidence = f"The burn was stopped by {each.cause} after {format_seconds(each.at)} of load."
        yield hosts_finding((), "interrupted", "info", evidence)
