"""Whether each GPU was watched for as long as it was loaded, and what its sensors showed."""

import math
from collections.abc import Iterator

from linproof.burnin.analysis.outcomes import Asked, Found, Judged, new_burn_command
from linproof.burnin.log import AttemptLog, Log
from linproof.burnin.records import UnitName
from linproof.cluster.records import LONGEST_UNWATCHED_SECONDS
from linproof.core.finding import Severity
from linproof.core.text import count_of
from linproof.core.units import format_seconds
from linproof.hardware.nvidia.xids import RESET
from linproof.health.rules.heat import COOLING, POWER

SENSORS, XIDS = "sensors", "xids"
# A point is stored up to an interval after it was taken, and a second or two more on a busy node.
_POINTS_APART, _LATE_SECONDS = 2.5, LONGEST_UNWATCHED_SECONDS - 2
# With this many points, a slowdown has lasted long enough to fail, or it keeps coming back.
_LASTING_POINTS = 5


def _longest_gap(times: list[float], attempt: AttemptLog, interval: float) -> float:
    """Return an attempt's longest time without a point. Points that a busy coordinator stored late count as on time."""
    since, longest = attempt.end, 0.0
    for moment in reversed([each for each in times if attempt.start <= each <= attempt.end]):
        longest, since = max(longest, since - moment + interval), min(moment, since) - interval
    return max(longest, since - attempt.start + interval)


def _sensors(log: Log, unit: UnitName, attempts: list[AttemptLog], is_silent: bool) -> Judged:
    asked = Asked(log, SENSORS, "watched throughout, with no lasting slowdown")
    (times, degrees), interval = log.series(unit, "temperature"), log.campaign.seconds_per_point
    read = [moment for moment, value in zip(times, degrees, strict=True) if not math.isnan(value)]
    gap = max(_longest_gap(read, attempt, interval) for attempt in attempts)
    if is_silent or not read or gap > _POINTS_APART * interval + _LATE_SECONDS:
        reason = f"Its sensors were not read for over {LONGEST_UNWATCHED_SECONDS} s of the load."
        return asked.not_shown(unit, reason if read else "Its sensors were never read.", new_burn_command(log), "a gap")
    hottest = max(value for value in degrees if not math.isnan(value))
    return asked.judged(unit, "met", f"{hottest:.0f} C", "From NVML, every second; the figure is the hottest.", hottest)


def _xids(log: Log, unit: UnitName, attempts: list[AttemptLog], has_gap: bool) -> Judged:
    """Judge the watch for Xids. The kernel's log keeps them, but NVML's events reach only a process that is running."""
    asked, host = Asked(log, XIDS, "no hardware Xid under load"), unit[0]
    without_log = [each for each in attempts if each.before[host].machine.kernel_log is None]
    if without_log and (has_gap or not all(each.xid_events.get(unit) for each in without_log)):
        reason = "The kernel's log could not be read, and NVML's events were not watched throughout."
        return asked.not_shown(unit, reason, f"As root or in the group systemd-journal: {new_burn_command(log)}")
    return asked.judged(unit, "met", "none", "From NVML's events." if without_log else "From the kernel's log.")


def watching(log: Log) -> Iterator[Judged]:
    taking_part: dict[UnitName, list[AttemptLog]] = {}
    for attempt in log.attempts:
        for unit in filter(log.gpus.__contains__, attempt.units()):
            taking_part.setdefault(unit, []).append(attempt)
    incidents = {(each.finding.id, *each.hosts, each.gpu) for each in log.incidents}
    for unit, attempts in taking_part.items():
        sensors = _sensors(log, unit, attempts, ("sensors-silent", *unit) in incidents)
        if not log.skips(unit[0], SENSORS):
            yield sensors
        if not log.skips(unit[0], "kernel-log"):
            has_gap = sensors.outcome.status != "met" or ("sensors-ended", unit[0], None) in incidents
            yield _xids(log, unit, attempts, has_gap)


def traced_faults(log: Log) -> Iterator[Found]:
    """Yield the faults that the trace shows. A restart clears a GPU's counters, and then only the trace has them."""
    for attempt in log.attempts:
        for unit, count in attempt.uncorrected_errors.items():
            gpus = attempt.before[unit[0]].gpus if unit[0] in attempt.before else ()
            before = next((gpu.readings.uncorrected_errors for gpu in gpus if gpu.key == unit[1] and gpu.readings), 0)
            if count > (before or 0) and not log.skips(unit[0], "ecc-uncorrected"):
                evidence = f"Under load it had {count_of(count - (before or 0), 'uncorrectable ECC error')}."
                fix = f"{RESET} Replace it if they come back."
                yield log.unit_finding(log.board_of(unit), "ecc-uncorrected", "fail", evidence, fix, SENSORS)
    for unit, times in log.slowdowns.items():
        if not log.skips(unit[0], "clock-events"):
            evidence = f"Heat or the power brake held its clocks down at {count_of(len(times), 'point')} of its trace"
            evidence += f", first at {format_seconds(times[0])}."
            severity: Severity = "fail" if len(times) >= _LASTING_POINTS else "warn"
            yield log.unit_finding(unit, "gpu-throttled", severity, evidence, f"{COOLING} {POWER}", SENSORS)
