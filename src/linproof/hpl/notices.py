"""What is said beside a result: that it is no FP64 figure, why it failed, or why it is suspect."""

from linproof.core.finding import Finding
from linproof.core.text import count_of
from linproof.hpl.problem import DEFAULT_MODULI, MOST_ITERATIONS
from linproof.hpl.result import USUAL_THRESHOLD, Result

# From this N on, sound factors need 2 to 5 steps of refinement. A smaller matrix may be ill-conditioned by chance.
_STEADY_ORDER, _MOST_USUAL_ITERATIONS = 1000, 10
_FIND_THE_PART = "Suspect memory, a core or a GPU: run each node and GPU alone to find which."


def emulation_notices(result: Result) -> list[str]:
    return [emulation_notice(result.moduli or 0)] if result.math == "emulated" else []


def emulation_notice(moduli: int) -> str:
    return f"FP64 is emulated in INT8, with {moduli} moduli: this is not a TOP500 figure."


def mixed_notice(matrix: str | None) -> str:
    """Say that a result is not FP64, and name its matrix if that is known."""
    on_matrix = f" on the {matrix} matrix" if matrix else ""
    notice = f"This is HPL-MxP{on_matrix}: mixed precision, not FP64, and not a TOP500 figure."
    if matrix == "dominant":
        notice += " That matrix passes even with no LU, so it is only for tests and for comparing with older results."
    return notice


def steps_of_refinement(iterations: int) -> str:
    return f"{count_of(iterations, 'step')} of refinement"


def after_refinement(result: Result) -> str:
    """Return the words that follow a failed residual, to say how far refinement went. There are none in FP64."""
    if result.iterations is None:
        return ""
    limit = " (the most that HPL-MxP allows)" if result.iterations == MOST_ITERATIONS else ""
    return f" after {steps_of_refinement(result.iterations)}{limit}"


def _subject(result: Result) -> str:
    return f"N = {result.n}, NB = {result.nb}, {result.p}x{result.q}"


def result_findings(result: Result, threshold: float) -> list[Finding]:
    return list(filter(None, (residual_failure(result, threshold), slow_refinement(result))))


def residual_failure(result: Result, threshold: float) -> Finding | None:
    if result.passed is not False or result.residual is None:
        return None
    evidence = (
        f"The scaled residual is {result.residual:.3g}{after_refinement(result)}, and must be below {threshold:g}."
    )
    fix = f"The answer is wrong. {_FIND_THE_PART}"
    if result.math == "emulated" and (result.moduli or 0) < DEFAULT_MODULI:
        fix = f"{result.moduli} moduli may be too few for this check: run it with {DEFAULT_MODULI}."
    if result.mixed_precision and result.n < _STEADY_ORDER:
        fix = f"So small a matrix may need pivoting, which HPL-MxP does without: use an N of {_STEADY_ORDER} or more."
    elif result.mixed_precision:
        fix = f"The factors are too far off for refinement to correct. {_FIND_THE_PART}"
    if result.residual < USUAL_THRESHOLD:
        fix = f"The answer passes the usual threshold: write {USUAL_THRESHOLD} in HPL.dat."
    return Finding("residual-failed", "fail", _subject(result), evidence, fix)


def slow_refinement(result: Result) -> Finding | None:
    """Warn of a result that passed only after many steps, since refinement corrects the hardware's errors too."""
    steps = result.iterations or 0
    if not (result.passed and result.n >= _STEADY_ORDER and steps > _MOST_USUAL_ITERATIONS):
        return None
    evidence = f"It needed {steps_of_refinement(steps)}, and 2 to 5 are usual. Refinement can hide a damaged factor."
    fix = "Run it twice with --json. If the two digests differ, the hardware computes wrongly: linproof burn"
    return Finding("refinement-slow", "warn", _subject(result), evidence, fix)
