"""All the rules over one campaign: the outcome of each requirement, and each fault named once."""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal, TypeAlias

from msgspec.structs import replace

from linproof.burnin.analysis import answers, coverage, floors, health, interruptions, network, nodes, telemetry
from linproof.burnin.analysis.outcomes import (
    LOAD_OF,
    Found,
    Judged,
    Key,
    Suspect,
    breaking,
    only,
    resume_command,
)
from linproof.burnin.analysis.peers import Peers, common_kinds, configuration_of, peer_groups
from linproof.burnin.analysis.speed import NOT_RERUN, slow_units
from linproof.burnin.analysis.steadiness import slowing_as_it_warms, unsteadiness
from linproof.burnin.loads import Load, Scope
from linproof.burnin.log import Log, blame_hosts
from linproof.burnin.records import CLUSTER, Ending, UnitName
from linproof.cluster.records import AttributedFinding
from linproof.policy.requirement import WORST_FIRST, Outcome, Status
from linproof.workloads.linpack import Linpack

State: TypeAlias = Literal["failed", "not tested", "warning", "passed"]
# A unit gets one of these at most.
_SLOW = ("slow-unit", "slow-by-setting", "cooling", "unsteady")
OF_SPEED = (*_SLOW, "gpu-shared", "gpu-throttled")
_MOST_STORED_FAILURES = 100


def _failed_hosts(found: Iterable[Found], kinds: Collection[str] | None = None) -> set[str]:
    failures = (each for each in only(AttributedFinding, found) if each.finding.severity == "fail")
    return {host for each in failures if kinds is None or each.finding.id in kinds for host in each.hosts}


def _of_group(log: Log, peers: Peers) -> Iterator[Found]:
    """Slowing as it warms explains a low rate, and either explains an unsteady one."""
    warming = [each for unit in peers.units if peers.is_timed for each in slowing_as_it_warms(log, peers, unit)]
    found = list(breaking(peers.load.speed, (*warming, *slow_units(log, peers))))
    found += floors.of_units(log, peers) if peers.load.workload is Linpack else ()
    found += breaking(peers.load.speed, (each for unit in peers.units for each in unsteadiness(log, peers, unit)))
    slow: dict[object, AttributedFinding] = {}
    for each in found:
        if not isinstance(each, AttributedFinding) or each.finding.id not in _SLOW:
            yield each
        elif slow.setdefault((each.hosts, each.gpu), each).finding.severity != "fail" == each.finding.severity:
            slow[each.hosts, each.gpu] = each
    yield from slow.values()


def _is_explained(found: Found, hosts: set[str]) -> bool:
    """A floor of the policy is missed all the same."""
    if isinstance(found, Judged):
        return found.unit[0] in hosts and not found.outcome.by_policy
    return found.host in hosts if isinstance(found, Suspect) else bool(found.hosts) and hosts.issuperset(found.hosts)


def _of_rates(log: Log, groups: list[Peers], fleet_nodes: int) -> list[Found]:
    """Slow GPUs explain their slow node, and slow nodes their slow pairs."""
    found: list[Found] = [*floors.unmeasured_floors(log)]
    found += (each for peers in groups if peers.load.scope is Scope.GPU for each in _of_group(log, peers))
    explained = _failed_hosts(found, (*OF_SPEED, "fleet-slow"))
    of_nodes = (each for peers in groups if peers.load is Load.NODE for each in _of_group(log, peers))
    found += (each for each in of_nodes if not _is_explained(each, explained))
    explained |= _failed_hosts(found, _SLOW)
    found += (each for each in floors.node_scaling(log, groups) if not _is_explained(each, explained))
    found += (
        each
        for peers in groups
        if peers.load.scope is not Scope.GPU and peers.load is not Load.NODE
        for each in _of_group(log, peers)
    )

    # A GPU node's CPUs take no part in its pairs, but a node that is slow in any way is no witness.
    slow_alone = _failed_hosts((*found, *health.stored_blames(log)), OF_SPEED)
    is_fleet_slow = bool(_failed_hosts(found, ("fleet-slow", "node-scales-poorly")))
    found += network.bad_links(log, slow_alone, is_fleet_slow)
    return [*found, *floors.of_cluster(log, fleet_nodes, slow_alone | _failed_hosts(found))]


def _of_all_rates(log: Log, groups: list[Peers], fleet_nodes: int) -> list[Found]:
    """A resume is no retest. So each earlier sitting is also judged alone, where no later run averages it away."""
    found = _of_rates(log, groups, fleet_nodes)

    def broken(blame: AttributedFinding) -> set[tuple[str, str, str | None]]:
        hosts = (blame.hosts or ("",)) if blame.finding.severity == "fail" else ()
        return {(blame.requirement, host, blame.gpu) for host in hosts}

    known = {key for each in only(AttributedFinding, found) for key in broken(each)}
    for attempt, following in pairwise(log.attempts):
        part = copy.copy(log)
        part.works = log.works[attempt.first_work : following.first_work]
        earlier = _of_rates(part, peer_groups(part), fleet_nodes)
        if new := [each for each in only(AttributedFinding, earlier) if broken(each) - known]:
            found += (*new, *(each for each in only(Judged, earlier) if each.outcome.status == "failed"))
            known.update(*map(broken, new))
    return found


def _mixed_configurations(log: Log) -> Iterator[AttributedFinding]:
    models: dict[str | None, list[str]] = {}
    for unit, gpu in log.gpus.items():
        models.setdefault(gpu.name, []).append(configuration_of(log, unit))
    for kinds in map(common_kinds, models.values()):
        if len(kinds) > 1:
            evidence = f"Like GPUs have different settings: {'; '.join(kinds)}."
            yield blame_hosts((), "mixed-configurations", "warn", evidence, "Set one in the policy: linproof config")


def _units_with(blames: Iterable[AttributedFinding], severity: str) -> set[UnitName]:
    return {(host, each.gpu) for each in blames if each.finding.severity == severity for host in each.hosts}


def _findings(log: Log, groups: list[Peers], fleet: Sequence[Log]) -> list[Found]:
    found = _of_all_rates(log, groups, len({host for each in fleet for host in each.campaign.hosts}))
    of_health = [
        *health.health(log),
        *nodes.lacking_hardware(log),
        *nodes.moved_counters(log),
        *telemetry.traced_faults(log),
    ]
    # Of equal findings the last is kept, and those made on the node say most.
    found += (
        *only(Judged, of_health),
        *health.once_each((*only(AttributedFinding, of_health), *health.stored_blames(log))),
    )
    found += (*answers.wrong_answers(log), *interruptions.staying_up(log), *telemetry.watching(log))
    found += answers.failed_runs(log, _failed_hosts(found))
    found += coverage.loads(log, _units_with(only(AttributedFinding, found), "fail"))
    if log.campaign.command:
        found += interruptions.hung_commands(log, _failed_hosts(found))
    if log.damaged:
        known = {
            (each.finding.id, each.hosts, each.gpu)
            for each in only(AttributedFinding, found)
            if each.finding.severity == "fail"
        }
        stored = (blame for each in log.attempts if each.ending for blame in each.ending.failures)
        found += health.once_each(each for each in stored if (each.finding.id, each.hosts, each.gpu) not in known)
    failed = _units_with(only(AttributedFinding, found), "fail")
    models = (gpu for each in fleet for checkup in each.checkups for gpu in checkup.machine.gpus)
    found += (*coverage.time_under_load(log, failed), *coverage.records(log), *health.model_tables(log, models))
    return [*found, *_mixed_configurations(log)]


def _outcomes(log: Log, found: list[Found]) -> dict[Key, Judged]:
    """One for each requirement and unit: its first failure, or else the last word on it."""
    outcomes: dict[Key, Judged] = {}
    for each in only(Judged, found):
        if each.key not in outcomes or outcomes[each.key].outcome.status != "failed":
            outcomes[each.key] = each
    # What is yet to be run again has not shown its speed, whatever its mean is.
    doubted = (each for each in only(AttributedFinding, found) if each.finding.evidence.endswith(NOT_RERUN))
    for key in ((each.requirement, (each.hosts[0], each.gpu)) for each in doubted):
        if key in outcomes and (outcome := outcomes[key].outcome).status == "met":
            changes = {"evidence": "It is a suspect, and has not been run again.", "command": resume_command(log)}
            outcomes[key] = outcomes[key]._replace(outcome=replace(outcome, status="not-shown", **changes))
    return outcomes


def _fail(log: Log, outcomes: dict[Key, Judged], blames: list[AttributedFinding]) -> dict[AttributedFinding, list[Key]]:
    """Mark what each failure breaks as failed, and return that. So no failure is missing from the table."""
    already: dict[str, list[Key]] = {}
    for key, each in outcomes.items():
        if each.outcome.status == "failed":
            already.setdefault(key[0], []).append(key)
    broken: dict[AttributedFinding, list[Key]] = {}
    for blame in (each for each in blames if each.finding.severity == "fail"):
        name, finding, hosts = blame.requirement or health.HEALTH, blame.finding, set(blame.hosts)
        keys = [] if blame.gpu else [key for key in already.get(name, ()) if not hosts or key[1][0] in hosts]
        broken[blame] = keys or [(name, (host, blame.gpu)) for host in blame.hosts] or [(name, CLUSTER)]
        for key in broken[blame]:
            if key not in outcomes:
                like = next((each.outcome for each in outcomes.values() if each.outcome.name == name), None)
                subject = finding.subject if blame.gpu else log.describe(key[1])
                required, by_policy = (like.required, like.by_policy) if like else ("no fault", False)
                outcomes[key] = Judged(key[1], Outcome(name, subject, "not-shown", required, by_policy=by_policy))
            if (outcome := outcomes[key].outcome).status != "failed":
                measured = finding.id if outcome.value is None else f"{outcome.measured} ({finding.id})"
                failed = replace(outcome, status="failed", measured=measured, evidence=finding.evidence, command="")
                outcomes[key] = outcomes[key]._replace(outcome=failed)
    return broken


def states_of(
    log: Log, units: Iterable[UnitName], outcomes: Iterable[Judged], warned: Collection[UnitName]
) -> dict[UnitName, State]:
    """A GPU does not pass in a node that has not: its part may be untested, or the cause."""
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


@dataclass
class Assessment:
    log: Log
    groups: list[Peers]
    blames: list[AttributedFinding]
    outcomes: dict[Key, Judged]
    # The outcomes that each failure has broken.
    broken: dict[AttributedFinding, list[Key]]

    @cached_property
    def states(self) -> dict[UnitName, State]:
        return states_of(
            self.log, coverage.units_of(self.log), self.outcomes.values(), _units_with(self.blames, "warn")
        )


def assess(log: Log, fleet: Sequence[Log] = ()) -> Assessment:
    """`fleet` holds all campaigns that are judged together, of which this one may cover only a part."""
    groups = peer_groups(log)
    found = _findings(log, groups, fleet or [log])
    outcomes, blames = _outcomes(log, found), only(AttributedFinding, found)
    return Assessment(log, groups, blames, outcomes, _fail(log, outcomes, blames))


def suspects_of(log: Log) -> set[Suspect]:
    return set(only(Suspect, _of_rates(log, peer_groups(log), len(log.campaign.hosts))))


def loads_left(log: Log) -> set[Load]:
    """The loads that a resume must run again, since a requirement on them is not shown."""
    gaps = {name for (name, _), each in assess(log).outcomes.items() if each.outcome.status == "not-shown"}
    left = {LOAD_OF[name] for name in gaps if name in LOAD_OF}
    if gaps & {Load.NODE.floor, Load.ALL.floor}:
        # A node's or a small cluster's rate may be that of any of these.
        left.update((Load.GPU, Load.NODE, Load.CPU, Load.PAIR))
    # Links are measured in the pairs' phase, and a node without GPUs has its CPUs loaded in the GPUs'.
    if Load.LINK in left:
        left.add(Load.PAIR)
    if Load.CPU in left:
        left.add(Load.GPU)
    return left


def ending_of(log: Log, cut_by: str | None = None) -> Ending:
    """The last entry of a sitting. It repeats the failures, so that the loss of one entry cannot take one away."""
    return Ending(cut_by, tuple(assess(log).broken)[:_MOST_STORED_FAILURES])
