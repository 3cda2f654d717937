"""What a campaign has not tested. A unit that did no work never passes."""

import shlex
from collections.abc import Collection, Iterator

from linproof.fleet.log import Log, blame_hosts
from linproof.fleet.records import Blame, UnitName
from linproof.records.notation import count_of, format_seconds, name_hosts

# Under a site's command, a GPU has worked if it was ever this busy.
_BUSY_PERCENT = 10


def units_of(log: Log) -> list[UnitName]:
    """Each GPU, and each node that has none."""
    gpus: dict[str, list[UnitName]] = {host: [] for host in log.campaign.hosts}
    for unit in log.gpus:
        gpus.setdefault(unit[0], []).append(unit)
    return [unit for host, units in gpus.items() for unit in units or [(host, None)]]


def units_that_worked(log: Log) -> set[UnitName]:
    worked = {
        (work.hosts[0], work.gpu) for work in log.works if work.is_good and work.load in ("gpu", "cpu", "command")
    }
    if log.campaign.command:
        ran = (unit for unit in log.gpus if (unit[0], None) in worked)
        worked |= {unit for unit in ran if any(busy >= _BUSY_PERCENT for busy in log.series(unit, "busy_percent")[1])}
    return worked


def is_finished(log: Log) -> bool:
    return log.ending is not None and log.ending.cut_by is None


def was_checked_after(log: Log, host: str) -> bool:
    return host in log.latest and log.latest[host].when == "after"


def has_failed(log: Log, unit: UnitName, failed: Collection[UnitName]) -> bool:
    """By itself, or with its board or node."""
    return any(each in failed for each in (unit, log.board_of(unit), (unit[0], None)))


def gaps(log: Log, worked: Collection[UnitName], failed: Collection[UnitName]) -> Iterator[Blame]:
    """Nothing more is said of a unit that has `failed`, or whose node has."""
    campaign = log.campaign
    idle = [unit for unit in units_of(log) if not (unit in worked or has_failed(log, unit, failed))]
    unchecked = [host for host in campaign.hosts if not was_checked_after(log, host) and (host, None) not in failed]
    missing = []
    if is_finished(log):
        evidence, fix = "It did no work.", "Burn it again."
        if campaign.command:
            evidence = "The command finished no run there, or left this GPU idle."
            fix = "Give a command that ends by itself well within the duration, and that uses all of the node's GPUs."
        yield from (log.blame(unit, "no-work", "fail", evidence, fix) for unit in idle)
    else:
        cause = f"was stopped by {log.ending.cut_by}" if log.ending else "is still running, or was killed,"
        missing.append(f"It {cause} after {format_seconds(log.spent)} of {format_seconds(campaign.duration)}.")
        if idle:
            hosts = list(dict.fromkeys(host for host, _ in idle))
            missing.append(f"No work is on record for {count_of(len(idle), 'unit')}, on {name_hosts(hosts)}.")
    if unchecked:
        missing.append(f"Health was not checked afterwards on {name_hosts(unchecked)}.")
    if missing:
        fix = f"Carry on with: linproof burn --resume --out {shlex.quote(log.folder)}"
        yield blame_hosts((), "incomplete", "warn", " ".join(missing), fix)
    if log.damaged:
        evidence = f"Stored entries are absent or cannot be read: {name_hosts(log.damaged)}."
        yield blame_hosts((), "incomplete", "warn", evidence, "Restore them from a copy, or burn again.")
