"""A bench whose ranks a launcher has started. They cannot be started again, so there is no halving."""

import os

from msgspec.structs import replace

from linproof.backends.comm.base import HostComm
from linproof.benchmark import plan
from linproof.benchmark.record import Bench
from linproof.cluster.tasks import steps_side_by_side
from linproof.core.children import pass_to_stderr
from linproof.core.errors import LinproofError, bad_usage
from linproof.core.text import count_of, encode
from linproof.hardware.recorded import read_recorded
from linproof.health.active import in_use
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.planner import choose_device
from linproof.launch.gpu_access import gpu_obstacle
from linproof.launch.resources import RankResources, hardware_key, own_resources
from linproof.launch.world import join_world
from linproof.workloads.base import Step, Workload, missing_figures
from linproof.workloads.collectives import Collective
from linproof.workloads.measurement import Measurement, OnProgress, Progress
from linproof.workloads.running import Limits, all_at_once
from linproof.workloads.verdicts.records import Node

_AGAIN = "Started without a launcher, `linproof bench` narrows this to its node."


def _tell(text: object) -> None:
    pass_to_stderr(encode(f"linproof: {text}\n"))


def _on_own_gpus(bench: Bench, workload: Workload, own: RankResources) -> list[Measurement]:
    """Run a workload on the GPUs that this rank answers for, or else on the CPUs."""
    idle = [gpu for gpu in own.gpus if not in_use(gpu)]
    steps = steps_side_by_side(workload, idle) if idle or not own.gpus else []
    # Each process has its own timeout.
    made = list(all_at_once(steps, float("inf"), Limits(workload.timeout, float("inf"))))
    missing = missing_figures(plan.due_on_node(bench.options, workload, own.gpus), made)
    made += (replace(each, skipped=each.skipped or "It is in use, and is left alone.") for each in missing)
    return [replace(each, hosts=(own.host,), hardware=each.hardware or hardware_key(own)) for each in made]


def _collectives(bench: Bench, asked: Collective, world: HostComm, own: RankResources) -> list[Measurement]:
    options, on_gpus, made = bench.options, bool(own.gpus), list[Measurement]()
    if world.size == 1:
        return Step(asked, ()).blanks(hosts=(own.host,), skipped=plan.TWO_RANKS, absent=not options.workloads)
    if on_gpus and (obstacle := asked.obstacle()):
        return Step(asked, ()).blanks(hosts=tuple(bench.nodes), skipped=obstacle)

    from linproof.workloads.collective_rank import CollectiveRank

    room = min(world.allgather(plan.room_for(options, own, world.allgather(own.node).count(own.node))))
    sweep = plan.with_sweep(options, asked, world.size, room, on_gpus=on_gpus)
    rank = CollectiveRank(sweep, world, own, lambda failed: _tell(f"{failed.test}: {failed.error} {_AGAIN}"))
    rank.run(made.append, lambda: None)
    return made


def run_launched(bench: Bench, progress: OnProgress) -> None:
    """Run a bench as one rank. All ranks get all measurements, and rank 0 reports the progress."""
    options = bench.options
    if options.hosts or options.hostfile:
        flag = "--hosts" if options.hosts else "--hostfile"
        raise bad_usage(flag, "A launcher has started the ranks already.", "Give the hosts to the launcher.")
    world = join_world(options.timeout, _tell, options.ucx_affinity or (), "linproof bench")
    if options.ranks not in (None, world.size):
        evidence = f"It asks for {options.ranks}, and the launcher has started {world.size}."
        raise bad_usage("--ranks", evidence, "Drop --ranks, or drop the launcher.")
    own, bench.seed = own_resources(os.environ, world.node()), world.bcast(bench.seed)
    on_gpus = any(world.allgather(choose_device(RunOptions(device=options.device), [own]) == "gpu"))
    if obstacles := list(filter(None, world.allgather(gpu_obstacle(own) if on_gpus else None))):
        raise LinproofError(obstacles[0])
    own = own if on_gpus else replace(own, gpus=())

    # A GPU is tested by the first rank that sees it, and the CPUs by the node's first rank.
    seen = world.allgather((own.node, [gpu.key for gpu in own.gpus]))
    taken = {key for node, keys in seen[: world.rank] if node == own.node for key in keys}
    tested = replace(own, gpus=tuple(gpu for gpu in plan.chosen_gpus(options, own.gpus) if gpu.key not in taken))
    has_work = bool(tested.gpus) if on_gpus else world.rank == own.node
    for node in filter(None, world.allgather(Node.of(own.host, own.machine, own.gpus) if has_work else None)):
        known = bench.nodes.setdefault(node.host, node)
        bench.nodes[node.host] = known._replace(gpus={**node.gpus, **known.gpus})
    settings = read_recorded(own.host, own.machine, tested.gpus) if has_work else None
    bench.configuration += filter(None, world.allgather(settings))

    workloads = world.bcast(plan.workloads_of(options, bench.policy, own.host, bench.seed))
    for number, workload in enumerate(workloads):
        if world.rank == 0:
            title = f"Benchmarks on {count_of(world.size, 'rank')}"
            progress(Progress(title, ", ".join(workload.names()), "started", number / len(workloads)))
        if isinstance(workload, Collective):
            bench.measurements += _collectives(bench, workload, world, own)
        else:
            made = _on_own_gpus(bench, workload, tested) if has_work else []
            world.idle_barrier()
            bench.measurements += (each for theirs in world.allgather(made) for each in theirs)
