"""The rates that the cost model is fed with: those of one rank, and of the links of its row and column."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from linproof.backends.comm.base import Routing, Transport
from linproof.hardware.machine import Gpu
from linproof.hardware.nvidia.data_sheets import model_of
from linproof.hpl.plan import mixed_rates
from linproof.hpl.plan.grids import grid_lines, nvlink_group
from linproof.hpl.plan.mixed_rates import MixedRates
from linproof.hpl.plan.record import Rank, by_node, gpu_sharers
from linproof.hpl.plan.routes import expected_route, has_panel_kernel
from linproof.hpl.problem import Hybrid, Problem
from linproof.hpl.solver.workspace import EMULATED_DEPTH, LEAST_EMULATED
from linproof.launch.binding import main_fabric

_FP32_BYTES = 4


class Link(NamedTuple):
    """The link of a row or column: its route, a rank's bytes a second in one direction, and the seconds of one hop."""

    route: Transport | None = None
    bandwidth: float = math.inf
    hop_seconds: float = 0.0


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
    # In an emulated run, an entry of the result takes `rebuilding_seconds` for each modulus, beside its products.
    int8_operations: float
    rebuilding_seconds: float
    # However few columns it has, trsm takes this long for each row.
    trsm_seconds_per_row: float = 0.0
    # Python's time to queue one chunk of the update, with P = 1 and with P > 1, and one strip of a panel with P > 1.
    chunk_seconds: tuple[float, float] = (0.0, 0.0)
    strip_seconds: float = 0.0
    # This is 0 for a CPU.
    multiprocessors: int = 0
    # In a hybrid run: the link's bandwidth in each direction, and the dgemm rate of the rank's cores.
    host_bandwidth: float = 1.0
    cpu_flops: float = 0.0
    # The slowest link of any process row and of any process column.
    row: Link = Link()
    column: Link = Link()
    # What the ranks' exchange adds to each column of a distributed panel.
    exchange_seconds: float = 0.0
    # This is set only for a mixed run.
    mixed: MixedRates | None = None

    def gemm_flops(self, depth: float) -> float:
        """Return the FLOP/s of dgemm, or in a mixed run those of the product that replaces it."""
        if self.mixed is None:
            return self.flops * depth / (depth + self.half_depth)
        # A shallow product is limited by reading and writing its FP32 result.
        limit = 2 * depth * self.memory_bandwidth / (2 * _FP32_BYTES)
        return min(self.mixed.flops * depth / (depth + self.mixed.half_depth), limit)

    def update_flops(self, problem: Problem) -> float:
        """Return the FLOP/s of the trailing update, in the problem's math mode."""
        if not problem.options.is_emulated:
            return self.gemm_flops(problem.width)
        return self._emulated_flops(problem, min(problem.width, EMULATED_DEPTH))

    def _emulated_flops(self, problem: Problem, depth: float) -> float:
        return 1 / (problem.options.moduli * (1 / self.int8_operations + self.rebuilding_seconds / (2 * depth)))

    def emulation_saving(self, problem: Problem, width: int) -> float:
        """Return the seconds that emulation saves for each operation of a panel or of trsm.

        Both are split in halves, and each level's products are half of the work that is left.
        """
        saving, share, depth = 0.0, 0.5, width // 2
        while problem.options.is_emulated and depth >= LEAST_EMULATED:
            saving += share * (1 / self.gemm_flops(depth) - 1 / self._emulated_flops(problem, depth))
            share, depth = share / 2, depth // 2
        return saving


# These were measured on an H100 SXM at 700 W.
_H100 = Rates(
    flops=56.2e12,
    half_depth=110,
    triangular_half_depth=1700,
    memory_bandwidth=2.8e12,
    pivot_seconds=1.9e-6,
    pivot_seconds_per_row=3.6e-11,
    int8_operations=1420e12,
    rebuilding_seconds=1.5e-12,
    trsm_seconds_per_row=0.27e-6,
    chunk_seconds=(0.25e-3, 0.35e-3),
    strip_seconds=0.37e-3,
    multiprocessors=132,
    host_bandwidth=28.5e9,
)
_CUSOLVER_SECONDS_PER_ROW = 1.1e-10
_PEER_HOP_SECONDS = 20e-6
# The exchange of one column's pivot, with the strip's swaps: a fixed part, and a part for each doubling of P.
_PEER_PIVOT_SECONDS, _RELAYED_PIVOT_SECONDS = (1.6e-6, 0.3e-6), (13.5e-6, 2.5e-6)

# These are assumed. A rank gets 80% of a link's nominal bytes a second, and NCCL 20 GB/s on each of its channels.
_NVLINK, _NCCL_ON_NVLINK, _PCIE, _GIGABIT, _SHARED_MEMORY = 0.8 * 450e9, 160e9, 0.8 * 31.5e9, 0.8 * 1e9 / 8, 5e9
_UNKNOWN_NIC_GIGABITS, _ETHERNET_GIGABITS = 400, 25
_MESSAGE_HOP_SECONDS = 50e-6
# What a real link adds to the exchange of a pivot: between GPUs, and on the network for each doubling of P.
_GPU_LINK_SECONDS, _NETWORK_SECONDS = 2e-6, 3e-6
_CANDIDATE_BYTES = 528

_H100_PEAK_GFLOPS, _H100_PEAK_TOPS, _H100_PEAK_FP16_TFLOPS, _H100_PEAK_GBS = 66_900, 1_979, 989, 3_350
_MIG_SLICES = 7


def rates_for(ranks: Sequence[Rank], shape: Problem, routing: Routing, hybrid: Hybrid | None) -> Rates | None:
    """Return the rates of the slowest rank and links, or None if the hardware's speed is not known."""
    ranks, is_mixed = ranks[: shape.ranks], shape.options.is_mixed
    rates = _gpu_rates(ranks) if ranks[0].gpu else _cpu_rates(ranks, is_mixed=is_mixed)
    if rates and is_mixed and ranks[0].gpu:
        rates = _with_fp16(rates, ranks)
    if rates is None:
        return None
    if hybrid and (on_cpus := _cpu_rates(ranks, hybrid)):
        rates = rates._replace(cpu_flops=on_cpus.flops)
    rows, columns = grid_lines(ranks, shape)
    network = min(map(_network_bandwidth, by_node(ranks)))
    in_row, in_column = (
        min(
            (_link(members, routing, network, rates.memory_bandwidth) for members in lines),
            key=lambda link: link.bandwidth,
        )
        for lines in (rows, columns)
    )
    is_relayed = in_column.route != "peer" or routing.pivots == "host"
    exchange = _exchange_seconds(columns[0], in_column, is_relayed=is_relayed)
    return rates._replace(row=in_row, column=in_column, exchange_seconds=exchange)


def _is_one_gpu(members: Sequence[Rank]) -> bool:
    return gpu_sharers(members)[0] == len(members)


def _link(members: Sequence[Rank], routing: Routing, network: float, memory_bandwidth: float) -> Link:
    if (route := expected_route(routing, members)) is None:
        return Link()
    has_nvlink = len(set(map(nvlink_group, members))) == 1 and not routing.gpus_hidden
    is_network = len(by_node(members)) > 1 and not (has_nvlink and route == "nccl")
    if route == "peer":
        # Within one GPU, a copy reads and writes its memory.
        bandwidth = memory_bandwidth / 2 if _is_one_gpu(members) else _NVLINK if has_nvlink else _PCIE
        return Link(route, bandwidth, _PEER_HOP_SECONDS)
    if route == "nccl":
        bandwidth = network if is_network else _NCCL_ON_NVLINK if has_nvlink else _PCIE
    else:
        bandwidth = min(network, _SHARED_MEMORY) if is_network else _SHARED_MEMORY
    return Link(route, bandwidth, _MESSAGE_HOP_SECONDS)


def _exchange_seconds(column: Sequence[Rank], link: Link, *, is_relayed: bool) -> float:
    doublings = math.log2(len(column))
    if not is_relayed:
        fixed, each = _PEER_PIVOT_SECONDS
        return fixed + each * doublings + (0.0 if _is_one_gpu(column) else _GPU_LINK_SECONDS)
    fixed, each = _RELAYED_PIVOT_SECONDS
    if len(by_node(column)) == 1:
        return fixed + each * doublings
    return fixed + (each + _NETWORK_SECONDS) * doublings + len(column) * _CANDIDATE_BYTES / link.bandwidth


def _product_rates(gpu: Gpu) -> tuple[float, float] | None:
    """Return the GPU's FP64 and INT8 operations a second, as they were timed, or else from its data sheet."""
    if timed := gpu.readings and gpu.readings.gemm_rates:
        flops, int8_operations = timed.fp64_gflops * 1e9, (timed.int8_tops or 0) * 1e12
    elif peak := (model := model_of(gpu)).fp64_gflops:
        # Assume the smallest MIG device, so that a run is never longer than planned.
        share = 1 / _MIG_SLICES if gpu.is_mig_device else 1
        # Assume that it reaches the same fractions of its peaks as an H100.
        flops = share * _H100.flops * peak / _H100_PEAK_GFLOPS
        int8_operations = share * _H100.int8_operations * (model.int8_tops or 0) / _H100_PEAK_TOPS
    else:
        return None
    return flops, int8_operations or flops


def _gpu_rates(ranks: Sequence[Rank]) -> Rates | None:
    """Return the rates of the slowest share of a GPU. The ranks on one GPU get equal shares."""
    sharers, shares = gpu_sharers(ranks), []
    for rank, count in zip(ranks, sharers, strict=True):
        if not (whole := rank.gpu and _product_rates(rank.gpu)):
            return None
        shares.append([rate / count for rate in whole])
    flops, int8_operations = map(min, zip(*shares, strict=True))
    # A GPU is divided in pairs of multiprocessors, and the rest stay idle.
    multiprocessors = max(_H100.multiprocessors // max(sharers) // 2 * 2, 1)
    used = min(multiprocessors * max(sharers) / _H100.multiprocessors, 1)
    seconds_per_row = _H100.pivot_seconds_per_row if has_panel_kernel(ranks) else _CUSOLVER_SECONDS_PER_ROW
    return _H100._replace(
        flops=used * flops,
        int8_operations=used * int8_operations,
        memory_bandwidth=_H100.memory_bandwidth / max(sharers),
        pivot_seconds_per_row=seconds_per_row * max(sharers),
        multiprocessors=multiprocessors,
    )


def _fp16_speed(gpu: Gpu) -> float | None:
    """Return the GPU's rate in FP16 as a multiple of an H100's. Without a data sheet's figure, INT8 stands in."""
    model = model_of(gpu)
    if timed := gpu.readings and gpu.readings.gemm_rates:
        return timed.int8_tops and timed.int8_tops * 1e12 / _H100.int8_operations
    speed = (model.bf16_tflops or 0) / _H100_PEAK_FP16_TFLOPS or (model.int8_tops or 0) / _H100_PEAK_TOPS
    return speed / (_MIG_SLICES if gpu.is_mig_device else 1) or None


def _with_fp16(rates: Rates, ranks: Sequence[Rank]) -> Rates | None:
    """Add the rates of a mixed run on the slowest share of a GPU. Unlike FP64, it depends much on the memory's rate."""
    gpus = [rank.gpu for rank in ranks if rank.gpu]
    if not (speed := min(_fp16_speed(gpu) or 0 for gpu in gpus)):
        return None
    memory = min(
        (model_of(gpu).memory_gbs or _H100_PEAK_GBS) / (_MIG_SLICES if gpu.is_mig_device else 1) for gpu in gpus
    )
    return rates._replace(
        mixed=mixed_rates.H100.scaled(speed * rates.multiprocessors / _H100.multiprocessors),
        memory_bandwidth=rates.memory_bandwidth * memory / _H100_PEAK_GBS,
    )


def _cpu_rates(ranks: Sequence[Rank], hybrid: Hybrid | None = None, *, is_mixed: bool = False) -> Rates | None:
    node_speeds = []
    for node in by_node(ranks):
        threads = min(rank.placement.threads for rank in node)
        cpus = len({cpu for rank in node for cpu in rank.placement.cpus})
        if not (peak := node[0].resources.machine.core_gflops) or not cpus:
            return None
        cores = min(hybrid.thread_count(threads) if hybrid else threads, cpus / len(node))
        node_speeds.append((0.75 * peak * 1e9 * cores, cores))
    flops, cores = min(node_speeds)
    rates = Rates(
        flops=flops,
        half_depth=24,
        triangular_half_depth=256,
        memory_bandwidth=min(15e9 * cores, 100e9),
        pivot_seconds=1e-6,
        pivot_seconds_per_row=8e-9,
        int8_operations=flops,
        rebuilding_seconds=5e-9,
    )
    return rates._replace(mixed=mixed_rates.on_cores(flops, rates.half_depth, cores)) if is_mixed else rates


def _network_bandwidth(node: Sequence[Rank]) -> float:
    """Return each rank's share of the node's adapters, in bytes a second."""
    machine = node[0].resources.machine
    if not machine.cores:  # A saved machine without CPUs does not list its NICs either.
        return _UNKNOWN_NIC_GIGABITS * _GIGABIT
    used = {rank.placement.nic for rank in node}
    nics = [nic for nic in machine.nics if nic.active is not False and (nic.name in used or used == {None})]
    gigabits = sum(nic.gigabits or _UNKNOWN_NIC_GIGABITS for nic in nics) or _ETHERNET_GIGABITS
    # NCCL merges the ports that are next to one GPU.
    names = main_fabric(machine)
    fabric = sum(nic.gigabits or 0 for nic in machine.nics if nic.name in names)
    return max(gigabits / len(node), fabric / max(len(machine.gpus), len(node))) * _GIGABIT
