"""The refusal when the grid needs more ranks or GPUs than there are, with a command that would work."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from linproof.backends.comm.base import Routing
from linproof.core.finding import Finding
from linproof.core.text import count_of
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.capacity import largest_n
from linproof.hpl.plan.grids import grids_for
from linproof.hpl.plan.record import Rank, by_node
from linproof.hpl.plan.sizing import Sizer
from linproof.launch.binding import node_gpus
from linproof.launch.options import MAX_RANKS_PER_GPU
from linproof.launch.resources import RankResources


def shortage(
    options: RunOptions,
    nodes: Sequence[Sequence[RankResources]],
    ranks: Sequence[Rank],
    wanted: int,
    routing: Routing,
) -> Finding:
    """Explain why only `ranks` have a device, and not `wanted`. `nodes` has the resources of all ranks, by node."""
    first, started = nodes[0][0], sum(map(len, nodes))
    smaller = _smaller_run(options, ranks, routing)
    too_few = f"Need at least {wanted} processes for these tests."

    def command(**changes: Any) -> str:
        return replace(options, ranks=None, **changes).command(first.launcher, wanted, len(nodes))

    def room(node: Sequence[RankResources]) -> int:
        return len(node_gpus(node)) * options.ranks_per_gpu

    places = sum(map(room, nodes))
    if len(ranks) == started and (ranks[0].gpu is None or wanted <= places):
        asked = f"{too_few} {_need(options, wanted, 'rank')}"
        if first.launcher is None and not options.grids:
            evidence = f"--ranks is {wanted}, and linproof starts at most {started} on these cores."
            return Finding("grid-rank-mismatch", "fail", "the job", evidence, f"Leave it out: {command()}")
        if first.launcher is None and options.ranks in (None, wanted):
            return Finding("grid-rank-mismatch", "fail", "the job", f"{asked}, more than there is room for.", smaller)
        fix = f"Start enough: {command()}. Or: {smaller}"
        return Finding("grid-rank-mismatch", "fail", "the job", f"{asked}, and there are {started}.", fix)

    crowded = next((node for node in nodes if len(node) > room(node)), None)
    if crowded and wanted <= places:
        evidence = f"It has {len(crowded)} ranks for {count_of(len(node_gpus(crowded)), 'GPU')}, and others have room."
        return Finding("more-ranks-than-gpus", "fail", crowded[0].host, evidence, f"Spread them evenly: {command()}")

    shown = "" if first.visible_devices is None else f" (CUDA_VISIBLE_DEVICES={first.visible_devices})"
    # In a job, the GPUs that the ranks do not see may be someone else's.
    unseen = (max(len(node[0].machine.gpus) - len(node_gpus(node)), 0) for node in nodes)
    hidden = 0 if first.scheduler else sum(unseen)
    if len(ranks) < started and wanted <= places + hidden:
        cause = " by --gpu-affinity" if options.affinity.gpus else shown
        evidence = f"There are enough GPUs, but several ranks would use the same one{cause}."
        fix = f"Let each rank see a GPU of its own, or all of them, and run: {command(gpu_affinity=None)}"
        return Finding("ranks-share-one-gpu", "fail", (crowded or nodes[0])[0].host, evidence, fix)

    gpus = sum(len(node_gpus(node)) for node in nodes)
    need = _need(options, wanted, "GPU" if options.ranks_per_gpu == 1 else "rank")
    evidence = f"{too_few + ' ' if started < wanted else ''}{need}, and the job has {count_of(gpus, 'GPU')}{shown}."
    if (sharers := -(-wanted // gpus)) <= MAX_RANKS_PER_GPU:
        smaller += f". To share GPUs, which is slower and adds no memory, use --ranks-per-gpu {sharers}."
    return Finding("more-ranks-than-gpus", "fail", "the job", evidence, smaller)


def _need(options: RunOptions, wanted: int, unit: str) -> str:
    if not options.grids:
        return f"A run of {count_of(wanted, 'rank')} needs {count_of(wanted, unit)}"
    p, q = max(options.grids, key=lambda grid: grid[0] * grid[1])
    n = options.n if options.n is not None else max(options.parsed_dat.ns) if options.parsed_dat else None
    return f"The {p}x{q} grid needs {count_of(wanted, unit)}" + ("" if n is None else f" for N = {n:,}")


def _smaller_run(options: RunOptions, ranks: Sequence[Rank], routing: Routing) -> str:
    """Describe the grids that these ranks can run, and give a command for the first with an N that fits."""
    if ranks[0].gpu is None and ranks[0].resources.launcher is None and options.ranks is None:
        cores = len({(rank.resources.node, cpu) for rank in ranks for cpu in rank.placement.cpus})
        ranks = ranks[: cores or None]
    grids = grids_for(len(ranks))
    by_hand = dict.fromkeys(("gpu_affinity", "cpu_affinity", "mem_affinity", "ucx_affinity"))
    offer = replace(options, grid=grids[0] if options.grids else None, ranks=None, **by_hand)
    sizer = Sizer(offer, ranks, routing)
    dat, room = sizer.complete_dat(), sizer.capacity(grids[0])
    largest = largest_n(room, max(dat.nbs), grids[0])
    if room.source and largest and not all(map(room.holds, dat.shapes())):
        offer = replace(offer, size=largest)
    command = offer.command(ranks[0].resources.launcher, len(ranks), len(by_node(ranks)))
    names = ", ".join(f"{p}x{q}" for p, q in grids[:6])
    return f"With {count_of(len(ranks), 'rank')} these grids work: {names}. Run: {command}"
