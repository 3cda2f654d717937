"""The flags of NVIDIA's hpl-mxp.sh and xhpl_mxp, and their translation into linproof's options."""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, Self

import typer
from msgspec.structs import replace

from linproof.cli.hpl_sh import FIXES, refused_flag
from linproof.cli.parameters import Version, parameter
from linproof.core.errors import bad_usage
from linproof.core.options import Option, Parser, bad_value, flag_of, only_value, whole_number
from linproof.hpl.dat.reader import MOST_TESTS
from linproof.hpl.mxp_flags import IGNORED_FLAGS
from linproof.hpl.options import MOST_RANKS, RunOptions
from linproof.hpl.problem import PROBLEM, Math
from linproof.launch.options import WHERE

# NVIDIA's flags that mean the same as one of linproof's options.
_SYNONYMS = {"n": "size", "nporder": "pmap"}
# Releases before 25.09 give the size of the type in bytes.
_SLOPPY_TYPES = {"FP16": "FP16", "2": "FP16", "FP8": "FP8", "1": "FP8", "FP4": "FP4"}
# These turn something on or off, and may come without a value.
_SWITCHES = ("--mpi-use-mpi", "--use-host-mpi", "--skip-tests", "--monitor-gpu", "--fill-device")
_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|true|false", re.IGNORECASE)
_REFUSED = {flag: FIXES[flag] for flag in ("exec-name", "cuda-compat")}
_REFUSED["dat"] = "Give --n, --nb, --nprow and --npcol. To run an HPL.dat: xhpl --math mixed HPL.dat"


def _transports(flag: str, value: object) -> str:
    if not re.fullmatch(r"\^?[\w\\:]+(?:,[\w\\:]+)*", str(value), re.ASCII):
        raise bad_value(flag, value, "a list of UCX's transports", "Write it as for UCX_TLS: rc,sm,self.")
    return str(value)


class MxpOptions(RunOptions, frozen=True, kw_only=True):
    """The options of `xhpl_mxp`: those of a run that apply to HPL-MxP, and two of NVIDIA's."""

    math: Math = "mixed"
    test_loop: Annotated[
        int, Option("Solve this many times. Default: 1.", "COUNT", whole_number(1, MOST_TESTS), group=PROBLEM)
    ] = 1
    ucx_tls: Annotated[str | None, Option("Set UCX_TLS for the ranks.", "LIST", _transports, group=WHERE)] = None

    @classmethod
    @cache
    def declared(cls) -> dict[str, Option]:
        unused = ("dat", "math", "moduli", "hybrid")
        return {name: option for name, option in super().declared().items() if name not in unused}

    @classmethod
    def from_command_line(cls, given: Mapping[str, Any]) -> Self:
        ignored = _ignored_flags(given)
        return replace(super().from_command_line(given), program="xhpl_mxp", ignored_flags=ignored)


def _sloppy_type(flag: str, value: object) -> str:
    if (name := _SLOPPY_TYPES.get(str(value).strip().upper())) is None:
        raise bad_value(flag, value, "a type that linproof has", "Write FP16, or leave it out.")
    if name != "FP16":
        evidence = (
            f"It asks for {name}, which linproof does not run: since the list of June 2025, "
            "the rules of HPL-MxP allow nothing below 16-bit floating point."
        )
        raise bad_usage(flag, evidence, "Write --sloppy-type FP16, or leave it out.")
    return name


def _field(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_").lower()


def _parameter(flag: str, metavar: str = "", help: str = "") -> inspect.Parameter:
    option = typer.Option(flag, metavar=metavar, help=help, hidden=not help, rich_help_panel=PROBLEM)
    return parameter(_field(flag), Annotated[list[str] | None, option])


PARAMETERS = (
    _parameter("--n", "N", "The order of the matrix. The same as --size."),
    _parameter("--nprow", "P", "The rows of the process grid. With --npcol, the same as --grid."),
    _parameter("--npcol", "Q", "The columns of the process grid."),
    _parameter("--nporder", "row|column", "The same as --pmap."),
    _parameter("--sloppy-type", "FP16", "The type of the products on GPUs. FP8 and FP4 are refused."),
    parameter("version", Version, False),
    *map(_parameter, IGNORED_FLAGS),
    *(refused_flag(flag, fix, "container") for flag, fix in _REFUSED.items()),
)


def with_switch_values(words: Sequence[str]) -> list[str]:
    """Give the value 1 to each switch that has none, since typer cannot take a flag both with and without one."""
    pairs = pairwise((*words, "--"))
    return [f"{word}=1" if word in _SWITCHES and after.startswith("--") else word for word, after in pairs]


def translate_flags(given: dict[str, Any]) -> None:
    """Check NVIDIA's flags under their own names, and put their values in the place of linproof's."""

    def value(name: str, parse: Parser) -> str | None:
        if (word := only_value(flag_of(name), given[name], parse)) is not None:
            parse(flag_of(name), word)
        return word

    def put(name: str, own: str, word: str) -> None:
        if given[own]:
            raise bad_usage(flag_of(name), f"It sets the same as {flag_of(own)}.", "Give one of them.")
        given[own] = [word]

    value("sloppy_type", _sloppy_type)
    for name, own in _SYNONYMS.items():
        if (word := value(name, RunOptions.declared()[own].parse)) is not None:
            put(name, own, word)
    p, q = (value(name, whole_number(1, MOST_RANKS)) for name in ("nprow", "npcol"))
    if p and q:
        put("nprow", "grid", f"{int(p)}x{int(q)}")
    elif p or q:
        flag, other = ("--nprow", "--npcol") if p else ("--npcol", "--nprow")
        raise bad_usage(flag, f"It needs {other} too.", "Give both, or neither: then linproof chooses the grid.")


def _ignored_flags(given: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the given flags that have no effect. Each must have a number, or it may have taken the next flag."""
    for flag in IGNORED_FLAGS:
        for word in given[_field(flag)] or ():
            if not _NUMBER.fullmatch(word):
                raise bad_value(flag, word, "a number", "Give it one, or leave it out: it has no effect.")
    return tuple(flag for flag in IGNORED_FLAGS if given[_field(flag)])
