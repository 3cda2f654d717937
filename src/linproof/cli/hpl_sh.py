"""The flags of NVIDIA's hpl.sh that linproof has no use for. A script that is moved over may still have them."""

import inspect
from typing import Annotated

import typer

from linproof.core.errors import bad_usage

_BINDS_ITSELF = "Leave it out: linproof binds its ranks by itself."
_FIXES = {
    "config": _BINDS_ITSELF,
    "cpu-cores-per-rank": f"{_BINDS_ITSELF} Leave out --cpu-affinity too, whose entries there may be NUMA nodes.",
    "cuda-compat": "Leave it out. For a driver before 580, install linproof's cuda12 extra.",
    "exec-name": "Leave it out: linproof is the program.",
    "ucx-tls": "Leave it out, and set UCX_TLS.",
}
_SWITCHES = ("cuda-compat", "no-multinode")


def _parameter(flag: str) -> inspect.Parameter:
    def refuse(value: object) -> None:
        if value and flag in _FIXES:
            raise bad_usage(f"--{flag}", "It is a flag of NVIDIA's hpl.sh, which linproof does not take.", _FIXES[flag])

    kind = bool if flag in _SWITCHES else str
    option = typer.Option(f"--{flag}", hidden=True, callback=refuse)
    name = flag.replace("-", "_")
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=kind(), annotation=Annotated[kind, option])


PARAMETERS = tuple(map(_parameter, dict.fromkeys((*_FIXES, *_SWITCHES))))
