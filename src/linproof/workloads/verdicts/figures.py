"""Judging each measurement: its data must be right, and its value must reach a floor and keep up with its peers."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import median_high
from typing import Literal, TypeAlias

from msgspec.structs import replace

from linproof.core.text import count_of, name_hosts
from linproof.core.units import format_value
from linproof.hardware.machine import share_a_machine
from linproof.policy.floors import Expectation
from linproof.policy.requirement import NOTHING, Outcome, Status
from linproof.policy.site import Floor, Policy
from linproof.workloads.measurement import Measurement
from linproof.workloads.registry import WORKLOADS
from linproof.workloads.verdicts.digests import odd_digests
from linproof.workloads.verdicts.faults import faults_of
from linproof.workloads.verdicts.records import Node, Trouble, Verdict

# The worst that may come of being slower than one's peers.
PeerSeverity: TypeAlias = Literal["fail", "warn"] | None
# Of two, either may be the odd one.
_LEAST_PEERS_TO_FAIL = 3


def title_of(made: Measurement) -> str:
    return f"The {made.test} test {made.detail}".rstrip()


def _with_odd_digests(measurements: Sequence[Measurement]) -> list[Measurement]:
    seeded = (made for made in measurements if made.seed is not None)
    odd = {id(made): wrong for made, wrong in odd_digests(seeded, lambda made: (made.hosts, made.gpus))}
    return [replace(made, wrong=odd[id(made)]) if id(made) in odd else made for made in measurements]


def _kind(made: Measurement) -> tuple[str, str, str]:
    return made.test, made.variant, made.hardware


def _peer_limits(
    measurements: Sequence[Measurement], nodes: Mapping[str, Node], severity: Callable[[Measurement], PeerSeverity]
) -> dict[tuple[str, str, str], Expectation]:
    """Return the limit for each kind of figure that several units have."""
    alike, limits = defaultdict(list), {}
    for made in measurements:
        if made.value and made.hardware and not (made.has_failed or WORKLOADS[made.test].shortfall(made)):
            alike[_kind(made)].append(made)
    for kind, peers in alike.items():
        shares, worst = WORKLOADS[kind[0]].shares_of_peers(peers[0]), severity(peers[0])
        overlap = not peers[0].gpus and share_a_machine(nodes[made.hosts[0]].machine for made in peers)
        if shares and worst and peers[1:] and not overlap:
            middle = median_high(made.value or 0 for made in peers)
            can_fail = worst == "fail" and len(peers) >= _LEAST_PEERS_TO_FAIL
            floor = Floor(middle * (shares.warn or 0), middle * shares.fail if shares.fail and can_fail else None)
            source = f"the median of {count_of(len(peers), 'peer')}, {format_value(middle, peers[0].unit)}"
            limits[kind] = Expectation(floor, source, basis="peers")
    return limits


def _trouble(made: Measurement, limits: Sequence[Expectation]) -> Trouble | None:
    if made.stuck:
        return Trouble("stuck", "fail", f"{title_of(made)} never returned.")
    if made.error:
        return Trouble("error", "fail", f"{title_of(made)} could not run: {made.error}")
    if made.wrong:
        return Trouble("wrong", "fail", f"{title_of(made)} gave wrong data: {made.wrong}.")
    missed = [(low, each) for each in limits if made.value is not None and (low := each.floor.missed_by(made.value))]
    if not missed:
        return None
    (severity, floor), limit = min(missed, key=lambda each: each[0][0] != "fail")
    value, least = (format_value(each, made.unit) for each in (made.value or 0, floor))
    return Trouble("low", severity, f"{title_of(made)} gave {value}, below the floor of {least}, from {limit.source}.")


class _Judge:
    def __init__(self, nodes: Mapping[str, Node], policy: Policy, command: str) -> None:
        self._nodes, self._policy, self._command = nodes, policy, command
        self._floors: dict[object, tuple[Expectation | None, bool]] = {}

    def _floor(self, made: Measurement) -> tuple[Expectation | None, bool]:
        """Return a measurement's floor, and whether the policy asks for one. Like hardware of a node has the same."""
        key = *_kind(made), made.hosts, made.n, made.hardware or made.gpus
        if key not in self._floors:
            workload, node = WORKLOADS[made.test], self._nodes[made.hosts[0]]
            gpus = list(map(node.gpu, made.gpus))
            floor = workload.expectation(made, gpus, node.machine, self._policy)
            self._floors[key] = floor, workload.stated_floor(made, gpus, self._policy) is not None
        return self._floors[key]

    def _gap(self, made: Measurement, floor: Expectation | None, is_stated: bool) -> str | None:
        """Return why a measurement does not show what the policy asks, if it does not."""
        nodes = self._policy.cluster.nodes or 0
        if not (floor and is_stated):
            return None
        if made.value is not None and floor.floor.missed_by(made.value):
            return WORKLOADS[made.test].shortfall(made)
        # On fewer nodes the bus bandwidth is higher.
        return f"It ran on {len(made.hosts):,} of the {nodes:,} nodes." if 1 < len(made.hosts) < nodes else None

    def verdict(self, made: Measurement, peers: Expectation | None) -> Verdict:
        """Judge one measurement, as yet without a fault, and without the subject of its outcome."""
        workload, (floor, is_stated) = WORKLOADS[made.test], self._floor(made)
        if made.absent and not floor:
            return Verdict(made, (), None, None, None)
        gap, is_small = made.skipped or self._gap(made, floor, is_stated), workload.shortfall(made)
        floor = None if is_small and not is_stated else floor
        # The site's own floor says what is enough, whatever the peers give.
        limits = tuple(filter(None, (floor, None if is_stated or is_small else peers)))
        trouble = _trouble(made, () if gap else limits)

        required = floor.floor.words(partial(format_value, unit=workload.unit)) if floor else "right data"
        required += ", and near its peers" if peers in limits else ""
        measured = NOTHING if made.value is None else format_value(made.value, made.unit)
        sources = " and ".join(each.source for each in limits)
        status: Status = "met"
        evidence = f"From the {made.test} test" + (f", against {sources}." if sources else ".")
        if trouble and trouble.severity == "fail":
            status, evidence = "failed", trouble.evidence
            measured = {"stuck": "no answer", "error": "an error", "wrong": "wrong data"}.get(trouble.kind, measured)
        elif gap or made.value is None:
            status, evidence = "not-shown", gap or "Nothing was measured."
        value, command = None if made.has_failed else made.value, self._command if status == "not-shown" else ""
        # A large fleet has the same words hundreds of thousands of times.
        name, required, evidence = map(sys.intern, (workload.requirement(made), required, evidence))
        outcome = Outcome(name, "", status, required, measured, evidence, value, is_stated, command)
        return Verdict(made, limits, outcome, trouble, None)


def judge_figures(
    measurements: Sequence[Measurement],
    nodes: Mapping[str, Node],
    policy: Policy,
    command: str,
    peer_severity: Callable[[Measurement], PeerSeverity] = lambda made: "fail",
) -> list[Verdict]:
    """Judge measurements, which name their hosts. `command` is the one that would make a skipped measurement."""
    measurements = _with_odd_digests(measurements)
    judge, peers = _Judge(nodes, policy, command), _peer_limits(measurements, nodes, peer_severity)
    verdicts = [judge.verdict(made, peers.get(_kind(made))) for made in measurements]
    for number, fault in faults_of(verdicts, nodes).items():
        verdicts[number] = verdicts[number]._replace(fault=fault)

    def with_subject(verdict: Verdict) -> Verdict:
        hosts = verdict.made.hosts
        subject = name_hosts(hosts) if hosts[1:] else nodes[hosts[0]].describe(verdict.gpu)
        return verdict._replace(outcome=verdict.outcome and replace(verdict.outcome, subject=subject))

    return list(map(with_subject, verdicts))
