"""Opening a run's JSON, and finding the result in it that qualifies for the TOP500."""

import math
from typing import Annotated

import msgspec

from linproof.core.errors import bad_usage
from linproof.core.files import read_text
from linproof.core.finding import Finding, failures
from linproof.core.logs import Block
from linproof.core.overwriting import MOST_DATA_BYTES
from linproof.core.units import format_rate
from linproof.hardware.recorded import RecordedNode
from linproof.hpl.problem import Problem
from linproof.hpl.result import USUAL_THRESHOLD, Result, shape
from linproof.launch.binding import Placement
from linproof.results.documents import DocumentReader

_FIX = "Name the file that `linproof run --json FILE` has written."
_Count = Annotated[int, msgspec.Meta(ge=1)]


class _RunResult(Result, frozen=True):
    """A result of linproof's own solver, which has all of these fields."""

    nb: _Count
    p: _Count
    q: _Count
    seconds: float


class Run(msgspec.Struct, frozen=True):
    complete: bool
    results: tuple[_RunResult, ...]
    ranks: tuple[Placement, ...]
    findings: tuple[Finding, ...] = ()
    configuration: tuple[RecordedNode, ...] = ()


def read_run(file: str) -> Run:
    reader = DocumentReader(file)
    reader.feed(Block(1, read_text(file, MOST_DATA_BYTES, "linproof's JSON", if_unread=_FIX)))
    if len(found := reader.documents()) != 1:
        evidence = (
            f"It holds {len(found):,} JSON documents." if found else "It holds no JSON that linproof has written."
        )
        raise bad_usage(file, evidence, _FIX)
    if (document := found[0].parsed()).command != "run":
        whose = f"that of `linproof {document.command}`" if document.command else "not that of a run"
        raise bad_usage(file, f"Its JSON is {whose}.", _FIX)
    run: Run = document.convert(Run)
    for result in run.results:
        if result.p * result.q > len(run.ranks):
            raise bad_usage(file, f"It lists too few ranks for its grid of {result.p}x{result.q}.", _FIX)
    return run


def _is_consistent(result: Result) -> bool:
    if not (result.n > 0 and 0 < result.seconds < math.inf and 0 < (result.started or 0) < math.inf):
        return False
    return math.isclose(result.gflops, Problem(result.n, result.nb).flops / result.seconds / 1e9, rel_tol=1e-6)


def _refusal(result: Result) -> Finding | None:
    """Return why a result is no TOP500 figure, or None if it is one."""

    def refused(name: str, evidence: str, fix: str) -> Finding:
        return Finding(name, "fail", shape(result), evidence, fix)

    residual = math.nan if result.residual is None else result.residual
    if result.passed is False:
        evidence = f"It failed its check, with a scaled residual of {residual:.3g}."
        fix = "Find the faulty node or GPU with `linproof burn`, and run it again."
        is_strict = residual < USUAL_THRESHOLD and not result.mixed_precision
        return refused("residual-failed", evidence, "Write 16.0 as the threshold." if is_strict else fix)
    if result.mixed_precision or result.math == "mixed":
        evidence = f"Its {format_rate(result.gflops)} are in mixed precision, and so are no TOP500 figure."
        fix = "It belongs to the HPL-MxP list, at hpl-mxp.org."
        if result.matrix == "dominant":
            fix = "Such a run belongs to the HPL-MxP list, at hpl-mxp.org, but with --matrix mild."
        return refused("mixed-precision", evidence, f"{fix} For the TOP500, run it with --math fp64.")
    if result.math != "fp64":
        how = "is emulated in INT8" if result.math == "emulated" else "is not recorded as FP64"
        evidence = f"Its arithmetic {how}, and the TOP500 asks for operations in double precision."
        return refused("not-fp64", evidence, "Run it with --math fp64.")
    if result.passed is None or result.residual is None:
        return refused("residual-unchecked", "Its answer was not checked.", "Write 16.0 as the threshold.")
    if not 0 <= residual < USUAL_THRESHOLD:
        evidence = f"Its scaled residual of {residual:.3g} passed only because the threshold was above 16."
        return refused("threshold-too-lax", evidence, "The answer is wrong. Run it again with 16.0 as the threshold.")
    if not _is_consistent(result):
        evidence = "Its rate does not follow from its size and its times."
        return refused("result-inconsistent", evidence, "Give the file as --json wrote it, of a run with N above 0.")
    return None


def qualifying_result(run: Run, file: str) -> tuple[Result | None, list[Finding]]:
    """Return the fastest result that qualifies, with findings. A wrong answer in any test refuses the whole run."""
    cause = "".join(f" {each.evidence}" for each in failures(run.findings)[:1])
    if not run.results:
        return None, [Finding("no-results", "fail", file, f"The run finished no test.{cause}", "Run it again.")]
    judged = [(result, _refusal(result)) for result in run.results]
    # One finding of each kind is enough for a sweep of many tests.
    refusals = list({each.id: each for _, each in reversed(judged) if each}.values())
    best = max((result for result, refusal in judged if not refusal), key=lambda each: each.gflops, default=None)
    if best is None or any(each.id in ("residual-failed", "threshold-too-lax") for each in refusals):
        return None, refusals
    findings = [msgspec.structs.replace(each, severity="info") for each in refusals]
    if not run.complete:
        evidence = f"Not all tests of this run were done. The figures are from one that was.{cause}"
        findings.append(Finding("run-incomplete", "warn", file, evidence))
    return best, findings
