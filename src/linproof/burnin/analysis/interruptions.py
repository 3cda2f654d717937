"""What broke a burn's load: a stop, a kill, a node that restarted, or a command that hung."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import pairwise, zip_longest

import msgspec

from linproof.burnin.analysis.coverage import was_checked_after
from linproof.burnin.analysis.outcomes import Asked, Found, breaking, new_burn_command, resume_command, right_answers
from linproof.burnin.loads import Load
from linproof.burnin.log import AttemptLog, Log, blame_hosts
from linproof.burnin.records import Checkup
from linproof.cluster.records import BMC_FIX
from linproof.core.units import format_seconds

STAYS_UP = "node-stays-up"
# A command has hung after so many times its longest run, and may have after so many. Starting it takes seconds more.
_HUNG, _OVERDUE, _SLACK_SECONDS = 2, 1.25, 3


class Interruption(msgspec.Struct, frozen=True):
    # Seconds of load that the campaign had had.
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
    """Each host's restarts: the sitting in or after which one came, and whether its load had stopped cleanly."""
    checkups: dict[str, list[tuple[AttemptLog, Checkup]]] = defaultdict(list)
    for attempt in log.attempts:
        for checkup in (*attempt.before.values(), *attempt.after.values()):
            checkups[checkup.host].append((attempt, checkup))
    for host, own in checkups.items():
        for (attempt, before), (following, later) in pairwise(own):
            if has_restarted(before, later):
                was_stopped = attempt.ending and following is not attempt and host not in attempt.ending.silent
                yield attempt, host, before.when == "after" or bool(was_stopped)


def interruptions_of(log: Log) -> list[Interruption]:
    """Each end of a sitting that is not the end of a finished burn."""
    restarts, found = list(_restarts(log)), []
    for attempt in log.attempts:
        is_last = attempt is log.attempts[-1]
        cause = attempt.ending.cut_by if attempt.ending else "a kill or a crash"
        if cause and (attempt.ending or not is_last):
            found.append(Interruption(attempt.end, cause, tuple(host for each, host, _ in restarts if each is attempt)))
    return found


def staying_up(log: Log) -> Iterator[Found]:
    asked = Asked(STAYS_UP, "no crash or restart under load")
    for host in log.campaign.hosts:
        if was_checked_after(log, host):
            yield asked.judged(log, (host, None), "met", "none", "From its signs of life and its boot ids.")
        else:
            yield asked.not_shown(log, (host, None), "It was not checked after the load.", resume_command(log))
    for attempt, host, was_stopped in _restarts(log):
        if not was_stopped:
            evidence = f"It restarted under load with no clean stop, by {format_seconds(attempt.end)} or soon after."
            yield from breaking(STAYS_UP, [blame_hosts((host,), "node-restarted", "fail", evidence, BMC_FIX)])
    for each in interruptions_of(log):
        evidence = f"The burn was stopped by {each.cause} after {format_seconds(each.at)} of load."
        yield blame_hosts((), "interrupted", "info", evidence)


def hung_commands(log: Log, failed_hosts: Collection[str]) -> Iterator[Found]:
    """A run that is cut off at the end leaves no record, so a hang shows as time in which no run ended."""
    asked = right_answers(Load.COMMAND)
    longest, had = dict[str, float](), defaultdict[str, float](float)
    for work in log.works:
        longest[work.hosts[0]] = max(work.seconds, longest.get(work.hosts[0], 0))
    for attempt, following in zip_longest(log.attempts, log.attempts[1:]):
        works = log.works[attempt.first_work : following.first_work if following else None]
        # Once suspects are run again, a node rests when it has done its runs.
        end = min((work.at - work.seconds for work in works if work.rerun), default=attempt.end)
        last_ended = {work.hosts[0]: work.at for work in works if not work.rerun}
        for host in (host for host in attempt.before if host in longest and host not in failed_hosts):
            since = last_ended.get(host, attempt.start)
            silent = min(end, attempt.start + log.campaign.duration - had[host]) - since
            had[host] += attempt.end - attempt.start
            evidence = (
                f"No run of the command ended for {format_seconds(max(silent, 0))}, from {format_seconds(since)} on."
            )
            evidence += f" The longest that did end took {format_seconds(longest[host])}."
            if silent > _HUNG * longest[host] + _SLACK_SECONDS and host in last_ended:
                fix = "Run it there by hand, and see where it stops."
                yield from breaking(asked.name, [blame_hosts((host,), "command-hung", "fail", evidence, fix)])
            elif silent > _OVERDUE * longest[host] + _SLACK_SECONDS:
                yield asked.not_shown(log, (host, None), evidence, new_burn_command(log))
