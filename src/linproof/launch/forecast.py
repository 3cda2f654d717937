"""The cost model's rates for a set of ranks: from their hardware, and from the links along their grid."""

from collections.abc import Sequence

from linproof.launch.grids import nvlink_of
from linproof.layout.cost import Rates
from linproof.policy import rates as reference
from linproof.policy.gpus import estimated_peak_gflops
from linproof.records.problem import Problem
from linproof.records.request import Hybrid, Transport
from linproof.rules.prerun import Rank, by_node, gpu_sharers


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
            return reference.NVLINK
        if len({ranks[rank].seat.node for rank in line}) > 1:
            return network if transport == "nccl" else min(network, reference.SHARED_MEMORY)
        return reference.PCIE if transport == "nccl" else reference.SHARED_MEMORY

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
    return reference.gpu_rates(min(peaks)) if min(peaks) else None


def _cpu_rates(ranks: Sequence[Rank], hybrid: Hybrid | None = None) -> Rates | None:
    slowest = []
    for node in by_node(ranks):
        threads = min(rank.placement.threads for rank in node)
        threads = hybrid.threads_of(threads) if hybrid else threads
        cpus = len({cpu for rank in node for cpu in rank.placement.cpus})
        if not (peak := node[0].seat.machine.core_gflops) or not cpus:
            return None
        slowest.append(reference.cpu_rates(peak, min(threads, cpus / len(node))))
    return min(slowest)


def _network_bandwidth(node: Sequence[Rank]) -> float:
    """What each rank gets of the node's adapters. A saved machine that shows no CPUs shows no NICs either."""
    machine = node[0].seat.machine
    if not machine.cores:
        return reference.network_bandwidth(None, has_rdma=True)
    used = {rank.placement.nic for rank in node}
    nics = [nic for nic in machine.nics if nic.active is not False and (nic.name in used or used == {None})]
    total = sum(reference.network_bandwidth(nic.gigabits, has_rdma=True) for nic in nics)
    return (total or reference.network_bandwidth(None, has_rdma=False)) / len(node)
