"""Drift: the settings in which nodes differ from their peers, and whether the policy allows that."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from linproof.core.finding import Finding, Severity
from linproof.core.text import count_of, name_hosts
from linproof.hardware.configuration import COMPARED, contrast, gpu_part
from linproof.hardware.machine import Machine
from linproof.health.like_nodes import Member, Node, is_a_kind, nodes_of, part_number, peer_groups
from linproof.policy.requirement import NOTHING, Outcome, Status
from linproof.policy.site import Policy

# The name by which a policy's `skip` takes a node out of the comparison.
DRIFT = "drift"
REQUIRED = "the same on like nodes"
# A fleet may well have several of these.
_MODELS = ("gpu-model", "server")
_OF_GPUS = ("gpu-model", "vbios", "power-limit", "ecc", "mig", "persistence", "compute-mode")
_FLASH = "Flash one version on all like nodes."
_INSTALL = "Install one version on all like nodes, and reboot."
_ORDER = "Check it against the order."
_SET = "Write the intended value in the policy, and run linproof config."
_DIMMS = "Look in the BMC's event log for a DIMM that is missing or switched off."
_FIXES = {
    **dict.fromkeys(("bios", "bmc", "vbios", "nic-firmware"), _FLASH),
    **dict.fromkeys(("driver", "ofed", "kernel"), _INSTALL),
    **dict.fromkeys(("gpu-model", "server", "board", "cpu"), _ORDER),
    **dict.fromkeys(("power-limit", "ecc", "mig", "persistence", "compute-mode"), _SET),
    **dict.fromkeys(("memory", "dimms"), _DIMMS),
    "gpu-count": "Find the missing GPU with `lspci -d 10de:` and the BMC.",
    "cpu-count": "Compare SMT and the number of enabled cores in the BIOS.",
    "nics": "Compare `lspci` and `ibstat` with a like node's.",
    "ports": "Compare `ibstat` with a like node's, and check the cables.",
    "microcode": "Install one BIOS and one microcode package on all like nodes, and reboot.",
    "kernel-options": "Correct the boot loader's options, and reboot.",
    "governor": "Set one on all like nodes: cpupower frequency-set -g performance",
}
_TO_READ = {
    "bmc": "Load the kernel's module ipmi_si or ipmi_ssif, and check again",
    "dimms": "Load the kernel's EDAC module for this CPU, and check again",
}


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
    # Whether the usual value is more common than this one. If not, nothing says which is the right one.
    has_majority: bool = True


class Drift(NamedTuple):
    # Each finding, with the hosts that it is about.
    findings: list[tuple[tuple[str, ...], Finding]]
    # Each host's outcome for each setting that the policy demands to be the same.
    outcomes: list[tuple[str, Outcome]]


def requirement_name(setting: str) -> str:
    return f"same-{setting}"


def _hosts(members: Iterable[Member]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(member.node.host for member in members))


def _weight(members: Sequence[Member]) -> tuple[int, int]:
    return len(_hosts(members)), len(members)


def by_value(peers: Sequence[Member]) -> list[list[Member]]:
    """Split peers into those that agree, with the most common value first."""
    if peers[0].setting.amount:
        ordered = sorted(peers, key=lambda each: each.setting.amount or 0, reverse=True)
        first = ordered[0]
        value_of = {}
        for member in ordered:
            first = first if member.setting.agrees_with(first.setting) else member
            value_of[member.node.host] = first.setting.value
    else:
        value_of = {}
    groups: dict[str, list[Member]] = {}
    for member in peers:
        groups.setdefault(value_of.get(member.node.host, member.setting.value), []).append(member)
    return sorted(groups.values(), key=lambda each: (_weight(each), each[0].setting.value), reverse=True)


def _difference(odd: Sequence[Member], usual: Sequence[Member]) -> Difference:
    own, other = odd[0].setting, usual[0].setting
    return Difference(
        own.name,
        own.label,
        contrast(own.name, own.value, other.value),
        _hosts(odd),
        tuple(dict.fromkeys(each.setting.part for each in odd if each.setting.part)),
        contrast(own.name, other.value, own.value),
        _hosts(usual),
        has_majority=_weight(usual) > _weight(odd),
    )


def differences(machines: Mapping[str, Machine]) -> list[Difference]:
    """Return each value in which nodes differ from their peers. `machines` are by host name."""
    nodes = nodes_of(machines)
    groups = (by_value(peers) for name in COMPARED for peers in peer_groups(nodes, name))
    return [_difference(odd, usual) for usual, *others in groups for odd in others]


def _evidence(found: Difference, odd: Sequence[Member], usual: Sequence[Member]) -> str:
    parts = f" on {name_hosts(found.parts)}" if found.parts else ""
    where = name_hosts(found.usual_hosts)
    if found.usual_hosts == found.hosts:
        where = name_hosts(list(dict.fromkeys(each.setting.part for each in usual)))
    elif found.has_majority and found.usual_hosts[1:]:
        where = count_of(len(found.usual_hosts), "like node")
    text = f"The {found.label}{parts} is {found.value}, and on {where} it is {found.usual}."
    numbers = part_number(odd[0]), part_number(usual[0])
    if found.name == "vbios" and all(numbers) and numbers[0] != numbers[1]:
        text += f" The part numbers differ too: {numbers[0]} and {numbers[1]}."
    return text if found.has_majority else f"{text} Neither is the more common."


def _severity(found: Difference, total: int, is_demanded: bool) -> Severity:
    if is_demanded:
        return "fail"
    return "info" if found.name in _MODELS and is_a_kind(len(found.hosts), total) else "warn"


def _unread(node: Node, name: str) -> str | None:
    """Return what of the node should have this setting and did not give it, or None if nothing."""
    machine, read = node.machine, {each.part for each in node.settings.get(name, ())}
    adapters = [each.name for each in (machine.platform and machine.platform.adapters) or machine.nics]
    if name in (*_OF_GPUS, "gpu-count", "driver") and not node.has_gpus:
        return None
    if name in ("nics", "ports", "nic-firmware", "ofed") and machine.system and not adapters:
        return None
    if not read:
        return "It"
    parts = map(gpu_part, machine.gpus) if name in _OF_GPUS else adapters if name == "nic-firmware" else ()
    if unread := [part for part in parts if part not in read]:
        return f"That of {name_hosts(unread)}"
    has_hidden = machine.is_excerpt or len(machine.gpus) < len(machine.pci_gpus)
    return "That of some GPUs" if name in _OF_GPUS and has_hidden else None


def _outcome(name: str, host: str, status: Status, measured: str, evidence: str, command: str = "") -> Outcome:
    return Outcome(requirement_name(name), host, status, REQUIRED, measured, evidence, None, True, command)


def _judge_setting(nodes: Sequence[Node], name: str, is_demanded: bool) -> Drift:
    findings, outcomes = [], dict[str, Outcome]()

    def keep(outcome: Outcome) -> None:
        earlier = outcomes.get(outcome.subject)
        if (
            earlier is None
            or ((earlier.status, outcome.status) != ("failed", outcome.status)
            and outcome.status != "met")
        ):
            outcomes[outcome.subject] = outcome

    for peers in peer_groups(nodes, name, is_demanded):
        (usual, *others), hosts = by_value(peers), _hosts(peers)
        # A check of one node compares its parts with each other.
        for odd in others if hosts[1:] or is_demanded else ():
            found = _difference(odd, usual)
            blamed = found.hosts if found.has_majority else _hosts((*odd, *usual))
            evidence, severity = _evidence(found, odd, usual), _severity(found, len(hosts), is_demanded)
            fix = _FIXES[name] if severity != "info" else ""
            findings.append((blamed, Finding(f"drift-{name}", severity, name_hosts(found.hosts), evidence, fix)))
            for host in blamed:
                keep(_outcome(name, host, "failed", found.value if host in found.hosts else found.usual, evidence))
        value = usual[0].setting.value
        for host in _hosts(usual):
            if hosts[1:]:
                keep(_outcome(name, host, "met", value, f"From {count_of(len(hosts), 'like node')}."))
            else:
                command = 'Judge it together with a like node, or write skip = ["drift"] in its [host] table'
                keep(_outcome(name, host, "not-shown", value, "No like node was there to compare it with.", command))
    for node in nodes if is_demanded else ():
        if unread := _unread(node, name):
            command = _TO_READ.get(name, "linproof check, on the nodes") + f"; or take {name} out of `same`"
            keep(_outcome(name, node.host, "not-shown", NOTHING, f"{unread} could not be read.", command))
    return Drift(findings, list(outcomes.items()) if is_demanded else [])


def compared_nodes(machines: Mapping[str, Machine], policy: Policy) -> Iterator[tuple[str, Machine]]:
    return ((host, each) for host, each in machines.items() if DRIFT not in (policy.for_host(host).skip or ()))


def judge_drift(machines: Mapping[str, Machine], policy: Policy) -> Drift:
    """Judge nodes against each other. A difference is a warning, or a failure if the policy's `same` names it."""
    nodes, demanded = nodes_of(dict(compared_nodes(machines, policy))), policy.cluster.same_settings
    judged = [_judge_setting(nodes, name, name in demanded) for name in COMPARED]
    return Drift([each for one in judged for each in one.findings], [each for one in judged for each in one.outcomes])
