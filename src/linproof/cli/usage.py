"""`linproof usage`."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated

from msgspec.structs import astuple

from linproof.cli.parameters import command
from linproof.cli.streams import print_findings
from linproof.cli.text import table
from linproof.core.errors import bad_usage
from linproof.core.finding import failures
from linproof.core.options import JsonFile, Option, Options
from linproof.core.outputs import Outputs
from linproof.core.overwriting import STDOUT, json_kind
from linproof.core.spreadsheets import csv_text
from linproof.core.units import format_bytes, format_seconds
from linproof.hardware.nvidia.accounting import Process
from linproof.hardware.options import DriverTimeout, Gpus
from linproof.health.usage import UsageDocument, read_usage


def _parse_time(flag: str, text: str) -> float:
    try:
        return float(int(text)) if text.isdigit() else datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        fix = "Write 2026-01-31T08:00, or seconds since 1970."
        raise bad_usage(flag, f"{text[:40]!r} is not a time.", fix) from None


def _table(processes: Sequence[Process]) -> str:
    rows = [
        (
            each.gpu,
            each.pid,
            datetime.fromtimestamp(each.started).isoformat(" ", "seconds"),
            "running" if each.seconds is None else format_seconds(each.seconds),
            *(None if percent is None else f"{percent}%" for percent in (each.gpu_percent, each.memory_percent)),
            each.max_memory_bytes and format_bytes(each.max_memory_bytes),
        )
        for each in processes
    ]
    return table(("GPU", "PID", "started", "time", "GPU busy", "memory busy", "most memory"), rows, None)


class UsageOptions(Options, frozen=True, kw_only=True):
    gpus: Gpus = None
    since: Annotated[float, Option("Only the processes that started at this time or later.", "TIME", _parse_time)] = 0.0
    csv: Annotated[bool, Option("Write CSV in place of the table.")] = False
    timeout: DriverTimeout = None
    json: JsonFile = None


@command(UsageOptions)
def usage(options: UsageOptions) -> int:
    """List the processes that have used this node's GPUs, from the driver's accounting."""
    if options.csv and options.json == STDOUT:
        raise bad_usage("--csv", "It cannot be used with --json -.", "Give one of them.")
    outputs = Outputs(json=(options.json, json_kind(UsageDocument)))
    found = read_usage(options.gpus, options.since, options.timeout)
    print_findings(*found.findings)
    failed, processes = bool(failures(found.findings)), found.processes
    text = csv_text(Process.__struct_fields__, map(astuple, processes)) if options.csv else _table(processes)
    outputs.write("" if failed else text, json=found.to_json)
    return int(failed)
