"""`linproof bind`. It stands before every rank of a job, so it does without typer, which is slow to load."""

import argparse
import os
import shlex
import signal
import sys

from linproof.cli.streams import put, say
from linproof.core.finding import Finding
from linproof.core.text import printable, shown_command
from linproof.core.units import format_cpus
from linproof.hpl.options import make_request
from linproof.launch.launchers import detect_launcher
from linproof.launch.mpi_library import check_linkage
from linproof.launch.pinning import pin
from linproof.launch.resources import task_resources
from linproof.launch.task_binding import TaskOptions, bind_task

SUMMARY = "Give this rank of any program its GPU, cores, memory and NIC, and then become that program."
# As a shell reports them.
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        "linproof bind", "%(prog)s [OPTION]... -- PROGRAM [ARGUMENT]...", SUMMARY, allow_abbrev=False
    )
    add = made.add_argument
    add("--visible", choices=("one", "all"), default="one", help="all: for programs that pick their GPU by local rank")
    add("--dry-run", action="store_true", help="print this task's binding, and run nothing")
    add("--ranks-per-gpu", type=int, default=1, metavar="COUNT", help="let this many tasks share a GPU")
    for kind in ("gpu", "cpu", "mem", "ucx"):
        add(f"--{kind}-affinity", metavar="LIST", help="as for `linproof run`")
    add("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return made


def _parse(words: list[str]) -> argparse.Namespace:
    options, unknown = parser().parse_known_args(words)
    if unknown:
        parser().error(f"unrecognized arguments: {printable(shown_command(unknown))}")
    options.program = options.program[options.program[:1] == ["--"] :]
    if not options.program:
        parser().error("name the program, after --")
    return options


def bind(words: list[str]) -> None:
    options = vars(_parse(words))
    program, dry_run, show_all = options.pop("program"), options.pop("dry_run"), options.pop("visible") == "all"
    request = make_request(**options)
    kept = ["--visible=all"] * show_all + [f"--ranks-per-gpu={request.ranks_per_gpu}"] * (request.ranks_per_gpu > 1)
    command = shlex.join(["linproof", "bind", *kept, "--", *program])
    task = TaskOptions(request.affinity, request.ranks_per_gpu, show_all, command)
    resources, launcher = task_resources(os.environ), detect_launcher(os.environ)
    placement, variables, findings = bind_task(resources, task, os.environ)
    say(*findings)
    if launcher and launcher.rank == 0 and launcher.size != 1 and (mismatch := check_linkage(program[0], os.environ)):
        say(mismatch)

    if dry_run:
        places = {
            "GPU": placement.gpu,
            "CPUs": format_cpus(placement.cpus),
            "NUMA": placement.numa,
            "NIC": placement.nic,
        }
        where = ", ".join(f"{name} {'-' if value is None else value}" for name, value in places.items())
        settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
        line = f"rank {placement.rank} on {placement.host}: {where}: {settings} {shown_command(program)}"
        put(sys.stdout, printable(line) + "\n")
        return

    if (refusal := pin(placement, resources.machine)) and not (launcher and launcher.local_rank):
        say(refusal)
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(program[0], program, {**os.environ, **variables})
    except (OSError, ValueError) as error:
        evidence, fix = (
            f"It cannot be run: {getattr(error, 'strerror', error)}.",
            "Check its path and permissions.",
        )
        # It may be `NAME=value`, which a shell would have taken for a variable.
        [name] = shlex.split(shown_command(program[:1]))
        say(Finding("launch-failed", "fail", name, evidence, fix))
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE)
