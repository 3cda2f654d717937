"""The binding of one task of someone else's program. It cannot talk to the node's other tasks.

Where all tasks see the same GPUs and CPUs, each works out the whole node's binding and takes its own line.
Where the launcher has given each a part, they claim shares of it in a way that the kernel arbitrates.
"""

import math
import os
import shlex
import socket
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from linproof.core.errors import LinproofError, bad_usage
from linproof.core.finding import Finding
from linproof.core.text import count_of, shown_command
from linproof.hardware.machine import Gpu
from linproof.launch import binding
from linproof.launch.affinity import Affinity, check_affinity
from linproof.launch.binding import Placement
from linproof.launch.gpu_access import gpu_obstacle, sign_of_gpu
from linproof.launch.launchers import (
    Daemon,
    Environment,
    Launcher,
    detect_launcher,
    launch_line,
    launcher_daemon,
    number,
)
from linproof.launch.pinning import nic_variables, not_set_yet, thread_variables
from linproof.launch.resources import Cores, RankResources

_LONGEST_NAME = 100


class TaskOptions(NamedTuple):
    affinity: Affinity
    ranks_per_gpu: int
    show_all_gpus: bool
    # The `linproof bind` command without its affinity flags, for the corrected one.
    command: str


class TaskBinding(NamedTuple):
    placement: Placement
    variables: dict[str, str]
    findings: list[Finding]


def bind_task(resources: RankResources, options: TaskOptions, environment: Environment) -> TaskBinding:
    launcher = detect_launcher(environment) or Launcher("", 0, 1, 0, 1)
    if launcher.local_rank is None:
        evidence = f"{launcher.name} does not say which of this node's tasks this is."
        fix = "Start it with srun, mpirun or mpiexec."
        raise LinproofError(Finding("wrong-local-rank-variable", "fail", resources.host, evidence, fix))
    resources = replace(resources, gpus=resources.gpus or _gpus_on_trust(resources, environment))
    me = launcher.local_rank
    tasks = max(launcher.local_size or len(resources.gpus) * options.ranks_per_gpu, me + 1)
    daemon = launcher_daemon(environment)
    node_gpus = _gpus_of_node(resources, launcher, tasks, daemon, environment)
    sees_a_part = len(resources.gpus) < node_gpus

    if faults := list(check_affinity(options.affinity, [resources] * tasks)):
        raise LinproofError(*faults)
    findings = _count_findings(resources, launcher, tasks, node_gpus, options)

    gpus: Sequence[Gpu | None] = [None] * tasks
    if sees_a_part:
        gpus = [_claim_gpu(resources, me, options, daemon)] * tasks
    elif resources.gpus:
        # Such programs take their local rank modulo the number of GPUs.
        in_turn = [resources.gpus[task % node_gpus].index for task in range(tasks)] if options.show_all_gpus else None
        gpus = binding.assign_gpus([resources] * tasks, options.ranks_per_gpu, options.affinity.gpus or in_turn)
        if None in gpus:
            raise _sharing(resources, "--gpu-affinity names a GPU twice.", "Name each once, or add --ranks-per-gpu.")
    gpu = gpus[me]

    node = binding.place_node(range(tasks), [resources] * tasks, gpus, options.affinity)
    placement, launcher_bound = node[me], _bound_by_launcher(resources, daemon, environment)
    if (sees_a_part or launcher_bound) and not options.affinity.cpus:
        pool = binding.near_cores(resources, gpu) or binding.near_cores(resources, None)
        cores = (
            pool if launcher_bound else _claim_cores(pool, me, _sharers(resources, gpu, pool, tasks, options), daemon)
        )
        if cores is None:
            evidence = f"More tasks than expected are near task {me}'s GPU, so it shares their cores."
            findings.append(Finding("too-few-cores", "warn", resources.host, evidence, "Let every task see all GPUs."))
        own = binding.placement(me, resources, gpu, cores or pool, placement.nic, tasks)
        placement = replace(own, numa=placement.numa) if options.affinity.numas else own
        findings += binding.binding_warnings([resources], [gpu], [placement])
    elif me == 0:
        findings += binding.binding_warnings([resources] * tasks, gpus, node)

    # What the user has set stays, but a GPU list can only narrow.
    nics = nic_variables(
        placement.nic, options.affinity.nics or binding.main_fabric(resources.machine), resources.machine
    )
    variables = not_set_yet(thread_variables(placement) | nics, environment) | (nics if options.affinity.nics else {})
    if gpu and options.show_all_gpus:
        variables["CUDA_VISIBLE_DEVICES"] = _in_rank_order(resources, gpus, sees_a_part)
    elif gpu:
        variables["CUDA_VISIBLE_DEVICES"] = gpu.key
    return TaskBinding(replace(placement, rank=launcher.rank), variables, findings)


def _gpus_on_trust(resources: RankResources, environment: Environment) -> tuple[Gpu, ...]:
    """Where NVML shows nothing, the scheduler's word is taken: the program may still have a driver."""
    if resources.machine.gpus or not resources.gpu_grant:
        return ()
    listed = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("SLURM_STEP_GPUS")
    words = listed.split(",") if listed else map(str, range(number(environment, "SLURM_GPUS_ON_NODE") or 0))
    return tuple(Gpu(int(word)) if word.isdecimal() else Gpu(place, word) for place, word in enumerate(words))


def _gpus_of_node(
    resources: RankResources, launcher: Launcher, tasks: int, daemon: Daemon, environment: Environment
) -> int:
    """How many GPUs the node's tasks have between them. Each may have been shown only its own."""
    if launcher.name == "Slurm" and resources.gpus:
        return max(number(environment, "SLURM_GPUS_ON_NODE") or 0, len(resources.gpus))
    set_for_this_task = resources.visible_devices != daemon.environment.get("CUDA_VISIBLE_DEVICES")
    could_be_enough = launcher.name in ("LSF", "Flux") or tasks <= len(resources.machine.gpus)
    return tasks if len(resources.gpus) == 1 and set_for_this_task and could_be_enough else len(resources.gpus)


def _count_findings(
    resources: RankResources, launcher: Launcher, tasks: int, gpus: int, options: TaskOptions
) -> list[Finding]:
    if gpus == 0:
        way_out = "For a program that needs no GPU, set CUDA_VISIBLE_DEVICES to nothing."
        if (
            sign_of_gpu(resources)
            and resources.visible_devices != ""
            and (obstacle := gpu_obstacle(resources, way_out))
        ):
            raise LinproofError(obstacle)
        return []
    room, nodes = gpus * options.ranks_per_gpu, max(round((launcher.size or tasks) / tasks), 1)
    evidence = f"It has {count_of(tasks, 'task')} for {count_of(gpus, 'GPU')}."

    def command() -> str:
        return launch_line(launcher.name or "Hydra", room * nodes, nodes, shown_command(shlex.split(options.command)))

    if tasks > room:
        fix = f"Ask for more GPUs, share them with --ranks-per-gpu {math.ceil(tasks / gpus)}, or run: {command()}"
        raise LinproofError(Finding("more-ranks-than-gpus", "fail", resources.host, evidence, fix))
    if tasks < gpus and launcher.local_rank == 0 and (launcher.name or resources.scheduler):
        fault = "one-task-only" if tasks == 1 else "gpus-idle"
        return [Finding(fault, "warn", resources.host, f"{evidence} The other GPUs stay idle.", f"Run: {command()}")]
    return []


def _sharing(resources: RankResources, evidence: str, fix: str) -> LinproofError:
    return LinproofError(Finding("ranks-share-one-gpu", "fail", resources.host, evidence, fix))


def _claim(thing: str, daemon: Daemon) -> bool:
    """First come, first served, by binding a name with no file behind it. It lasts as long as the program."""
    claim = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        claim.bind(f"\0linproof {daemon.pid} {thing}"[:_LONGEST_NAME])
    except OSError:
        claim.close()
        return False
    os.set_inheritable(claim.detach(), True)
    return True


def _claim_gpu(resources: RankResources, me: int, options: TaskOptions, daemon: Daemon) -> Gpu:
    first, wanted = me % len(resources.gpus), options.affinity.gpus
    for slot in range(options.ranks_per_gpu):
        for gpu in (*resources.gpus[first:], *resources.gpus[:first]):
            if (wanted is None or gpu.index == wanted[me]) and _claim(f"GPU {gpu.key} {slot}", daemon):
                return gpu
    evidence = f"Task {me} is shown only GPUs that other tasks have ({resources.visible_devices})."
    raise _sharing(
        resources, evidence, "Show each task its own GPU, or all (Slurm: --gpus-per-task=1, or no --gpu-bind)."
    )


def _sharers(resources: RankResources, gpu: Gpu | None, pool: Cores, tasks: int, options: TaskOptions) -> int:
    """How many tasks may want these cores. Where the other GPUs are hidden, they are taken to be spread evenly."""
    if gpu and len(resources.machine.gpus) > len(resources.gpus) and pool != binding.near_cores(resources, None):
        return min(tasks, options.ranks_per_gpu * sum(other.cpus == gpu.cpus for other in resources.machine.gpus))
    return math.ceil(tasks * len(pool) / max(len(binding.near_cores(resources, None)), 1))


def _claim_cores(pool: Cores, me: int, shares: int, daemon: Daemon) -> Cores | None:
    turns = ((me + step) % shares for step in range(shares))
    free = (turn for turn in turns if _claim(f"cores {pool[0].cpus} {turn}", daemon))
    return next((binding.share_of(pool, turn, shares) for turn in free), None)


def _bound_by_launcher(resources: RankResources, daemon: Daemon, environment: Environment) -> bool:
    """Then these cores were dealt to this task already, and are not to be divided again."""
    in_job = number(environment, "SLURM_CPUS_ON_NODE")
    return len(resources.cpus) < min(len(daemon.cpus), in_job or math.inf)


def _in_rank_order(resources: RankResources, gpus: Sequence[Gpu | None], sees_a_part: bool) -> str:
    """So that the device that a program picks by its local rank is the one that its cores are near."""
    if sees_a_part:
        evidence = "--visible all cannot show GPUs that have been hidden from this task."
        fix = "Let every task see all GPUs (Slurm: --gpus-per-node, and no --gpus-per-task or --gpu-bind)."
        raise LinproofError(Finding("gpu-isolation-breaks-ipc", "fail", resources.host, evidence, fix))
    keys = [gpu.key for gpu in gpus if gpu]
    used = list(dict.fromkeys(keys))
    if any(key != used[task % len(used)] for task, key in enumerate(keys)):
        evidence = "A program that takes its local rank modulo the number of GPUs cannot follow this order."
        raise bad_usage("--gpu-affinity", evidence, "Name the GPUs in turn, as in 0:1:0:1.")
    unused = [gpu.key for gpu in resources.gpus if gpu.key not in used] if used == keys else []
    return ",".join(used + unused)
