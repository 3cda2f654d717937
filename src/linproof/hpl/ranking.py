"""Which results of any HPL are valid, and which is the best."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

from msgspec.structs import asdict

from linproof.hpl.problem import MOST_ITERATIONS
from linproof.hpl.report_reader import Reported
from linproof.hpl.result import USUAL_THRESHOLD, Result

Validity: TypeAlias = Literal["passed", "failed", "unchecked", "invalid", "mixed-precision", "emulated"]


def verdict(result: Result) -> Validity:
    """Classify a result. Only "passed" is a valid Linpack result."""
    if result.passed is False:
        return "failed"
    if result.passed is None or result.residual is None:
        return "unchecked"
    if not (result.residual < USUAL_THRESHOLD and math.isfinite(result.gflops)):
        return "invalid"
    if (result.iterations or 0) > MOST_ITERATIONS:
        return "invalid"
    return "mixed-precision" if result.mixed_precision else "emulated" if result.math == "emulated" else "passed"


def best_of(reports: Iterable[Reported]) -> Reported | None:
    valid = (each for each in reports if verdict(each.result) == "passed")
    return max(valid, key=lambda each: each.result.gflops, default=None)


class RankedResult(Result, frozen=True, kw_only=True):
    """A result from the report of any HPL, with its position there and its verdict."""

    file: str
    line: int
    verdict: Validity
    best: bool


def ranked(reports: Sequence[Reported]) -> tuple[RankedResult, ...]:
    """Give each result its verdict, and mark the best valid one."""
    best = best_of(reports)
    return tuple(
        RankedResult(
            **asdict(each.result), file=each.file, line=each.line, verdict=verdict(each.result), best=each is best
        )
        for each in reports
    )
