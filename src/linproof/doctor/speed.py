"""Advice for a run that passed, from its numbers."""

from collections.abc import Iterator

from linproof.core.units import format_rate
from linproof.doctor.diagnosis import Diagnosis, advice
from linproof.doctor.facts import Facts
from linproof.doctor.patterns import Quote
from linproof.doctor.remedies import MATRIX_SHARE, MOST_RANKS, fitting_n, gib, grid_for, matrix_bytes
from linproof.hardware.machine import Gpu
from linproof.hardware.nvidia.data_sheets import data_sheet_gflops
from linproof.hpl.plan.grids import grids_for
from linproof.hpl.ranking import best_of

_LEAST_MEMORY_SHARE = 0.4
_LEAST_SHARE_OF_PEAK = 0.5
_LEAST_SECONDS = 5
# The sound range of NB, and a good value: on CPUs, and on GPUs.
_BLOCKS = {False: (64, 1024, 256), True: (192, 4096, 1024)}
_LONGEST_GRID = 4


def _peak_of_a_gpu(facts: Facts) -> float | None:
    return data_sheet_gflops(Gpu(0, name=facts.gpu_name)) if facts.matrix_on_gpus else None


def share_of_peak(facts: Facts) -> float | None:
    """Of the best run, taking each rank to have a GPU."""
    best, peak = best_of(facts.reports), _peak_of_a_gpu(facts)
    return best.result.gflops / (best.result.p * best.result.q * peak) if best and peak else None


def slow_run(facts: Facts) -> Iterator[Diagnosis]:
    if (best := best_of(facts.reports)) is None:
        return
    run, on_gpus = best.result, facts.matrix_on_gpus
    ranks = run.p * run.q
    where = [Quote(best.file, best.line, f"N = {run.n}, NB = {run.nb}, {run.p} x {run.q}: {format_rate(run.gflops)}")]
    least, most, good = _BLOCKS[on_gpus]
    nb = run.nb if least <= run.nb <= most else good

    memory = (facts.gpu_bytes or 0) * ranks if on_gpus else (facts.host_bytes or 0) * (facts.nodes or 1)
    if matrix_bytes(run.n) < _LEAST_MEMORY_SHARE * memory:
        why = f"The matrix fills {matrix_bytes(run.n) / memory:.0%} of {gib(memory)}. The rate rises with N."
        yield advice("n-too-small", why, f"Set N = {fitting_n(memory, nb)}, which fills {MATRIX_SHARE:.0%}.", where)
    elif not memory and run.seconds < _LEAST_SECONDS:
        why = f"The solve took {run.seconds:.2f} s, too short to reach the machine's rate."
        fix = f"Raise N until 8 N^2 bytes fill about {MATRIX_SHARE:.0%} of the memory."
        yield advice("n-too-small", why, fix, where)
    if nb != run.nb:
        fault = "small for fast matrix products" if run.nb < least else "large to spread the work"
        why = f"NB = {run.nb} is too {fault}."
        yield advice("poor-nb", why, f"Set NB = {good}, and try values around it.", where)
    if (
        max(run.p, run.q) > _LONGEST_GRID * min(run.p, run.q)
        and ranks < MOST_RANKS
        and min(grids_for(ranks)[0]) > min(run.p, run.q)
    ):
        why = f"A {run.p} x {run.q} grid is far from square, so its ranks exchange more than they need to."
        yield advice("poor-grid", why, f"Set {grid_for(ranks)}.", where)
    if (share := share_of_peak(facts)) is not None and share < _LEAST_SHARE_OF_PEAK:
        why = (
            f"Each GPU gives {format_rate(run.gflops / ranks)}, which is {share:.0%} of the "
            f"{format_rate(_peak_of_a_gpu(facts) or 0)} on the data sheet of the {facts.gpu_name}."
        )
        fix = "Follow any other advice first. Then run one GPU alone: if that is fast, look at binding and the network."
        yield advice("low-rate", why, fix, where)
