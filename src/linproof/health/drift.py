"""Drift: the settings in which nodes differ from their peers, and whether the policy allows that."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from linproof.core.finding import Finding, Severity
from linproof.core.text import count_of, name_hosts
from linproof.hardware.configuration import COMPARED, contrast, excerpt
from linproof.hardware.machine import Machine
from linproof.health.drift_fixes import FIXES, TO_READ
from linproof.health.like_nodes import Member, Node, applies_to, is_a_kind, nodes_of, part_number, peer_groups, unread
from linproof.launch.hosts import fold_hosts
from linproof.policy.pins import pinned, satisfies
from linproof.policy.requirement import NOTHING, WORST_FIRST, Outcome, Status
from linproof.policy.site import Policy

# The name by which a policy's `skip` takes a node out of the comparison.
DRIFT = "drift"
REQUIRED = "the same on like nodes"
ALONE = "No like node was there to compare it with."
_EXEMPT = 'Name a like node too, as with --hosts. If it is one of a kind, write skip = ["drift"] in its [host] table'
_LONGEST_LIST = 80
# A fleet may well have several of these.
_MODELS = ("gpu-model", "server")


class Difference(msgspec.Struct, frozen=True):
    """A value of a setting that some nodes have, and most of their peers do not."""

    name: str
    label: str
    value: str
    hosts: tuple[str, ...]
    # The GPUs or NICs that have it, on any of these hosts. It is empty for a setting of the whole node.
    parts: tuple[str, ...]
    usual: str
    usual_hosts: tuple[str, ...]
    # Whether the usual value is more common than this one, or is the policy's. If not, nothing says which is right.
    has_majority: bool = True


class Drift(NamedTuple):
    # Each finding, with the hosts that it is about.
    findings: list[tuple[tuple[str, ...], Finding]]
    # Each host's outcome for each setting that the policy demands to be the same.
    outcomes: list[tuple[str, Outcome]]


class Split(NamedTuple):
    """The peers that have one odd value, and those that have the usual one."""

    odd: list[Member]
    usual: list[Member]
    has_majority: bool

    def difference(self) -> Difference:
        own, other = self.odd[0].setting, self.usual[0].setting
        value, usual = contrast(own.name, own.value, other.value), contrast(own.name, other.value, own.value)
        hosts = _hosts(self.odd), _hosts(self.usual)
        return Difference(own.name, own.label, value, hosts[0], _parts(self.odd), usual, hosts[1], self.has_majority)


def requirement_name(setting: str) -> str:
    return f"same-{setting}"


def _hosts(members: Iterable[Member]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(member.node.host for member in members))


def _parts(members: Iterable[Member]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(member.setting.part for member in members if member.setting.part))


def _by_value(peers: Sequence[Member]) -> Iterable[list[Member]]:
    """Split peers into those that agree. Amounts are grouped from the largest down, since they agree only roughly."""
    alike: dict[str, str] = {}
    if peers[0].setting.amount:
        amounts = sorted((each.setting for each in peers), key=lambda each: each.amount or 0, reverse=True)
        largest = amounts[0]
        for setting in amounts:
            largest = largest if setting.agrees_with(largest) else setting
            alike.setdefault(setting.value, largest.value)
    groups: dict[str, list[Member]] = {}
    for member in peers:
        groups.setdefault(alike.get(member.setting.value, member.setting.value), []).append(member)
    return groups.values()


def _splits(peers: Sequence[Member], is_wanted: Callable[[Member], bool] = lambda member: True) -> list[Split]:
    """Return a split for each odd value. The usual one is the policy's, or else that of the most nodes and parts."""
    weighed = [((is_wanted(each[0]), len(_hosts(each)), len(each)), each) for each in _by_value(peers)]
    # Of two sides of one size, the one with less memory or fewer parts is the likelier to be wrong.
    weighed.sort(key=lambda each: (each[0], each[1][0].setting.amount or 0, each[1][0].setting.value), reverse=True)
    (most, usual), *others = weighed
    return [Split(odd, usual, most > weight) for weight, odd in others]


def differences(machines: Mapping[str, Machine]) -> list[Difference]:
    """Return each value in which nodes differ from their peers. `machines` are by host name."""
    nodes = nodes_of(machines)
    return [each.difference() for name in COMPARED for peers in peer_groups(nodes, name) for each in _splits(peers)]


def differences_within(node: Node, name: str) -> list[Split]:
    """Return the values of a setting in which like GPUs or NICs of one node differ."""
    return [each for peers in peer_groups([node], name, is_demanded=True) for each in _splits(peers)]


def evidence_of(split: Split) -> str:
    found = split.difference()
    odd = set(found.hosts)
    others = [host for host in found.usual_hosts if host not in odd]
    if not others:
        where = "the others" if found.hosts[1:] else name_hosts(_parts(split.usual))
    else:
        where = (
            count_of(len(others), "like node")
            if found.has_majority and others[1:]
            else fold_hosts(others, _LONGEST_LIST)
        )
    parts = f" on {name_hosts(found.parts)}" if found.parts else ""
    text = f"The {found.label}{parts} is {found.value}, and on {where} it is {found.usual}."
    numbers = part_number(split.odd[0]), part_number(split.usual[0])
    if found.name == "vbios" and all(numbers) and numbers[0] != numbers[1]:
        text += f" The part numbers differ too: {numbers[0]} and {numbers[1]}."
    return text if found.has_majority else f"{text} Neither is the more common."


class _Comparison:
    """One setting on all nodes."""

    def __init__(self, nodes: Sequence[Node], name: str, is_demanded: bool) -> None:
        self._name, self._is_demanded = name, is_demanded
        self.findings: list[tuple[tuple[str, ...], Finding]] = []
        self.outcomes: dict[str, Outcome] = {}
        for peers in peer_groups(nodes, name, is_demanded):
            self._judge(peers)
        for node in nodes if is_demanded else ():
            if applies_to(node, name) and (reason := unread(node, name)):
                command = TO_READ.get(name, "linproof check, on the nodes") + f'; or write may_differ = ["{name}"]'
                self._note([node.host], "not-shown", NOTHING, reason, command)

    def _note(self, hosts: Iterable[str], status: Status, measured: str, evidence: str, command: str = "") -> None:
        """Keep each host's worst outcome. Its GPUs or NICs may be in several groups of peers."""
        name = requirement_name(self._name)
        for host in hosts if self._is_demanded else ():
            if host not in self.outcomes or WORST_FIRST.index(status) < WORST_FIRST.index(self.outcomes[host].status):
                self.outcomes[host] = Outcome(name, host, status, REQUIRED, measured, evidence, None, True, command)

    def _is_wanted(self, member: Member) -> bool:
        wanted = pinned(member.node.policy, self._name)
        return wanted is None or satisfies(member.setting, wanted)

    def _severity(self, found: Difference, total: int) -> Severity:
        if self._is_demanded:
            return "fail"
        return "info" if found.name in _MODELS and is_a_kind(len(found.hosts), total) else "warn"

    def _judge(self, peers: Sequence[Member]) -> None:
        hosts = _hosts(peers)
        # The rules of each node compare its own parts with each other.
        splits = _splits(peers, self._is_wanted) if hosts[1:] or self._is_demanded else []
        for split in splits:
            found, evidence = split.difference(), evidence_of(split)
            self._note(found.hosts, "failed", found.value, evidence)
            if not found.has_majority:
                self._note(found.usual_hosts, "failed", found.usual, evidence)
            # The node's own rule fails a value that the policy rules out.
            if self._is_demanded or self._is_wanted(split.odd[0]):
                severity = self._severity(found, len(hosts))
                fix = "" if severity == "info" else FIXES[self._name]
                finding = Finding(f"drift-{self._name}", severity, fold_hosts(found.hosts), evidence, fix)
                has_both_sides = not found.has_majority and severity != "info"
                self.findings.append((_hosts(split.odd + split.usual) if has_both_sides else found.hosts, finding))
        usual = excerpt(self._name, (splits[0].usual if splits else peers)[0].setting.value)
        if hosts[1:]:
            self._note(hosts, "met", usual, f"From {count_of(len(hosts), 'like node')}.")
        else:
            self._note(hosts, "not-shown", usual, ALONE, _EXEMPT)


def _comparisons(machines: Mapping[str, Machine], policy: Policy) -> Iterator[_Comparison]:
    nodes = [node for node in nodes_of(machines, policy) if DRIFT not in (node.policy.skip or ())]
    demanded, allowed = policy.cluster.same_settings, policy.cluster.differing_settings
    return (_Comparison(nodes, name, name in demanded) for name in COMPARED if name not in allowed)


def judge_drift(machines: Mapping[str, Machine], policy: Policy) -> Drift:
    """Judge nodes against each other. A difference is a warning, or a failure if the policy's `same` names it."""
    drift = Drift([], [])
    for each in _comparisons(machines, policy):
        drift.findings.extend(each.findings)
        drift.outcomes.extend(each.outcomes.items())
    return drift
