"""The report of `xhpl_mxp`. Its result lines have the layout of NVIDIA's HPL-MxP, so that existing parsers read it."""

import time
from collections.abc import Sequence

from linproof.hpl.dat.record import Dat
from linproof.hpl.notices import mixed_notice
from linproof.hpl.problem import Problem, SolverOptions
from linproof.hpl.report import RULE, as_text, title
from linproof.hpl.result import EPSILON, Result

_RESULT = " ****** HPL MxP Result    ****** "
CLOSING = "End of Tests.\n"


def preamble(dat: Dat, version: str, hardware: str, solver: SolverOptions, loops: int) -> str:
    settings: dict[str, Sequence[object]] = {
        "nprow": [p for p, _ in dat.grids],
        "npcol": [q for _, q in dat.grids],
        "order": [dat.pmap],
        "n": dat.ns,
        "nb": dat.nbs,
        "test-loop": [loops],
    }
    echoed = (f"   --{name:<9} = {' '.join(map(str, values))}" for name, values in settings.items())
    opening = title(version, hardware, solver, "the flags and result lines of xhpl_mxp")
    return as_text([RULE, *opening, RULE, "", " ****** HPL MxP Settings ****** ", "", *echoed, ""])


def _dotted(name: str, value: float) -> str:
    return f"  {name:<16}{'. ' * 17:<43}={value:16.6E}"


def _phases(result: Result) -> list[str]:
    """Return the times of the LU and of the refinement. Parsers look for AVG, but all ranks are timed as one."""
    if not result.lu_gflops:
        return []
    lu_seconds = Problem(result.n, result.nb).flops / result.lu_gflops / 1e9
    lines = [f"LU seconds: AVG = {lu_seconds:.2f}, for all ranks together"]
    if result.norms:
        lines.append(f"Solver iteration {result.iterations:2}, L-infinite residual = {result.norms.r_inf:.8e}")
    return [
        *lines,
        f"Iterative Solver seconds: AVG = {max(result.seconds - lu_seconds, 0):.2f}, for all ranks together",
    ]


def _check(result: Result, threshold: float) -> list[str]:
    if not (norms := result.norms):
        return []
    figures = {"  EPS": EPSILON, "  Threshold": threshold, "||Ax-b||_oo": norms.r_inf, "||A   ||_oo": norms.a_inf}
    figures |= {"||x   ||_oo": norms.x_inf, "||b   ||_oo": norms.b_inf}
    formula = "||Ax-b||_oo / (EPS * (||A||_oo * ||x||_oo + ||b||_oo) * N)"
    verdict = "PASSED" if result.passed else "FAILED"
    return [*map(_dotted, figures, figures.values()), f"  {formula} ={result.residual:16.6E} ...... {verdict}"]


def result_block(result: Result, threshold: float, loop: int, loops: int) -> str:
    """Format one result. On CPUs the rate "per GPU" is that of a rank."""
    devices, started = len(result.gpus) or result.p * result.q, result.started or 0.0

    def rate(name: str, gflops: float, meaning: str) -> str:
        return f"{name:>13} = {gflops:.4e}, per GPU = {gflops / devices:10.2f} ------ {meaning}"

    shape = f"N = {result.n}, NB = {result.nb}, NPROW = {result.p}, NPCOL = {result.q}"
    lines = [
        f"Start time {time.ctime(started)}",
        *_phases(result),
        f"End time   {time.ctime(started + result.seconds)}",
    ]
    lines += ["", _RESULT, "", *_check(result, threshold), ""]
    lines += [
        f"    {shape}, SLOPPY-TYPE = {'FP16' if result.device == 'gpu' else 'FP32'}",
        rate("GFLOPS", result.gflops, "The whole solve: the HPL-MxP figure"),
        rate("LU GFLOPS", result.lu_gflops or 0, "The LU alone, without refinement"),
        f"    MATRIX = {result.matrix}, ITERATIONS = {result.iterations}, SECONDS = {result.seconds:.6g}",
        f"    {mixed_notice(result.matrix)}",
    ]
    return as_text([*lines, "", _RESULT, "", f" ****** test loop {loop} of {loops} done   ****** ", ""])


def skipped_block(problem: Problem) -> str:
    return f"Skipped, since it does not fit in memory: {problem.label}\n\n"
