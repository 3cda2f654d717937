"""Whether each unit has had every load that applies to it, for the whole time, and whether the record is whole."""

import math
from collections import Counter
from collections.abc import Collection, Iterator

from linproof.burnin.analysis.outcomes import (
    Asked,
    Found,
    Judged,
    breaking,
    new_burn_command,
    resume_command,
    right_answers,
)
from linproof.burnin.loads import Load, Scope
from linproof.burnin.log import Log, blame_hosts
from linproof.burnin.records import CLUSTER, UnitName
from linproof.cluster.records import AttributedFinding
from linproof.core.text import count_of, name_hosts
from linproof.core.units import format_seconds

TIME, HOURS, RECORDS = "time-under-load", "hours-under-load", "stored-entries"
# Under a site's command, a GPU has worked if it was ever this busy.
_BUSY_PERCENT = 10
# Times are stored to a millisecond.
SLACK_SECONDS = 0.01


def units_of(log: Log) -> list[UnitName]:
    """Each GPU, and each node that has none."""
    gpus: dict[str, list[UnitName]] = {host: [] for host in log.campaign.hosts}
    for unit in log.gpus:
        gpus.setdefault(unit[0], []).append(unit)
    return [unit for host, units in gpus.items() for unit in units or [(host, None)]]


def is_finished(log: Log) -> bool:
    return log.ending is not None and log.ending.cut_by is None


def was_checked_after(log: Log, host: str) -> bool:
    return host in log.latest and log.latest[host].when == "after"


def is_among(log: Log, unit: UnitName, units: Collection[UnitName]) -> bool:
    """By itself, or with its board or node."""
    return any(each in units for each in (unit, log.board_of(unit), (unit[0], None)))


def _hosts_with_peers(log: Log, least: int) -> list[UnitName]:
    """The nodes of which the burn has at least so many alike, and so loads together."""
    kinds = {
        host: tuple(sorted(gpu.name or "" for gpu in log.gpus_of(host)))
        or (checkup.machine.cpu_model, len(checkup.machine.cores))
        for host, checkup in log.first.items()
    }
    counts = Counter(kinds.values())
    return [(host, None) for host, kind in kinds.items() if counts[kind] >= least]


def _due(log: Log) -> dict[Load, list[UnitName]]:
    """The units that each load applies to."""
    units, nodes = units_of(log), [(host, None) for host in log.campaign.hosts]
    if log.campaign.command:
        return {Load.COMMAND: units}
    due = {Load.GPU: [unit for unit in units if unit[1]], Load.CPU: [unit for unit in units if not unit[1]]}
    by_scope: dict[Scope, list[UnitName]] = {
        Scope.GPU: due[Load.GPU],
        Scope.HOST: list(nodes),
        Scope.NODE: [node for node in nodes if len(log.gpus_of(node[0])) > 1],
        Scope.PAIR: _hosts_with_peers(log, 2),
        Scope.CLUSTER: _hosts_with_peers(log, 3),
    }
    # A finished burn has run each load that it had nodes for. A fault may have left it none to pair.
    had = {work.load for work in log.works}
    stored = (*(blame for each in log.checkups for blame in each.blames), *(each.blame for each in log.incidents))
    if any(blame.finding.severity == "fail" for blame in stored) or any(work.error for work in log.works):
        had |= {load for load in Load if load.scope is Scope.PAIR}
    return due | {load: by_scope[load.scope] for load in Load if load in had}


def _was_busy(log: Log, unit: UnitName) -> bool:
    return any(busy >= _BUSY_PERCENT for busy in log.series(unit, "busy_percent")[1])


def loads(log: Log, failed: Collection[UnitName]) -> Iterator[Found]:
    """A unit that did no work never passes. That is a failure of its own only if it has not `failed` otherwise."""
    runs = Counter((work.load, host, work.gpu) for work in log.works if work.is_good for host in work.hosts)
    has_had_its_time = is_finished(log) or (log.ending is None and log.spent >= log.campaign.duration)
    resume = resume_command(log)
    for load, units in _due(log).items():
        asked = right_answers(load)
        source = f"From the stored runs of: {load.label}."
        for unit in units:
            count = runs[load, unit[0], unit[1] if load.scope is Scope.GPU else None]
            if load is Load.COMMAND and unit[1] and not _was_busy(log, unit):
                count = 0
            if count:
                yield asked.judged(log, unit, "met", count_of(count, "run"), source, count)
                continue
            yield asked.not_shown(log, unit, "No run of it is on record.", resume)
            is_main = load is log.main_load(unit[0]) or load is Load.GPU
            if is_main and has_had_its_time and was_checked_after(log, unit[0]) and not is_among(log, unit, failed):
                yield from breaking(asked.name, [_no_work(log, unit)])


def _no_work(log: Log, unit: UnitName) -> AttributedFinding:
    evidence, fix = "It did no work.", "Burn it again."
    if log.campaign.command:
        evidence = "The command finished no run there, or left this GPU idle."
        fix = "Give a command that ends by itself well within the duration, and that uses all of the node's GPUs."
    return log.blame(unit, "no-work", "fail", evidence, fix)


def _why_unfinished(log: Log) -> str:
    cause = f"was stopped by {log.ending.cut_by}" if log.ending else "is still running, or was killed,"
    return f"It {cause} after {format_seconds(log.spent)} of {format_seconds(log.campaign.duration)}."


def time_under_load(log: Log, failed: Collection[UnitName]) -> Iterator[Judged]:
    """The burn's own duration, and the hours that the policy asks for, in which a unit must not have `failed`."""
    campaign, seconds, source = log.campaign, log.seconds_under_load(), "From the coordinator's count of the time."
    whole, resume = Asked(TIME, f"{format_seconds(campaign.duration)}, to the end"), resume_command(log)
    hours_of = {host: campaign.policy.for_host(host).hours_under_load for host in (*campaign.hosts, *log.first)}
    for unit in units_of(log):
        had = seconds[unit]
        if is_finished(log) and had + SLACK_SECONDS >= campaign.duration:
            yield whole.judged(log, unit, "met", format_seconds(had), source, had)
        else:
            reason = "It was not loaded for the whole burn." if is_finished(log) else _why_unfinished(log)
            yield whole.not_shown(log, unit, reason, resume, format_seconds(had))
        if not (hours := hours_of[unit[0]]):
            continue
        asked, shown = Asked(HOURS, f"{hours:g} h with no failure", by_policy=True), f"{math.floor(had / 36) / 100:g} h"
        anew = f"linproof burn --duration {hours:g}h --out NEW"
        if is_among(log, unit, failed):
            yield asked.not_shown(log, unit, "It has failed, and its hours begin again.", anew)
        elif unit[1] is None and unit[0] in log.first and log.first[unit[0]].machine.gpus:
            yield asked.not_shown(log, unit, "Its GPUs had no load.", anew)
        elif had + SLACK_SECONDS >= 3600 * hours:
            yield asked.judged(log, unit, "met", shown, source, had)
        else:
            yield asked.not_shown(
                log, unit, "The burn was shorter.", resume_command(log, "--duration", f"{hours:g}h"), shown
            )


def records(log: Log) -> Iterator[Found]:
    asked = Asked(RECORDS, "none lost")
    lost = {host for each in log.incidents if each.blame.finding.id == "node-lost" for host in each.blame.hosts}
    missing = [] if is_finished(log) else [_why_unfinished(log)]
    if unchecked := [host for host in log.campaign.hosts if not was_checked_after(log, host) and host not in lost]:
        missing.append(f"Health was not checked afterwards on {name_hosts(unchecked)}.")
    if missing:
        yield blame_hosts((), "incomplete", "warn", " ".join(missing), f"Carry on with: {resume_command(log)}")
    if not log.damaged:
        yield asked.judged(log, CLUSTER, "met", "none lost", "From the numbers of the entries in the folder.")
        return
    evidence = f"Stored entries are absent or cannot be read: {name_hosts(log.damaged)}."
    yield blame_hosts((), "incomplete", "warn", evidence, "Restore them from a copy, or burn again.")
    yield asked.not_shown(log, CLUSTER, evidence, new_burn_command(log), "some lost")
