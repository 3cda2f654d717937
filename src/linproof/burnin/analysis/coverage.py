"""Whether each unit has had every load that applies to it, for the whole time, and whether any entry is lost."""

import math
from collections import Counter
from collections.abc import Collection, Iterator

from linproof.burnin.analysis.outcomes import Asked, Found, Judged, new_burn_command, resume_command, right_answers
from linproof.burnin.loads import LEAST_NODES, Load, Scope
from linproof.burnin.log import Log
from linproof.burnin.records import CLUSTER, UnitName
from linproof.cluster.records import hosts_finding
from linproof.core.text import count_of, name_hosts
from linproof.core.units import format_seconds

TIME, HOURS, RECORDS, WORKLOADS = "time-under-load", "hours-under-load", "stored-entries", "workloads"
HOURS_ANEW = "It has failed, and its hours begin again."
# Under a site's command, a GPU has worked if it was ever this busy.
_BUSY_PERCENT = 10
# Times are stored to a millisecond.
SLACK_SECONDS = 0.01


def units_of(log: Log) -> list[UnitName]:
    """Return each GPU, and each node that has no GPU."""
    gpus: dict[str, list[UnitName]] = {host: [] for host in log.campaign.hosts}
    for unit in log.gpus:
        gpus.setdefault(unit[0], []).append(unit)
    return [unit for host, units in gpus.items() for unit in units or [(host, None)]]


def is_among(log: Log, unit: UnitName, units: Collection[UnitName]) -> bool:
    """Return whether a unit, its board or its node is among these units."""
    return any(each in units for each in (unit, log.board_of(unit), (unit[0], None)))


def _hosts_with_peers(log: Log, least: int) -> list[UnitName]:
    """Return the nodes that belong to a group of at least this many like nodes."""
    kinds = {
        host: tuple(sorted(gpu.name or "" for gpu in log.gpus_of(host)))
        or (checkup.machine.cpu_model, len(checkup.machine.cores))
        for host, checkup in log.first.items()
    }
    counts = Counter(kinds.values())
    return [(host, None) for host, kind in kinds.items() if counts[kind] >= least]


def _due(log: Log) -> dict[Load, list[UnitName]]:
    """Return the units that each load applies to."""
    units, nodes = units_of(log), [(host, None) for host in log.campaign.hosts]
    if log.campaign.command:
        return {Load.COMMAND: units}
    due = {Load.GPU: [unit for unit in units if unit[1]], Load.CPU: [unit for unit in units if not unit[1]]}
    by_scope: dict[Scope, list[UnitName]] = {
        Scope.GPU: due[Load.GPU],
        Scope.HOST: list(nodes),
        Scope.NODE: [node for node in nodes if len(log.gpus_of(node[0])) > 1],
        **{scope: _hosts_with_peers(log, least) for scope, least in LEAST_NODES.items()},
    }
    # A finished burn has run each load that it had nodes for. But pairs are still due if a fault has left none to run.
    had = {kind.load for kind in log.runs.kinds}
    stored = (*(item for each in log.checkups for item in each.findings), *log.incidents)
    if any(item.finding.severity == "fail" for item in stored) or any(kind.error for kind in log.runs.kinds):
        had |= {load for load in Load if load.scope is Scope.PAIR}
    due |= {load: by_scope[load.scope] for load in Load if load in had and not load.is_benchmark}
    due |= {Load.GPU_MIXED: by_scope[Scope.GPU], Load.CPU_MIXED: [unit for unit in units if not unit[1]]}
    return {load: units for load, units in due.items() if log.campaign.runs(load)}


def loads(log: Log, failed: Collection[UnitName]) -> Iterator[Found]:
    """Judge whether each unit has run each load. No run of its main load is a failure, unless it already `failed`."""
    due, runs = _due(log), Counter[tuple[Load, str, str | None]]()
    for series in log.runs.series(due):
        good = len(series.good())
        for host in series.hosts:
            runs[series.load, host, series.gpu] += good
    has_had_its_time = log.is_finished or (log.ending is None and log.spent >= log.campaign.duration)
    evidence, fix = "It did no work.", "Burn it again."
    if log.campaign.command:
        evidence = "The command finished no run there, or left this GPU idle."
        fix = "Give a command that ends by itself well within the duration, and that uses all of the node's GPUs."
    for load, units in due.items():
        asked, source = right_answers(log, load), f"From the stored runs of: {load.label}."
        for unit in units:
            count = runs[load, unit[0], unit[1] if load.scope is Scope.GPU else None]
            if load is Load.COMMAND and unit[1]:
                was_busy = any(busy >= _BUSY_PERCENT for busy in log.series(unit, "busy_percent")[1])
                count = count if was_busy else 0
            if count:
                yield asked.judged(unit, "met", count_of(count, "run"), source, count)
                continue
            yield asked.not_shown(unit, "No run of it is on record.")
            is_main = load is log.main_load(unit[0]) or load is Load.GPU
            if is_main and has_had_its_time and log.was_checked_after(unit[0]) and not is_among(log, unit, failed):
                yield log.unit_finding(unit, "no-work", "fail", evidence, fix, asked.name)


def chosen_workloads(log: Log) -> Iterator[Judged]:
    """Judge whether each workload that was chosen by name has run anywhere."""
    if not log.campaign.is_chosen:
        return
    asked = Asked(log, WORKLOADS, ", ".join(log.campaign.workloads))
    had = {load for load in Load if any((runs.rates > 0).any() for runs in log.runs.series([load]))}
    if missing := [name for name in log.campaign.workloads if not any(name in load.choices for load in had)]:
        reason = f"No run of {', '.join(missing)} is on record. It may need more GPUs or nodes."
        yield asked.not_shown(CLUSTER, reason, "On such hardware: linproof burn --out NEW" if log.is_finished else "")
    else:
        yield asked.judged(CLUSTER, "met", "all have run", "From the stored runs.")


def _why_unfinished(log: Log) -> str:
    cause = f"was stopped by {log.ending.cut_by}" if log.ending else "is still running, or was killed,"
    return f"It {cause} after {format_seconds(log.spent)} of {format_seconds(log.campaign.duration)}."


def time_under_load(log: Log, failed: Collection[UnitName]) -> Iterator[Judged]:
    """Judge the burn's own duration, and the policy's hours under load, which a `failed` unit has not shown."""
    campaign, seconds, source = log.campaign, log.seconds_under_load(), "From the coordinator's count of the time."
    whole = Asked(log, TIME, f"{format_seconds(campaign.duration)}, to the end")
    hours_of = {host: campaign.policy.for_host(host).hours_under_load for host in (*campaign.hosts, *log.first)}
    loads_gpus = any(map(campaign.runs, (Load.GPU, Load.GEMM, Load.GPU_MIXED, Load.COMMAND)))
    for unit in units_of(log):
        had = seconds[unit]
        if log.is_finished and had + SLACK_SECONDS >= campaign.duration:
            yield whole.judged(unit, "met", format_seconds(had), source, had)
        else:
            reason = "It was not loaded for the whole burn." if log.is_finished else _why_unfinished(log)
            yield whole.not_shown(unit, reason, measured=format_seconds(had))
        if not (hours := hours_of[unit[0]]):
            continue
        asked = Asked(log, HOURS, f"{hours:g} h with no failure", by_policy=True)
        shown = f"{math.floor(had / 36) / 100:g} h"
        anew = f"linproof burn --duration {hours:g}h --policy FILE --out NEW"
        if is_among(log, unit, failed):
            yield asked.not_shown(unit, HOURS_ANEW, anew)
        elif (unit[1] is None or not loads_gpus) and unit[0] in log.first and log.first[unit[0]].machine.gpus:
            yield asked.not_shown(unit, "Its GPUs had no load.", anew)
        elif had + SLACK_SECONDS >= 3600 * hours:
            yield asked.judged(unit, "met", shown, source, had)
        else:
            longer = resume_command(log, "--duration", f"{hours:g}h")
            yield asked.not_shown(unit, "The burn was shorter.", longer, shown)


def records(log: Log) -> Iterator[Found]:
    asked = Asked(log, RECORDS, "none lost")
    lost = {host for each in log.incidents if each.finding.id == "node-lost" for host in each.hosts}
    missing = [] if log.is_finished else [_why_unfinished(log)]
    if unchecked := [host for host in log.campaign.hosts if not log.was_checked_after(host) and host not in lost]:
        missing.append(f"Health was not checked afterwards on {name_hosts(unchecked)}.")
    if missing:
        yield hosts_finding((), "incomplete", "warn", " ".join(missing), f"Continue with: {resume_command(log)}")
    if not log.damaged:
        yield asked.judged(CLUSTER, "met", "none lost", "From the numbers of the entries in the folder.")
        return
    evidence = f"Stored entries are absent or cannot be read: {name_hosts(log.damaged)}."
    yield hosts_finding((), "incomplete", "warn", evidence, "Restore them from a copy, or burn again.")
    yield asked.not_shown(CLUSTER, evidence, new_burn_command(log), "some lost")
