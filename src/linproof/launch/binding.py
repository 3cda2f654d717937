"""Choosing the GPU, cores, memory and NIC of each rank of a node. These are pure functions."""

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


def node_gpus(node_ranks: Sequence[RankResources]) -> list[Gpu]:
    """Return the GPUs that a node's ranks see, each once. Each rank may see its own GPU under the number 0."""
    return list({gpu.key: gpu for resources in node_ranks for gpu in resources.gpus}.values())


def assign_gpus(
    node_ranks: Sequence[RankResources], ranks_per_gpu: int, wanted: Sequence[int] | None
) -> list[Gpu | None]:
    """Return the GPU of each rank, or None for a rank whose GPUs are all taken."""
    even_share = math.ceil(len(node_ranks) / max(len(node_gpus(node_ranks)), 1))
    limits = (min(even_share, ranks_per_gpu), ranks_per_gpu) if wanted is None else (ranks_per_gpu,)
    load: Counter[str] = Counter()
    assigned: list[Gpu | None] = []
    for local_rank, resources in enumerate(node_ranks):
        choices = [gpu for gpu in resources.gpus if wanted is None or gpu.index == wanted[local_rank]]
        free = (gpu for limit in limits for gpu in choices if load[gpu.key] < limit)
        assigned.append(gpu := next(free, None))
        if gpu:
            load[gpu.key] += 1
    return assigned


def near_cores(resources: RankResources, gpu: Gpu | None) -> Cores:
    """Return the rank's cores that are local to the GPU, or all of them if the GPU's place is unknown."""
    return cores_within(resources, sorted(set(resources.cpus) & set(gpu.cpus)) if gpu and gpu.cpus else resources.cpus)


def core_share(cores: Cores, index: int, users: int) -> Cores:
    """Return one of several equal shares, since the slowest rank sets the pace. Spare cores fall between the shares."""
    first = index * len(cores) // users
    return cores[first : first + max(len(cores) // users, 1)]


def _candidate_cores(node_ranks: Sequence[RankResources], gpus: Sequence[Gpu | None]) -> list[Cores]:
    """Return the cores that each rank gets a share of. With none near its GPU, it takes the least crowded set."""
    core_sets = [near_cores(resources, gpu) for resources, gpu in zip(node_ranks, gpus, strict=True)]
    for rank, resources in enumerate(node_ranks):
        if not core_sets[rank]:
            own, users = cores_within(resources, resources.cpus), Counter(filter(None, core_sets))
            shared = [cores for cores in users if set(cores) <= set(own)]
            unclaimed = tuple(core for core in own if not any(core in cores for cores in shared))
            core_sets[rank] = max([unclaimed, *shared], key=lambda cores: len(cores) / (users[cores] + 1))
    return core_sets


def main_fabric(machine: Machine) -> list[str]:
    """Return the identical NICs with the most total bandwidth. A management port may be nearer, but reaches no peer."""
    kinds: dict[tuple[float, bool], list[str]] = {}
    for nic in machine.nics:
        if nic.active is not False:
            kinds.setdefault((nic.gigabits or 0, nic.link_layer == "InfiniBand"), []).append(nic.name)
    return kinds[max(kinds, key=lambda kind: (kind[0] * len(kinds[kind]), kind[1]))] if kinds else []


def _distance(gpu: Gpu, nic: str) -> Distance:
    return gpu.nic_distances.get(nic, Distance.SYS)


def nearest_nic(resources: RankResources, gpu: Gpu | None, load: Counter[str]) -> str | None:
    """Return the NIC nearest to the GPU, and count it in `load`. Among equally near ones, take the least used."""
    if gpu is None or not (fabric := main_fabric(resources.machine)):
        return None
    nic = min(fabric, key=lambda nic: (_distance(gpu, nic), load[nic]))
    load[nic] += 1
    return nic


def placement(
    rank: int, resources: RankResources, gpu: Gpu | None, cores: Cores, nic: str | None, local_size: int
) -> Placement:
    """Place a rank on these cores. A cgroup's CPU quota is split among the `local_size` ranks of the node."""
    numas = {core.numa for core in cores}
    quota = resources.machine.cpu_quota
    return Placement(
        rank=rank,
        host=resources.host,
        node=resources.node,
        gpu=gpu.index if gpu else None,
        gpu_uuid=gpu.uuid if gpu else None,
        cpus=tuple(sorted(cpu for core in cores for cpu in core.cpus)),
        threads=max(1, min(len(cores), int(quota / local_size)) if quota else len(cores)),
        numa=numas.pop() if len(numas) == 1 else gpu.numa if gpu and not cores else None,
        nic=nic,
    )


def place_node(
    numbers: Sequence[int], node_ranks: Sequence[RankResources], gpus: Sequence[Gpu | None], affinity: Affinity
) -> list[Placement]:
    """Place the ranks of one node, which have these rank `numbers` and GPUs."""
    core_sets = _candidate_cores(node_ranks, gpus)
    users, taken = Counter(core_sets), Counter[Cores]()
    nic_load = Counter[str]()
    placements = []
    for local_rank, (rank, resources, gpu, near) in enumerate(zip(numbers, node_ranks, gpus, core_sets, strict=True)):
        cores = core_share(near, taken[near], users[near])
        taken[near] += 1
        if affinity.cpus:
            cores = cores_within(resources, affinity.cpus[local_rank])
        nic = affinity.nics[local_rank] if affinity.nics else nearest_nic(resources, gpu, nic_load)
        placed = placement(rank, resources, gpu, cores, nic, len(node_ranks))
        placements.append(replace(placed, numa=affinity.numas[local_rank]) if affinity.numas else placed)
    return placements


def binding_warnings(
    node_ranks: Sequence[RankResources], gpus: Sequence[Gpu | None], placements: Sequence[Placement]
) -> Iterator[Finding]:
    host = node_ranks[0].host
    cpus = [cpu for each in placements for cpu in each.cpus]
    if len(set(cpus)) < len(cpus):
        evidence = f"{len(placements)} ranks have {count_of(len(set(cpus)), 'CPU')} between them, so some share."
        fix = "Start fewer ranks, or give the job more cores (Slurm: --exclusive, or --cpus-per-task)."
        yield Finding("too-few-cores", "warn", host, evidence, fix)
    # With local ranks, identical nodes give one finding.
    far = [
        f"local rank {local}'s {' and '.join(parts)}"
        for local, (each, gpu) in enumerate(zip(placements, gpus, strict=True))
        if gpu and (parts := list(_far_parts(node_ranks[0].machine, gpu, each)))
    ]
    if far:
        fix = "Leave binding to linproof: no affinity flags, and mpirun --bind-to none or srun --cpu-bind=none."
        yield Finding("far-from-gpu", "warn", host, f"Not on the GPU's NUMA node: {'; '.join(far)}.", fix)


def _far_parts(machine: Machine, gpu: Gpu, placed: Placement) -> Iterator[str]:
    if gpu.cpus and not set(placed.cpus) & set(gpu.cpus):
        yield f"CPUs ({format_cpus(placed.cpus)})"
    if None not in (gpu.numa, placed.numa) and placed.numa != gpu.numa:
        yield f"memory (node {placed.numa})"
    nearest = min((_distance(gpu, nic) for nic in main_fabric(machine)), default=Distance.SYS)
    if placed.nic and nearest < _distance(gpu, placed.nic) == Distance.SYS:
        yield f"NIC ({placed.nic})"
