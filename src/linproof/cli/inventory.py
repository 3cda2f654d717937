"""`linproof inventory`."""

import typer

from linproof.api import checking
from linproof.cli import inventory_text, node_options, options
from linproof.cli.outputs import Outputs, json_text
from linproof.machine.live import with_cuda_order
from linproof.machine.mpi_build import mpi_on_path
from linproof.policy.site import Policy
from linproof.records.finding import failures
from linproof.rules.health import presence
from linproof.rules.health.judge import judge
from linproof.rules.layout import costly_layouts


def inventory(
    machine: node_options.MachineFile = None, timeout: node_options.Timeout = None, json: options.Json = None
) -> None:
    """List this node's GPUs and NICs, and how they are connected. Its JSON serves as a --machine file."""
    outputs = Outputs(machine, json=json)
    seconds = checking.patience(Policy(), node_options.duration("--timeout", timeout))
    node = checking.view_of(checking.CheckRequest(Policy(), machine=machine, timeout=seconds), peers=True)
    seen, mpi = node.machine, mpi_on_path() if node.is_live else None
    if node.is_live and not seen.stuck and not any(gpu.error for gpu in seen.gpus):
        seen = with_cuda_order(seen, seconds)
    # A list that lacks a GPU must say so.
    absences = [each.finding for each in judge(node, None, presence.RULES, {}) if each.finding]
    findings = [*absences, *costly_layouts(seen)]
    text = inventory_text.report(seen, mpi, findings, is_live=node.is_live)
    outputs.give(text, json=lambda: json_text(machine=seen, mpi=mpi, findings=findings))
    raise typer.Exit(int(bool(failures(findings))))
