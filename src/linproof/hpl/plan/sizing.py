"""Choosing N and NB where the user gave none, and judging those that were given."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cache

from msgspec.structs import replace

from linproof.backends.comm.base import Routing
from linproof.core.finding import Finding
from linproof.core.units import format_bytes
from linproof.hpl.dat.record import Dat
from linproof.hpl.options import MemoryShare, RunOptions
from linproof.hpl.plan.capacity import ASSUMED_BYTES, Capacity, capacity, largest_n, out_of_memory, whole_blocks
from linproof.hpl.plan.cost import predicted_seconds
from linproof.hpl.plan.grids import grids_for
from linproof.hpl.plan.rates import Rates, rates_for
from linproof.hpl.plan.record import Forecast, Rank
from linproof.hpl.problem import Hybrid, Problem, SolverOptions, worthwhile_cpu_share
from linproof.hpl.solver.workspace import fullest_host_bytes, fullest_rank_bytes

DEFAULT_SECONDS = 60.0
LOW_EFFICIENCY = 0.85
# Beside a much faster update, the panels and the refinement weigh more.
LOW_MIXED_EFFICIENCY = 0.7
# NB by the order of the matrix on one rank. Deep updates are faster, but take memory and lengthen the tail.
_CPU_BLOCKS = ((4_000, 256), (1_000, 128), (0, 64))
_ONE_GPU_BLOCKS = ((24_000, 2048), (10_000, 1024), (0, 512))
# One GPU uses this NB from this N on, if its panels fit beside the matrix.
_DEEP_BLOCK, _DEEP_FROM = 4096, 60_000
_GPU_GRID_BLOCKS = ((6_000, 1024), (0, 512))
# The model chooses NB for a mixed run on GPUs. This is for GPUs whose speed is not known.
_MIXED_GPU_BLOCKS = ((60_000, 4096), (16_000, 2048), (0, 1024))
# With fewer blocks, inverting the diagonal ones would be much of the work, and the LU little.
FEWEST_MIXED_BLOCKS = 8
# The FP16 entries in 16 bytes, on whose boundaries tensor cores read fastest.
_FP16_ALIGNMENT = 8
_MODELLED_BLOCKS = (256, 512, 1024, 2048, 4096, 8192)
# The shares of the best rate at which a smaller NB, and a squarer grid, are preferred.
_AS_GOOD, _AS_GOOD_A_GRID = 0.97, 0.995
_COSTLY, _LEAST_ADVISED_SECONDS = 0.05, 0.5
# The CPU can help only while the host has columns left. After this share of them, 6% of the work remains.
_MOST_ON_HOST = 0.6
# A CPU share costs host memory and link time, so its predicted gain must exceed the model's error.
_LEAST_GAIN = 0.05


class Sizer:
    """Sizes problems for these ranks. A smaller grid uses the first of them."""

    def __init__(self, options: RunOptions, ranks: Sequence[Rank], routing: Routing) -> None:
        self._options, self._ranks, self._routing = options, ranks, routing
        self._on_gpus = ranks[0].gpu is not None
        self.capacity, self.rates = cache(self._capacity), cache(self._rates)
        self._seconds = cache(self._predicted_seconds)
        # Column-major keeps the ranks of a process column next to each other, and so on one node.
        dat = options.parsed_dat or Dat((), (), (), pmap="column" if self._on_gpus and len(ranks) > 1 else "row")
        self._dat = replace(dat, pmap=options.pmap or dat.pmap)

    def _shape(self, grid: tuple[int, int]) -> Problem:
        return Problem(0, 1, *grid, column_major=self._dat.pmap == "column", options=self._options.part(SolverOptions))

    def _capacity(self, grid: tuple[int, int]) -> Capacity:
        return capacity(self._options, self._ranks[: grid[0] * grid[1]], self._routing, self._shape(grid))

    def _rates(self, grid: tuple[int, int]) -> Rates | None:
        return rates_for(self._ranks, self._shape(grid), self._routing, self._options.split)

    def complete_dat(self) -> Dat:
        """Return the HPL.dat with the options applied to it, and with all missing values chosen."""
        return self._dat_for(self._options.grids) if self._options.grids else self._dat_with_best_grid()

    def _dat_for(self, grids: tuple[tuple[int, int], ...]) -> Dat:
        options = self._options
        ns = self._dat.ns if options.size is None else () if options.n is None else (options.n,)
        nbs = options.nbs or self._dat.nbs
        if not nbs:
            nbs = (self._block_size(ns[0], grids[0]) if ns else self._block_size_for_any_n(grids[0]),)
        ns = ns or (min(self._choose_n(nb, grid) for nb in nbs for grid in grids),)
        return replace(self._dat, ns=ns, nbs=nbs, grids=grids)

    def _dat_with_best_grid(self) -> Dat:
        """Let the model choose among the grids of GPUs. Other ranks get the squarest grid."""
        grids = grids_for(len(self._ranks))
        if not (self._on_gpus and self.rates(grids[0]) and self._options.n != 0):
            return self._dat_for((grids[0],))

        def rate(dat: Dat) -> float:
            fitting = filter(self.capacity(dat.grids[0]).holds, dat.shapes())
            return max((shape.flops / self._seconds(shape) for shape in fitting), default=0.0)

        dats = [self._dat_for((grid,)) for grid in grids]
        rates = list(map(rate, dats))
        return next(dat for dat, each in zip(dats, rates, strict=True) if each >= _AS_GOOD_A_GRID * max(rates))

    def _modelled_blocks(self, usual: Problem) -> Sequence[int]:
        """Return the block sizes among which the model chooses. There are none where measurements give the best."""
        if not (self._on_gpus and self.rates((usual.p, usual.q))):
            return ()
        if usual.options.is_mixed:
            return [nb for nb in _MODELLED_BLOCKS if nb <= max(usual.n // FEWEST_MIXED_BLOCKS, _MODELLED_BLOCKS[0])]
        if usual.options.is_emulated or usual.host_blocks:
            # Both gain from a deeper update than FP64 does, unless the GPU is slow at the panel's FP64.
            return _MODELLED_BLOCKS
        return [nb for nb in _MODELLED_BLOCKS if usual.nb <= nb <= _DEEP_BLOCK and usual.ranks > 1]

    def _block_size_for_any_n(self, grid: tuple[int, int]) -> int:
        n = self._choose_n(self._usual_block_size(None, grid), grid)
        usual = Problem(n, self._usual_block_size(n, grid), *grid, options=self.capacity(grid).solver)
        # A large NB may gain more than it loses by the smaller N that then fits.
        shapes = [Problem(self._choose_n(each, grid), each, *grid) for each in self._modelled_blocks(usual)]
        is_modelled = shapes and (self._options.is_emulated or not self._options.split)
        return self._fastest(shapes).nb if is_modelled else self._block_size(n, grid)

    def _usual_block_size(self, n: int | None, grid: tuple[int, int]) -> int:
        ranks = grid[0] * grid[1]
        table = _CPU_BLOCKS if not self._on_gpus else _ONE_GPU_BLOCKS if ranks == 1 else _GPU_GRID_BLOCKS
        if self._on_gpus and self._options.is_mixed:
            table = _MIXED_GPU_BLOCKS
        return next(nb for order, nb in table if n is None or n / math.sqrt(ranks) >= order)

    def _block_size(self, n: int, grid: tuple[int, int]) -> int:
        nb, room = self._usual_block_size(n, grid), self.capacity(grid)
        if not n:
            return nb
        usual = self._arranged(Problem(n, nb, *grid))
        if blocks := self._modelled_blocks(usual):
            shapes = (Problem(n, each, *grid) for each in blocks if each <= n)
            return self._fastest([*filter(room.holds, shapes)] or [usual]).nb
        is_one_gpu = self._on_gpus and usual.ranks == 1
        return _DEEP_BLOCK if is_one_gpu and n >= _DEEP_FROM and room.holds_unchanged(Problem(n, _DEEP_BLOCK)) else nb

    def _fastest(self, shapes: Sequence[Problem]) -> Problem:
        """Return the first shape that is about as fast as the best. Earlier shapes need less memory."""
        rates = [shape.flops / self._seconds(shape) for shape in shapes]
        return next(shape for shape, rate in zip(shapes, rates, strict=True) if rate >= _AS_GOOD * max(rates))

    def _arranged(self, shape: Problem) -> Problem:
        """Return the problem with its math mode, its columns on the host and its CPU share."""
        grid, hybrid = (shape.p, shape.q), self._options.split
        problem = self.capacity(grid).fitted(replace(shape, look_ahead=max(self._dat.depths) > 0))
        if hybrid and self._on_gpus:
            return _with_cpu_share(problem, hybrid, self.capacity(grid), self.rates(grid))
        return problem

    def _predicted_seconds(self, shape: Problem) -> float:
        """Return the predicted time, or 0 if the speed is not known."""
        rates = self.rates((shape.p, shape.q))
        return predicted_seconds(self._arranged(shape), rates) if rates else 0.0

    def _choose_n(self, nb: int, grid: tuple[int, int]) -> int:
        room, size = self.capacity(grid), self._options.size
        # If nothing fits, choose N = 1, which is then refused.
        largest = max(largest_n(room, nb, grid), 1)
        if isinstance(size, MemoryShare):
            entries = room.nominal_bytes * grid[0] * grid[1] / self._shape(grid).entry_bytes
            wanted = math.isqrt(int(size.fraction * entries))
            return min(largest, max(whole_blocks(wanted, nb), 1))
        if self._seconds(Problem(largest, nb, *grid)) <= DEFAULT_SECONDS:
            return largest
        sizes = range(0, largest, nb if self._seconds(Problem(nb, nb, *grid)) <= DEFAULT_SECONDS else 1)
        in_time = bisect_right(sizes, DEFAULT_SECONDS, key=lambda n: self._seconds(Problem(n, nb, *grid)))
        return max(sizes[in_time - 1], 1)

    def forecast(self, shape: Problem) -> Forecast:
        grid, problem = (shape.p, shape.q), self._arranged(shape)
        room, rates = self.capacity(grid), self.rates(grid)
        fits = room.holds_unchanged(problem) if room.source else None
        hybrid = problem.host_blocks, problem.cpu_share, fullest_host_bytes(problem)
        forecast = Forecast(*shape.shape, fullest_rank_bytes(problem), fits, None, None, None, *hybrid)
        if rates is None or shape.n == 0:
            return forecast
        seconds = predicted_seconds(problem, rates)
        efficiency = min(shape.flops / seconds / (rates.gemm_flops(shape.width) * shape.ranks), 1.0)
        return replace(forecast, seconds=seconds, gflops=shape.flops / seconds / 1e9, efficiency=efficiency)

    def _costly_block(self, forecasts: Sequence[Forecast]) -> Iterator[Finding]:
        """Warn if the NB of the longest test is slow, unless that N is also run with a good NB."""
        timed = [each for each in forecasts if each.fits is not False and (each.seconds or 0) >= _LEAST_ADVISED_SECONDS]
        given = max(timed, key=lambda each: (each.n, each.gflops or 0), default=None)
        if not (given and given.seconds and self._on_gpus and (self._options.nbs or self._dat.nbs)):
            return
        grid = given.p, given.q
        better = Problem(given.n, self._block_size(given.n, grid), *grid)
        if (loss := 1 - self._seconds(better) / given.seconds) > _COSTLY and self.capacity(grid).holds(better):
            evidence = f"It is predicted to be {loss:.0%} slower at N = {given.n} than NB = {better.nb}."
            yield Finding("nb-costly", "warn", f"NB = {given.nb}", evidence, f"Add --nb {better.nb}.")

    def _unaligned_blocks(self, forecasts: Sequence[Forecast]) -> Iterator[Finding]:
        """Warn of each NB that misaligns the FP16 operands. The model does not know what that costs."""
        if not (self._on_gpus and self._options.is_mixed):
            return
        for nb in dict.fromkeys(each.nb for each in forecasts if each.nb % _FP16_ALIGNMENT and each.nb < each.n):
            evidence = f"It is no multiple of {_FP16_ALIGNMENT}, so the FP16 update may be far slower than predicted."
            largest = max((each for each in forecasts if each.nb == nb), key=lambda each: each.n)
            better = self._block_size(largest.n, (largest.p, largest.q))
            yield Finding("nb-costly", "warn", f"NB = {nb}", evidence, f"Add --nb {better}.")

    def findings(self, forecasts: Sequence[Forecast]) -> Iterator[Finding]:
        too_large: dict[int, Forecast] = {}
        for forecast in forecasts:
            if forecast.fits is False:
                too_large.setdefault(forecast.n, forecast)
        for each in too_large.values():
            ranks = self._ranks[: each.p * each.q]
            if_hybrid = capacity(
                replace(self._options, split=Hybrid()), ranks, self._routing, self._shape((each.p, each.q))
            )
            yield out_of_memory(each, self.capacity((each.p, each.q)), if_hybrid, on_gpus=self._on_gpus)
        unaligned = {finding.subject: finding for finding in self._unaligned_blocks(forecasts)}
        yield from unaligned.values()
        yield from (finding for finding in self._costly_block(forecasts) if finding.subject not in unaligned)

        wants_share = self._options.split and self._options.split.cpu_share and self._on_gpus
        if wants_share and not any(each.cpu_share or each.fits is False for each in forecasts):
            evidence = "The CPUs get no share: there is no room for it in memory, or the matrix has too few blocks."
            fix = "Choose another N, or a smaller NB."
            yield Finding("cpu-share-unused", "warn", "CUDA_DGEMM_SPLIT", evidence, fix)

        if any(forecast.fits is None for forecast in forecasts):
            kind, fix = ("GPU", "Give --gpu-memory SIZE.") if self._on_gpus else ("host", "Give --size N.")
            evidence = f"The size of {kind} memory is not known: an automatic N assumes {format_bytes(ASSUMED_BYTES)}."
            yield Finding("memory-unknown", "warn", "the machine", evidence, fix)

        if any(forecast.n and forecast.seconds is None for forecast in forecasts):
            evidence = "Its speed is not known, so no time is predicted, and an automatic N is the largest that fits."
            yield Finding("speed-unknown", "info", "the machine", evidence)

        shared = [each for each in forecasts if each.p * each.q > 1 and each.fits is not False and each.efficiency]
        best = max(shared, key=lambda each: each.efficiency or 0, default=None)
        low, product = (LOW_MIXED_EFFICIENCY, "FP16 GEMM") if self._options.is_mixed else (LOW_EFFICIENCY, "dgemm")
        if self._on_gpus and best and best.efficiency and best.efficiency < low:
            test = f"N = {best.n}, NB = {best.nb} on {best.p}x{best.q}"
            evidence = f"{test} is predicted to reach {best.efficiency:.0%} of the GPUs' {product} rate."
            tune = "linproof tune --math mixed" if self._options.is_mixed else "linproof tune"
            fix = f"A larger N helps. `{tune}` finds the best NB and grid by measurement."
            yield Finding("low-predicted-efficiency", "warn", "the plan", evidence, fix)


def _with_cpu_share(problem: Problem, hybrid: Hybrid, room: Capacity, rates: Rates | None) -> Problem:
    """Give the CPUs a share if it helps. `problem` has the fewest host columns that fit."""
    share = hybrid.cpu_share
    if share is None:
        # This share from the model is measured again before the run.
        share = worthwhile_cpu_share(rates.cpu_flops, rates.update_flops(problem)) if rates and problem.n else 0.0
    helped = hybrid.sharing(problem, share)
    most = max(int(_MOST_ON_HOST * (problem.n // problem.nb)), problem.host_blocks)
    choices = range(max(problem.host_blocks, 1), most + 1)
    fitting = bisect_left(choices, True, key=lambda blocks: not room.host_holds(replace(helped, host_blocks=blocks)))
    if not (share and fitting and room.holds_unchanged(helped := replace(helped, host_blocks=choices[fitting - 1]))):
        return problem
    if hybrid.cpu_share is None and rates:
        is_faster = predicted_seconds(helped, rates) < (1 - _LEAST_GAIN) * predicted_seconds(problem, rates)
        return helped if is_faster else problem
    return helped
