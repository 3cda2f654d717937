"""Taking a node out of Slurm's service, with a reason that names the board."""

import os
import re
import socket
import subprocess

from linproof.core.errors import LinproofError
from linproof.core.finding import Finding
from linproof.core.text import KEEP_BYTES
from linproof.health.rules.judge import drains
from linproof.health.verdicts import Health

_OURS = "linproof: "
# Slurm's own reasons say less than ours. Any other is an admin's, or another tool's.
_REPLACEABLE = (_OURS, "Prolog error", "Epilog error", "Not responding")
_LONGEST_REASON = 240
_PATIENCE_SECONDS = 15


def drain_reason(health: Health) -> str | None:
    faults: dict[str, dict[str, None]] = {}
    for verdict in health.verdicts:
        if verdict.finding and drains(verdict.finding):
            gpu, board = verdict.gpu, "node"
            if gpu:
                identity = f"serial {gpu.serial}" if gpu.serial else gpu.uuid or gpu.pci_address
                board = " ".join(filter(None, ("GPU", str(gpu.index) if gpu.index >= 0 else None, identity)))
            xid = re.match(r"S?Xid [0-9]+", verdict.finding.evidence)
            faults.setdefault(board, {})[xid[0] if xid else verdict.finding.id] = None
    reason = "; ".join(f"{board}: {', '.join(kinds)}" for board, kinds in faults.items())
    return _OURS + re.sub(r"[^\w :;,.-]", "?", reason, flags=re.ASCII)[:_LONGEST_REASON] if reason else None


def _scontrol(*arguments: str) -> str:
    try:
        done = subprocess.run(
            ["scontrol", *arguments], capture_output=True, errors=KEEP_BYTES, timeout=_PATIENCE_SECONDS
        )
        if done.returncode == 0:
            return done.stdout
        said = " ".join((done.stderr or done.stdout).split())
    except (OSError, subprocess.TimeoutExpired) as error:
        said = str(error)
    fix = "Run it as root, with scontrol on PATH, and with SLURMD_NODENAME set if that is not the host's name."
    raise LinproofError(Finding("drain-failed", "fail", "scontrol", f"The node was not drained: {said}", fix))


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
