"""Commands that take a request: the options of a run are declared here, once."""

import inspect
from collections.abc import Callable
from typing import Any

from linproof.cli import hpl_sh, options
from linproof.core.errors import bad_usage
from linproof.hpl.options import make_request
from linproof.hpl.request import DEFAULT_TIMEOUT_SECONDS, Request


def _request(
    dat: options.DatArgument = None,
    *,
    dat_option: options.DatOption = None,
    size: options.Size = None,
    nb: options.Nb = None,
    grid: options.Grid = None,
    math: options.Math = "fp64",
    moduli: options.Moduli = None,
    hybrid: options.Hybrid = False,
    ranks: options.Ranks = None,
    device: options.Device = "auto",
    gpu_memory: options.GpuMemory = None,
    ranks_per_gpu: options.RanksPerGpu = 1,
    transport: options.Transport = None,
    hostfile: options.Hostfile = None,
    here: options.Here = False,
    timeout: options.Timeout = f"{DEFAULT_TIMEOUT_SECONDS:g}",
    gpu_affinity: options.GpuAffinity = None,
    cpu_affinity: options.CpuAffinity = None,
    mem_affinity: options.MemAffinity = None,
    ucx_affinity: options.UcxAffinity = None,
) -> Request:
    given = dict(locals())
    if given.pop("dat_option") is not None:
        if dat is not None:
            raise bad_usage("--dat", "An HPL.dat is named twice.", "Name one.")
        given["dat"] = dat_option
    return make_request(**given)


def takes_request(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the options above in place of the command's first parameter."""
    shared = inspect.signature(_request).parameters
    _, *own = inspect.signature(command).parameters.values()

    def with_options(**given: Any) -> None:
        command(_request(**{name: given[name] for name in shared}), **{each.name: given[each.name] for each in own})

    parameters = [*shared.values(), *own, *hpl_sh.PARAMETERS]
    with_options.__name__, with_options.__doc__ = command.__name__, command.__doc__
    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options
