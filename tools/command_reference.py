"""Generate docs/commands.md from the options that the commands declare."""

import argparse

from typer.main import get_command

from linproof.cli import bind
from linproof.cli.applications import drop_in_application, linproof_application
from linproof.cli.healthmon import healthmon
from linproof.cli.run import xhpl, xhpl_mxp

_OPENING = """\
<!-- Written by tools/generate_docs.py. -->
# Commands

Results go to stdout. Notes and progress go to stderr: a live bar on a terminal, and occasional lines in a log.
If one output cannot be written, the failure is `write-failed`, and the other outputs are still written.
Write a duration as `90s`, `10m` or `2h`. In a SIZE, `GB` is 10^9 bytes, and `GiB` and `G` are 2^30.
Only `--nb` and `--grid` may be repeated with different values. Any other such repetition is refused.

| Exit status | Meaning |
|---|---|
| 0 | Passed, possibly with warnings or with the residual check off |
| 1 | A test failed or could not run, a verdict is [incomplete](verdicts.md), or a finding has severity `fail` |
| 2 | Bad usage, or a file that is malformed or exceeds [its limit](interfaces.md#limits-on-input) |
| 128 + signal | Ctrl-C, SIGTERM or SIGHUP. `monitor` treats SIGTERM as a normal exit |

`check --nagios` uses Nagios's exit statuses, and `bind` exits with the program's status. `results` exits with 0 even if
it reads failed tests. The status of `check --prolog` and of [`nvidia-healthmon`](health.md#nvidia-healthmon) says
whether to take the node out of service. An incomplete check of
[saved files](saved-files.md#verdict-and-exit-status) may exit with 0. `compare` exits with 1 if
[something got worse, or nothing can be compared](comparing.md#verdict-and-exit-status). `submit` exits with 1 if
[the run does not qualify, or its power was asked for and does not](submitting.md#exit-status).
"""
_PAGES = {
    "linproof run": "running.md",
    "linproof plan": "clusters.md#job-scripts",
    "linproof tune": "tuning.md",
    "linproof bench": "bench.md",
    "linproof inventory": "health.md#inventory",
    "linproof check": "health.md#levels",
    "linproof config": "production.md#settings",
    "linproof usage": "production.md#accounting",
    "linproof monitor": "production.md#monitoring",
    "linproof burn": "acceptance.md#what-a-burn-does",
    "linproof report": "verdicts.md",
    "linproof compare": "comparing.md",
    "linproof submit": "submitting.md",
    "linproof results": "doctor.md#results",
    "linproof doctor": "doctor.md#doctor",
    "linproof bind": "clusters.md#binding-other-programs",
    "xhpl": "migrating.md",
    "xhpl_mxp": "migrating.md#from-nvidias-hpl-mxp",
    "nvidia-healthmon": "health.md#nvidia-healthmon",
}


def commands():
    """Return every command by its full name, such as "linproof run"."""
    subcommands = get_command(linproof_application(None)).commands
    return {f"linproof {name}": command for name, command in subcommands.items()} | {
        "xhpl": get_command(drop_in_application(xhpl)),
        "xhpl_mxp": get_command(drop_in_application(xhpl_mxp)),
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


def _bind_rows():
    """Yield the table rows of `bind`, the only command that uses argparse."""
    yield _row((), "-- PROGRAM...", "The program, with its arguments.")
    for action in bind.parser()._actions:
        if action.dest != "help" and action.help != argparse.SUPPRESS:
            yield _row(action.option_strings, action.metavar, action.help)


def command_reference():
    found = commands()
    run_rows = list(_rows(found["linproof run"]))
    sections = [_OPENING]
    for name, command in found.items():
        rows = list(_bind_rows() if name == "linproof bind" else _rows(command))
        text = f"{command.help} [More]({_PAGES[name]})."
        lacking = [row.split("`")[1].split()[0] for row in run_rows if row not in rows]
        if name != "linproof run" and len(lacking) <= 1:
            rows, but = [row for row in rows if row not in run_rows], "".join(f" except `{each}`" for each in lacking)
            text += f"\nIt takes the options of `run`{but}{', and also these:' if rows else '.'}"
        table = ["", "| Option | Meaning |", "|---|---|", *rows] if rows else []
        sections.append("\n".join((f"## `{name}`", "", text, *table, "")))
    return "\n".join(sections)
