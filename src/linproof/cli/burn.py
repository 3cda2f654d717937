"""`linproof burn`."""

import shlex
import shutil
from typing import Annotated, get_args

import typer

from linproof.cli import node_options, options
from linproof.cli.outputs import Outputs
from linproof.cli.streams import say
from linproof.core.credentials.masking import masked_command
from linproof.core.errors import Interrupted, bad_usage
from linproof.hpl.options import choice, seconds_of
from linproof.launch.resources import DeviceChoice

_LONGEST_SECONDS = 90 * 86400


def _time(flag: str, text: str) -> object:
    return typer.Option(flag, metavar="TIME", help=text, show_default=False)


def _seconds(flag: str, text: str) -> float:
    if (seconds := seconds_of(flag, text)) > _LONGEST_SECONDS:
        raise bad_usage(flag, f"{text} is over 90 days, the limit.", "Give a shorter time.")
    return seconds


def burn(
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder for the results.", show_default=False)],
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- COMMAND]", help="Repeat this on each node, in place of Linpack.", show_default=False
        ),
    ] = None,
    duration: Annotated[
        str | None, _time("--duration", "Total time under load: 30s, 8h. Default: the policy's hours, or 1h.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Carry on with the burn that DIR holds.")] = False,
    stagger: Annotated[str | None, _time("--stagger", "Spread the start of the first load over this long.")] = None,
    timeout: Annotated[
        str, _time("--timeout", "A node or load that is silent this long has hung. Default: 2m.")
    ] = "2m",
    device: Annotated[
        str | None, typer.Option(metavar="auto|cpu|gpu", help="Default: the GPUs, if there are any.")
    ] = None,
    hostfile: options.Hostfile = None,
    here: options.Here = False,
    policy: node_options.PolicyFile = None,
    html: options.Html = None,
    json: options.Json = None,
) -> None:
    """Burn in this node, this Slurm allocation or a file's hosts, and name what is faulty."""
    from linproof.burnin import campaign
    from linproof.burnin.store import campaign_file
    from linproof.cli.burn_display import BurnDisplay
    from linproof.cli.report import give_report

    node_options.refuse_together({"--hostfile": hostfile, "--here": here})
    if command and not hostfile and not shutil.which(command[0]):
        raise bad_usage(masked_command(command)[0], "No such program can be run.", "Give its path, after `--`.")
    request = campaign.BurnRequest(
        folder=out,
        resume=resume,
        duration=None if duration is None else _seconds("--duration", duration),
        stagger=0.0 if stagger in (None, "0", "0s") else _seconds("--stagger", stagger),
        timeout=_seconds("--timeout", timeout),
        device=choice("--device", device, get_args(DeviceChoice)),
        hostfile=hostfile,
        here=here,
        policy=policy,
        command=tuple(command or ()),
    )
    outputs = Outputs(policy, hostfile, campaign_file(out), to_come=out, json=json, html=html)
    display = BurnDisplay()
    try:
        report = campaign.burn(request, say, display)
    except Interrupted as interruption:
        display.clear()
        say(interruption.finding("the burn", f"Carry on with: linproof burn --resume --out {shlex.quote(out)}"))
        raise
    finally:
        display.clear()
    give_report(outputs, report)
    raise typer.Exit(int(report.verdict != "passed"))
