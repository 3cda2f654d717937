"""`linproof plan`."""

import os
from typing import Annotated

import typer

from linproof.cli import options, text
from linproof.cli.node_options import MachineFile
from linproof.cli.outputs import Outputs, json_text
from linproof.cli.request import takes_request
from linproof.cli.streams import say
from linproof.core.errors import bad_usage
from linproof.hardware.machine import Machine
from linproof.hpl.options import choice, with_dat
from linproof.hpl.plan.record import Plan
from linproof.hpl.request import Request
from linproof.launch.hosts import MOST_NODES

_STORED_DAT_KEYS = ("ns", "nbs", "grids", "threshold", "pmap", "output")

Nodes = Annotated[int | None, typer.Option(metavar="K", min=1, max=MOST_NODES, help="Plan for K such nodes.")]
Emit = Annotated[
    str | None,
    typer.Option(metavar="KIND", help="Write the plan as: dat, sbatch, pbs, lsf, sge, docker, enroot or apptainer."),
]


@takes_request
def plan(
    request: Request,
    *,
    machine: MachineFile = None,
    nodes: Nodes = None,
    emit: Emit = None,
    json: options.Json = None,
) -> None:
    """Show what `run` would do, and judge an HPL.dat. Nothing is run."""
    from linproof.hpl import run
    from linproof.launch import scripts

    choice("--emit", emit, scripts.KINDS)
    if emit and json == "-":
        raise bad_usage("--json", "It would share stdout with --emit.", "Name a file for the JSON.")
    outputs = Outputs(request.dat_path, machine, request.hostfile, json=json)
    request = with_dat(request)
    made, seen = run.plan(request, machine, nodes)
    shown: str | bytes
    if emit:
        say(*made.findings)
        # As bytes, so that a file's name stays what it is in any locale.
        shown = b"" if made.refused else os.fsencode(scripts.emit(emit, request, made))
    else:
        shown = _text(made)
    outputs.give(shown, json=lambda: _document(request, made, seen))
    raise typer.Exit(int(made.failed))


def _text(made: Plan) -> str:
    findings = "".join(map(text.finding_text, made.findings))
    if made.dat is None:
        return findings
    tables = text.forecast_table(made.forecasts), text.binding_table(made.placements)
    return "\n".join((text.headline(made), *tables, findings))


def _document(request: Request, made: Plan, machine: Machine) -> str:
    dat = {"dat": {key: getattr(request.dat, key) for key in _STORED_DAT_KEYS}} if request.dat else {}
    return json_text(
        **dat,
        device=made.device,
        math="emulated" if request.moduli else "fp64",
        transport=made.transport,
        tests=made.forecasts,
        ranks=made.placements,
        findings=made.findings,
        machine=machine,
    )
