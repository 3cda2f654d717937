"""The flags of NVIDIA's hpl.sh that linproof does not share. A script that was written for it may still have them."""

import inspect
from typing import Annotated, Any

import typer

from linproof.cli.parameters import parameter
from linproof.core.errors import bad_usage
from linproof.core.options import only_value, path
from linproof.hpl.problem import PROBLEM

_BINDS_ITSELF = "Leave it out: linproof binds its ranks by itself."
FIXES = {
    "config": _BINDS_ITSELF,
    "cpu-cores-per-rank": f"{_BINDS_ITSELF} Leave out --cpu-affinity too, whose entries there may be NUMA nodes.",
    "cuda-compat": "Leave it out. For a driver before 580, install linproof's cuda12 extra.",
    "exec-name": "Leave it out: linproof is the program.",
    "ucx-tls": "Leave it out, and set UCX_TLS.",
}


def refused_flag(flag: str, fix: str, whose: str = "hpl.sh") -> inspect.Parameter:
    def refuse(value: object) -> None:
        if value:
            raise bad_usage(f"--{flag}", f"It is a flag of NVIDIA's {whose}, which linproof does not take.", fix)

    kind = bool if flag == "cuda-compat" else str
    option = typer.Option(f"--{flag}", hidden=True, callback=refuse)
    return parameter(flag.replace("-", "_"), Annotated[kind, option], kind())


_DAT = typer.Option("--dat", metavar="FILE", help="The HPL.dat, as NVIDIA's hpl.sh takes it.", rich_help_panel=PROBLEM)
PARAMETERS = (
    parameter("dat_option", Annotated[list[str] | None, _DAT]),
    *map(refused_flag, FIXES, FIXES.values()),
    parameter("no_multinode", Annotated[bool, typer.Option("--no-multinode", hidden=True)], False),
)


def take_dat_option(given: dict[str, Any]) -> None:
    if (name := only_value("--dat", given["dat_option"], path)) is not None:
        if given["dat"] is not None:
            raise bad_usage("--dat", "An HPL.dat is named twice.", "Name one.")
        given["dat"] = name
