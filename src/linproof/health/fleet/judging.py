"""Judging many nodes: each by its own answer, and all of them against each other."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from linproof.core.errors import Interrupted
from linproof.core.finding import Finding
from linproof.hardware.machine import Machine
from linproof.health.drift import judge_drift
from linproof.health.fleet.nodes import Node, Nodes
from linproof.health.fleet.records import CheckedNode, FleetCheckDocument, FleetInventoryDocument, InventoriedNode
from linproof.health.saved_gaps import lacks_only_unsaved_readings
from linproof.launch.hosts import fold_hosts
from linproof.policy.requirement import Outcome, Status, requirements_of, verdict_on
from linproof.policy.site import Policy
from linproof.workloads.base import Level

OUT_OF_SERVICE = "node-out-of-service"
_SEVERITIES = ("fail", "warn", "info")


class FleetHealth(NamedTuple):
    document: FleetCheckDocument
    # Whether saved files show no fault, and fall short of a pass only by readings that they do not hold.
    shows_no_failure: bool
    interruption: Interrupted | None


class FleetInventory(NamedTuple):
    document: FleetInventoryDocument
    interruption: Interrupted | None


def _worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(dict.fromkeys(findings), key=lambda each: _SEVERITIES.index(each.severity)))


def _machines(nodes: Iterable[Node]) -> dict[str, Machine]:
    return {node.host: node.answer.machine for node in nodes if node.answer and node.answer.machine}


def _own_findings(node: Node) -> Iterator[Finding]:
    yield from node.gaps
    yield from node.answer.findings if node.answer else ()
    if node.slurm:
        reason = f", with the reason: {node.slurm.reason}" if node.slurm.reason else "."
        fix = f"Once it is fit: scontrol update NodeName={node.slurm.name} State=RESUME"
        yield Finding(OUT_OF_SERVICE, "warn", node.host, f"In Slurm it is {node.slurm.state}{reason}", fix)


def _names_by_machine(machines: dict[str, Machine]) -> list[list[str]]:
    """Group the names that stand for one machine: they have the same boot ID, or a GPU in common."""
    groups: list[list[str]] = []
    by_mark: dict[str, list[str]] = {}
    for host, machine in machines.items():
        boot = machine.system.boot_id if machine.system else None
        marks = [mark for mark in (boot, *(gpu.uuid for gpu in machine.gpus)) if mark]
        if (group := next((by_mark[mark] for mark in marks if mark in by_mark), None)) is None:
            groups.append(group := [])
        group.append(host)
        by_mark |= dict.fromkeys(marks, group)
    return groups


def _confusions(nodes: Sequence[Node], groups: list[list[str]]) -> Iterator[Finding]:
    """Warn of several names for one machine, and of one host name in the files of several."""
    for hosts in (each for each in groups if each[1:]):
        evidence = f"These {len(hosts):,} have the same boot ID or the same GPU, so they are one machine."
        fix = "Check which node each name leads to, or on which node each file was saved."
        yield Finding("same-machine", "warn", fold_hosts(hosts, most_characters=200), evidence, fix)
    by_name: dict[str, list[Node]] = {}
    for node in nodes:
        if node.files and node.answer and node.answer.own_name:
            by_name.setdefault(node.answer.own_name, []).append(node)
    for name, same in by_name.items():
        if same[1:]:
            evidence = f"{len(same):,} sets of files have this host name, and each is judged by itself."
            yield Finding("same-host-name", "warn", name, evidence, "Leave out those that are out of date.")


def _answer_outcome(node: Node) -> Outcome:
    name, required = ("saved-files", "readable") if node.files else ("node-answers", "an answer")
    if gap := next(iter(node.gaps), None):
        return Outcome(name, node.host, "not-shown", required, evidence=gap.evidence, command=gap.fix)
    return Outcome(
        name, node.host, "met", required, required, "From the saved files." if node.files else "From each node."
    )


def _size_outcomes(policy: Policy, asked: int, machines: int) -> Iterator[Outcome]:
    """Judge the policy's count of nodes. A check of one host says nothing of the cluster, as a local one does not."""
    if (wanted := policy.cluster.nodes) and asked > 1:
        evidence, command = "From the machines that were checked.", ""
        if machines < wanted:
            evidence, command = "Not all nodes were checked.", "linproof check, with all the cluster's nodes"
        status: Status = "met" if machines >= wanted else "not-shown"
        yield Outcome(
            "cluster-nodes", "the cluster", status, f"{wanted:,}", f"{machines:,}", evidence, None, True, command
        )


def judge_fleet(asked: Nodes, policy: Policy, level: Level, mistakes: Sequence[Outcome] = ()) -> FleetHealth:
    """`mistakes` are the outcomes of a policy that could be used only in part."""
    machines = _machines(asked.nodes)
    groups, drift = _names_by_machine(machines), judge_drift(machines, policy)
    findings = {node.host: list(_own_findings(node)) for node in asked.nodes}
    outcomes = {node.host: list(node.answer.outcomes if node.answer else ()) for node in asked.nodes}
    for hosts, finding in drift.findings:
        for host in hosts:
            findings[host].append(finding)
    for host, outcome in drift.outcomes:
        outcomes[host].append(outcome)

    def checked(node: Node) -> CheckedNode:
        # An answer alone proves nothing, so it cannot make a node pass that has no other requirement.
        own = requirements_of([*outcomes[node.host], *([_answer_outcome(node)] if node.gaps else []), *mistakes])
        return CheckedNode(
            host=node.host,
            findings=_worst_first(findings[node.host]),
            slurm=node.slurm,
            files=node.files,
            machine=machines.get(node.host),
            verdict=verdict_on(own),
            requirements=tuple(own),
            measurements=node.answer.measurements if node.answer else (),
        )

    nodes = tuple(map(checked, asked.nodes))
    of_all = [*mistakes, *map(_answer_outcome, asked.nodes), *_size_outcomes(policy, len(nodes), len(groups))]
    every = [*of_all, *(each for own in outcomes.values() for each in own)]
    requirements = requirements_of(every)
    verdict = verdict_on(requirements)
    if verdict == "passed" and any(node.verdict != "passed" for node in nodes):
        verdict = "incomplete"
    own_findings = (each for node in nodes for each in node.findings)
    document = FleetCheckDocument(
        verdict=verdict,
        requirements=tuple(requirements),
        level=level,
        findings=_worst_first((*own_findings, *_confusions(asked.nodes, groups), *asked.notes)),
        nodes=nodes,
    )
    has_gpus = all(node.files and node.machine and node.machine.gpus for node in nodes if node.verdict != "passed")
    return FleetHealth(document, has_gpus and lacks_only_unsaved_readings(every), asked.interruption)


def list_fleet(asked: Nodes) -> FleetInventory:
    machines = _machines(asked.nodes)
    findings = {node.host: list(_own_findings(node)) for node in asked.nodes}
    for hosts, finding in judge_drift(machines, Policy()).findings:
        for host in hosts:
            findings[host].append(finding)
    nodes = tuple(
        InventoriedNode(
            host=node.host,
            findings=_worst_first(findings[node.host]),
            slurm=node.slurm,
            files=node.files,
            machine=machines.get(node.host),
            mpi=node.answer.mpi if node.answer else None,
        )
        for node in asked.nodes
    )
    own_findings = (each for node in nodes for each in node.findings)
    every = _worst_first((*own_findings, *_confusions(asked.nodes, _names_by_machine(machines)), *asked.notes))
    return FleetInventory(FleetInventoryDocument(findings=every, nodes=nodes), asked.interruption)
