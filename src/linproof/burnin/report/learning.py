"""Learn limits from the runs of the units that passed, and add them to a policy file."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np

from linproof.burnin.analysis.folding import SLOW_GPU_FINDINGS, SLOW_LINK_FINDINGS
from linproof.burnin.analysis.judge import SPEED_FINDINGS
from linproof.burnin.analysis.outliers import level, run_scatter, spread
from linproof.burnin.analysis.peers import LEAST_RUNS, configuration_of, readings_of
from linproof.burnin.batches import where_of
from linproof.burnin.loads import Load, Scope
from linproof.burnin.log import Log, grouped
from linproof.burnin.records import UnitName
from linproof.burnin.report.report import Report
from linproof.burnin.runs import Runs, is_shared
from linproof.cluster.narrowing import HALVING_FINDINGS
from linproof.core.errors import LinproofError, UsageError, bad_usage
from linproof.core.files import read_text, write_atomically
from linproof.core.finding import Finding
from linproof.core.text import encode
from linproof.health.rules.heat import default_warning_degrees
from linproof.health.site_policy import site_policy
from linproof.policy.learned_file import policy_text, tightened, with_learned
from linproof.policy.site import Floor, Learned, LearnedRate, Policy
from linproof.policy.site_file import LIMIT_BYTES
from linproof.workloads.linpack import Linpack

# A limit is this many standard deviations of a single run below the median, but within these shares of it.
_WARN, _FAIL = (4, 0.05, 0.4), (6, 0.1, 0.6)
_SPARE_DEGREES = 5
# In a shorter burn a board has not reached its full heat.
_WARM_SECONDS = 600
# These findings exclude a unit, even as warnings. A few slow runs do not, since its level leaves them out.
_LOW = ("fleet-slow", "fabric-slow", "host-bandwidth-low", *SLOW_GPU_FINDINGS, *SLOW_LINK_FINDINGS, *HALVING_FINDINGS)
_DOUBTS = {*SPEED_FINDINGS, *_LOW} - {"unsteady", "gpu-shared"}

_Series = list[tuple[Log, Runs]]


def _has_a_floor(load: Load) -> bool:
    return load.workload is Linpack or (load.workload.peer_shares is not None and load is not Load.HALVING)


def _passing_runs(report: Report) -> Iterator[tuple[Log, Runs]]:
    for burn in report.burns:
        log, findings = burn.log, burn.findings
        doubts = [each for each in findings if each.finding.id in _DOUBTS]
        barred = {(host, each.gpu) for each in doubts for host in each.hosts}
        for name, summary in burn.units.items():
            if summary.state not in ("passed", "warning") or report.units.get(name, summary).state == "failed":
                barred.add(name)
        barred_hosts, is_fabric_slow = {host for host, _ in barred}, any(not each.hosts for each in doubts)
        for runs in log.runs.series(filter(_has_a_floor, Load)):
            own: set[UnitName] = {(runs.hosts[0], key) for key in (runs.gpu, runs.peer, None)}
            has_passed = barred.isdisjoint(own) if runs.gpu else barred_hosts.isdisjoint(runs.hosts)
            is_sized = runs.figure.n or runs.load.is_benchmark
            if has_passed and is_sized and not (is_fabric_slow and runs.hosts[1:]):
                good = runs.good()
                yield log, good[~good.each(is_shared)]


def _degrees(series: _Series) -> float | None:
    """Return the temperature at which to warn, or None if it would not be tighter than the default."""
    warm = ((log, runs) for log, runs in series if log.spent >= _WARM_SECONDS)
    highest = ((float(np.nan_to_num(runs.column("temperature")).max()), log, runs) for log, runs in warm)
    most, log, hottest = max(highest, key=lambda each: each[0], default=(0, *series[0]))
    if not most:
        return None
    degrees = most + _SPARE_DEGREES
    default = default_warning_degrees(readings_of(log, (hottest.hosts[0], hottest.gpu)))
    return degrees if default and degrees < default else None


def _rounded(rate: float) -> float:
    return float(f"{rate:.4g}")


def _count(series: _Series) -> int:
    return sum(len(runs) for _, runs in series)


def _limits(series: _Series) -> Learned | LearnedRate:
    units = grouped((runs for _, runs in series), where_of).values()
    levels, count = [level(np.concatenate([runs.rates for runs in own])) for own in units], _count(series)
    middle, sigma = median(levels), math.hypot(spread(levels), run_scatter([runs for _, runs in series]))
    warn, fail = (middle * (1 - min(max(sigmas * sigma, least), most)) for sigmas, least, most in (_WARN, _FAIL))
    log, run = series[-1][0], series[-1][1][-1]
    floor, percent = Floor(_rounded(warn), _rounded(fail)), round(100 * sigma, 2)
    if run.load.is_benchmark:
        test, variant = run.figure
        return LearnedRate(test, run.hardware, floor, variant, _rounded(middle), percent, len(units), count)
    checkup = log.first.get(run.hosts[0]) if run.gpu else None
    return Learned(
        run.hardware,
        run.n or 0,
        floor,
        warn_temperature=_degrees(series),
        median_gflops=_rounded(middle),
        spread_percent=percent,
        units=len(units),
        runs=count,
        power_limit_watts=readings_of(log, (run.hosts[0], run.gpu)).power_limit_watts,
        driver=checkup.machine.driver_version if checkup else None,
    )


def learn(report: Report) -> list[Learned | LearnedRate]:
    """Return the limits for each figure, hardware and N. Of several configurations, the slowest gives the floor."""
    groups: dict[object, _Series] = {}
    for log, runs in (each for each in _passing_runs(report) if each[1]):
        settings = configuration_of(log, (runs.hosts[0], runs.gpu)) if runs.load.scope is not Scope.HOST else ""
        groups.setdefault((runs[0].figure, runs.figure.hardware, runs.figure.n, settings), []).append((log, runs))
    found = [_limits(series) for series in groups.values() if _count(series) >= LEAST_RUNS]
    found.sort(key=lambda each: -((each.median_gflops if isinstance(each, Learned) else each.median) or 0))
    return list({each.key: each for each in found}.values())


def policy_to_learn_into(path: str) -> tuple[str, Policy] | None:
    """Return the file's text and its policy, or None if there is no file yet. Refuse any other kind of file."""
    # A name such as `absent/../job.sh` does not exist, but writing to it would replace job.sh.
    if not (os.path.lexists(path) or os.path.lexists(os.path.realpath(path))):
        return None
    fix = "Name a policy, or a new file."
    if not os.path.isfile(path):
        raise bad_usage("--learn", f"{path} is not a plain file.", fix)
    try:
        text, policy = read_text(path, LIMIT_BYTES, "a policy"), site_policy(path)
    except UsageError as error:
        refusal = bad_usage("--learn", f"{path} cannot be read as a policy, so it is left as it is.", fix)
        raise UsageError(*error.findings, *refusal.findings) from None
    # To TOML, a job script that has only its #SBATCH lines so far is all comments.
    if text.startswith("#!"):
        raise bad_usage("--learn", f"{path} is a script, so it is left as it is.", fix)
    return text, policy


def learn_into(path: str, report: Report) -> list[tuple[Learned | LearnedRate, bool]]:
    """Write the learned limits. Return each limit as it now is, and whether it has changed.

    A new file starts from the settings that the last campaign ran under.
    """
    last = report.burns[-1].log.campaign.policy
    text, policy = policy_to_learn_into(path) or (policy_text(last), last)
    known = {each.key: each for each in policy.learned_limits}
    limits = [tightened(known.get(each.key), each) for each in learn(report)]
    if not limits:
        evidence = "No load has three runs on units that passed, so it is left as it was."
        raise LinproofError(Finding("nothing-learned", "fail", path, evidence, "Learn from a longer burn."))
    changed = [each for each in limits if each not in policy.learned_limits]
    if changed or not os.path.lexists(path):
        write_atomically(Path(path), encode(with_learned(text, changed)))
    return [(each, each in changed) for each in limits]
