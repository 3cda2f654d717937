"""netlib HPL's report, with exactly its layout, so that existing parsers keep working."""

import math
import time
from collections.abc import Iterable, Sequence

from linproof.hpl.dat.record import Dat
from linproof.hpl.notices import emulation_notice, emulation_notices, mixed_notice, steps_of_refinement
from linproof.hpl.problem import SolverOptions
from linproof.hpl.result import EPSILON, Result

RULE = "=" * 80
_DASHES = "-" * 80
_HEADING = "T/V                N    NB     P     Q               Time                 Gflops"
_LEGEND = """
An explanation of the input/output parameters follows:
T/V    : Wall time / encoded variant.
N      : The order of the coefficient matrix A.
NB     : The partitioning blocking factor.
P      : The number of process rows.
Q      : The number of process columns.
Time   : Time in seconds to solve the linear system.
Gflops : Rate of execution for solving the linear system.

The following parameter values will be used:
"""
_ORDERS = ("Left", "Crout", "Right")
_BROADCASTS = ("1ring", "1ringM", "2ring", "2ringM", "Blong", "BlongM")
_FORMS = ("transposed form", "no-transposed form")
_VALUES_PER_LINE = 8

SKIPPED_TEST = (
    "HPL ERROR from process # 0, on line 0 of function HPL_pdtest:\n"
    ">>> [0,0] Memory allocation failed for A, x and b. Skip. <<<\n\n"
)


def as_text(lines: Iterable[str]) -> str:
    return "".join(line + "\n" for line in lines)


def _listed(label: str, values: Sequence[object]) -> str:
    starts = range(0, len(values), _VALUES_PER_LINE)
    rows = ("".join(f"{value:>8} " for value in values[at : at + _VALUES_PER_LINE]) for at in starts)
    return f"{label:<7}:" + ("\n" + " " * 8).join(rows)


def title(version: str, hardware: str, solver: SolverOptions, origin: str) -> list[str]:
    """Return the lines that say which program and benchmark this is. `origin` names the program that it follows."""
    name, method = "High-Performance Linpack benchmark", ["LU with partial pivoting in FP64"]
    if solver.is_mixed:
        name = "HPL-MxP  --  the mixed-precision Linpack benchmark"
        method = ["LU without pivoting in low precision, then GMRES in FP64", mixed_notice(solver.matrix)]
    elif solver.is_emulated:
        method = ["LU with partial pivoting", emulation_notice(solver.moduli)]
    return [
        f"linproof {version}  --  {name}",
        f"An independent implementation, with {origin}",
        *method,
        f"On {hardware}",
    ]


def preamble(dat: Dat, version: str, hardware: str, solver: SolverOptions) -> str:
    swaps = ("Binary-exchange", "Spread-roll (long)", f"Mix (threshold = {dat.swap_threshold})")
    lines = [
        RULE,
        *title(version, hardware, solver, "the input and report of netlib's HPLinpack"),
        RULE,
        _LEGEND,
        _listed("N", dat.ns),
        _listed("NB", dat.nbs),
        f"PMAP   : {dat.pmap.capitalize()}-major process mapping",
        _listed("P", [p for p, _ in dat.grids]),
        _listed("Q", [q for _, q in dat.grids]),
        _listed("PFACT", [_ORDERS[code] for code in dat.pfacts]),
        _listed("NBMIN", dat.nbmins),
        _listed("NDIV", dat.ndivs),
        _listed("RFACT", [_ORDERS[code] for code in dat.rfacts]),
        _listed("BCAST", [_BROADCASTS[code] for code in dat.bcasts]),
        _listed("DEPTH", dat.depths),
        f"SWAP   : {swaps[dat.swap]}",
        f"L1     : {_FORMS[dat.l1]}",
        f"U      : {_FORMS[dat.u]}",
        f"EQUIL  : {'yes' if dat.equil else 'no'}",
        f"ALIGN  : {dat.align} double precision words",
        "",
    ]
    if dat.checked:
        lines += [
            _DASHES,
            "",
            "- The matrix A is randomly generated for each test.",
            "- The following scaled residual check will be computed:",
            "      ||Ax-b||_oo / ( eps * ( || x ||_oo * || A ||_oo + || b ||_oo ) * N )",
            f"- The relative machine precision (eps) is taken to be {EPSILON:26.6e}",
            f"- Computational tests pass if scaled residuals are less than {dat.threshold:19.1f}",
            "",
        ]
    return as_text(lines)


def _mixed_lines(result: Result) -> list[str]:
    if not result.mixed_precision:
        return []
    steps = steps_of_refinement(result.iterations or 0)
    figures = f"HPL-MxP: {result.matrix} matrix, {steps}, LU alone at {result.lu_gflops or 0:.4e} Gflops"
    return [figures, mixed_notice(result.matrix)]


def result_block(result: Result, *, first: bool) -> str:
    """Format one result. Without the residual check, only the first result has a heading."""
    started = result.started or 0.0
    # The row itself is marked, so that it does not pass for FP64 once grep has taken it out of the report.
    mark = "  HPL-MxP" if result.mixed_precision else ""
    lines = [RULE, _HEADING, _DASHES] if first or result.residual is not None else []
    lines += [
        f"{result.variant}{result.n:12d} {result.nb:5d} {result.p:5d} {result.q:5d} "
        f"{result.seconds:18.2f}    {result.gflops:19.4e}{mark}",
        *_mixed_lines(result),
        *emulation_notices(result),
        f"HPL_pdgesv() start time {time.ctime(started)}",
        "",
        f"HPL_pdgesv() end time   {time.ctime(started + result.seconds)}",
        "",
    ]
    if result.residual is None:
        return as_text(lines)
    verdict = "PASSED" if result.passed else "FAILED"
    lines += [_DASHES, f"||Ax-b||_oo/(eps*(||A||_oo*||x||_oo+||b||_oo)*N)= {result.residual:16.8e} ...... {verdict}"]
    if (norms := result.norms) and not result.passed and not math.isnan(result.residual):
        lines += [
            f"||Ax-b||_oo  . . . . . . . . . . . . . . . . . = {norms.r_inf:18.6f}",
            f"||A||_oo . . . . . . . . . . . . . . . . . . . = {norms.a_inf:18.6f}",
            f"||A||_1  . . . . . . . . . . . . . . . . . . . = {norms.a_1:18.6f}",
            f"||x||_oo . . . . . . . . . . . . . . . . . . . = {norms.x_inf:18.6f}",
            f"||x||_1  . . . . . . . . . . . . . . . . . . . = {norms.x_1:18.6f}",
            f"||b||_oo . . . . . . . . . . . . . . . . . . . = {norms.b_inf:18.6f}",
        ]
    return as_text(lines)


def closing(dat: Dat, results: Sequence[Result], skipped: int) -> str:
    passed = sum(result.passed is True for result in results)
    counts = [(len(results), "completed without checking,")]
    if dat.checked:
        counts = [
            (passed, "completed and passed residual checks,"),
            (len(results) - passed, "completed and failed residual checks,"),
        ]
    counts.append((skipped, "skipped because of illegal input values."))
    lines = [RULE, "", f"Finished {len(results) + skipped:6d} tests with the following results:"]
    lines += (f"{count:15d} tests {outcome}" for count, outcome in counts)
    return as_text([*lines, _DASHES, "", "End of Tests.", RULE])
