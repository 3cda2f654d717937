"""The cost model's rates for a set of ranks: from their hardware, and from the links along their grid."""

from collections.abc import Sequence

from linproof.backends.comm.base import Transport
from linproof.hardware.nvidia.data_sheets import estimated_peak_gflops
from linproof.hpl.plan.cost import Rates
from linproof.hpl.plan.grids import nvlink_of
from linproof.hpl.plan.record import Rank, by_node, gpu_sharers
from linproof.hpl.problem import Hybrid, Problem


def rates_for(
    ranks: Sequence[Rank], shape: Problem, transport: Transport | None, hybrid: Hybrid | None = None
) -> Rates | None:
    """Those of the slowest rank and link. None where the hardware's speed is not known."""
    ranks = ranks[: shape.ranks]
    rates = _gpu_rates(ranks) if ranks[0].gpu else _cpu_rates(ranks)
    if rates is None:
        return None
    if hybrid and (of_cpus := _cpu_rates(ranks, hybrid)):
        rates = rates._replace(cpu_flops=of_cpus.flops)
    rows: dict[int, list[int]] = {}
    columns: dict[int, list[int]] = {}
    for rank in range(len(ranks)):
        row, column = shape.position(rank)
        rows.setdefault(row, []).append(rank)
        columns.setdefault(column, []).append(rank)
    network = min(map(_network_bandwidth, by_node(ranks)))

    def bandwidth(line: list[int]) -> float:
        if transport == "nccl" and len({nvlink_of(ranks[rank]) for rank in line}) == 1:
            return NVLINK
        if len({ranks[rank].resources.node for rank in line}) > 1:
            return network if transport == "nccl" else min(network, SHARED_MEMORY)
        return PCIE if transport == "nccl" else SHARED_MEMORY

    return rates._replace(
        row_bandwidth=min(map(bandwidth, rows.values())),
        column_bandwidth=min(map(bandwidth, columns.values())),
    )


def _gpu_rates(ranks: Sequence[Rank]) -> Rates | None:
    peaks = [
        (estimated_peak_gflops(rank.gpu) or 0) / sharers
        for rank, sharers in zip(ranks, gpu_sharers(ranks), strict=True)
        if rank.gpu
    ]
    return gpu_rates(min(peaks)) if min(peaks) else None


def _cpu_rates(ranks: Sequence[Rank], hybrid: Hybrid | None = None) -> Rates | None:
    slowest = []
    for node in by_node(ranks):
        threads = min(rank.placement.threads for rank in node)
        threads = hybrid.threads_of(threads) if hybrid else threads
        cpus = len({cpu for rank in node for cpu in rank.placement.cpus})
        if not (peak := node[0].resources.machine.core_gflops) or not cpus:
            return None
        slowest.append(cpu_rates(peak, min(threads, cpus / len(node))))
    return min(slowest)


def _network_bandwidth(node: Sequence[Rank]) -> float:
    """What each rank gets of the node's adapters. A saved machine that shows no CPUs shows no NICs either."""
    machine = node[0].resources.machine
    if not machine.cores:
        return network_bandwidth(None, has_rdma=True)
    used = {rank.placement.nic for rank in node}
    nics = [nic for nic in machine.nics if nic.active is not False and (nic.name in used or used == {None})]
    total = sum(network_bandwidth(nic.gigabits, has_rdma=True) for nic in nics)
    return (total or network_bandwidth(None, has_rdma=False)) / len(node)


# Bytes a second that one rank gets in one direction: 80% of the nominal figure.
NVLINK = 0.8 * 450e9
PCIE = 0.8 * 31.5e9
SHARED_MEMORY = 5e9
_UNKNOWN_NIC_GIGABITS = 400
_ETHERNET_GIGABITS = 25

_H100_PEAK = 66_900
# On the data sheets INT8 is some 30 times FP64, but 512 times on the GPUs that are not made for FP64.
_WEAK_FP64_PEAK, _WEAK_FP64_FACTOR = 2_500, 17
# On an H100 SXM at 700 W.
_H100 = Rates(
    flops=56.2e12,
    half_depth=110,
    triangular_half_depth=1700,
    memory_bandwidth=2.8e12,
    pivot_seconds=1.9e-6,
    pivot_seconds_a_row=3.6e-11,
    row_bandwidth=NVLINK,
    column_bandwidth=NVLINK,
    latency=50e-6,
    int8_operations=1420e12,
    rebuilding_seconds=1.5e-12,
    host_bandwidth=28.5e9,
    tall_rows=202_752,
    pivot_seconds_a_tall_row=1.1e-10,
)


def network_bandwidth(nic_gigabits: float | None, *, has_rdma: bool) -> float:
    return 0.8 * (nic_gigabits or (_UNKNOWN_NIC_GIGABITS if has_rdma else _ETHERNET_GIGABITS)) * 1e9 / 8


def gpu_rates(peak_gflops: float) -> Rates:
    """Other GPUs are taken to reach the same share of their peak."""
    scale = peak_gflops / _H100_PEAK
    return _H100._replace(
        flops=_H100.flops * scale,
        int8_operations=_H100.int8_operations * scale * (_WEAK_FP64_FACTOR if peak_gflops < _WEAK_FP64_PEAK else 1),
    )


def cpu_rates(core_gflops: float, cores: float) -> Rates:
    flops = 0.75 * core_gflops * 1e9 * cores
    return Rates(
        flops=flops,
        half_depth=24,
        triangular_half_depth=256,
        memory_bandwidth=min(15e9 * cores, 100e9),
        pivot_seconds=1e-6,
        pivot_seconds_a_row=8e-9,
        row_bandwidth=SHARED_MEMORY,
        column_bandwidth=SHARED_MEMORY,
        latency=100e-6,
        int8_operations=flops,
        rebuilding_seconds=5e-9,
    )
