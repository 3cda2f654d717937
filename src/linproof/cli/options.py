"""The options that several commands share."""

import sys
from typing import Annotated, Any

import typer

from linproof import __version__
from linproof.cli.streams import put


def _option(flag: str, metavar: str, text: str, panel: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel=panel, show_default=False)


def _print_version(asked: bool) -> None:
    if asked:
        put(sys.stdout, f"linproof {__version__}\n")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")]

_PROBLEM, _PLACE, _BY_HAND = "Problem", "Where it runs", "Binding by hand, as in NVIDIA's hpl.sh"

DatArgument = Annotated[
    str | None,
    typer.Argument(metavar="HPL.dat", help="The tests to run. Options override it.", show_default=False),
]
DatOption = Annotated[str | None, _option("--dat", "FILE", "The HPL.dat, as NVIDIA's hpl.sh takes it.", _PROBLEM)]
Size = Annotated[
    str | None,
    _option("--size", "N|max|80%", "The order, or the share of memory. Default: about a minute's work.", _PROBLEM),
]
Nb = Annotated[int | None, _option("--nb", "NB", "The block size.", _PROBLEM)]
Grid = Annotated[str | None, _option("--grid", "PxQ", "The process grid.", _PROBLEM)]
Math = Annotated[
    str, _option("--math", "fp64|emulated", "Emulated is INT8 in place of FP64, and no TOP500 figure.", _PROBLEM)
]
Moduli = Annotated[int | None, _option("--moduli", "8..16", "Fewer are faster and less exact. Default: 14.", _PROBLEM)]
Hybrid = Annotated[bool, _option("--hybrid", "", "Use host memory and CPUs beside the GPUs.", _PROBLEM)]
Ranks = Annotated[int | None, _option("--ranks", "COUNT", "Ranks to start. Default: one a GPU or NUMA node.", _PLACE)]
Device = Annotated[str, _option("--device", "auto|cpu|gpu", "Default: the GPUs, if there are any.", _PLACE)]
GpuMemory = Annotated[str | None, _option("--gpu-memory", "SIZE", "Use no more of each GPU: 40GB.", _PLACE)]
RanksPerGpu = Annotated[int, _option("--ranks-per-gpu", "COUNT", "Let this many ranks share a GPU.", _PLACE)]
Transport = Annotated[
    str | None, _option("--transport", "nccl|mpi", "Between GPUs. Default: NCCL, where it can serve.", _PLACE)
]
Hostfile = Annotated[str | None, _option("--hostfile", "FILE", "Run on these hosts, reached by ssh.", _PLACE)]
Here = Annotated[bool, _option("--here", "", "Run on this node alone, even if it is a login node.", _PLACE)]
Timeout = Annotated[
    str, _option("--timeout", "TIME", "End the job after this long without progress. Default: 10m.", _PLACE)
]
GpuAffinity = Annotated[str | None, _option("--gpu-affinity", "0:1", "A GPU for each rank of a node.", _BY_HAND)]
CpuAffinity = Annotated[str | None, _option("--cpu-affinity", "0-11:12-23", "CPUs for each.", _BY_HAND)]
MemAffinity = Annotated[str | None, _option("--mem-affinity", "0:1", "A NUMA node for each.", _BY_HAND)]
UcxAffinity = Annotated[str | None, _option("--ucx-affinity", "mlx5_0:mlx5_1", "A NIC for each.", _BY_HAND)]
Html = Annotated[
    str | None, typer.Option("--html", metavar="FILE", help="Write the report as a page too.", show_default=False)
]
Json = Annotated[
    str | None,
    typer.Option(
        "--json",
        metavar="FILE",
        help="Write JSON too; `-` is stdout, in place of the text.",
        show_default=False,
    ),
]
