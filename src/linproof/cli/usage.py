"""`linproof usage`."""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated

import typer
from msgspec.structs import astuple

from linproof.api import checking
from linproof.cli import node_options, options
from linproof.cli.csv_text import csv_text
from linproof.cli.outputs import Outputs, json_text
from linproof.cli.streams import say
from linproof.cli.text import table
from linproof.machine import naming
from linproof.machine.accounting import Account, Process, read_accounts
from linproof.policy.site import Policy
from linproof.records.errors import bad_usage
from linproof.records.finding import Finding, failures
from linproof.records.machine import Machine
from linproof.records.notation import describe_gpu, format_bytes, format_seconds

_SWITCH_ON = "As root: nvidia-smi -pm 1; nvidia-smi -am 1. Only processes that start after that are recorded."


def _moment(text: str) -> float:
    try:
        return float(int(text)) if text.isdigit() else datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        fix = "Write 2026-01-31T08:00, or seconds since 1970."
        raise bad_usage("--since", f"{text[:40]!r} is not a time.", fix) from None


def _findings(machine: Machine, accounts: list[Account]) -> Iterator[Finding]:
    """A failure only if no GPU has a record."""
    host, is_total = machine.host or "node", not any(account.enabled for account in accounts)
    if not accounts:
        evidence = (
            f"There is no GPU to account for: {machine.stuck or machine.driver_error or 'the driver shows none'}."
        )
        yield Finding("no-gpu", "fail", host, evidence, "`linproof check` says more.")
    for account in accounts:
        subject = describe_gpu(host, account.gpu)
        if account.enabled is None:
            evidence = f"Its accounting cannot be read: {account.reason}."
            yield Finding("accounting-unreadable", "fail" if is_total else "warn", subject, evidence)
        elif not account.enabled:
            yield Finding("accounting-off", "fail" if is_total else "warn", subject, "Accounting is off.", _SWITCH_ON)
        elif account.full:
            evidence = "The driver's buffer is full, so the oldest processes may be missing."
            yield Finding("accounting-full", "info", subject, evidence, "Save them after each job, in an epilog.")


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
    seconds = checking.patience(Policy(), node_options.duration("--timeout", timeout))
    request = checking.CheckRequest(Policy(), gpus=None if gpus is None else naming.split_names(gpus), timeout=seconds)
    node = checking.view_of(request)
    chosen = checking.chosen_gpus(node, request)
    accounts = read_accounts(node.machine.gpus if chosen is None else chosen, seconds)
    processes = [each for account in accounts for each in account.processes if each.started >= first]
    processes.sort(key=lambda each: (each.started, each.gpu))
    findings = list(_findings(node.machine, accounts))

    say(*findings)
    text = csv_text(Process.__struct_fields__, map(astuple, processes)) if csv else _table(processes)
    outputs.give("" if failures(findings) else text, json=lambda: json_text(processes=processes, findings=findings))
    raise typer.Exit(int(bool(failures(findings))))
