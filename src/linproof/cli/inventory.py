"""`linproof inventory`."""

import typer

from linproof.cli import inventory_text, node_options, options
from linproof.cli.outputs import Outputs, json_text
from linproof.core.finding import failures
from linproof.hardware.live import with_cuda_order
from linproof.health import check
from linproof.health.inventory import costly_layouts
from linproof.health.rules import presence
from linproof.health.rules.judge import judge
from linproof.launch.mpi_build import mpi_on_path
from linproof.policy.site import Policy


def inventory(
    machine: node_options.MachineFile = None, timeout: node_options.Timeout = None, json: options.Json = None
) -> None:
    """List this node's GPUs and NICs, and how they are connected. Its JSON serves as a --machine file."""
    outputs = Outputs(machine, json=json)
    seconds = check.patience(Policy(), node_options.duration("--timeout", timeout))
    node = check.view_of(check.CheckRequest(Policy(), machine=machine, timeout=seconds), peers=True)
    seen, mpi = node.machine, mpi_on_path() if node.is_live else None
    if node.is_live and not seen.stuck and not any(gpu.error for gpu in seen.gpus):
        seen = with_cuda_order(seen, seconds)
    # A list that lacks a GPU must say so.
    absences = [each.finding for each in judge(node, None, presence.RULES, {}) if each.finding]
    findings = [*absences, *costly_layouts(seen)]
    text = inventory_text.report(seen, mpi, findings, is_live=node.is_live)
    outputs.give(text, json=lambda: json_text(machine=seen, mpi=mpi, findings=findings))
    raise typer.Exit(int(bool(failures(findings))))
