"""The cost model: how long the loop in `solver.lu` should take, from the rates of the hardware and its links."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from linproof.backends.comm.base import Transport
from linproof.backends.memory import WORD
from linproof.hardware.nvidia.data_sheets import estimated_peak_gflops
from linproof.hpl.plan.grids import nvlink_group
from linproof.hpl.plan.record import Rank, by_node, gpu_sharers
from linproof.hpl.problem import Hybrid, Problem
from linproof.hpl.solver.workspace import GATHERED_STRIP as STRIP

# The time of a step changes smoothly, so a sample of this many steps is enough.
_SAMPLED_STEPS = 128
# A deeper emulated update was no faster on an H100.
_DEEPEST_GAIN = 4096


class Rates(NamedTuple):
    """The rates of one rank, in seconds, bytes and operations."""

    # dgemm tends to `flops` as the update gets deeper, and has half of it at `half_depth`. So does trsm.
    flops: float
    half_depth: float
    triangular_half_depth: float
    memory_bandwidth: float
    # getrf takes `pivot_seconds + rows * pivot_seconds_per_row` for each column, beside its arithmetic.
    pivot_seconds: float
    pivot_seconds_per_row: float
    latency: float
    # In an emulated run, an entry of the result takes `rebuilding_seconds` for each modulus, beside its products.
    int8_operations: float
    rebuilding_seconds: float
    # `rates_for` sets these from the slowest link in a process row and in a process column.
    row_bandwidth: float = math.inf
    column_bandwidth: float = math.inf
    # In a hybrid run: the link's bandwidth in each direction, and the dgemm rate of the rank's cores.
    host_bandwidth: float = 1.0
    cpu_flops: float = 0.0
    # A taller panel goes to a slower getrf.
    tall_rows: float = math.inf
    pivot_seconds_per_tall_row: float = 0.0

    def gemm_flops(self, depth: float) -> float:
        return self.flops * depth / (depth + self.half_depth)

    def update_flops(self, problem: Problem) -> float:
        """Return the FLOP/s of the trailing update, in the problem's math mode."""
        if not problem.options.is_emulated:
            return self.gemm_flops(problem.width)
        depth = min(problem.width, _DEEPEST_GAIN)
        return 1 / (problem.options.moduli * (1 / self.int8_operations + self.rebuilding_seconds / (2 * depth)))


# Bytes a second that one rank gets in one direction: 80% of the nominal figure.
NVLINK = 0.8 * 450e9
PCIE = 0.8 * 31.5e9
_GIGABIT = 0.8 * 1e9 / 8
SHARED_MEMORY = 5e9
_UNKNOWN_NIC_GIGABITS, _ETHERNET_GIGABITS = 400, 25

_H100_PEAK = 66_900
# On the data sheets INT8 is some 30 times FP64, but 512 times on the GPUs that are not made for FP64.
_WEAK_FP64_PEAK, _WEAK_FP64_FACTOR = 2_500, 17
# These were measured on an H100 SXM at 700 W.
_H100 = Rates(
    flops=56.2e12,
    half_depth=110,
    triangular_half_depth=1700,
    memory_bandwidth=2.8e12,
    pivot_seconds=1.9e-6,
    pivot_seconds_per_row=3.6e-11,
    latency=50e-6,
    int8_operations=1420e12,
    rebuilding_seconds=1.5e-12,
    host_bandwidth=28.5e9,
    tall_rows=202_752,
    pivot_seconds_per_tall_row=1.1e-10,
)


def _step_seconds(problem: Problem, rates: Rates, order: float) -> float:
    """Return the time of the step at which `order` rows and columns of the matrix are left."""
    p, q, width = problem.p, problem.q, min(problem.width, order)
    rows, columns = (order - width) / p, (order - width) / q
    gemm, update_flops = rates.gemm_flops(width), rates.update_flops(replace(problem, nb=int(width)))
    triangular_flops = rates.flops * width / (width + rates.triangular_half_depth)
    on_host = max(problem.host_blocks * problem.nb - (problem.n - order) - width, 0) / q
    on_cpu = min(problem.cpu_share * columns, on_host) if rates.cpu_flops else 0

    def update(count: float) -> float:
        moves = 6 * WORD * width * count / rates.memory_bandwidth
        return 2 * rows * count * width / update_flops + width**2 * count / triangular_flops + moves

    def exchange(count: float) -> float:
        """Return the time to gather U and to scatter the displaced rows."""
        return 0 if p == 1 else rates.latency + 2 * WORD * width * count * (p - 1) / p / rates.column_bandwidth

    per_row = rates.pivot_seconds_per_tall_row if order > rates.tall_rows else rates.pivot_seconds_per_row
    panel = width * (rates.pivot_seconds + order * per_row) + order / p * width**2 / gemm
    if p > 1:
        gathered = 2 * WORD * order * width * (p - 1) / p
        panel += gathered / rates.column_bandwidth + 5 * rates.latency * width / STRIP
    broadcast = 0 if q == 1 else rates.latency + WORD * (rows + width) * width / rates.row_bandwidth

    # A panel delays the update on its device, which is in one of the Q process columns.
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


def rates_for(
    ranks: Sequence[Rank], shape: Problem, transport: Transport | None, hybrid: Hybrid | None
) -> Rates | None:
    """Return the rates of the slowest rank and link, or None if the hardware's speed is not known."""
    ranks = ranks[: shape.ranks]
    rates = _gpu_rates(ranks) if ranks[0].gpu else _cpu_rates(ranks)
    if rates is None:
        return None
    if hybrid and (on_cpus := _cpu_rates(ranks, hybrid)):
        rates = rates._replace(cpu_flops=on_cpus.flops)
    rows, columns = defaultdict[int, list[Rank]](list), defaultdict[int, list[Rank]](list)
    for number, rank in enumerate(ranks):
        row, column = shape.position(number)
        rows[row].append(rank)
        columns[column].append(rank)
    network = min(map(_network_bandwidth, by_node(ranks)))

    def bandwidth(members: list[Rank]) -> float:
        if transport == "nccl" and len(set(map(nvlink_group, members))) == 1:
            return NVLINK
        if len({rank.resources.node for rank in members}) > 1:
            return network if transport == "nccl" else min(network, SHARED_MEMORY)
        return PCIE if transport == "nccl" else SHARED_MEMORY

    in_rows, in_columns = min(map(bandwidth, rows.values())), min(map(bandwidth, columns.values()))
    return rates._replace(row_bandwidth=in_rows, column_bandwidth=in_columns)


def _gpu_rates(ranks: Sequence[Rank]) -> Rates | None:
    """Assume that the slowest GPU reaches the same fraction of its peak as an H100."""
    shares = zip(ranks, gpu_sharers(ranks), strict=True)
    if not (peak := min((estimated_peak_gflops(rank.gpu) or 0) / sharers for rank, sharers in shares if rank.gpu)):
        return None
    scale, int8_factor = peak / _H100_PEAK, _WEAK_FP64_FACTOR if peak < _WEAK_FP64_PEAK else 1
    return _H100._replace(flops=_H100.flops * scale, int8_operations=_H100.int8_operations * scale * int8_factor)


def _cpu_rates(ranks: Sequence[Rank], hybrid: Hybrid | None = None) -> Rates | None:
    node_speeds = []
    for node in by_node(ranks):
        threads = min(rank.placement.threads for rank in node)
        cpus = len({cpu for rank in node for cpu in rank.placement.cpus})
        if not (peak := node[0].resources.machine.core_gflops) or not cpus:
            return None
        cores = min(hybrid.thread_count(threads) if hybrid else threads, cpus / len(node))
        node_speeds.append((0.75 * peak * 1e9 * cores, cores))
    flops, cores = min(node_speeds)
    return Rates(
        flops=flops,
        half_depth=24,
        triangular_half_depth=256,
        memory_bandwidth=min(15e9 * cores, 100e9),
        pivot_seconds=1e-6,
        pivot_seconds_per_row=8e-9,
        latency=100e-6,
        int8_operations=flops,
        rebuilding_seconds=5e-9,
    )


def _network_bandwidth(node: Sequence[Rank]) -> float:
    """Return each rank's share of the node's adapters, in bytes a second."""
    machine = node[0].resources.machine
    if not machine.cores:  # A saved machine without CPUs does not list its NICs either.
        return _UNKNOWN_NIC_GIGABITS * _GIGABIT
    used = {rank.placement.nic for rank in node}
    nics = [nic for nic in machine.nics if nic.active is not False and (nic.name in used or used == {None})]
    gigabits = sum(nic.gigabits or _UNKNOWN_NIC_GIGABITS for nic in nics) or _ETHERNET_GIGABITS
    return gigabits * _GIGABIT / len(node)
