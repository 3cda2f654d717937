"""The answer of `linproof results`: which results of any HPL are valid, and which is the best."""

import math
from collections.abc import Iterable
from typing import Literal, TypeAlias

from msgspec.structs import asdict

from linproof.core.files import Document
from linproof.core.finding import Finding
from linproof.core.logs import shown_name
from linproof.hpl.report_reader import Reported, read_report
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


class ResultsDocument(Document, frozen=True, kw_only=True):
    COMMANDS = "`linproof results`"

    results: tuple[RankedResult, ...]
    findings: tuple[Finding, ...]


def rank_results(paths: Iterable[str]) -> ResultsDocument:
    """Read these reports, and mark the best valid result among them."""
    by_file = {shown_name(path): read_report(path) for path in paths}
    reports = [each for found in by_file.values() for each in found]
    best, fix = best_of(reports), "If the run failed, `linproof doctor` says why."
    empty = (name for name, found in by_file.items() if not found)
    return ResultsDocument(
        findings=tuple(Finding("no-results", "warn", name, "It holds no HPL result.", fix) for name in empty),
        results=tuple(
            RankedResult(
                **asdict(each.result), file=each.file, line=each.line, verdict=verdict(each.result), best=each is best
            )
            for each in reports
        ),
    )
