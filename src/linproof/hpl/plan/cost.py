"""The cost model: how long the loop in `solver.lu` should take, from the rates of the hardware and its links."""

import math

from linproof.backends.comm.base import tree_distances
from linproof.backends.memory import LONG_UPDATE, NCCL_CHANNELS, PEER_BLOCKS, STRIP, WORD
from linproof.hpl.plan.mixed_rates import L_BYTES, REFINEMENT_STEPS, SWEEPS, U_BYTES, MixedRates
from linproof.hpl.plan.rates import Link, Rates
from linproof.hpl.problem import Problem
from linproof.hpl.solver.workspace import GATHERED_STRIP, chunk_width, local_part

# The time of a step changes smoothly, but for the layout's rounding. So a sample of this many steps is enough.
_SAMPLED_STEPS = 128
# These follow the solver: a tile of cuBLAS's update, the rows in a block of the panel's kernel, and in a dense one.
_TILE_ENTRIES, _BLOCK_ROWS, _DENSE_BLOCK_ROWS = 128 * 128, 256, 768
# The kernels on the critical path for each strip, with P = 1 and with P > 1, and those of the look-ahead.
_STRIP_KERNELS, _LOOK_AHEAD_KERNELS = (4, 6), 8
# The host queues this many steps ahead.
_RUN_AHEAD = 2


class _Step:
    """The parts of the step at which `order` rows and columns are left, in seconds, on the rank with most work."""

    def __init__(self, problem: Problem, rates: Rates, order: int, *, is_sample: bool) -> None:
        self._problem, self._rates, self._order = problem, rates, order
        self.width = min(problem.width, order)
        # The rank with the last block has more than an equal share. A sample takes the mean of that excess.
        blocks = math.ceil((order - self.width) / problem.nb)
        self.rows, self.columns = (
            min(
                problem.nb * (math.ceil(blocks / ranks) if not is_sample else (blocks + (ranks - 1) / 2) / ranks),
                order - self.width,
            )
            for ranks in (problem.p, problem.q)
        )
        self._strips = math.ceil(self.width / STRIP)
        self._update_flops = rates.update_flops(problem)
        self._emulation_saving = rates.emulation_saving(problem, self.width)

    def update(self, columns: float) -> float:
        """Return the time of the row moves, this rank's share of trsm, and the GEMM."""
        rates, width, p = self._rates, self.width, self._problem.p
        sharers = p if self._problem.distributed_panel or not rates.multiprocessors else 1
        trsm = width * (width + rates.triangular_half_depth) * columns / sharers / rates.flops
        if sharers == 1:
            trsm -= width**2 * columns * self._emulation_saving
        passes = 6 if p == 1 else 2 + 10 / p
        moves = passes * WORD * width * columns / rates.memory_bandwidth
        return 2 * self.rows * columns * width / self._update_flops + trsm + moves

    def exchange(self, columns: float) -> float:
        """Return the time on the column's link: the root's displaced rows, the pivot rows, and the solved slices."""
        link, p = self._rates.column, self._problem.p
        words = self.width * columns * (p - 1) / p * (2 + 1 / p)
        hops = 2 if link.route == "peer" else p
        return hops * link.hop_seconds + WORD * words / link.bandwidth

    def broadcast(self) -> float:
        """Return the time until the next process column has the panel. NCCL's ring may get there last."""
        link = self._rates.row
        hops = self._problem.q - 1 if link.route == "nccl" else 1
        size = self._problem.operand_bytes * (self.rows + self.width) * self.width
        return hops * link.hop_seconds + size / link.bandwidth

    def panel(self) -> tuple[float, float]:
        """Return how long the panel takes, and for how much of that time it keeps the device from the update."""
        problem, rates, width, link = self._problem, self._rates, self.width, self._rates.column
        rows = min(self.rows + width, self._order)
        arithmetic = rows * width**2 * (1 / rates.gemm_flops(width) - self._emulation_saving)
        if problem.p > 1 and not problem.distributed_panel:
            pivoting = width * (rates.pivot_seconds + self._order * rates.pivot_seconds_per_row)
            messages = 2 * WORD * (self._order - rows) * width / link.bandwidth
            seconds = arithmetic + pivoting + messages + 5 * link.hop_seconds * math.ceil(width / GATHERED_STRIP)
            return seconds, seconds

        pivoting = width * (rates.pivot_seconds + rows * rates.pivot_seconds_per_row)
        block_rows, swaps = _BLOCK_ROWS, 0.0
        if problem.p > 1:
            pivoting += width * rates.exchange_seconds
            swaps = 2 * WORD * width**2 / link.bandwidth
            if rows * self.columns >= LONG_UPDATE * rates.multiprocessors:
                block_rows = _DENSE_BLOCK_ROWS
        held = min(rows / block_rows / rates.multiprocessors, 1.0) if rates.multiprocessors else 1.0
        return arithmetic + pivoting + swaps, arithmetic + held * pivoting

    def taken_by(self, link: Link, seconds: float, peer_blocks: int) -> float:
        """Return what the update loses to the kernels that use a link for this long."""
        blocks = {"nccl": NCCL_CHANNELS, "peer": peer_blocks}.get(link.route or "", 0)
        return seconds * min(blocks / self._rates.multiprocessors, 1.0) if blocks else 0.0

    def trsm_latency(self) -> float:
        """Return the least time of the look-ahead's trsm, however few columns it has."""
        return self.width * self._rates.trsm_seconds_per_row

    def preemption(self) -> float:
        """Return the time for which the critical path's kernels wait for tiles of the update to end."""
        tile = 2 * _TILE_ENTRIES * self.width * self._rates.multiprocessors / self._update_flops
        return tile * (self._strips * _STRIP_KERNELS[self._problem.p > 1] + _LOOK_AHEAD_KERNELS)

    def python(self, chunk_columns: int) -> float:
        """Return the host's time to queue the step."""
        is_shared, rates = self._problem.p > 1, self._rates
        chunks = math.ceil(self.columns / chunk_columns) + 1 / self._problem.q
        strips = self._strips / self._problem.q if is_shared else 0
        return chunks * rates.chunk_seconds[is_shared] + strips * rates.strip_seconds

    def seconds(self, chunk_columns: int) -> float:
        problem, rates, width, columns = self._problem, self._rates, self.width, self.columns
        on_host = max(problem.host_blocks * problem.nb - (problem.n - self._order) - width, 0) / problem.q
        on_cpu = min(problem.cpu_share * columns, on_host) if rates.cpu_flops else 0
        streaming = WORD * self.rows * (on_host - on_cpu) / rates.host_bandwidth
        on_cores = on_cpu and 2 * self.rows * on_cpu * width / rates.cpu_flops
        updating = max(self.update(columns - on_cpu), streaming, on_cores)

        (panel, panel_holds), broadcast, exchange = self.panel(), self.broadcast(), self.exchange(columns)
        if not problem.look_ahead:
            return panel + broadcast + exchange + updating
        # A panel delays the update in one of the Q process columns. NCCL's kernel waits for the panel in the others.
        work = updating + panel_holds / problem.q + self.taken_by(rates.column, exchange, PEER_BLOCKS)
        work += self.taken_by(rates.row, min(panel + broadcast, updating), 0)

        # Each panel waits for the look-ahead. On a route of messages it waits for all the row swaps too.
        ahead = min(width, columns)
        swaps = self.exchange(ahead) if rates.column.route == "peer" else exchange
        path = panel + broadcast + swaps + self.trsm_latency() + self.update(ahead)
        path += min(self.preemption(), self.update(max(columns - on_cpu - ahead, 0)))
        return max(work, path, exchange, self.python(chunk_columns))


class _MixedStep(_Step):
    """A step of HPL-MxP: L21 = A21 A11^-1 and U12 = A12, with no pivots, row swaps or trsm."""

    @property
    def _mixed(self) -> MixedRates:
        assert self._rates.mixed
        return self._rates.mixed

    def update(self, columns: float) -> float:
        """Return the time of the GEMM, and of the copy of U12 that this rank makes in one of P steps."""
        copy = U_BYTES * self.width * columns / self._problem.p / self._rates.memory_bandwidth
        return 2 * self.rows * columns * self.width / self._update_flops + copy

    def exchange(self, columns: float) -> float:
        """Return the time to broadcast these columns of U12 down the process column."""
        link, problem = self._rates.column, self._problem
        return (problem.p - 1) * link.hop_seconds + problem.operand_bytes * self.width * columns / link.bandwidth

    def panel(self) -> tuple[float, float]:
        """Return the time to invert A11, broadcast it and compute L21. The column's own update waits for all of it."""
        mixed, width = self._mixed, self.width
        inversion = width * mixed.inversion_seconds_per_column + 2 * width**3 / mixed.inversion_flops
        product = self.rows * width * (2 * width / self._update_flops + L_BYTES / self._rates.memory_bandwidth)
        seconds = inversion + self.exchange(width) + product
        if not self._rates.multiprocessors:
            seconds += width * mixed.python_seconds_per_column
        return seconds, seconds

    def trsm_latency(self) -> float:
        return 0.0

    def preemption(self) -> float:
        return 0.0

    def python(self, chunk_columns: int) -> float:
        problem = self._problem
        chunks = math.ceil(self.columns / chunk_columns) + 1 / problem.q
        # On a grid the next diagonal block has another owner, whose host queues it meanwhile.
        inversion = self.width * self._mixed.python_seconds_per_column / min(problem.ranks, _RUN_AHEAD)
        return chunks * self._rates.chunk_seconds[problem.p > 1] + inversion


def _seconds_after_lu(problem: Problem, rates: Rates) -> float:
    """Return the time of the back substitution, or of a mixed run's refinement."""
    hops = len(tree_distances(problem.q)) * rates.row.hop_seconds + (problem.p - 1) * rates.column.hop_seconds
    if rates.mixed is None:
        return WORD * problem.n**2 / 2 / problem.q / rates.memory_bandwidth + hops * problem.blocks
    part = local_part(problem, 0, 0)
    entry = problem.entry_bytes / rates.memory_bandwidth + rates.mixed.generating_seconds
    return REFINEMENT_STEPS * (part.rows * part.columns * entry + SWEEPS * hops * problem.blocks)


def predicted_seconds(problem: Problem, rates: Rates) -> float:
    samples = min(problem.blocks, _SAMPLED_STEPS)
    if samples == 0:
        return 0.0
    chunk_columns = chunk_width(problem, local_part(problem, 0, 0).columns)
    orders = (problem.n - int((sample + 0.5) * problem.blocks / samples) * problem.nb for sample in range(samples))
    step_of = _MixedStep if rates.mixed else _Step
    steps = (step_of(problem, rates, order, is_sample=samples < problem.blocks) for order in orders)
    elimination = sum(step.seconds(chunk_columns) for step in steps) * problem.blocks / samples
    # Nothing hides the first panel.
    first_panel, _ = step_of(problem, rates, problem.n, is_sample=False).panel()
    return first_panel * (1 - 1 / problem.q) + elimination + _seconds_after_lu(problem, rates)
