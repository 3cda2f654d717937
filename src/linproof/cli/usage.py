"""`linproof usage`."""

from datetime import datetime
from typing import Annotated

import typer
from msgspec.structs import astuple

from linproof.cli import node_options, options
from linproof.cli.csv_text import csv_text
from linproof.cli.outputs import Outputs, json_text
from linproof.cli.streams import say
from linproof.cli.text import table
from linproof.core.errors import bad_usage
from linproof.core.finding import failures
from linproof.core.units import format_bytes, format_seconds
from linproof.hardware import naming
from linproof.hardware.nvidia.accounting import Process
from linproof.health import usage as accounting


def _moment(text: str) -> float:
    try:
        return float(int(text)) if text.isdigit() else datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        fix = "Write 2026-01-31T08:00, or seconds since 1970."
        raise bad_usage("--since", f"{text[:40]!r} is not a time.", fix) from None


def _table(processes: list[Process]) -> str:
    rows = [
        (
            each.gpu,
            each.pid,
            datetime.fromtimestamp(each.started).isoformat(" ", "seconds"),
            "running" if each.seconds is None else format_seconds(each.seconds),
            *(None if share is None else f"{share}%" for share in (each.gpu_percent, each.memory_percent)),
            each.max_memory_bytes and format_bytes(each.max_memory_bytes),
        )
        for each in processes
    ]
    return table(("GPU", "PID", "started", "time", "GPU busy", "memory busy", "most memory"), rows, None)


def usage(
    gpus: node_options.Gpus = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Only processes that started from then.")] = None,
    csv: Annotated[bool, typer.Option("--csv", help="Write CSV in place of the table.")] = False,
    timeout: node_options.Timeout = None,
    json: options.Json = None,
) -> None:
    """List the processes that have used this node's GPUs, from the driver's accounting."""
    node_options.refuse_together({"--csv": csv, "--json -": json == "-"})
    outputs, first = Outputs(json=json), 0 if since is None else _moment(since)
    names = None if gpus is None else naming.split_names(gpus)
    processes, findings = accounting.usage(names, first, node_options.duration("--timeout", timeout))

    say(*findings)
    text = csv_text(Process.__struct_fields__, map(astuple, processes)) if csv else _table(processes)
    outputs.give("" if failures(findings) else text, json=lambda: json_text(processes=processes, findings=findings))
    raise typer.Exit(int(bool(failures(findings))))
