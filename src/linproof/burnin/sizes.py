"""Choosing the order N of each Linpack load on each kind of hardware. It stays the same for the whole campaign."""

from collections.abc import Sequence

from msgspec.structs import replace

from linproof.burnin.loads import Load, Scope
from linproof.burnin.log import Log
from linproof.burnin.records import Campaign, Size
from linproof.burnin.store import save_campaign
from linproof.core.errors import LinproofError
from linproof.core.finding import failures
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.capacity import whole_blocks
from linproof.hpl.plan.planner import plan_for_nodes
from linproof.hpl.plan.record import Plan
from linproof.launch.resources import DeviceKind, RankResources, hardware_key

# Shares of `run`'s default N. They leave a fifth of a GPU and a third of a host free, for peers with less free memory.
_SHARE_OF_DEFAULT = {"gpu": 0.9, "cpu": 0.8}
# The steps of HPL-MxP are not judged on a much smaller matrix, which may be ill-conditioned by chance.
_SMALLEST, _SMALLEST_MIXED = 512, 1024
# The least predicted time of a GPU's solve, so that its speed can be judged even in a short burn.
_LEAST_GPU_SECONDS = 1.0
# A burn prefers an N that has a learned limit: the largest within this factor (twice the time), or else the smallest.
_REACH = 1.26


def device_of(node: RankResources) -> DeviceKind:
    return "gpu" if node.gpus else "cpu"


def _plan(load: Load, nodes: Sequence[RankResources], n: int | None = None) -> Plan:
    numbered = [replace(node, node=number) for number, node in enumerate(nodes)]
    options = RunOptions(size=n, device=device_of(nodes[0]), math="mixed" if load.is_mixed else "fp64")
    plan = plan_for_nodes(options, numbered)
    if plan.refused:
        raise LinproofError(*failures(plan.findings))
    return plan


def _has_floor(campaign: Campaign, load: Load, nodes: Sequence[RankResources]) -> bool:
    """Return whether the policy has a floor for this load. Only a run of full size can be held to one."""
    policy = campaign.policy
    is_whole_node = load is Load.NODE or (load is Load.GPU and len(nodes[0].machine.gpus) == 1)
    is_whole_node |= load is Load.CPU and not nodes[0].machine.gpus
    is_whole_cluster = load is Load.ALL or (len(nodes) == len(campaign.hosts) and (load is Load.PAIR or is_whole_node))
    return bool(
        (load is Load.GPU and policy.for_gpu(nodes[0].gpus[0]).linpack_gflops)
        or (is_whole_node and any(policy.for_host(host).linpack_gflops for host in campaign.hosts))
        or (is_whole_cluster and policy.cluster.linpack_gflops)
    )


def size_for(log: Log, load: Load, nodes: Sequence[RankResources], seconds: float) -> Size:
    """Return the size of a solve of at most about this many seconds. Raise if the planner refuses these nodes."""
    campaign, key = log.campaign, f"{load}, {len(nodes)} x {hardware_key(nodes[0])}"
    size, needs_full = campaign.sizes.get(key), _has_floor(campaign, load, nodes)
    if size is None or (needs_full and not size.is_full):
        default = _plan(load, nodes)
        full = default.forecasts[0]
        seconds = max(seconds, _LEAST_GPU_SECONDS if load.scope is Scope.GPU else 0)
        wanted = most = int(full.n * _SHARE_OF_DEFAULT[device_of(nodes[0])])
        if full.seconds and not needs_full:
            smallest = _SMALLEST_MIXED if load.is_mixed else _SMALLEST
            wanted = min(max(int(full.n * (seconds / full.seconds) ** (1 / 3)), smallest), most)
        limits = () if load.is_mixed else campaign.policy.learned
        orders = [each.n for each in limits if each.hardware == default.hardware and each.n <= full.n]
        learned = max((n for n in orders if n <= wanted * _REACH), default=min(orders, default=0))
        n = max(whole_blocks(wanted, _plan(load, nodes, wanted).forecasts[0].nb), learned)
        plan = _plan(load, nodes, n)
        size = Size(n, plan.forecasts[0].nb, len(plan.placements), is_full=wanted == most)
        save_campaign(log, replace(campaign, sizes=campaign.sizes | {key: size}))
    return size
