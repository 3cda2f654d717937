"""Rules for RDMA ports, and for their adapters' PCIe links.

A port that was never up may simply have no cable. It fails only if the policy names it, or if similar ports are up.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from linproof.core.finding import Finding
from linproof.core.text import count_of
from linproof.hardware.machine import RESEAT
from linproof.hardware.readings import GIGATRANSFERS, Port
from linproof.health.rules.views import ONCE_REPAIRED, Absent, Answers, Fault, Measured, NodeView, NotAsked, Rule

_FLAPS = 3
# The counter of link failures has 8 bits, and stops at this value.
_SATURATED = 255
# A node with at least this many GPUs has enough ports if one or two are active for each GPU.
_MANY_GPUS = 4
CABLE = "Reseat or replace its cable, and check the port at the switch."
_FIND_THE_ADAPTER = f"Look for its adapter in lspci and in the kernel's log. {ONCE_REPAIRED}"


def _full_name(name: str) -> str:
    """Return a port's name with its number. In the policy, an adapter's name stands for its first port."""
    return name if ":" in name else f"{name}:1"


def _named(port: Port, names: tuple[str, ...]) -> bool:
    return port.name in map(_full_name, names)


def port_of(finding: Finding) -> str | None:
    """Return the name of the port, such as `mlx5_0:1`, if the finding is about one."""
    named = re.match(r"Port (\S+) |The policy expects port (.+?), and", finding.evidence)
    return _full_name(named[1] or named[2]) if named else None


def _rates(ports: list[Port]) -> str:
    rates = Counter(f"at {port.gigabits or 0:g} Gb/s" if port.state == "ACTIVE" else "not active" for port in ports)
    return ", ".join(f"{count} {rate}" for rate, count in rates.most_common()) or "no port"


def _compute_fabric(ports: list[Port]) -> list[Port]:
    """Return the ports of the link layer with the highest total rate."""
    totals: dict[str | None, float] = defaultdict(float)
    for port in ports:
        totals[port.link_layer] += (port.gigabits or 0) if port.state == "ACTIVE" else 0
    fastest = max(totals, key=totals.__getitem__, default=None)
    return [port for port in ports if port.link_layer == fastest]


def _asked(node: NodeView, ports: Sequence[Port]) -> list[Port]:
    """Return the ports to which the policy applies."""
    if node.policy.rdma_gigabits and not node.policy.rdma_ports:
        return _compute_fabric([port for port in ports if port.state == "ACTIVE"])
    return [port for port in ports if _named(port, node.policy.rdma_ports or ())]


def expected_gigabits(node: NodeView, ports: Sequence[Port]) -> dict[str, float]:
    """Return the ports that `rdma-ports` expects to be active, by name, each with its rate or 0 for any rate."""
    if "rdma-ports" in (node.policy.skip or ()):
        return {}
    expected = dict(node.history.port_gigabits) if node.history else {}
    for port in ports:
        if port.state == "ACTIVE":
            expected[port.name] = max(expected.get(port.name, 0), port.gigabits or 0)
    for name in (*map(_full_name, node.policy.rdma_ports or ()), *(port.name for port in _asked(node, ports))):
        expected[name] = max(expected.get(name, 0), node.policy.rdma_gigabits or 0)
    return expected


def _states(node: NodeView) -> Answers:
    ports, expected, least = node.system.ports, node.policy.rdma_ports or (), node.policy.rdma_gigabits
    seen, asked = node.history.port_gigabits if node.history else {}, _asked(node, ports)
    gone = seen.keys() - {port.name for port in ports} - set(map(_full_name, expected))
    # Where the policy fails these ports below, they need no warning.
    for name in sorted(gone) if expected or asked or not least else ():
        yield Fault("port-missing", "warn", f"Port {name} is gone, and was up.", _FIND_THE_ADAPTER)
    if node.policy.gpus == 0 and not ports:
        raise NotAsked("The policy gives this node no GPU, and it has no RDMA port.")
    if not (ports or expected or least):
        raise NotAsked("The node has no RDMA port.")
    yield Measured(_rates(asked))
    listed, fix = " ".join(each.name for each in ports), "Check the adapter and its driver, or correct the policy."
    for name in expected:
        if any(_named(port, (name,)) for port in ports):
            continue
        # Only a port that was here is known to be a fault of the node, and not a mistake in the policy.
        if _full_name(name) in seen:
            yield Fault("port-lost", "fail", f"Port {_full_name(name)} is gone, and was up.", _FIND_THE_ADAPTER)
        else:
            evidence = f"The policy expects port {name}, and the node has: {listed or 'none'}."
            yield Fault("port-missing", "fail", evidence, fix)
    if least and not (expected or asked):
        yield Fault("port-missing", "fail", f"The policy expects {least:g} Gb/s, and no RDMA port is active.", fix)
    for port in ports:
        wanted = port in asked
        if port.state in ("INIT", "ARMED") and port.link_layer == "InfiniBand":
            evidence = f"Port {port.name} has a link, and stays in state {port.state}."
            yield Fault("port-not-managed", "fail" if wanted else "warn", evidence, "Check the subnet manager.")
        elif port.state != "ACTIVE":
            if wanted or port.name in seen:
                evidence = f"Port {port.name} is {port.state} ({port.physical_state})"
                evidence += "." if wanted else ", and was up."
                yield Fault("port-down", "fail" if wanted else "warn", evidence, CABLE)
        elif wanted and least and port.gigabits and port.gigabits < least:
            evidence = f"Port {port.name} runs at {port.gigabits:g} Gb/s, and the policy expects {least:g}."
            yield Fault("port-slow", "fail", evidence, CABLE)
        elif port.gigabits and port.gigabits < seen.get(port.name, 0):
            evidence = f"Port {port.name} runs at {port.gigabits:g} Gb/s, and ran at {seen[port.name]:g}."
            yield Fault("port-slow", "warn", evidence, CABLE)
    if least and (unrated := [port.name for port in asked if not port.gigabits]):
        raise Absent(f"Linux gives no rate for {', '.join(unrated)}.")


def _physical_ports(node: NodeView) -> list[Port]:
    """Return the ports that are not virtual functions. The list of PCI devices leaves those out."""
    on_the_bus = {device.address for device in node.machine.pci_devices_of("nic")}
    virtual = {nic.name for nic in node.machine.nics if on_the_bus and nic.pci_address not in (None, *on_the_bus)}
    return [port for port in node.system.ports if port.adapter not in virtual]


def _similar_ports(node: NodeView) -> Answers:
    """Compare the ports with each other. Storage, management and second ports may differ on a healthy node."""
    names, gpus = node.policy.rdma_ports, len(node.machine.gpus)
    ports = _compute_fabric([port for port in _physical_ports(node) if names is None or _named(port, names)])
    usual = Counter(port.gigabits for port in ports if port.state == "ACTIVE" and port.gigabits).most_common(1)
    rate, active = usual[0] if usual else (0, 0)
    if active < 2 or 2 * active <= len(ports):
        raise NotAsked("Most of its ports are not active at one rate.")
    if gpus >= _MANY_GPUS and active in (gpus, 2 * gpus):
        ports = [port for port in ports if port.state == "ACTIVE" and port.gigabits == rate]
    yield Measured(_rates(ports))
    others = f"and {count_of(active, 'similar port')} are active at {rate:g} Gb/s"
    fix = f"{CABLE} If that is intended, list the ports that matter under rdma_ports in the policy."
    for port in ports:
        if port.state != "ACTIVE" and names is None:
            yield Fault("nic-down", "fail", f"Port {port.name} is {port.state} ({port.physical_state}), {others}.", fix)
        elif port.state == "ACTIVE" and (port.gigabits or rate) < rate:
            yield Fault("nic-slow", "fail", f"Port {port.name} runs at {port.gigabits:g} Gb/s, {others}.", fix)


def _nic_lanes(node: NodeView) -> Answers:
    devices = {each.address: each for each in node.pci("nic") if each.width and each.max_width}
    adapters = [(nic, devices[nic.pci_address]) for nic in node.machine.nics if nic.pci_address in devices]
    adapters = [(nic, device) for nic, device in adapters if nic.active is not False]
    if not adapters:
        raise NotAsked("No active adapter shows its PCIe link.")
    for nic, device in adapters:
        width = device.width or 0
        yield Measured(f"x{width}", width)
        if width >= (device.max_width or 0):
            continue
        model = nic.gigabits, device.max_width
        similar = (other for other_nic, other in adapters if (other_nic.gigabits, other.max_width) == model)
        is_narrower = any((other.width or 0) > width for other in similar)
        # A hypervisor may report a false link, but then it does so for all adapters.
        carried = None if node.system.is_guest else GIGATRANSFERS.get(device.generation or 0)
        limits_port = bool(carried and nic.gigabits and carried * width < nic.gigabits)
        evidence = f"The PCIe link of adapter {nic.name} ({device.address}) is x{width} of x{device.max_width}."
        if is_narrower or limits_port:
            yield Fault("nic-pcie-width", "fail", evidence, RESEAT)
        else:
            yield Fault("nic-pcie-width", "info" if node.system.is_guest else "warn", evidence, RESEAT)


def _flaps(node: NodeView) -> Answers:
    counted = [port for port in node.system.ports if port.times_down is not None]
    for port in counted:
        if port.times_down == _SATURATED:
            evidence = f"Port {port.name} has gone down {_SATURATED} times, and its counter is full."
            fix = f"As root: perfquery -R -C {port.adapter} -P {port.number}"
            yield Fault("port-counter-full", "info", evidence, fix)
    for port in counted:
        if (times := node.increase(port.name, "times_down")) >= _FLAPS:
            evidence = f"Port {port.name} has gone down {times} times since an earlier check."
            yield Fault("port-flaps", "warn", evidence, f"{CABLE} {ONCE_REPAIRED}")
    if not counted:
        raise NotAsked("No port counts how often it went down.")


RULES = {
    "rdma-ports": Rule(_states, keys={"rdma_ports": "{} active", "rdma_gigabits": "{} Gb/s or more"}, source="/sys"),
    "rdma-like-ports": Rule(_similar_ports, "all active, at one rate", source="/sys"),
    "nic-pcie-width": Rule(_nic_lanes, "the lanes that its port needs", source="/sys"),
    "rdma-flaps": Rule(_flaps),
}
