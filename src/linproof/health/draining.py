"""Draining a node in Slurm, with a reason that names the faulty board or port."""

import os
import re
import socket

from linproof.core.finding import Finding
from linproof.hardware.machine import Machine
from linproof.health.results import CheckResult, Health
from linproof.health.rules.judge import drains
from linproof.health.rules.ports import port_of

_PREFIX = "linproof: "
# Slurm's own reasons say less than ours. Any other reason comes from an admin or another tool, and is kept.
_REPLACEABLE = (_PREFIX, "Prolog error", "Epilog error", "Not responding")
_LONGEST_REASON = 240
_TIMEOUT_SECONDS = 15


def _ports(machine: Machine, finding: Finding) -> list[str]:
    """Return the ports that a finding is about. An adapter that has no port left goes by its PCI address."""
    if port := port_of(finding):
        return [port]
    if not (adapter := re.match(r"The adapter ([0-9a-f:]+)(\.[0-7])", finding.evidence)):
        return []
    # The kernel's log is traced to a whole card, whose ports may be separate PCI functions.
    names = {nic.name for nic in machine.nics if (nic.pci_address or "").startswith(f"{adapter[1]}.")}
    ports = [port.name for port in (machine.system.ports if machine.system else ()) if port.adapter in names]
    return ports or [f"NIC {adapter[1]}{adapter[2]}"]


def _board(result: CheckResult) -> str:
    if not (gpu := result.gpu):
        return "node"
    identity = f"serial {gpu.serial}" if gpu.serial else gpu.uuid or gpu.pci_address
    return " ".join(filter(None, ("GPU", str(gpu.index) if gpu.index >= 0 else None, identity)))


def drain_reason(health: Health) -> str | None:
    """Return the reason to give to Slurm, or None if the node should stay in service."""
    ports: dict[str, dict[str, None]] = {}
    boards: dict[str, dict[str, None]] = {}
    for result in health.results:
        if not ((finding := result.finding) and drains(finding)):
            continue
        if names := _ports(health.machine, finding):
            ports.setdefault(finding.id, {}).update(dict.fromkeys(names))
        else:
            xid = re.match(r"S?Xid [0-9]+", finding.evidence)
            boards.setdefault(_board(result), {})[xid[0] if xid else finding.id] = None
    # A port's name comes first, since `sinfo -R` shows only 20 characters.
    parts = [f"{', '.join(names)} {kind}" for kind, names in ports.items()]
    reason = "; ".join(parts + [f"{board}: {', '.join(kinds)}" for board, kinds in boards.items()])
    return _PREFIX + re.sub(r"[^\w :;,.-]", "?", reason, flags=re.ASCII)[:_LONGEST_REASON] if reason else None


def _scontrol(*arguments: str) -> str:
    from linproof.health.tools import run_tool  # Only a check that drains needs it.

    fix = "Run it as root, with scontrol on PATH, and with SLURMD_NODENAME set if that is not the host's name."
    return run_tool(("scontrol", *arguments), _TIMEOUT_SECONDS, "drain-failed", "The node was not drained", fix)


def drain(reason: str) -> Finding:
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    shown = _scontrol("show", "node", node)
    given = re.search(r"^\s*Reason=(.*?)(?: \[[^][]*@[^][]*\])?$", shown, re.MULTILINE)
    before = given[1] if given else ""
    is_draining = re.search(r"\bState=\S*DRAIN", shown)
    if before and not before.startswith(_REPLACEABLE):
        reason = before
    if not is_draining or reason != before:
        _scontrol("update", f"NodeName={node}", "State=DRAIN", f"Reason={reason}")
    fix = f"After the repair: scontrol update NodeName={node} State=RESUME"
    return Finding("drained", "info", node, f"It is drained, with the reason: {reason}", fix)
