"""Draining a node in Slurm, with a reason that names the faulty board."""

import os
import re
import socket

from linproof.core.finding import Finding
from linproof.health.results import Health
from linproof.health.rules.judge import drains

_PREFIX = "linproof: "
# Slurm's own reasons say less than ours. Any other reason comes from an admin or another tool, and is kept.
_REPLACEABLE = (_PREFIX, "Prolog error", "Epilog error", "Not responding")
_LONGEST_REASON = 240
_TIMEOUT_SECONDS = 15


def drain_reason(health: Health) -> str | None:
    """Return the reason to give to Slurm, or None if the node should stay in service."""
    faults: dict[str, dict[str, None]] = {}
    for result in health.results:
        if result.finding and drains(result.finding):
            gpu, board = result.gpu, "node"
            if gpu:
                identity = f"serial {gpu.serial}" if gpu.serial else gpu.uuid or gpu.pci_address
                board = " ".join(filter(None, ("GPU", str(gpu.index) if gpu.index >= 0 else None, identity)))
            xid = re.match(r"S?Xid [0-9]+", result.finding.evidence)
            faults.setdefault(board, {})[xid[0] if xid else result.finding.id] = None
    reason = "; ".join(f"{board}: {', '.join(kinds)}" for board, kinds in faults.items())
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
