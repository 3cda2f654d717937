"""The options of `linproof run`, `xhpl`, `xhpl_mxp`, `linproof plan` and `linproof tune`."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Literal, Self, TypeAlias

import msgspec
from msgspec.structs import replace

from linproof.backends.comm.base import PivotChoice, TransportChoice
from linproof.core.errors import bad_usage
from linproof.core.options import (
    NUMBER,
    JsonFile,
    Option,
    Parser,
    bad_value,
    byte_count,
    choice,
    path,
    seconds,
    whole_number,
)
from linproof.hardware.options import MachineFiles
from linproof.hpl.dat.layout import MOST_VALUES
from linproof.hpl.dat.record import Dat
from linproof.hpl.mxp_flags import mxp_words
from linproof.hpl.nvidia_variables import nvidia_settings
from linproof.hpl.problem import PROBLEM, Hybrid, SolverOptions
from linproof.launch.affinity import Affinity
from linproof.launch.hosts import MOST_NODES
from linproof.launch.launchers import launch_line
from linproof.launch.options import (
    DEVICE,
    WHERE,
    CpuAffinity,
    GpuAffinity,
    Here,
    Hostfile,
    Hosts,
    MemAffinity,
    RanksPerGpu,
    UcxAffinity,
)
from linproof.launch.resources import DeviceChoice

MOST_RANKS = 1 << 16
EMIT_KINDS = ("dat", "sbatch", "pbs", "lsf", "sge", "docker", "enroot", "apptainer")
Program: TypeAlias = Literal["linproof run", "xhpl", "xhpl_mxp", "linproof.run", "linproof tune", "linproof.tune"]
RankOrder: TypeAlias = Literal["row", "column"]
# Such as 1,024, 8,192 and 12,032. But 64,128 is a list.
_THOUSANDS = re.compile(r"(?<![0-9])(?:[0-9],[0-9]{3}|[0-9]{1,3},0[0-9]{2})(?![0-9])")


class MemoryShare(msgspec.Struct, frozen=True):
    """A size that is given as a fraction of the memory. 1 means as much as fits."""

    fraction: float

    def __str__(self) -> str:
        return "max" if self.fraction == 1 else f"{100 * self.fraction:g}%"


def _size(flag: str, value: object) -> int | MemoryShare:
    text = str(value).strip().lower()
    if re.fullmatch(r"[0-9]+", text):
        return whole_number(0)(flag, text)
    match = re.fullmatch(NUMBER + "%", "100%" if text == "max" else text)
    if match and 0 < float(match[1]) <= 100:
        return MemoryShare(float(match[1]) / 100)
    raise bad_value(flag, value, "a size", "Give N in plain digits, a share such as 80%, or max.")


def _items(value: object) -> list[Any]:
    """Return the items of a Python list, or else the value alone."""
    with contextlib.suppress(TypeError):  # NumPy's array of one number claims to be iterable.
        if isinstance(value, Iterable) and not isinstance(value, str | bytes):
            return list(value)
    return [value]


def _one_or_several(flag: str, items: Iterable[object], parse: Parser) -> Any:
    """Parse each item, and each comma-separated part of a text. Return a single value alone, and several as a tuple."""
    parts = [part for each in items for part in (each.split(",") if isinstance(each, str) else [each])]
    if not 1 <= len(parts) <= MOST_VALUES:
        raise bad_usage(flag, f"It has {len(parts):,} values.", f"Give 1 to {MOST_VALUES}, as in an HPL.dat.")
    values = tuple(parse(flag, part) for part in parts)
    return values if values[1:] else values[0]


def _block_sizes(flag: str, value: object) -> Any:
    items = _items(value)
    for text in items:
        if isinstance(text, str) and (match := _THOUSANDS.search(text)):
            evidence = f"{match[0]!r} may be one number or two."
            fix = f"Write {match[0].replace(',', '')} without the comma, or give each number separately."
            raise bad_usage(flag, evidence, fix)
    return _one_or_several(flag, items, whole_number(1))


def _grid(flag: str, value: object) -> tuple[int, int]:
    text = "x".join(map(str, _items(value)))
    if match := re.fullmatch(r"([1-9][0-9]{0,5}) ?[xX\u00d7] ?([1-9][0-9]{0,5})", text.strip()):
        return int(match[1]), int(match[2])
    raise bad_value(flag, value, "a grid", "Write PxQ, such as 2x4.")


def grid_text(grid: tuple[int, int]) -> str:
    return "{}x{}".format(*grid)


def _grids(flag: str, value: object) -> Any:
    items = _items(value)
    # Python's (2, 4) is one grid. The command line's ["2", "4"] comes from two flags, and is none.
    is_pair = not isinstance(value, list) or not any(isinstance(each, str) for each in items)
    if is_pair and items and all(str(each).isdigit() for each in items):
        return _grid(flag, items if items[1:] else items[0])
    return _one_or_several(flag, items, _grid)


def _each_block_size(value: Any) -> tuple[int, ...]:
    return value if isinstance(value, tuple) else (value,)


def _each_grid(value: Any) -> tuple[tuple[int, int], ...]:
    return tuple(value) if isinstance(value[0], tuple) else (value,)


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:.12g}GB"


def _cpu_share(variable: str) -> float | None:
    """Return the CPUs' share, from a variable that gives the GPU's share."""
    if not (text := os.environ.get(variable, "").strip()):
        return None
    if not re.fullmatch(r"0*(\.[0-9]+|0\.?|1(\.0*)?)", text):
        raise bad_value(variable, text, "a fraction from 0 to 1", "Write the GPU's share: 0.85.")
    return round(1 - float(text), 9)


def _split_from_environment() -> Hybrid:
    text = os.environ.get("CPU_CORES_PER_GPU", "").strip()
    cores = whole_number(1)("CPU_CORES_PER_GPU", text) if text else None
    return Hybrid(_cpu_share("CUDA_DGEMM_SPLIT"), _cpu_share("CUDA_DTRSM_SPLIT"), cores)


class RunOptions(SolverOptions, frozen=True, kw_only=True):
    """The options of a run. They are checked in themselves, but not yet against any machine."""

    dat: Annotated[
        str | None,
        Option("The tests to run. Options override the file.", "HPL.dat", path, group=PROBLEM, is_argument=True),
    ] = None
    size: Annotated[
        int | MemoryShare | None,
        Option(
            "The order N of the matrix, or the share of memory that it fills. Default: about a minute's work.",
            "N|max|80%",
            _size,
            group=PROBLEM,
        ),
    ] = None
    # These two hold one value, or a tuple of several. Read them as `nbs` and `grids`.
    nb: Annotated[
        int | tuple[int, ...] | None,
        Option("The block size, or several: 512,1024.", "NB", _block_sizes, group=PROBLEM, entries=_each_block_size),
    ] = None
    grid: Annotated[
        tuple[int | tuple[int, int], ...] | None,
        Option("The process grid, or several: 2x4,1x8.", "PxQ", _grids, grid_text, PROBLEM, entries=_each_grid),
    ] = None
    pmap: Annotated[
        RankOrder | None,
        choice("Whether consecutive ranks fill a row or a column of the grid, as HPL.dat's PMAP.", RankOrder, PROBLEM),
    ] = None
    hybrid: Annotated[bool, Option("Use the host's memory and CPUs as well as the GPUs.", group=PROBLEM)] = False
    ranks: Annotated[
        int | None,
        Option(
            "How many ranks to start. Default: one for each GPU or NUMA node.",
            "COUNT",
            whole_number(1, MOST_RANKS),
            group=WHERE,
        ),
    ] = None
    device: Annotated[DeviceChoice, DEVICE] = "auto"
    gpu_memory: Annotated[
        int | None, Option("Use at most this much of each GPU's memory: 40GB.", "SIZE", byte_count, _gigabytes, WHERE)
    ] = None
    ranks_per_gpu: RanksPerGpu = 1
    transport: Annotated[
        TransportChoice,
        choice("How GPUs exchange data. Default: the fastest route that passes a test.", TransportChoice, WHERE),
    ] = "auto"
    pivots: Annotated[
        PivotChoice,
        choice("`host` sends pivots through the hosts, even between GPUs with peer access.", PivotChoice, WHERE),
    ] = "auto"
    hosts: Hosts = None
    hostfile: Hostfile = None
    here: Here = False
    timeout: Annotated[
        float, Option("End the job after this long without progress. Default: 10m.", "TIME", seconds(), group=WHERE)
    ] = 600.0
    gpu_affinity: GpuAffinity = None
    cpu_affinity: CpuAffinity = None
    mem_affinity: MemAffinity = None
    ucx_affinity: UcxAffinity = None
    json: JsonFile = None
    trace: Annotated[str | None, Option("Write every rank's timeline to this file, for Perfetto.", "FILE", path)] = None

    # The content of `dat`, once `with_dat` has read it.
    parsed_dat: Dat | None = None
    # How a hybrid run divides its work. None for any other run.
    split: Hybrid | None = None
    # The variables of NVIDIA's HPL that were set, with their values.
    nvidia_settings: tuple[tuple[str, int], ...] = ()
    # Only xhpl_mxp sets these: how often each test runs, its value for UCX_TLS, and its flags that have no effect.
    test_loop: int = 1
    ucx_tls: str | None = None
    ignored_flags: tuple[str, ...] = ()
    # How the run was asked for, so that a corrected command differs only in what was wrong.
    program: Program = "linproof run"

    def completed(self, given: Mapping[str, object]) -> Self:
        if "moduli" in given and not self.is_emulated:
            fix = "Add --math emulated, or leave it out."
            raise bad_usage("--moduli", "It sets the accuracy of an emulated run.", fix)
        if "matrix" in given and not self.is_mixed:
            fix = "Add --math mixed, or leave it out."
            raise bad_usage("--matrix", "It chooses the matrix of HPL-MxP.", fix)
        if self.hybrid and self.is_mixed:
            evidence = "HPL-MxP's update is far faster than the link to the host, so its matrix stays on the GPUs."
            raise bad_usage("--hybrid", evidence, "Leave out --hybrid, or --math mixed.")
        split = _split_from_environment() if self.hybrid else None
        # These variables belong to NVIDIA's FP64 HPL, and the options that replace them do not apply to HPL-MxP.
        return replace(self, split=split, nvidia_settings=() if self.is_mixed else nvidia_settings(os.environ))

    def with_dat(self) -> Self:
        """Read the HPL.dat. This is a step of its own, since under a launcher only rank 0 needs to have the file."""
        from linproof.hpl.dat.reader import read_dat

        return replace(self, parsed_dat=read_dat(self.dat)) if self.dat is not None and not self.parsed_dat else self

    @property
    def n(self) -> int | None:
        return self.size if isinstance(self.size, int) else None

    @property
    def affinity(self) -> Affinity:
        return Affinity(self.gpu_affinity, self.cpu_affinity, self.mem_affinity, self.ucx_affinity)

    @property
    def nbs(self) -> tuple[int, ...]:
        """The block sizes that --nb gives."""
        return _each_block_size(self.nb) if self.nb else ()

    @property
    def grids(self) -> tuple[tuple[int, int], ...] | None:
        """The grids to run, or None if the planner is to choose one."""
        if self.grid:
            return _each_grid(self.grid)
        return self.parsed_dat.grids if self.parsed_dat else None

    @property
    def ranks_needed(self) -> int | None:
        return max(p * q for p, q in self.grids) if self.grids else None

    def shell_command(self) -> str:
        words = mxp_words(self.part(RunOptions)) if self.program == "xhpl_mxp" else self.as_words()
        return f"{self.program.replace('.', ' ')} {shlex.join(words)}".rstrip()

    def command(self, launcher: str | None = None, ranks: int = 1, nodes: int = 1) -> str:
        """Return the command or Python call that asks for this run, under a launcher if one is named."""
        if launcher is None and self.program.startswith("linproof."):
            return f"{self.program}({self.as_keywords()})"
        return launch_line(launcher, ranks, nodes, self.shell_command())


class PlanOptions(RunOptions, frozen=True, kw_only=True):
    machine: MachineFiles = None
    nodes: Annotated[int | None, Option("Plan for K nodes like this one.", "K", whole_number(1, MOST_NODES))] = None
    emit: Annotated[
        str | None, choice(f"Write the plan as one of: {', '.join(EMIT_KINDS)}.", EMIT_KINDS, metavar="KIND")
    ] = None


class TuneOptions(RunOptions, frozen=True, kw_only=True):
    budget: Annotated[float, Option("Spend at most this long. Default: 5m.", "TIME", seconds())] = 300.0
    emit: Annotated[str | None, choice("Write the best setting as an HPL.dat.", ("dat",))] = None

    @classmethod
    @cache
    def declared(cls) -> dict[str, Option]:
        """Leave out --trace, since no trial is a run to look at."""
        return {name: option for name, option in super().declared().items() if name != "trace"}

    def completed(self, given: Mapping[str, object]) -> Self:
        return replace(super().completed(given), program="linproof tune")
