"""Applying all the rules to one campaign, to get the outcome of each requirement and one finding for each fault."""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal, TypeAlias

from msgspec.structs import replace

from linproof.burnin.analysis import (
    answers,
    benchmarks,
    commands,
    coverage,
    drift,
    floors,
    health,
    interruptions,
    network,
    telemetry,
)
from linproof.burnin.analysis.folding import folded
from linproof.burnin.analysis.outcomes import LOAD_OF, Found, Judged, Key, Suspect, breaking, only, resume_command
from linproof.burnin.analysis.peers import Peers, peer_groups
from linproof.burnin.analysis.speed import NOT_RERUN, slow_units, slowing_as_it_warms, unsteadiness
from linproof.burnin.loads import Load, Scope
from linproof.burnin.log import Log, grouped
from linproof.burnin.records import CLUSTER, Ending, UnitName
from linproof.cluster.records import AttributedFinding
from linproof.core.finding import Severity
from linproof.core.garbage import without_full_collections
from linproof.policy.requirement import WORST_FIRST, Outcome, Status
from linproof.workloads.linpack import Linpack

State: TypeAlias = Literal["failed", "not tested", "warning", "passed"]
# A unit gets at most one of these findings.
_SLOW = ("slow-unit", "slow-by-setting", "cooling", "unsteady")
SPEED_FINDINGS = (*_SLOW, "gpu-shared", "gpu-throttled")
_MOST_STORED_FAILURES = 100


def _failures(found: Iterable[Found]) -> list[AttributedFinding]:
    return [each for each in only(AttributedFinding, found) if each.finding.severity == "fail"]


def _failed_hosts(found: Iterable[Found], kinds: Collection[str] | None = None) -> set[str]:
    return {host for each in _failures(found) if kinds is None or each.finding.id in kinds for host in each.hosts}


def _judge_peers(log: Log, peers: Peers) -> Iterator[Found]:
    """Judge one group of peers. A unit gets one finding for being slow: heat first, then its rate, then its dips."""
    warming = [each for unit in peers.units if peers.is_timed for each in slowing_as_it_warms(log, peers, unit)]
    found = list(breaking(peers.speed, (*warming, *slow_units(log, peers))))
    found += floors.unit_floors(log, peers) if peers.load.workload is Linpack else ()
    found += breaking(peers.speed, (each for unit in peers.units for each in unsteadiness(log, peers, unit)))
    slow: dict[object, AttributedFinding] = {}
    for each in found:
        if not isinstance(each, AttributedFinding) or each.finding.id not in _SLOW:
            yield each
            continue
        kept = slow.setdefault((each.hosts, each.gpu), each)
        if each.finding.severity == "fail" and kept.finding.severity != "fail":
            slow[each.hosts, each.gpu] = each
    yield from slow.values()


def _is_explained(found: Found, hosts: set[str]) -> bool:
    """Return whether the faults of these hosts explain a result. They never excuse a floor of the policy."""
    if isinstance(found, Judged):
        return found.unit[0] in hosts and not found.outcome.by_policy
    return found.host in hosts if isinstance(found, Suspect) else bool(found.hosts) and hosts.issuperset(found.hosts)


def _judge_rates(log: Log, groups: list[Peers], fleet_nodes: int) -> list[Found]:
    """Judge all rates. Slow GPUs explain their slow node, and slow nodes explain their slow pairs."""
    found: list[Found] = [*floors.unmeasured_floors(log)]

    def judged_at(scope: Scope) -> Iterator[Found]:
        return (each for peers in groups if peers.load.scope is scope for each in _judge_peers(log, peers))

    found += judged_at(Scope.GPU)
    explained = _failed_hosts(found, (*SPEED_FINDINGS, "fleet-slow"))
    found += (each for each in judged_at(Scope.NODE) if not _is_explained(each, explained))
    explained |= _failed_hosts(found, _SLOW)
    found += (each for each in floors.node_scaling(log, groups) if not _is_explained(each, explained))
    found += (*judged_at(Scope.HOST), *benchmarks.judge_benchmarks(log, fleet_nodes))
    # A GPU node's CPUs take no part in its pairs. Still, a node that is slow in any way says nothing about its links.
    slow_alone = _failed_hosts((*found, *health.stored_findings(log)), SPEED_FINDINGS)
    is_fleet_slow = bool(_failed_hosts(found, ("fleet-slow", "node-scales-poorly")))
    found += network.bad_links(log, slow_alone, is_fleet_slow)
    return [*found, *floors.cluster_floors(log, fleet_nodes, slow_alone | _failed_hosts(found))]


def _judge_all_rates(log: Log, groups: list[Peers], fleet_nodes: int) -> list[Found]:
    """Judge the rates of the whole burn and of each earlier attempt, so that a resume cannot hide a failure."""
    found = _judge_rates(log, groups, fleet_nodes)

    def broken(failure: AttributedFinding) -> set[tuple[str, str, str | None]]:
        return {(failure.requirement, host, failure.gpu) for host in failure.hosts or ("",)}

    known = {key for each in _failures(found) for key in broken(each)}
    for number in range(len(log.attempts) - 1):
        part = copy.copy(log)
        part.runs = log.runs.of_attempt(number)
        earlier = _judge_rates(part, peer_groups(part), fleet_nodes)
        if new := [each for each in _failures(earlier) if broken(each) - known]:
            found += (*new, *(each for each in only(Judged, earlier) if each.outcome.status == "failed"))
            known.update(*map(broken, new))
    return found


def _units_with(severity: Severity, found: Iterable[Found]) -> set[UnitName]:
    """Return the GPUs and nodes that have a finding of this severity."""
    findings = (each for each in only(AttributedFinding, found) if each.finding.severity == severity)
    return {(host, each.gpu) for each in findings for host in each.hosts}


def _findings(log: Log, groups: list[Peers], fleet: Sequence[Log]) -> list[Found]:
    found = _judge_all_rates(log, groups, len({host for each in fleet for host in each.campaign.hosts}))
    checks = [each for host in log.campaign.hosts for each in health.judge_host(log, host)]
    checks += (*health.lacking_hardware(log), *health.moved_counters(log), *telemetry.traced_faults(log))
    found += only(Judged, checks)
    # Of equal findings the last is kept, and those that were made on the node have the most detail.
    found += health.once_each((*only(AttributedFinding, checks), *health.stored_findings(log)))
    wrong = (each for each in _failures(found) if each.finding.id == "silent-corruption" and not each.hosts[1:])
    found += answers.wrong_answers(log, {each.hosts[0] for each in wrong})
    found += (*interruptions.staying_up(log), *telemetry.watching(log), *coverage.chosen_workloads(log))
    found += answers.failed_runs(log, _failed_hosts(found))
    found += coverage.loads(log, _units_with("fail", found))
    if log.campaign.command:
        found += commands.hung_commands(log, _failed_hosts(found))
    if log.damaged:
        known = {(each.finding.id, each.hosts, each.gpu) for each in _failures(found)}
        stored = (item for each in log.attempts if each.ending for item in each.ending.failures)
        found += health.once_each(each for each in stored if (each.finding.id, each.hosts, each.gpu) not in known)
    failed = _units_with("fail", found)
    models = (gpu for each in fleet for checkup in each.checkups for gpu in checkup.machine.gpus)
    found += (*coverage.time_under_load(log, failed), *coverage.records(log), *health.model_tables(log, models))
    return [*found, *drift.judge_configurations(log, fleet)]


def _outcomes(log: Log, found: list[Found]) -> dict[Key, Judged]:
    """Return one outcome for each requirement and unit: its first failure, or else its latest outcome."""
    outcomes: dict[Key, Judged] = {}
    for each in only(Judged, found):
        if each.key not in outcomes or outcomes[each.key].outcome.status != "failed":
            outcomes[each.key] = each
    # A suspect that has not been run again has not shown its speed, whatever its mean rate is.
    doubted = (each for each in only(AttributedFinding, found) if each.finding.evidence.endswith(NOT_RERUN))
    for key in ((each.requirement, (each.hosts[0], each.gpu)) for each in doubted):
        if key in outcomes and (outcome := outcomes[key].outcome).status == "met":
            changes = {"evidence": "It is a suspect, and has not been run again.", "command": resume_command(log)}
            outcomes[key] = outcomes[key]._replace(outcome=replace(outcome, status="not-shown", **changes))
    return outcomes


def _mark_failed(
    log: Log, outcomes: dict[Key, Judged], findings: list[AttributedFinding]
) -> dict[AttributedFinding, list[Key]]:
    """Mark the outcomes that each failure breaks as failed, adding any that are missing. Return their keys."""
    already = grouped((key for key, each in outcomes.items() if each.outcome.status == "failed"), lambda key: key[0])
    broken: dict[AttributedFinding, list[Key]] = {}
    for failure in _failures(findings):
        name, finding, hosts = failure.requirement or health.HEALTH, failure.finding, set(failure.hosts)
        keys = [] if failure.gpu else [key for key in already.get(name, ()) if not hosts or key[1][0] in hosts]
        broken[failure] = keys or [(name, (host, failure.gpu)) for host in failure.hosts] or [(name, CLUSTER)]
        for key in broken[failure]:
            if key not in outcomes:
                like = next((each.outcome for each in outcomes.values() if each.outcome.name == name), None)
                subject = finding.subject if failure.gpu else log.describe(key[1])
                required, by_policy = (like.required, like.by_policy) if like else ("no fault", False)
                outcomes[key] = Judged(key[1], Outcome(name, subject, "not-shown", required, by_policy=by_policy))
            if (outcome := outcomes[key].outcome).status != "failed":
                measured = finding.id if outcome.value is None else f"{outcome.measured} ({finding.id})"
                failed = replace(outcome, status="failed", measured=measured, evidence=finding.evidence, command="")
                outcomes[key] = outcomes[key]._replace(outcome=failed)
    return broken


def states_of(
    log: Log, units: Iterable[UnitName], outcomes: Iterable[Judged], findings: Iterable[AttributedFinding]
) -> dict[UnitName, State]:
    """Return each unit's state. A GPU passes only if its node does, since it may be untested or the cause."""
    warned = _units_with("warn", findings)
    having: dict[Status, set[UnitName]] = {status: set() for status in WORST_FIRST}
    for each in outcomes:
        having[each.outcome.status].add(each.unit)

    def state(unit: UnitName) -> State:
        if coverage.is_among(log, unit, having["failed"]):
            return "failed"
        if coverage.is_among(log, unit, having["not-shown"]) or unit not in having["met"]:
            return "not tested"
        return "warning" if unit in warned else "passed"

    return {unit: state(unit) for unit in units}


class Assessment:
    """A judged campaign. `fleet` holds all campaigns of the report, and this one may have only some of their nodes."""

    @without_full_collections()
    def __init__(self, log: Log, fleet: Sequence[Log] = ()) -> None:
        self.log, self.groups = log, peer_groups(log)
        found = _findings(log, self.groups, fleet or [log])
        self.outcomes, findings = _outcomes(log, found), only(AttributedFinding, found)
        # `broken` has the outcomes that each failure has broken.
        self.findings, self.broken = folded(log, findings, _mark_failed(log, self.outcomes, findings))


def suspects_of(log: Log) -> set[Suspect]:
    return set(only(Suspect, _judge_rates(log, peer_groups(log), len(log.campaign.hosts))))


def loads_left(log: Log) -> set[Load]:
    """Return the loads that a resume must run again, because one of their requirements is not shown."""
    gaps = {name for (name, _), each in Assessment(log).outcomes.items() if each.outcome.status == "not-shown"}
    left = {LOAD_OF[name] for name in gaps if name in LOAD_OF}
    if gaps & {Load.NODE.floor, Load.ALL.floor}:
        # A node's or a small cluster's rate may be that of any of these.
        left.update((Load.GPU, Load.NODE, Load.CPU, Load.PAIR))
    # Links are measured in the pairs' phase, and a node without GPUs has its CPUs loaded in the GPUs'.
    if Load.LINK in left:
        left.add(Load.PAIR)
    if Load.CPU in left:
        left.add(Load.GPU)
    if Load.CPU_MIXED in left:
        left.add(Load.GPU_MIXED)
    return left


def ending_of(log: Log, cut_by: str | None = None) -> Ending:
    """Return an attempt's last entry. It repeats the failures, so that the loss of one entry cannot hide one."""
    return Ending(cut_by, tuple(Assessment(log).broken)[:_MOST_STORED_FAILURES])
