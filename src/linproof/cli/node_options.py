"""The options that the commands about a node share."""

from typing import Annotated

import typer

from linproof.core.errors import bad_usage
from linproof.hpl.options import seconds_of
from linproof.policy.site import LONGEST_TIMEOUT_SECONDS

MachineFile = Annotated[
    str | None,
    typer.Option(
        "--machine",
        metavar="FILE",
        help="A saved machine: linproof's JSON, `nvidia-smi -q -x`, `nvidia-smi topo -m` or hwloc XML.",
    ),
]
PolicyFile = Annotated[
    str | None,
    typer.Option("--policy", metavar="FILE", help="Default: $LINPROOF_POLICY, or /etc/linproof/policy.toml if there."),
]
Gpus = Annotated[str | None, typer.Option("--gpus", metavar="0,2", help="Only these, by number, UUID or serial.")]
Timeout = Annotated[
    str | None,
    typer.Option("--timeout", "-t", metavar="TIME", help="A driver that is silent this long is stuck. Default: 30s."),
]


def duration(flag: str, text: str | None) -> float | None:
    if text is None:
        return None
    if (seconds := seconds_of(flag, text)) > LONGEST_TIMEOUT_SECONDS:
        raise bad_usage(flag, f"{text} is over an hour, the limit.", "Give a shorter time.")
    return seconds


def refuse_together(given: dict[str, object]) -> None:
    if len(flags := [flag for flag, value in given.items() if value]) > 1:
        raise bad_usage(flags[0], f"It cannot be used with {flags[1]}.", "Give one of them.")
