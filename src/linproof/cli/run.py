"""`linproof run` and `xhpl`."""

import os

import typer
from msgspec.structs import replace

from linproof.cli import options
from linproof.cli.request import takes_request
from linproof.cli.signals import exit_on_signal
from linproof.cli.streams import say
from linproof.core.errors import Interrupted, LinproofError, UsageError
from linproof.hpl.events import Event, Listener, Stopped
from linproof.hpl.request import Request
from linproof.launch.launchers import world_to_join


@takes_request
def run(request: Request, *, json: options.Json = None) -> None:
    """Run Linpack. With no arguments: on all the GPUs of this node or job, for about a minute."""
    _run(request, json, drop_in=False)


@takes_request
def xhpl(request: Request, *, json: options.Json = None, version: options.Version = False) -> None:
    """Run the tests of ./HPL.dat, as netlib's xhpl does. With no launcher it starts the ranks itself."""
    _run(replace(request, dat_path=request.dat_path or "HPL.dat"), json, drop_in=True)


def _run(request: Request, json: str | None, *, drop_in: bool) -> None:
    from linproof.cli.run_display import RunDisplay
    from linproof.hpl.events import Outcome
    from linproof.hpl.run import execute

    program = ("xhpl",) if drop_in else request.program
    request = replace(request, program=program if json is None else (*program, "--json", json))
    outcome, launcher = Outcome(), world_to_join(os.environ)
    speaks = launcher is None or launcher.rank == 0

    def quietly(event: Event) -> None:
        outcome(event)
        # Rank 0 tells of results. Only this rank knows why it ends the job.
        if isinstance(event, Stopped):
            say(*event.findings)

    display = RunDisplay(outcome, request, json, drop_in=drop_in)
    listener: Listener = display if speaks else quietly
    if launcher:
        exit_on_signal(lambda finding: listener(Stopped(finding)) if speaks else None)
    else:
        display.check_json()

    try:
        execute(request, listener)
    except Interrupted as interruption:
        listener(Stopped(interruption.finding()))
        raise
    except UsageError as error:
        say(*(error.findings if speaks else ()))
        raise typer.Exit(error.exit_status) from None
    except LinproofError as error:
        if speaks:
            listener(Stopped(error.findings[-1], error.findings[:-1]))
        raise typer.Exit(error.exit_status) from None
    raise typer.Exit(0 if outcome.passed else 1)
