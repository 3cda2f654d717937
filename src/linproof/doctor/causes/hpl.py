"""Faults in HPL's input and result, and advice for a run that passed but was slow."""

import re
from collections.abc import Iterator

from linproof.core.units import format_rate
from linproof.doctor.diagnosis import Diagnosis, advice, cause
from linproof.doctor.facts import Facts
from linproof.doctor.fixes import MATRIX_SHARE, MOST_RANKS, fitting_n, gib, grid_for, matrix_bytes
from linproof.doctor.patterns import Quote
from linproof.hardware.machine import Gpu
from linproof.hardware.nvidia.data_sheets import data_sheet_gflops
from linproof.hpl.dat.layout import THRESHOLD, lines_of
from linproof.hpl.notices import after_refinement, slow_refinement
from linproof.hpl.plan.grids import grids_for
from linproof.hpl.ranking import best_of
from linproof.hpl.result import USUAL_THRESHOLD, Result, shape

_LEAST_MEMORY_SHARE = 0.4
# A run that reaches the second share needs no advice.
_LEAST_SHARE_OF_PEAK, _GOOD_SHARE_OF_PEAK = 0.5, 0.85
_LEAST_SECONDS = 5
_LEAST_BYTES_A_RANK = 32e6
# The smallest, the largest and a good NB, by whether the matrix is on GPUs.
_BLOCKS = {False: (64, 1024, 256), True: (192, 4096, 1024)}
_LONGEST_GRID = 4


def input_file(facts: Facts) -> Iterator[Diagnosis]:
    seen = facts.seen("dat-error")
    for file in facts.files.dats:
        quotes, whys, fixes = [], [], []
        for fault in (file.faults[:-1] or file.faults)[:5]:
            line = int(match[1]) if (match := re.search(r", line (\d+)$", fault.subject)) else 1
            quotes.append(file.quote(line))
            whys.append(f"Line {line} of HPL.dat: {fault.evidence}")
            fixes.append(f"Line {line}: {fault.fix}")
        if quotes:
            # netlib misreads some faults in silence, and runs.
            conclude = advice if facts.reports and not seen else cause
            yield conclude("dat-malformed", " ".join(whys), " ".join(fixes), quotes, seen)
    if absent := facts.seen("dat-missing"):
        fix = "Change to the file's folder before the launch. In a container, mount it and give the path inside."
        yield cause("dat-missing", "HPL does not find its input file.", fix, absent)
    elif seen := seen or (facts.seen("illegal-input") if not facts.seen("needs-processes") else []):
        fix = "Give the doctor the HPL.dat that this run read, and it names the line. Look for blank or shifted lines."
        yield cause("dat-malformed", "HPL refuses a value in its HPL.dat.", fix, seen)


def wrong_answer(facts: Facts) -> Iterator[Diagnosis]:
    failed = [each for each in facts.reports if each.result.passed is False]
    if not (failed or facts.seen("residual-failed")):
        return
    residual = failed[0].result.residual if failed else None
    why = "The answer of HPL-MxP is wrong" if failed and failed[0].result.mixed_precision else "The answer is wrong"
    why += "." if residual is None else f": the scaled residual is {residual:.3g}{after_refinement(failed[0].result)}."
    fix = (
        "Run each node and each GPU alone. If one part fails, or the residual changes from run to run, suspect that "
        "part's memory, cooling or clocks. If all fail alike, change the BLAS, the MPI or the compiler's options."
    )
    if failed and all(each.result.residual is not None and each.result.residual < USUAL_THRESHOLD for each in failed):
        why = f"The scaled residual of {residual:.3g} is acceptable, but above the threshold that HPL.dat sets."
        fix = f"Write {USUAL_THRESHOLD} on {lines_of(THRESHOLD)} of HPL.dat."
    results = [Quote(each.file, each.line, f"{shape(each.result)}: failed") for each in failed]
    yield cause("residual-failed", why, fix, facts.seen("residual-failed") or results)


def many_steps(facts: Facts) -> Iterator[Diagnosis]:
    for each in facts.reports:
        if warning := slow_refinement(each.result):
            where = Quote(each.file, each.line, f"HPL-MxP, {shape(each.result)}: passed")
            yield advice("refinement-slow", warning.evidence, warning.fix, [where])
            return


def _peak_of_a_gpu(facts: Facts) -> float | None:
    return data_sheet_gflops(Gpu(0, name=facts.gpu_name)) if facts.matrix_on_gpus else None


def share_of_peak(facts: Facts) -> float | None:
    """Return the best run's share of the data sheet's peak, assuming one GPU for each rank."""
    best, peak = best_of(facts.reports), _peak_of_a_gpu(facts)
    return best.result.gflops / (best.result.p * best.result.q * peak) if best and best.result.p and peak else None


def _too_small(facts: Facts, run: Result, nb: int) -> tuple[str, str] | None:
    """Return why N is too small and what to set, unless the log shows that a larger one is no faster or fails."""
    tried = [each.result.n for each in facts.files.all_reports] + ([facts.problem.n] if facts.problem else [])
    if max(tried) > run.n:
        return None
    ranks = run.p * run.q
    memory = (facts.gpu_bytes or 0) * ranks if facts.matrix_on_gpus else (facts.host_bytes or 0) * (facts.nodes or 1)
    if matrix_bytes(run.n) < _LEAST_MEMORY_SHARE * memory:
        why = f"The matrix fills {matrix_bytes(run.n) / memory:.0%} of {gib(memory)}. The rate rises with N."
        return why, f"Set N = {fitting_n(memory, nb)}, which fills {MATRIX_SHARE:.0%}."
    fix = f"Raise N until 8 N^2 bytes fill about {MATRIX_SHARE:.0%} of the memory."
    if not memory and run.seconds is not None and run.seconds < _LEAST_SECONDS:
        return f"The solve took {run.seconds:.2f} s, too short to reach the machine's rate.", fix
    if not memory and matrix_bytes(run.n) / ranks < _LEAST_BYTES_A_RANK:
        why = f"Each rank holds only {matrix_bytes(run.n) / ranks / 1e6:.2g} MB of the matrix, so it mostly waits."
        return why, f"{fix} Check also that ranks times threads is at most the number of cores."
    return None


def slow_run(facts: Facts) -> Iterator[Diagnosis]:
    """Advise on the fastest of all runs, and never a setting that another run shows to be slower."""
    best = best_of(facts.files.all_reports)
    if best is None or best not in facts.reports or best.result.nb is None:
        return
    run, share = best.result, share_of_peak(facts)
    if share is not None and share >= _GOOD_SHARE_OF_PEAK:
        return
    ranks = run.p * run.q
    where = [Quote(best.file, best.line, f"N = {run.n}, NB = {run.nb}, {run.p} x {run.q}: {format_rate(run.gflops)}")]
    others = [each.result for each in facts.files.all_reports if each.result.nb and each.result.n >= run.n]
    least, most, good = _BLOCKS[facts.matrix_on_gpus]
    is_good_nb = least <= run.nb <= most or any(least <= each.nb <= most for each in others)

    if too_small := _too_small(facts, run, run.nb if is_good_nb else good):
        yield advice("n-too-small", *too_small, where)
    if not is_good_nb:
        fault = "small for fast matrix products" if run.nb < least else "large to spread the work"
        yield advice("poor-nb", f"NB = {run.nb} is too {fault}.", f"Set NB = {good}, and try values around it.", where)
    short, long = sorted((run.p, run.q))
    squarer_is_slower = any(each.p * each.q == ranks and min(each.p, each.q) > short for each in others)
    is_long = long > _LONGEST_GRID * short and ranks < MOST_RANKS and min(grids_for(ranks)[0]) > short
    if is_long and not squarer_is_slower:
        why = f"A {run.p} x {run.q} grid is far from square, so its ranks exchange more than they need to."
        yield advice("poor-grid", why, f"Set {grid_for(ranks)}.", where)
    if share is not None and share < _LEAST_SHARE_OF_PEAK:
        why = (
            f"Each GPU gives {format_rate(run.gflops / ranks)}, which is {share:.0%} of the "
            f"{format_rate(_peak_of_a_gpu(facts) or 0)} on the data sheet of the {facts.gpu_name}."
        )
        fix = "Follow any other advice first. Then run one GPU alone: if that is fast, look at binding and the network."
        yield advice("low-rate", why, fix, where)


RULES = (input_file, wrong_answer, many_steps, slow_run)
