"""Limits drawn from the runs of the units that passed."""

import math
from collections.abc import Iterator
from statistics import median

from linproof.burnin.analysis.judge import OF_SPEED
from linproof.burnin.analysis.outliers import level, run_scatter, spread
from linproof.burnin.analysis.peers import LEAST_RUNS, configuration_of, readings_of
from linproof.burnin.loads import Scope
from linproof.burnin.log import Log
from linproof.burnin.records import UnitName, Work
from linproof.burnin.report.report import Report
from linproof.health.rules.heat import default_warning_degrees
from linproof.policy.site import Floor, Learned

# How far below the median: so many standard deviations of one run of any unit, within these shares.
_WARN, _FAIL = (4, 0.05, 0.4), (6, 0.1, 0.6)
_SPARE_DEGREES = 5
# In a shorter burn a board has not reached its full heat.
_WARM_SECONDS = 600
# Even as warnings. A few slow runs are no doubt about a unit: its level leaves them out.
_DOUBTS = {*OF_SPEED, "fleet-slow", "fabric-slow", "bad-link"} - {"unsteady", "gpu-shared"}

_Runs = list[tuple[Log, Work]]


def _passing_runs(report: Report) -> Iterator[tuple[Log, Work]]:
    for chapter in report.chapters:
        log, blames = chapter.log, chapter.assessment.blames
        doubts = [each for each in blames if each.finding.id in _DOUBTS]
        barred = {(host, each.gpu) for each in doubts for host in each.hosts}
        for name, tally in chapter.units.items():
            if tally.state not in ("passed", "warning") or report.units.get(name, tally).state == "failed":
                barred.add(name)
        barred_hosts, is_fabric_slow = {host for host, _ in barred}, any(not each.hosts for each in doubts)
        for work in log.works:
            if work.n and work.is_good and not work.shared and not (is_fabric_slow and len(work.hosts) > 1):
                own: set[UnitName] = {(work.hosts[0], work.gpu), (work.hosts[0], None)}
                if barred.isdisjoint(own) if work.gpu else barred_hosts.isdisjoint(work.hosts):
                    yield log, work


def _degrees(runs: _Runs) -> float | None:
    """Only where that is tighter than the default."""
    warm = [(log, work) for log, work in runs if work.temperature is not None and log.spent >= _WARM_SECONDS]
    if not warm:
        return None
    log, hottest = max(warm, key=lambda run: run[1].temperature or 0)
    degrees = (hottest.temperature or 0) + _SPARE_DEGREES
    default = default_warning_degrees(readings_of(log, (hottest.hosts[0], hottest.gpu)))
    return degrees if default and degrees < default else None


def _rounded(rate: float) -> float:
    return float(f"{rate:.4g}")


def _limits(hardware: str, n: int, runs: _Runs) -> Learned:
    series: dict[object, list[float]] = {}
    for _, work in runs:
        series.setdefault((work.hosts, work.gpu), []).append(work.rate or 0)
    levels = list(map(level, series.values()))
    middle, sigma = median(levels), math.hypot(spread(levels), run_scatter(list(series.values())))
    warn, fail = (middle * (1 - min(max(sigmas * sigma, least), most)) for sigmas, least, most in (_WARN, _FAIL))
    log, work = runs[-1]
    checkup = log.first.get(work.hosts[0]) if work.gpu else None
    return Learned(
        hardware,
        n,
        Floor(_rounded(warn), _rounded(fail)),
        warn_temperature=_degrees(runs),
        median_gflops=_rounded(middle),
        spread_percent=round(100 * sigma, 2),
        units=len(series),
        runs=len(runs),
        power_limit_watts=readings_of(log, (work.hosts[0], work.gpu)).power_limit_watts,
        driver=checkup.machine.driver_version if checkup else None,
    )


def learn(report: Report) -> list[Learned]:
    """Where like hardware has several configurations, the floor is that of the slowest."""
    groups: dict[tuple[str, int, str], _Runs] = {}
    for log, work in _passing_runs(report):
        settings = configuration_of(log, (work.hosts[0], work.gpu)) if work.load.scope is not Scope.HOST else ""
        groups.setdefault((work.hardware, work.n or 0, settings), []).append((log, work))
    found = [_limits(hardware, n, runs) for (hardware, n, _), runs in groups.items() if len(runs) >= LEAST_RUNS]
    found.sort(key=lambda each: -(each.median_gflops or 0))
    return list({(each.hardware, each.n): each for each in found}.values())
