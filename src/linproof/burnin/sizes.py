"""One N for each load on each kind of hardware, for the whole campaign."""

from collections.abc import Sequence

from msgspec.structs import replace

from linproof.burnin.loads import Load
from linproof.burnin.log import Log
from linproof.burnin.records import Campaign, Size
from linproof.burnin.store import save_campaign
from linproof.core.errors import LinproofError
from linproof.core.finding import failures
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.capacity import whole_blocks
from linproof.hpl.plan.planner import plan_for_nodes
from linproof.hpl.plan.record import Plan
from linproof.launch.resources import DeviceKind, RankResources

# Of run's default order. It leaves a fifth of a GPU and a third of a host, so that a like one with less free has room.
_OF_DEFAULT = {"gpu": 0.9, "cpu": 0.8}
_SMALLEST = 512
# By the model, so that even in a short burn a GPU's solves are long enough for its speed to be judged.
_LEAST_GPU_SECONDS = 1.0
# A burn takes the largest order with a learned limit within this factor (twice the time), or else the least.
_REACH = 1.26


def likeness(resources: RankResources, device: DeviceKind) -> str:
    """Equal for nodes that should give the same rate."""
    if device == "cpu":
        return f"{len(resources.cpus)} CPUs of {resources.machine.cpu_model}"
    return " + ".join(sorted(f"{gpu.name} of {(gpu.memory_bytes or 0) / 2**30:.0f} GiB" for gpu in resources.gpus))


def _plan(all_resources: Sequence[RankResources], device: DeviceKind, n: int | None = None) -> Plan:
    plan = plan_for_nodes(
        RunOptions(size=n, device=device),
        [replace(resources, node=node) for node, resources in enumerate(all_resources)],
    )
    if plan.refused:
        raise LinproofError(*failures(plan.findings))
    return plan


def _has_floor(campaign: Campaign, load: Load, all_resources: Sequence[RankResources]) -> bool:
    """Whether the policy has a floor for this load, which only a run of full size can be held to."""
    policy = campaign.policy
    is_whole_node = load is Load.NODE or (load is Load.GPU and len(all_resources[0].machine.gpus) == 1)
    is_whole_node |= load is Load.CPU and not all_resources[0].machine.gpus
    is_whole_cluster = load is Load.ALL or (
        len(all_resources) == len(campaign.hosts) and (load is Load.PAIR or is_whole_node)
    )
    return bool(
        (load is Load.GPU and policy.for_gpu(all_resources[0].gpus[0]).linpack_gflops)
        or (is_whole_node and any(policy.for_host(host).linpack_gflops for host in campaign.hosts))
        or (is_whole_cluster and policy.cluster.linpack_gflops)
    )


def size_for(log: Log, load: Load, all_resources: Sequence[RankResources], device: DeviceKind, seconds: float) -> Size:
    """For a solve of at most about so many seconds. It raises where the planner refuses these seats."""
    campaign, key = log.campaign, f"{load}, {len(all_resources)} x {likeness(all_resources[0], device)}"
    size, needs_full = campaign.sizes.get(key), _has_floor(campaign, load, all_resources)
    if size is None or (needs_full and not size.is_full):
        default = _plan(all_resources, device)
        full = default.forecasts[0]
        most, seconds = int(full.n * _OF_DEFAULT[device]), max(seconds, _LEAST_GPU_SECONDS if load is Load.GPU else 0)
        wanted = most
        if full.seconds and not needs_full:
            wanted = min(max(int(full.n * (seconds / full.seconds) ** (1 / 3)), _SMALLEST), most)
        orders = [each.n for each in campaign.policy.learned if each.hardware == default.hardware and each.n <= full.n]
        learned = max((n for n in orders if n <= wanted * _REACH), default=min(orders, default=0))
        n = max(whole_blocks(wanted, _plan(all_resources, device, wanted).forecasts[0].nb), learned)
        plan = _plan(all_resources, device, n)
        size = Size(n, plan.forecasts[0].nb, len(plan.placements), is_full=wanted == most)
        save_campaign(log, replace(campaign, sizes=campaign.sizes | {key: size}))
    return size
