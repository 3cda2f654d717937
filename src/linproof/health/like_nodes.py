"""Which nodes, GPUs and NICs are peers, and so should have the same value of a setting."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from linproof.core.text import name_hosts
from linproof.hardware.configuration import LABELS, Setting, gpu_part, model_name, settings_of
from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.nvidia.data_sheets import is_desktop_card, model_of
from linproof.policy.pins import pinned
from linproof.policy.site import NodePolicy, Policy

# So many nodes, or this share of them, are a second kind of node, and no stray ones.
_LEAST_OF_A_KIND, _SHARE_OF_A_KIND = 4, 0.25
# No hardware calls for another version of these, so a policy's demand covers all nodes.
_OF_ALL_NODES = ("driver", "ofed", "kernel", "server")
_OF_GPUS = ("vbios", "power-limit", "ecc", "mig", "persistence", "compute-mode")
# The settings in which the parts of one node can differ.
OF_PARTS = (*_OF_GPUS, "nic-firmware")
_NO_GPUS = "no GPUs"


class Node:
    """A node with its settings, and the models that decide who its peers are."""

    def __init__(self, host: str, machine: Machine, policy: NodePolicy | None = None) -> None:
        self.host, self.machine, self.policy = host, machine, policy or NodePolicy()
        self.gpus = {gpu.key: gpu for gpu in machine.gpus}
        self.settings: dict[str, list[Setting]] = {}
        for setting in settings_of(machine):
            self.settings.setdefault(setting.name, []).append(setting)
        self.has_gpus = bool(machine.gpus or machine.pci_gpus or machine.smi_error)
        self.gpu_model = _most_common(map(model_name, machine.gpus)) if self.has_gpus else _NO_GPUS
        self.server, self.cpu = self.value("server"), self.value("cpu")

    def value(self, name: str) -> str | None:
        return self.settings[name][0].value if name in self.settings else None


class Member(NamedTuple):
    """One value of a setting, on a node or on one of its GPUs or NICs."""

    node: Node
    setting: Setting

    @property
    def gpu(self) -> Gpu | None:
        return self.node.gpus.get(self.setting.gpu or "")


def is_a_kind(count: int, total: int) -> bool:
    """Return whether so many nodes of this total are a kind of their own."""
    return count >= _LEAST_OF_A_KIND or count >= max(2, _SHARE_OF_A_KIND * total)


def _most_common(values: Iterable[str | None]) -> str | None:
    counts = Counter(filter(None, values))
    return max(sorted(counts), key=counts.__getitem__, default=None)


def _fill_in(nodes: Sequence[Node], model: str, known: tuple[str, ...]) -> None:
    """Give each node whose `model` was not read the usual one of the nodes that share the `known` models with it."""
    alike: dict[tuple[str | None, ...], list[Node]] = {}
    for node in nodes:
        alike.setdefault(tuple(getattr(node, name) for name in known), []).append(node)
    for group in alike.values():
        usual = _most_common(getattr(node, model) for node in group)
        for node in group:
            setattr(node, model, getattr(node, model) or usual)


def _adopt_emptied(nodes: Sequence[Node]) -> None:
    """Give a count of 0 to a stray node without GPUs, if its server and CPU are those of nodes with GPUs."""
    alike: dict[tuple[str | None, str | None], list[Node]] = {}
    for node in (node for node in nodes if node.server or node.cpu):
        alike.setdefault((node.server, node.cpu), []).append(node)
    for group in alike.values():
        model = _most_common(node.gpu_model for node in group if node.has_gpus)
        emptied = [node for node in group if not node.has_gpus and node.policy.gpus != 0]
        for node in emptied if model and not is_a_kind(len(emptied), len(group)) else ():
            node.has_gpus, node.gpu_model = True, model
            node.settings["gpu-count"] = [Setting("gpu-count", LABELS["gpu-count"], "0")]


def nodes_of(machines: Mapping[str, Machine], policy: Policy | None = None) -> list[Node]:
    """Return the nodes. One whose model cannot be read, as when its driver has failed, is taken for a usual one."""
    nodes = [Node(host, machine, policy.for_host(host) if policy else None) for host, machine in machines.items()]
    with_gpus = [node for node in nodes if node.has_gpus]
    _fill_in(with_gpus, "gpu_model", ("server", "cpu"))
    _fill_in(with_gpus, "gpu_model", ())
    _adopt_emptied(nodes)
    _fill_in(nodes, "server", ("gpu_model", "cpu"))
    _fill_in(nodes, "server", ("gpu_model",))
    _fill_in(nodes, "cpu", ("gpu_model", "server"))
    return nodes


def _adapter_names(machine: Machine) -> list[str]:
    return [each.name for each in (machine.platform and machine.platform.adapters) or machine.nics]


def applies_to(node: Node, name: str) -> bool:
    """Return False if the node is known to lack the hardware that has this setting."""
    if name in (*_OF_GPUS, "gpu-model", "gpu-count", "driver"):
        return node.has_gpus
    if name in ("ports", "nic-firmware", "ofed"):
        return node.machine.system is None or bool(_adapter_names(node.machine))
    return True


def unread(node: Node, name: str) -> str | None:
    """Return a sentence that says what of the node did not give this setting, or None if all did."""
    machine, read = node.machine, {each.part for each in node.settings.get(name, ())}
    if not read:
        return "It could not be read."
    parts = map(gpu_part, machine.gpus) if name in _OF_GPUS else _adapter_names(machine) if name in OF_PARTS else ()
    if missing := [part for part in parts if part not in read]:
        return f"That of {name_hosts(missing)} could not be read."
    passed_on = sum(each.driver == "vfio-pci" for each in machine.pci_devices_of("gpu"))
    has_hidden = machine.is_excerpt or len(machine.gpus) + passed_on < len(machine.pci_gpus)
    return "Only some of the GPUs were read." if name in _OF_GPUS and has_hidden else None


def _members_of(node: Node, name: str) -> Iterator[Member]:
    """Yield the node's values of a setting, in the form in which they are compared."""
    settings = node.settings.get(name, [])
    if name == "gpu-model" and settings:
        # A node may well have a second model, such as a card for its display.
        models = " and ".join(sorted({each.value for each in settings}))
        settings = [replace(settings[0], value=models, part="", gpu=None)]
    for setting in settings:
        # On a card with several GPUs, the end of the version tells the position.
        if name == "vbios" and model_of(node.gpus[setting.gpu or ""]).has_several_gpus:
            setting = replace(setting, value=setting.value.rpartition(".")[0] or setting.value)
        yield Member(node, setting)


def part_number(member: Member) -> str | None:
    return member.gpu.readings.part_number if member.gpu and member.gpu.readings else None


def _adapter_kind(member: Member) -> str | None:
    adapters = member.node.machine.platform.adapters if member.node.machine.platform else ()
    return next((each.board_id or each.model for each in adapters if each.name == member.setting.part), None)


def _peer_key(member: Member, is_demanded: bool) -> Hashable:
    node, name = member.node, member.setting.name
    if name == "gpu-model" or (is_demanded and name in _OF_ALL_NODES):
        return ()
    if name in _OF_ALL_NODES:
        return node.gpu_model
    if name == "nic-firmware":
        return _adapter_kind(member), None if is_demanded else (node.gpu_model, node.server)
    if gpu := member.gpu:
        return model_name(gpu) or node.gpu_model, node.server
    return node.gpu_model, node.server, node.cpu if name == "microcode" else None


def _intended(node: Node, name: str) -> Hashable:
    """Return what the policy states for this host. Nodes for which it states different things are meant to differ."""
    policy = node.policy
    ports = policy.rdma_ports, policy.rdma_gigabits
    stated = {"gpu-model": policy.gpu_model, "gpu-count": policy.gpus, "ports": ports, "nics": ports}
    return stated.get(name, pinned(policy, name))


def _without_own_options(members: list[Member]) -> list[Member]:
    """Drop each kernel option that has another value on every node. It is the node's name or number in some tool."""
    if len(members) < _LEAST_OF_A_KIND:
        return members
    counts = Counter(option for member in members for option in member.setting.value.split())
    names = Counter(option.partition("=")[0] for option, count in counts.items() if count == 1)
    own = {name for name, count in names.items() if count == len(members)}

    def shared(setting: Setting) -> Setting:
        return replace(
            setting, value=" ".join(each for each in setting.value.split() if each.partition("=")[0] not in own)
        )

    return [Member(each.node, shared(each.setting)) for each in members] if own else members


def _by_part_number(members: list[Member]) -> Iterable[list[Member]]:
    """Split like GPUs by part number, since each may have its own VBIOS. A few stray boards stay with the rest."""
    hosts: dict[str | None, set[str]] = {}
    for member in members:
        hosts.setdefault(part_number(member), set()).add(member.node.host)
    total, usual = len(set().union(*hosts.values())), _most_common(map(part_number, members))
    # Many makers sell desktop cards under one name, each with a VBIOS of its own.
    is_desktop = bool(members[0].gpu and is_desktop_card(members[0].gpu))
    groups: dict[str | None, list[Member]] = {}
    for member in members:
        number = part_number(member)
        if number or not is_desktop:
            is_own = is_desktop or (number and is_a_kind(len(hosts[number]), total))
            groups.setdefault(number if is_own else usual, []).append(member)
    return groups.values()


def peer_groups(nodes: Iterable[Node], name: str, is_demanded: bool = False) -> list[list[Member]]:
    """Return the values of a setting, in groups that should agree. A policy's demand makes some groups wider."""
    groups: dict[Hashable, list[Member]] = {}
    for node in nodes:
        for member in _members_of(node, name):
            groups.setdefault((_peer_key(member, is_demanded), _intended(node, name)), []).append(member)
    if name == "vbios" and not is_demanded:
        return [each for group in groups.values() for each in _by_part_number(group)]
    return [_without_own_options(each) if name == "kernel-options" else each for each in groups.values()]
