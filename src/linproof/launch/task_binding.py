"""Binding one task of another program, without any communication with the node's other tasks.

If all tasks see the same GPUs and CPUs, each computes the binding of the whole node and takes its own entry.
If the launcher has given each only a part, they claim their shares through locks in the kernel.
"""

import math
import os
import socket
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from msgspec.structs import replace

from linproof.core.errors import LinproofError, bad_usage
from linproof.core.finding import Finding
from linproof.core.options import Option, Options, choice
from linproof.core.text import count_of, shown_command
from linproof.hardware.machine import Gpu
from linproof.launch import binding, launchers
from linproof.launch.affinity import Affinity, check_affinity
from linproof.launch.binding import Placement
from linproof.launch.gpu_access import gpu_evidence, gpu_obstacle
from linproof.launch.launchers import Daemon, Environment, Launcher, number
from linproof.launch.options import CpuAffinity, GpuAffinity, MemAffinity, RanksPerGpu, UcxAffinity
from linproof.launch.pinning import nic_variables, not_set_yet, thread_variables
from linproof.launch.resources import Cores, RankResources

_MAX_SOCKET_NAME = 100
_VISIBLE_HELP = "Show the program only its own GPU, which is the default, or all if it picks one by its local rank."


class BindOptions(Options, frozen=True, kw_only=True):
    visible: Annotated[str, choice(_VISIBLE_HELP, ("one", "all"))] = "one"
    dry_run: Annotated[bool, Option("Print this task's binding, and run nothing.")] = False
    ranks_per_gpu: RanksPerGpu = 1
    gpu_affinity: GpuAffinity = None
    cpu_affinity: CpuAffinity = None
    mem_affinity: MemAffinity = None
    ucx_affinity: UcxAffinity = None


class TaskBinding(NamedTuple):
    placement: Placement
    variables: dict[str, str]
    findings: list[Finding]


def bind_task(
    resources: RankResources, options: BindOptions, environment: Environment, program: Sequence[str]
) -> TaskBinding:
    launcher = launchers.detect_launcher(environment) or Launcher("", 0, 1, 0, 1)
    if launcher.local_rank is None:
        evidence = f"{launcher.name} does not say which of this node's tasks this is."
        fix = "Start it with srun, mpirun or mpiexec."
        raise LinproofError(Finding("wrong-local-rank-variable", "fail", resources.host, evidence, fix))
    resources = replace(resources, gpus=resources.gpus or _granted_gpus(resources, environment))
    me, daemon, shows_all = launcher.local_rank, launchers.launcher_daemon(environment), options.visible == "all"
    affinity = Affinity(options.gpu_affinity, options.cpu_affinity, options.mem_affinity, options.ucx_affinity)
    tasks = max(launcher.local_size or len(resources.gpus) * options.ranks_per_gpu, me + 1)
    node_gpus = _count_node_gpus(resources, launcher, tasks, daemon, environment)
    sees_a_part, node_ranks = len(resources.gpus) < node_gpus, [resources] * tasks

    if faults := list(check_affinity(affinity, node_ranks)):
        raise LinproofError(*faults)
    findings = _check_task_count(resources, launcher, tasks, node_gpus, options, program)

    gpus: Sequence[Gpu | None] = [None] * tasks
    if sees_a_part:
        gpus = [_claim_gpu(resources, me, options, daemon)] * tasks
    elif resources.gpus:
        # A program that sees all GPUs takes its local rank modulo their number.
        in_turn = [resources.gpus[task % node_gpus].index for task in range(tasks)] if shows_all else None
        gpus = binding.assign_gpus(node_ranks, options.ranks_per_gpu, affinity.gpus or in_turn)
        if None in gpus:
            raise _shared_gpu(resources, "--gpu-affinity names a GPU twice.", "Name each once, or add --ranks-per-gpu.")
    gpu = gpus[me]

    node = binding.place_node(range(tasks), node_ranks, gpus, affinity)
    placement = node[me]
    # Cores that the launcher has given to this task alone must not be divided again.
    is_bound = len(resources.cpus) < min(len(daemon.cpus), number(environment, "SLURM_CPUS_ON_NODE") or math.inf)
    if (sees_a_part or is_bound) and not affinity.cpus:
        near = binding.near_cores(resources, gpu) or binding.near_cores(resources, None)
        cores = near if is_bound else _claim_cores(near, me, _core_users(resources, gpu, near, tasks, options), daemon)
        if cores is None:
            evidence = f"More tasks than expected are near task {me}'s GPU, so it shares their cores."
            findings.append(Finding("too-few-cores", "warn", resources.host, evidence, "Let every task see all GPUs."))
        own = binding.placement(me, resources, gpu, cores or near, placement.nic, tasks)
        placement = replace(own, numa=placement.numa) if affinity.numas else own
        findings += binding.binding_warnings([resources], [gpu], [placement])
    elif me == 0:
        findings += binding.binding_warnings(node_ranks, gpus, node)

    # The user's own variables stay, except for the list of GPUs, which is only narrowed.
    nics = nic_variables(placement.nic, affinity.nics or binding.main_fabric(resources.machine), resources.machine)
    variables = not_set_yet(thread_variables(placement) | nics, environment) | (nics if affinity.nics else {})
    if gpu:
        visible = _in_rank_order(resources, gpus, sees_a_part) if shows_all else gpu.key
        variables["CUDA_VISIBLE_DEVICES"] = visible
    return TaskBinding(replace(placement, rank=launcher.rank), variables, findings)


def _granted_gpus(resources: RankResources, environment: Environment) -> tuple[Gpu, ...]:
    """Return the GPUs that the scheduler names, if NVML shows none. The program may still have a driver."""
    if resources.machine.gpus or not resources.gpu_grant:
        return ()
    listed = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("SLURM_STEP_GPUS")
    words = listed.split(",") if listed else map(str, range(number(environment, "SLURM_GPUS_ON_NODE") or 0))
    return tuple(Gpu(int(word)) if word.isdecimal() else Gpu(place, word) for place, word in enumerate(words))


def _count_node_gpus(
    resources: RankResources, launcher: Launcher, tasks: int, daemon: Daemon, environment: Environment
) -> int:
    """Return how many GPUs the node's tasks have together. Each task may see only its own."""
    if launcher.name == "Slurm" and resources.gpus:
        return max(number(environment, "SLURM_GPUS_ON_NODE") or 0, len(resources.gpus))
    set_for_this_task = resources.visible_devices != daemon.environment.get("CUDA_VISIBLE_DEVICES")
    could_be_enough = launcher.name in ("LSF", "Flux") or tasks <= len(resources.machine.gpus)
    return tasks if len(resources.gpus) == 1 and set_for_this_task and could_be_enough else len(resources.gpus)


def _check_task_count(
    resources: RankResources, launcher: Launcher, tasks: int, gpus: int, options: BindOptions, program: Sequence[str]
) -> list[Finding]:
    """Raise if the node has too few GPUs for its tasks, and return a warning if GPUs stay idle."""
    if gpus == 0:
        obstacle = gpu_obstacle(resources, "For a program that needs no GPU, set CUDA_VISIBLE_DEVICES to nothing.")
        if obstacle and gpu_evidence(resources) and resources.visible_devices != "":
            raise LinproofError(obstacle)
        return []
    most_tasks, nodes = gpus * options.ranks_per_gpu, max(round((launcher.size or tasks) / tasks), 1)
    evidence = f"It has {count_of(tasks, 'task')} for {count_of(gpus, 'GPU')}."

    def command() -> str:
        # The affinity flags are left out, since they were written for another count of tasks.
        kept = BindOptions(visible=options.visible, ranks_per_gpu=options.ranks_per_gpu).as_words()
        bind = shown_command(["linproof", "bind", *kept, "--", *program])
        return launchers.launch_line(launcher.name or "Hydra", most_tasks * nodes, nodes, bind)

    if tasks > most_tasks:
        fix = f"Ask for more GPUs, share them with --ranks-per-gpu {math.ceil(tasks / gpus)}, or run: {command()}"
        raise LinproofError(Finding("more-ranks-than-gpus", "fail", resources.host, evidence, fix))
    if tasks < gpus and launcher.local_rank == 0 and (launcher.name or resources.scheduler):
        fault = "one-task-only" if tasks == 1 else "gpus-idle"
        return [Finding(fault, "warn", resources.host, f"{evidence} The other GPUs stay idle.", f"Run: {command()}")]
    return []


def _shared_gpu(resources: RankResources, evidence: str, fix: str) -> LinproofError:
    return LinproofError(Finding("ranks-share-one-gpu", "fail", resources.host, evidence, fix))


def _claim(name: str, daemon: Daemon) -> bool:
    """Try to lock a name for as long as the program runs, by binding an abstract socket to it."""
    claim = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        claim.bind(f"\0linproof {daemon.pid} {name}"[:_MAX_SOCKET_NAME])
    except OSError:
        claim.close()
        return False
    os.set_inheritable(claim.detach(), True)
    return True


def _claim_gpu(resources: RankResources, me: int, options: BindOptions, daemon: Daemon) -> Gpu:
    first, wanted = me % len(resources.gpus), options.gpu_affinity
    for slot in range(options.ranks_per_gpu):
        for gpu in (*resources.gpus[first:], *resources.gpus[:first]):
            if (wanted is None or gpu.index == wanted[me]) and _claim(f"GPU {gpu.key} {slot}", daemon):
                return gpu
    evidence = f"Task {me} is shown only GPUs that other tasks have ({resources.visible_devices})."
    fix = "Show each task its own GPU, or all (Slurm: --gpus-per-task=1, or no --gpu-bind)."
    raise _shared_gpu(resources, evidence, fix)


def _core_users(resources: RankResources, gpu: Gpu | None, near: Cores, tasks: int, options: BindOptions) -> int:
    """Return how many tasks may want these cores. Hidden GPUs are assumed to be spread evenly."""
    if gpu and len(resources.machine.gpus) > len(resources.gpus) and near != binding.near_cores(resources, None):
        return min(tasks, options.ranks_per_gpu * sum(other.cpus == gpu.cpus for other in resources.machine.gpus))
    return math.ceil(tasks * len(near) / max(len(binding.near_cores(resources, None)), 1))


def _claim_cores(near: Cores, me: int, shares: int, daemon: Daemon) -> Cores | None:
    turns = ((me + step) % shares for step in range(shares))
    free = (turn for turn in turns if _claim(f"cores {near[0].cpus} {turn}", daemon))
    return next((binding.core_share(near, turn, shares) for turn in free), None)


def _in_rank_order(resources: RankResources, gpus: Sequence[Gpu | None], sees_a_part: bool) -> str:
    """Order the GPUs so that the one that a program picks by its local rank is the one near its cores."""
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
