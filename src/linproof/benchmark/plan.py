"""What a bench runs on each node, and with which ranks and sizes. These are pure functions."""

import math
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from linproof.benchmark.options import BenchOptions
from linproof.core.errors import LinproofError, bad_usage
from linproof.core.text import count_of
from linproof.core.units import format_size
from linproof.hardware.machine import Gpu
from linproof.hardware.precision import PRECISIONS
from linproof.hpl.plan.planner import natural_cpu_ranks
from linproof.launch.affinity import Affinity, check_affinity
from linproof.launch.resources import RankResources
from linproof.policy.site import Policy
from linproof.workloads.base import Step, Workload
from linproof.workloads.collectives import Collective
from linproof.workloads.gemm import Gemm
from linproof.workloads.measurement import Measurement
from linproof.workloads.peer_bandwidth import PeerBandwidth
from linproof.workloads.registry import BENCHMARKS, instances_of

_GPU_SIZES, _CPU_SIZES = (8, 8 << 30), (8, 16 << 20)
# A rank's CUDA context and NCCL's buffers take up to this much of its GPU.
_RESERVED_BYTES = 2 << 30
# A rank has two buffers, and MPI may need as much again.
_GPU_COPIES, _CPU_COPIES = 2, 4
TWO_RANKS = "It needs two ranks: two GPUs outside MIG mode, or --ranks-per-gpu 2, or --ranks 2 on CPUs."


def workloads_of(options: BenchOptions, policy: Policy, host: str, seed: int) -> list[Workload]:
    """Return the workloads that are named, or else all that the policy does not switch off on this host."""
    off = policy.for_host(host).skip or ()
    kinds = [
        each
        for name, each in BENCHMARKS.items()
        if (name in options.workloads if options.workloads else each.name not in off)
    ]
    return [
        replace(each, precisions=options.precision or PRECISIONS, seconds=options.duration)
        if isinstance(each, Gemm)
        else each
        for each in instances_of(kinds, seed=seed, timeout=options.timeout)
    ]


def chosen_gpus(options: BenchOptions, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    return tuple(gpu for gpu in gpus if options.gpu_affinity is None or gpu.index in options.gpu_affinity)


def due_on_node(options: BenchOptions, workload: Workload, gpus: Sequence[Gpu]) -> Iterator[Measurement]:
    """Yield a blank for each figure of a node. One that is asked for and that the node lacks is skipped."""
    steps = workload.steps(gpus) if gpus else [Step(workload, ())] * workload.runs_on_cpus
    yield from (blank for step in steps for blank in step.blanks())
    if isinstance(workload, Gemm):
        for own in [[gpu] for gpu in gpus] or [[]]:
            keys, name = tuple(gpu.key for gpu in own), own[0].name if own else "A CPU"
            for each in (each for each in options.precision or () if each not in workload.precisions_on(own)):
                yield Measurement(workload.name, keys, variant=each, skipped=f"{name} has no {each.upper()}.")
    elif not steps:
        reason = f"It needs {'two GPUs' if workload.name == PeerBandwidth.name else 'a GPU'}, outside MIG mode."
        yield Measurement(workload.name, skipped=reason, absent=not options.workloads)


def ranks_per_node(options: BenchOptions, nodes: Sequence[RankResources]) -> int:
    """Return how many ranks each of these nodes gets. Raise if the options ask for a number that they cannot have."""
    most = min(len(chosen_gpus(options, node.gpus)) for node in nodes) * options.ranks_per_gpu
    if options.ranks is None:
        if lists := [each for each in (options.gpu_affinity, options.cpu_affinity) if each]:
            return len(lists[0])
        return most or max(min(map(natural_cpu_ranks, nodes)), 1 if nodes[1:] else 2)
    count, left = divmod(options.ranks, len(nodes))
    if left:
        evidence = f"{count_of(options.ranks, 'rank')} cannot be divided evenly among {len(nodes):,} nodes."
        raise bad_usage("--ranks", evidence, f"Give a multiple of {len(nodes)}, or leave it out.")
    if count > (limit := most or max(32, 2 * min(len(node.cpus) for node in nodes))):
        fix = "Give fewer, or let them share GPUs with --ranks-per-gpu." if most else "Give fewer."
        raise bad_usage("--ranks", f"A node would have {count:,} ranks, and has room for {limit}.", fix)
    return count


def check_binding(options: BenchOptions, nodes: Sequence[RankResources]) -> None:
    """Raise if a binding by hand names what one of the nodes lacks."""
    for node in nodes if options.affinity != Affinity() else ():
        if found := list(check_affinity(options.affinity, [node] * ranks_per_node(options, nodes))):
            raise LinproofError(*found)


def room_for(options: BenchOptions, node: RankResources, ranks: int) -> float:
    """Return the largest size of a collective for which a node with this many ranks has the memory."""
    if gpus := chosen_gpus(options, node.gpus):
        sharing = min(math.ceil(ranks / len(gpus)), options.ranks_per_gpu)
        free = min(gpu.free_bytes or gpu.memory_bytes or math.inf for gpu in gpus) / sharing
        return (free - min(_RESERVED_BYTES, free / 2)) / _GPU_COPIES
    known = filter(None, (node.machine.available_bytes, node.machine.cgroup_available_bytes))
    return min(known, default=math.inf) / ranks / _CPU_COPIES


def with_sweep(options: BenchOptions, collective: Collective, ranks: int, room: float, *, on_gpus: bool) -> Collective:
    """Return the collective for these ranks, at the sizes that are asked for, or else at the usual ones that fit."""
    least, most = options.bytes or (_GPU_SIZES if on_gpus else _CPU_SIZES)
    if options.bytes and most > room:
        evidence = f"The ranks have memory for {format_size(int(room))}, and not for {format_size(most)}."
        raise bad_usage("--bytes", evidence, "Give a smaller size.")
    doubling = (least << power for power in range((most // least).bit_length()))
    sizes = tuple(size for size in sorted({*doubling, most}) if size <= max(room, least))
    placement = {"ranks": ranks, "on_gpus": on_gpus, "ranks_per_gpu": options.ranks_per_gpu}
    return replace(collective, sizes=sizes, ends_early=not options.bytes, affinity=options.affinity, **placement)
