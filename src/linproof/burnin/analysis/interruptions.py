"""What interrupted a burn's load: a stop, a kill, a node that restarted, or a command that hung."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import pairwise, zip_longest

import msgspec

from linproof.burnin.analysis.outcomes import Asked, Found, new_burn_command, right_answers
from linproof.burnin.loads import Load
from linproof.burnin.log import AttemptLog, Log, grouped
from linproof.burnin.records import Checkup
from linproof.cluster.records import BMC_FIX, hosts_finding
from linproof.core.units import format_seconds

STAYS_UP = "node-stays-up"
# A command has hung, or may have hung, after these multiples of its longest run. Starting it adds a few seconds.
_HUNG, _OVERDUE, _SLACK_SECONDS = 2, 1.25, 3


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


def hung_commands(log: Log, failed_hosts: Collection[str]) -> Iterator[Found]:
    """Find long times in which no run of the command ended. A run that is cut off at the end leaves no record."""
    asked = right_answers(log, Load.COMMAND)
    longest, had = dict[str, float](), defaultdict[str, float](float)
    for run in log.runs:
        longest[run.hosts[0]] = max(run.seconds, longest.get(run.hosts[0], 0))
    for attempt, following in zip_longest(log.attempts, log.attempts[1:]):
        runs = log.runs[attempt.first_run : following.first_run if following else None]
        # Once suspects are run again, a node is idle when it has done its runs.
        end = min((run.at - run.seconds for run in runs if run.rerun), default=attempt.end)
        last_ended = {run.hosts[0]: run.at for run in runs if not run.rerun}
        for host in (host for host in attempt.before if host in longest and host not in failed_hosts):
            since = last_ended.get(host, attempt.start)
            silent = min(end, attempt.start + log.campaign.duration - had[host]) - since
            had[host] += attempt.end - attempt.start
            evidence = f"No run of the command ended for {format_seconds(max(silent, 0))}, from {format_seconds(since)}"
            evidence += f" on. The longest that did end took {format_seconds(longest[host])}."
            if silent > _HUNG * longest[host] + _SLACK_SECONDS and host in last_ended:
                fix = "Run it there by hand, and see where it stops."
                yield hosts_finding((host,), "command-hung", "fail", evidence, fix, asked.name)
            elif silent > _OVERDUE * longest[host] + _SLACK_SECONDS:
                yield asked.not_shown((host, None), evidence, new_burn_command(log))
