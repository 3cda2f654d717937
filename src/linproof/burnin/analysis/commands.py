"""Whether the site's command has hung."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from linproof.burnin.analysis.outcomes import Found, new_burn_command, right_answers
from linproof.burnin.loads import Load
from linproof.burnin.log import Log
from linproof.burnin.runs import is_rerun
from linproof.cluster.records import hosts_finding
from linproof.core.units import format_seconds

# A command has hung, or may have hung, after these multiples of its longest run. Starting it adds a few seconds.
_HUNG, _OVERDUE, _SLACK_SECONDS = 2, 1.25, 3


def hung_commands(log: Log, failed_hosts: Collection[str]) -> Iterator[Found]:
    """Find long times in which no run of the command ended. A run that is cut off at the end leaves no record."""
    asked = right_answers(log, Load.COMMAND)
    longest, had = dict[str, float](), defaultdict[str, float](float)
    for runs in log.runs.series():
        longest[runs.hosts[0]] = max(float(runs.column("seconds").max()), longest.get(runs.hosts[0], 0))
    for number, attempt in enumerate(log.attempts):
        series = list(log.runs.of_attempt(number).series())
        # Once suspects are run again, a node is idle when it has done its runs.
        reruns = (run for runs in series for run in runs[runs.each(is_rerun)])
        end = min((run.at - run.seconds for run in reruns), default=attempt.end)
        lasts = (run for runs in series for run in runs[~runs.each(is_rerun)][-1:])
        last_ended = {run.hosts[0]: run.at for run in sorted(lasts, key=lambda run: run.at)}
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
