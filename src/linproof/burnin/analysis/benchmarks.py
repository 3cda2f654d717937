"""The figures of the workloads that a burn shares with `bench`. Each is its runs' median, or else a bad run."""

from collections.abc import Iterator

from msgspec.structs import replace

from linproof.burnin.analysis.answers import BOARD_FIX
from linproof.burnin.analysis.digests import Digests
from linproof.burnin.analysis.outcomes import Asked, Found, Judged, Key, Suspect, command_for, resume_command
from linproof.burnin.analysis.outliers import median_of
from linproof.burnin.loads import Load
from linproof.burnin.log import Log, grouped
from linproof.burnin.records import CLUSTER, UnitName
from linproof.burnin.runs import Runs, is_rerun
from linproof.cluster.narrowing import COLLECTIVE_SPEED, KEEPS_UP
from linproof.cluster.records import AttributedFinding
from linproof.core.text import count_of
from linproof.core.units import format_seconds, format_value
from linproof.health.rules.measured import figures_with_floors, unmeasured
from linproof.policy.requirement import WORST_FIRST, Outcome
from linproof.workloads.base import Step, figure_of
from linproof.workloads.collectives import COLLECTIVES
from linproof.workloads.measurement import Measurement
from linproof.workloads.registry import WORKLOADS
from linproof.workloads.verdicts.figures import PeerSeverity, judge_figures
from linproof.workloads.verdicts.records import Fault, Node, Verdict

_NO_RUN = "No run of it is on record."
_IDS = {"wrong": "silent-corruption", "error": "run-failed"}
# The speed of these is compared run by run, in `speed`.
_COMPARED_BY_RUNS = {load.workload.name for load in Load if load.if_slow}
_Rank = tuple[int, bool, bool, float]


def _figure(log: Log, runs: Runs, digests: Digests) -> Measurement:
    bad = digests.wrong_runs(runs)
    first = bad[0] if bad else runs.first_failed() or runs[0]
    gpus = tuple(filter(None, (first.gpu, first.peer)))
    if first.load.workload.is_collective:
        gpus = tuple(gpu.key for gpu in log.gpus_of(first.hosts[0]))
    made = first.as_measurement(gpus)
    if first.error and not bad:
        return replace(made, error=f"{first.error} That was at {format_seconds(first.at)}.")
    if bad:
        times = f", and in {count_of(len(bad) - 1, 'later run')}" if bad[1:] else ""
        return replace(made, wrong=f"{digests.what_it_gave(first)}, at {format_seconds(first.at)}{times}")
    # Runs beside another process count only if there are no others.
    if timed := runs.good().unshared():
        return replace(made, value=median_of(timed.rates))
    return replace(made, skipped=_NO_RUN, absent=first.absent)


def _due(log: Log, joint: set[tuple[str, ...]]) -> Iterator[Measurement]:
    """Yield a blank for each figure that the burn's workloads should have given, on each node and `joint` group."""
    for host in log.first:
        gpus = log.gpus_of(host)
        for load in (load for load in Load if load.is_benchmark and load.weight and not load.spans_nodes):
            if workload := log.campaign.workload_of(load, host):
                on_cpus = [Step(workload, ())] if load.on_node(False) is not load else []
                for step in workload.steps(gpus) if gpus else on_cpus:
                    yield from step.blanks(hosts=(host,))
    for hosts in joint:
        if workload := log.campaign.workload_of(Load.COLLECTIVES, hosts[0]):
            yield from Step(workload, ()).blanks(hosts=hosts)


def _with_gaps(log: Log, figures: list[Measurement]) -> list[Measurement]:
    """Add a skipped measurement for each figure that is due, or that has a floor in the policy, and has no run."""
    campaign, known = log.campaign, {(each.hosts, figure_of(each)) for each in figures}
    due = _due(log, {each.hosts for each in figures if each.hosts[1:]})
    figures = [
        *figures,
        *(replace(each, skipped=_NO_RUN) for each in due if (each.hosts, figure_of(each)) not in known),
    ]
    by_host = grouped(figures, lambda each: each.hosts)
    for host, checkup in log.first.items() if campaign.policy.has_active_floor else ():
        asked = figures_with_floors(host, campaign.policy, log.gpus_of(host) or checkup.machine.gpus)
        own = (each for each in asked if each.test in campaign.tests)
        figures += unmeasured(own, by_host.get((host,), []), "The burn could not run it on this hardware.")
    return figures


def _cluster_floors(log: Log) -> Iterator[Judged]:
    """Yield the policy's floors for collectives on all nodes as not shown. The outcomes of runs replace these."""
    for name, workload in COLLECTIVES.items():
        blank = Measurement(name, hosts=("", ""))
        if floor := workload.stated_floor(blank, (), log.campaign.policy):
            asked = Asked(log, workload.requirement(blank), floor.words(lambda rate: format_value(rate, "GB/s")), True)
            yield asked.not_shown(CLUSTER, _NO_RUN, f"With two or more like nodes: {command_for(log, name)}")


def _halving(log: Log) -> Iterator[Judged]:
    """Judge whether each node of a large enough group has been compared. A culprit's incident then fails it."""
    asked = Asked(log, COLLECTIVE_SPEED, KEEPS_UP)
    compared = {host for runs in log.runs.series([Load.HALVING]) if runs.good() for host in runs.hosts}
    groups = {runs.hosts for runs in log.runs.series([Load.COLLECTIVES]) if runs.hosts[2:]}
    for host in sorted(compared.union(*(hosts for hosts in groups if not log.share_a_machine(hosts)))):
        if host in compared:
            yield asked.judged((host, None), "met", "none", "From collectives on ever smaller groups of nodes.")
        else:
            yield asked.not_shown((host, None), "The nodes were not halved to the end.")


def _attributed(fault: Fault, made: Measurement, requirement: str) -> AttributedFinding:
    finding = replace(fault.finding, id=_IDS.get(fault.kind, fault.finding.id))
    if fault.kind == "wrong" and fault.gpu:
        finding = replace(
            finding, fix=f"{BOARD_FIX} {WORKLOADS[made.test].replay(made)}".removesuffix(" Repeat it once.")
        )
    return AttributedFinding(finding, fault.hosts, fault.gpu, requirement)


def _rank(verdict: Verdict, outcome: Outcome) -> _Rank:
    """Return a key that sorts by status, and then puts the figures with a floor first, the lowest before the others."""
    has_floor = any(each.floor.fail and each.basis != "peers" for each in verdict.limits)
    return WORST_FIRST.index(outcome.status), not outcome.by_policy, not has_floor, outcome.value or 0


def _peer_severity(made: Measurement) -> PeerSeverity:
    return None if made.test in _COMPARED_BY_RUNS else "fail"


def judge_benchmarks(log: Log, fleet_nodes: int) -> Iterator[Found]:
    """Judge each figure. `fleet_nodes` counts the nodes of all burns of the report."""
    yield from _cluster_floors(log)
    yield from _halving(log)
    loads = (load for load in Load if load.is_benchmark and load is not Load.HALVING)
    series = [runs for runs in log.runs.series(loads) if runs.hosts[0] in log.first]
    digests = Digests(log.runs, series)
    figures = _with_gaps(log, [_figure(log, runs, digests) for runs in series])

    loaded = grouped(log.gpus, lambda unit: unit[0])
    nodes = {
        host: Node.of(host, checkup.machine, map(log.gpus.__getitem__, loaded.get(host, ())))
        for host, checkup in log.first.items()
    }
    policy = log.campaign.policy
    policy = replace(policy, cluster=replace(policy.cluster, nodes=policy.cluster.nodes or fleet_nodes))
    verdicts = judge_figures(figures, nodes, policy, resume_command(log), _peer_severity)

    worst, first_of = dict[Key, _Rank](), dict[tuple[Fault, str], Measurement]()
    outcomes: dict[Key, Judged] = {}
    for number, verdict in enumerate(verdicts):
        made, outcome = verdict.made, verdict.outcome
        if outcome is None:
            continue
        unit: UnitName = CLUSTER if made.hosts[1:] else (made.hosts[0], verdict.gpu)
        # A unit has several figures of one requirement, such as one for each peer. The worst is its outcome.
        key, rank = (outcome.name, unit), _rank(verdict, outcome)
        if key not in worst or rank < worst[key]:
            judged = Judged(unit, replace(outcome, subject=log.describe(unit)), limits=verdict.limits)
            worst[key], outcomes[key] = rank, judged
        if verdict.fault:
            first_of.setdefault((verdict.fault, outcome.name), made)
            if verdict.fault.kind == "low" and not series[number].each(is_rerun).any():
                yield Suspect(series[number].load, made.hosts[0])
    yield from outcomes.values()
    firsts = {fault: made for (fault, _), made in reversed(first_of.items())}
    yield from (_attributed(fault, firsts[fault], name) for fault, name in first_of)
