"""Which GPU, cores, memory and NIC each rank of one node gets. Nothing here touches the system."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from linproof.core.finding import Finding
from linproof.core.text import count_of
from linproof.core.units import format_cpus
from linproof.hardware.machine import Distance, Gpu, Machine
from linproof.launch.affinity import Affinity
from linproof.launch.resources import Cores, RankResources, cores_within


class Placement(msgspec.Struct, frozen=True):
    rank: int
    host: str
    node: int
    # The node's index of the GPU.
    gpu: int | None = None
    gpu_uuid: str | None = None
    cpus: tuple[int, ...] = ()
    threads: int = 1
    numa: int | None = None
    nic: str | None = None


def node_gpus(all_resources: Sequence[RankResources]) -> list[Gpu]:
    """Each rank may see all of the node's GPUs or only its own, and all of those under the number 0."""
    return list({gpu.key: gpu for resources in all_resources for gpu in resources.gpus}.values())


def assign_gpus(
    all_resources: Sequence[RankResources], ranks_per_gpu: int, wanted: Sequence[int] | None
) -> list[Gpu | None]:
    """None for a rank that finds every GPU that it may use taken."""
    room = (
        min(ranks_per_gpu, math.ceil(len(all_resources) / max(len(node_gpus(all_resources)), 1)))
        if wanted is None
        else ranks_per_gpu
    )
    load: Counter[str] = Counter()
    assigned: list[Gpu | None] = []
    for local_rank, resources in enumerate(all_resources):
        choices = [gpu for gpu in resources.gpus if wanted is None or gpu.index == wanted[local_rank]]
        free = (gpu for limit in (room, ranks_per_gpu) for gpu in choices if load[gpu.key] < limit)
        assigned.append(gpu := next(free, None))
        if gpu:
            load[gpu.key] += 1
    return assigned


def near_cores(resources: RankResources, gpu: Gpu | None) -> Cores:
    """Those of this rank's cores that are local to the GPU: all of them, if its place is not known."""
    return cores_within(resources, sorted(set(resources.cpus) & set(gpu.cpus)) if gpu and gpu.cpus else resources.cpus)


def share_of(pool: Cores, turn: int, sharers: int) -> Cores:
    """Equal shares, since the slowest rank sets the pace. Spare cores fall between them, not at one end."""
    first = turn * len(pool) // sharers
    return pool[first : first + max(len(pool) // sharers, 1)]


def _pools(all_resources: Sequence[RankResources], gpus: Sequence[Gpu | None]) -> list[Cores]:
    """A rank with no core near its GPU joins whichever pool of the others has the most to spare."""
    pools = [near_cores(resources, gpu) for resources, gpu in zip(all_resources, gpus, strict=True)]
    for rank, resources in enumerate(all_resources):
        if not pools[rank]:
            own, users = cores_within(resources, resources.cpus), Counter(filter(None, pools))
            shared = [pool for pool in users if set(pool) <= set(own)]
            unclaimed = tuple(core for core in own if not any(core in pool for pool in shared))
            pools[rank] = max([unclaimed, *shared], key=lambda pool: len(pool) / (users[pool] + 1))
    return pools


def main_fabric(machine: Machine) -> list[str]:
    """The like adapters that carry most together. A management port may be nearer, but reaches no peer."""
    kinds: dict[tuple[float, bool], list[str]] = {}
    for nic in machine.nics:
        if nic.active is not False:
            kinds.setdefault((nic.gigabits or 0, nic.link_layer == "InfiniBand"), []).append(nic.name)
    return kinds[max(kinds, key=lambda kind: (kind[0] * len(kinds[kind]), kind[1]))] if kinds else []


def _distance(gpu: Gpu, nic: str) -> Distance:
    return gpu.nic_distances.get(nic, Distance.SYS)


def nearest_nic(resources: RankResources, gpu: Gpu | None, load: Counter[str]) -> str | None:
    """Among equally near ones, the least used."""
    if gpu is None or not (fabric := main_fabric(resources.machine)):
        return None
    nic = min(fabric, key=lambda nic: (_distance(gpu, nic), load[nic]))
    load[nic] += 1
    return nic


def placement(
    rank: int, resources: RankResources, gpu: Gpu | None, cores: Cores, nic: str | None, neighbours: int
) -> Placement:
    """`neighbours` is the number of ranks on the node, among which a cgroup's CPU quota is split."""
    numas = {core.numa for core in cores}
    quota = resources.machine.cpu_quota
    return Placement(
        rank=rank,
        host=resources.host,
        node=resources.node,
        gpu=gpu.index if gpu else None,
        gpu_uuid=gpu.uuid if gpu else None,
        cpus=tuple(sorted(cpu for core in cores for cpu in core.cpus)),
        threads=max(1, min(len(cores), int(quota / neighbours)) if quota else len(cores)),
        numa=numas.pop() if len(numas) == 1 else gpu.numa if gpu and not cores else None,
        nic=nic,
    )


def place_node(
    ranks: Sequence[int], all_resources: Sequence[RankResources], gpus: Sequence[Gpu | None], affinity: Affinity
) -> list[Placement]:
    pools = _pools(all_resources, gpus)
    sharers, turns = Counter(pools), Counter[Cores]()
    nic_load = Counter[str]()
    placements = []
    for local_rank, (rank, resources, gpu, pool) in enumerate(zip(ranks, all_resources, gpus, pools, strict=True)):
        cores = share_of(pool, turns[pool], sharers[pool])
        turns[pool] += 1
        if affinity.cpus:
            cores = cores_within(resources, affinity.cpus[local_rank])
        nic = affinity.nics[local_rank] if affinity.nics else nearest_nic(resources, gpu, nic_load)
        placed = placement(rank, resources, gpu, cores, nic, len(all_resources))
        placements.append(replace(placed, numa=affinity.numas[local_rank]) if affinity.numas else placed)
    return placements


def binding_warnings(
    all_resources: Sequence[RankResources], gpus: Sequence[Gpu | None], placements: Sequence[Placement]
) -> Iterator[Finding]:
    host = all_resources[0].host
    cpus = [cpu for each in placements for cpu in each.cpus]
    if len(set(cpus)) < len(cpus):
        evidence = f"{len(placements)} ranks have {count_of(len(set(cpus)), 'CPU')} between them, so some share."
        fix = "Start fewer ranks, or give the job more cores (Slurm: --exclusive, or --cpus-per-task)."
        yield Finding("too-few-cores", "warn", host, evidence, fix)
    far = [
        f"rank {each.rank}'s {' and '.join(parts)}"
        for each, gpu in zip(placements, gpus, strict=True)
        if gpu and (parts := list(_far_parts(all_resources[0].machine, gpu, each)))
    ]
    if far:
        fix = "Leave binding to linproof: no affinity flags, and mpirun --bind-to none or srun --cpu-bind=none."
        yield Finding("far-from-gpu", "warn", host, f"On another NUMA node than the GPU are {'; '.join(far)}.", fix)


def _far_parts(machine: Machine, gpu: Gpu, placed: Placement) -> Iterator[str]:
    if gpu.cpus and not set(placed.cpus) & set(gpu.cpus):
        yield f"CPUs ({format_cpus(placed.cpus)})"
    if None not in (gpu.numa, placed.numa) and placed.numa != gpu.numa:
        yield f"memory (node {placed.numa})"
    nearest = min((_distance(gpu, nic) for nic in main_fabric(machine)), default=Distance.SYS)
    if placed.nic and nearest < _distance(gpu, placed.nic) == Distance.SYS:
        yield f"NIC ({placed.nic})"
