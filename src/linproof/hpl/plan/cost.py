"""How long a solve should take: a model of the loop in `solver.lu`, step by step."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from linproof.backends.memory import WORD
from linproof.hpl.problem import Problem
from linproof.hpl.solver.workspace import STRIP

# Steps change smoothly, so this many stand for all.
_SAMPLED_STEPS = 128
# A deeper emulated update was no faster on an H100.
_DEEPEST_GAIN = 4096


class Rates(NamedTuple):
    """Of one rank, in seconds, bytes and operations."""

    # dgemm tends to `flops` as the update gets deeper, and has half of it at `half_depth`. So does trsm.
    flops: float
    half_depth: float
    triangular_half_depth: float
    memory_bandwidth: float
    # getrf takes `pivot_seconds + rows * pivot_seconds_a_row` for each column, beside its arithmetic.
    pivot_seconds: float
    pivot_seconds_a_row: float
    row_bandwidth: float
    column_bandwidth: float
    latency: float
    # Of an emulated run. An entry of the result takes this long for each modulus, beside its products.
    int8_operations: float
    rebuilding_seconds: float
    # Of a hybrid run: each way at once, and the dgemm of the rank's cores.
    host_bandwidth: float = 1.0
    cpu_flops: float = 0.0
    # A taller panel goes to a slower getrf.
    tall_rows: float = math.inf
    pivot_seconds_a_tall_row: float = 0.0

    def gemm_flops(self, depth: float) -> float:
        return self.flops * depth / (depth + self.half_depth)

    def update_flops(self, problem: Problem) -> float:
        """Of the trailing update, in the problem's arithmetic."""
        if not problem.options.is_emulated:
            return self.gemm_flops(problem.width)
        depth = min(problem.width, _DEEPEST_GAIN)
        return 1 / (problem.options.moduli * (1 / self.int8_operations + self.rebuilding_seconds / (2 * depth)))


def _step_seconds(problem: Problem, rates: Rates, order: float) -> float:
    """One step, with `order` rows and columns of the matrix left."""
    p, q, width = problem.p, problem.q, min(problem.width, order)
    rows, columns = (order - width) / p, (order - width) / q
    gemm, update_flops = rates.gemm_flops(width), rates.update_flops(replace(problem, nb=int(width)))
    triangular_flops = rates.flops * width / (width + rates.triangular_half_depth)
    on_host = max(problem.host_blocks * problem.nb - (problem.n - order) - width, 0) / q
    on_cpu = min(problem.cpu_share * columns, on_host) if rates.cpu_flops else 0

    def update(of_columns: float) -> float:
        moves = 6 * WORD * width * of_columns / rates.memory_bandwidth
        return 2 * rows * of_columns * width / update_flops + width**2 * of_columns / triangular_flops + moves

    def exchange(of_columns: float) -> float:
        """U is gathered and the displaced rows are scattered."""
        return 0 if p == 1 else rates.latency + 2 * WORD * width * of_columns * (p - 1) / p / rates.column_bandwidth

    a_row = rates.pivot_seconds_a_tall_row if order > rates.tall_rows else rates.pivot_seconds_a_row
    panel = width * (rates.pivot_seconds + order * a_row) + order / p * width**2 / gemm
    if p > 1:
        gathered = 2 * WORD * order * width * (p - 1) / p
        panel += gathered / rates.column_bandwidth + 5 * rates.latency * width / STRIP
    broadcast = 0 if q == 1 else rates.latency + WORD * (rows + width) * width / rates.row_bandwidth

    # A panel takes its device from the update, on one process column in Q.
    streaming = WORD * rows * (on_host - on_cpu) / rates.host_bandwidth
    updating = max(update(columns - on_cpu), streaming, on_cpu and 2 * rows * on_cpu * width / rates.cpu_flops)
    work = updating + panel / q
    # Each panel waits for the one before it, and for every message, since they share a stream.
    chain = panel + broadcast + exchange(columns)
    if not problem.look_ahead:
        return updating + chain
    return max(work, chain + update(min(width, columns)))


def predicted_seconds(problem: Problem, rates: Rates) -> float:
    samples = min(problem.blocks, _SAMPLED_STEPS)
    if samples == 0:
        return 0.0
    blocks = (int((sample + 0.5) * problem.blocks / samples) for sample in range(samples))
    steps = sum(_step_seconds(problem, rates, problem.n - block * problem.nb) for block in blocks)
    substitution = WORD * problem.n**2 / 2 / problem.q / rates.memory_bandwidth + 2 * rates.latency * problem.blocks
    return steps * problem.blocks / samples + substitution
