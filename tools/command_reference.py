"""docs/commands.md, from the options that the commands declare."""

import argparse

from typer.main import get_command

from linproof.cli import bind
from linproof.cli.applications import drop_in_application, linproof_application
from linproof.cli.healthmon import healthmon
from linproof.cli.run import xhpl

_OPENING = """\
<!-- Written by tools/generate_docs.py. -->
# Commands

Results go to stdout. Notes and progress go to stderr: a live bar on a terminal, and a line now and then in a log.
Each output is written whatever happens to the others; one that cannot be is the failure `write-failed`.
A length of time is `90s`, `10m` or `2h`. In a SIZE, `GB` is 10^9 bytes, and `GiB` and `G` are 2^30.

| Exit status | Meaning |
|---|---|
| 0 | Passed, perhaps with warnings or with the residual check off |
| 1 | A test failed or could not run, a verdict is [incomplete](verdicts.md), or a finding has severity `fail` |
| 2 | Bad usage, or a malformed file or one past [its limit](interfaces.md#limits-on-input) |
| 128 + signal | Ctrl-C, SIGTERM or SIGHUP. `monitor` takes SIGTERM for its normal end |

`check --nagios` has Nagios's statuses, and `bind` the program's. `results` gives 0 whatever the verdicts that it reads.
The status of `check --prolog` and of [`nvidia-healthmon`](health.md#nvidia-healthmon) says whether to take the node out
of service.
"""
_PAGES = {
    "linproof run": "running.md",
    "linproof plan": "clusters.md#job-scripts",
    "linproof inventory": "health.md#inventory",
    "linproof check": "health.md#levels",
    "linproof config": "production.md#settings",
    "linproof usage": "production.md#accounting",
    "linproof monitor": "production.md#monitoring",
    "linproof burn": "acceptance.md#what-a-burn-does",
    "linproof report": "verdicts.md",
    "linproof results": "doctor.md#results",
    "linproof doctor": "doctor.md#doctor",
    "linproof bind": "clusters.md#binding-other-programs",
    "xhpl": "migrating.md",
    "nvidia-healthmon": "health.md#nvidia-healthmon",
}


def commands():
    """By the words that start each."""
    of_linproof = get_command(linproof_application(None)).commands
    return {f"linproof {name}": command for name, command in of_linproof.items()} | {
        "xhpl": get_command(drop_in_application(xhpl)),
        "nvidia-healthmon": get_command(drop_in_application(healthmon)),
    }


def _row(flags, value, text):
    shown = ", ".join(f"`{' '.join(filter(None, (flag, value)))}`" for flag in flags or [""])
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in (shown, text)) + " |"


def _rows(command):
    for each in command.params:
        if each.param_type_name == "argument":
            yield _row((), each.metavar, each.help)
        elif not each.hidden:
            yield _row(each.opts, each.metavar, each.help + " Required." * each.required)


def _rows_of_bind():
    """It alone uses argparse."""
    yield _row((), "-- PROGRAM...", "The program, with its arguments.")
    for action in bind.parser()._actions:
        if action.dest != "help" and action.help != argparse.SUPPRESS:
            yield _row(action.option_strings, action.metavar, action.help)


def command_reference():
    found = commands()
    of_run = list(_rows(found["linproof run"]))
    sections = [_OPENING]
    for name, command in found.items():
        rows = list(_rows_of_bind() if name == "linproof bind" else _rows(command))
        text = f"{command.help} [More]({_PAGES[name]})."
        if name != "linproof run" and set(of_run) <= set(rows):
            rows = [row for row in rows if row not in of_run]
            text += f"\nIt takes the options of `run`{', and:' if rows else '.'}"
        table = ["", "| Option | Meaning |", "|---|---|", *rows] if rows else []
        sections.append("\n".join((f"## `{name}`", "", text, *table, "")))
    return "\n".join(sections)
