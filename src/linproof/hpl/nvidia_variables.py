"""The variables of NVIDIA's HPL that would change a run. linproof does not read them, and names its own options."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from linproof.core.finding import Finding, Severity
from linproof.hpl.mxp_flags import ignored_flags_note

if TYPE_CHECKING:
    from linproof.hpl.options import RunOptions


class _Variable(NamedTuple):
    # A warning if the run computes something else than the variable asks for, and a note if only its speed differs.
    severity: Severity
    # Takes the variable's value. Returns whether NVIDIA's HPL would act on it, and this run does not do the same.
    is_unmet: Callable[[int, "RunOptions"], bool]
    effect: str
    fix: str


_VARIABLES = {
    "HPL_EMULATE_DOUBLE_PRECISION": _Variable(
        "warn", lambda value, run: value > 0 and not run.is_emulated, "emulate FP64", "Add --math emulated."
    ),
    "HPL_DOUBLE_PRECISION_EMULATION_MANTISSA_BIT_COUNT": _Variable(
        "info", lambda value, run: run.is_emulated, "choose the accuracy of emulation", "Use --moduli."
    ),
    "HPL_OOC_MODE": _Variable(
        "warn",
        lambda value, run: value > 0 and not run.hybrid,
        "keep part of the matrix in host memory",
        "Add --hybrid.",
    ),
    "HPL_OOC_MAX_GPU_MEM": _Variable(
        "warn", lambda value, run: value > 0 and not run.gpu_memory, "limit its use of GPU memory", "Use --gpu-memory."
    ),
    "TEST_LOOPS": _Variable("warn", lambda value, run: value > 1, "repeat the solve", "Use `linproof burn`."),
    "HPL_P2P_AS_BCAST": _Variable(
        "info",
        lambda value, run: run.transport == "auto",
        "choose how panels are broadcast",
        "linproof takes the fastest route that passes a test. To choose one, use --transport.",
    ),
    "HPL_FCT_COMM_POLICY": _Variable(
        "info",
        lambda value, run: value == 1 and run.pivots != "host",
        "send pivots through the hosts",
        "Add --pivots host.",
    ),
}


def nvidia_settings(environment: Mapping[str, str]) -> tuple[tuple[str, int], ...]:
    """Return the name and value of each of these variables that is set to a number."""
    numbers = ((name, re.match(r"\s*-?[0-9]{1,9}", environment.get(name, ""))) for name in _VARIABLES)
    return tuple((name, int(number[0])) for name, number in numbers if number)


def unmet_settings(options: "RunOptions") -> Iterator[Finding]:
    """Yield what the run was given for one of NVIDIA's programs, and does not follow."""
    yield from ignored_flags_note(options.ignored_flags)
    for name, value in options.nvidia_settings:
        variable = _VARIABLES[name]
        if variable.is_unmet(value, options):
            evidence = f"It makes NVIDIA's HPL {variable.effect}. linproof does not read it."
            yield Finding("variable-ignored", variable.severity, f"{name}={value}", evidence, variable.fix)
