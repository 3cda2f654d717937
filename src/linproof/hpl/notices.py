"""What is said beside a result: that it is no FP64 figure, or why it failed."""

from linproof.core.finding import Finding
from linproof.hpl.problem import DEFAULT_MODULI
from linproof.hpl.result import USUAL_THRESHOLD, Result


def emulation_notices(result: Result) -> list[str]:
    return [emulation_notice(result.moduli or 0)] if result.math == "emulated" else []


def emulation_notice(moduli: int) -> str:
    return f"FP64 is emulated in INT8, with {moduli} moduli: this is not a TOP500 figure."


def mixed_notice(matrix: str) -> str:
    notice = f"This is HPL-MxP on the {matrix} matrix: mixed precision, not FP64, and not a TOP500 figure."
    if matrix == "dominant":
        notice += " That matrix passes even with no LU, so it is only for tests and for comparing with older results."
    return notice


def residual_failure(result: Result, threshold: float) -> Finding | None:
    if result.passed is not False or result.residual is None:
        return None
    subject = f"N = {result.n}, NB = {result.nb}, {result.p}x{result.q}"
    evidence = f"The scaled residual is {result.residual:.3g}, and must be below {threshold:g}."
    fix = "The answer is wrong. Suspect memory, a core or a GPU: run each node and GPU alone to find which."
    if result.math == "emulated" and (result.moduli or 0) < DEFAULT_MODULI:
        fix = f"{result.moduli} moduli may be too few for this check: run it with {DEFAULT_MODULI}."
    if result.residual < USUAL_THRESHOLD:
        fix = f"The answer passes the usual threshold: write {USUAL_THRESHOLD} in HPL.dat."
    return Finding("residual-failed", "fail", subject, evidence, fix)
