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

from linproof.launch import binding
from linproof.launch.ancestry import Daemon, launcher_daemon
from linproof.launch.launchers import Environment, detect_launcher, number
from linproof.launch.pinning import nic_variables, not_set_yet, thread_variables
from linproof.records.errors import LinproofError, bad_usage
from linproof.records.finding import Finding
from linproof.records.machine import Gpu
from linproof.records.notation import count_of, shown_command
from linproof.records.plan import Placement
from linproof.records.request import Affinity
from linproof.records.seat import Launcher, Seat
from linproof.rules.affinity import check_affinity
from linproof.rules.commands import launch_line
from linproof.rules.gpu_access import gpu_obstacle, sign_of_gpu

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


def bind_task(seat: Seat, options: TaskOptions, environment: Environment) -> TaskBinding:
    launcher = detect_launcher(environment) or Launcher("", 0, 1, 0, 1)
    if launcher.local_rank is None:
        evidence = f"{launcher.name} does not say which of this node's tasks this is."
        fix = "Start it with srun, mpirun or mpiexec."
        raise LinproofError(Finding("wrong-local-rank-variable", "fail", seat.host, evidence, fix))
    seat = replace(seat, gpus=seat.gpus or _gpus_on_trust(seat, environment))
    me = launcher.local_rank
    tasks = max(launcher.local_size or len(seat.gpus) * options.ranks_per_gpu, me + 1)
    daemon = launcher_daemon(environment)
    node_gpus = _gpus_of_node(seat, launcher, tasks, daemon, environment)
    sees_a_part = len(seat.gpus) < node_gpus

    if faults := list(check_affinity(options.affinity, [seat] * tasks)):
        raise LinproofError(*faults)
    findings = _count_findings(seat, launcher, tasks, node_gpus, options)

    gpus: Sequence[Gpu | None] = [None] * tasks
    if sees_a_part:
        gpus = [_claim_gpu(seat, me, options, daemon)] * tasks
    elif seat.gpus:
        # Such programs take their local rank modulo the number of GPUs.
        in_turn = [seat.gpus[task % node_gpus].index for task in range(tasks)] if options.show_all_gpus else None
        gpus = binding.assign_gpus([seat] * tasks, options.ranks_per_gpu, options.affinity.gpus or in_turn)
        if None in gpus:
            raise _sharing(seat, "--gpu-affinity names a GPU twice.", "Name each once, or add --ranks-per-gpu.")
    gpu = gpus[me]

    node = binding.place_node(range(tasks), [seat] * tasks, gpus, options.affinity)
    placement, launcher_bound = node[me], _bound_by_launcher(seat, daemon, environment)
    if (sees_a_part or launcher_bound) and not options.affinity.cpus:
        pool = binding.near_cores(seat, gpu) or binding.near_cores(seat, None)
        cores = pool if launcher_bound else _claim_cores(pool, me, _sharers(seat, gpu, pool, tasks, options), daemon)
        if cores is None:
            evidence = f"More tasks than expected are near task {me}'s GPU, so it shares their cores."
            findings.append(Finding("too-few-cores", "warn", seat.host, evidence, "Let every task see all GPUs."))
        own = binding.placement(me, seat, gpu, cores or pool, placement.nic, tasks)
        placement = replace(own, numa=placement.numa) if options.affinity.numas else own
        findings += binding.binding_warnings([seat], [gpu], [placement])
    elif me == 0:
        findings += binding.binding_warnings([seat] * tasks, gpus, node)

    # What the user has set stays, but a GPU list can only narrow.
    nics = nic_variables(placement.nic, options.affinity.nics or binding.main_fabric(seat.machine), seat.machine)
    variables = not_set_yet(thread_variables(placement) | nics, environment) | (nics if options.affinity.nics else {})
    if gpu and options.show_all_gpus:
        variables["CUDA_VISIBLE_DEVICES"] = _in_rank_order(seat, gpus, sees_a_part)
    elif gpu:
        variables["CUDA_VISIBLE_DEVICES"] = gpu.key
    return TaskBinding(replace(placement, rank=launcher.rank), variables, findings)


def _gpus_on_trust(seat: Seat, environment: Environment) -> tuple[Gpu, ...]:
    """Where NVML shows nothing, the scheduler's word is taken: the program may still have a driver."""
    if seat.machine.gpus or not seat.gpu_grant:
        return ()
    listed = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("SLURM_STEP_GPUS")
    words = listed.split(",") if listed else map(str, range(number(environment, "SLURM_GPUS_ON_NODE") or 0))
    return tuple(Gpu(int(word)) if word.isdecimal() else Gpu(place, word) for place, word in enumerate(words))


def _gpus_of_node(seat: Seat, launcher: Launcher, tasks: int, daemon: Daemon, environment: Environment) -> int:
    """How many GPUs the node's tasks have between them. Each may have been shown only its own."""
    if launcher.name == "Slurm" and seat.gpus:
        return max(number(environment, "SLURM_GPUS_ON_NODE") or 0, len(seat.gpus))
    set_for_this_task = seat.visible_devices != daemon.environment.get("CUDA_VISIBLE_DEVICES")
    could_be_enough = launcher.name in ("LSF", "Flux") or tasks <= len(seat.machine.gpus)
    return tasks if len(seat.gpus) == 1 and set_for_this_task and could_be_enough else len(seat.gpus)


def _count_findings(seat: Seat, launcher: Launcher, tasks: int, gpus: int, options: TaskOptions) -> list[Finding]:
    if gpus == 0:
        way_out = "For a program that needs no GPU, set CUDA_VISIBLE_DEVICES to nothing."
        if sign_of_gpu(seat) and seat.visible_devices != "" and (obstacle := gpu_obstacle(seat, way_out)):
            raise LinproofError(obstacle)
        return []
    room, nodes = gpus * options.ranks_per_gpu, max(round((launcher.size or tasks) / tasks), 1)
    evidence = f"It has {count_of(tasks, 'task')} for {count_of(gpus, 'GPU')}."

    def command() -> str:
        return launch_line(launcher.name or "Hydra", room * nodes, nodes, shown_command(shlex.split(options.command)))

    if tasks > room:
        fix = f"Ask for more GPUs, share them with --ranks-per-gpu {math.ceil(tasks / gpus)}, or run: {command()}"
        raise LinproofError(Finding("more-ranks-than-gpus", "fail", seat.host, evidence, fix))
    if tasks < gpus and launcher.local_rank == 0 and (launcher.name or seat.scheduler):
        fault = "one-task-only" if tasks == 1 else "gpus-idle"
        return [Finding(fault, "warn", seat.host, f"{evidence} The other GPUs stay idle.", f"Run: {command()}")]
    return []


def _sharing(seat: Seat, evidence: str, fix: str) -> LinproofError:
    return LinproofError(Finding("ranks-share-one-gpu", "fail", seat.host, evidence, fix))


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


def _claim_gpu(seat: Seat, me: int, options: TaskOptions, daemon: Daemon) -> Gpu:
    first, wanted = me % len(seat.gpus), options.affinity.gpus
    for slot in range(options.ranks_per_gpu):
        for gpu in (*seat.gpus[first:], *seat.gpus[:first]):
            if (wanted is None or gpu.index == wanted[me]) and _claim(f"GPU {gpu.key} {slot}", daemon):
                return gpu
    evidence = f"Task {me} is shown only GPUs that other tasks have ({seat.visible_devices})."
    raise _sharing(seat, evidence, "Show each task its own GPU, or all (Slurm: --gpus-per-task=1, or no --gpu-bind).")


def _sharers(seat: Seat, gpu: Gpu | None, pool: binding.Cores, tasks: int, options: TaskOptions) -> int:
    """How many tasks may want these cores. Where the other GPUs are hidden, they are taken to be spread evenly."""
    if gpu and len(seat.machine.gpus) > len(seat.gpus) and pool != binding.near_cores(seat, None):
        return min(tasks, options.ranks_per_gpu * sum(other.cpus == gpu.cpus for other in seat.machine.gpus))
    return math.ceil(tasks * len(pool) / max(len(binding.near_cores(seat, None)), 1))


def _claim_cores(pool: binding.Cores, me: int, shares: int, daemon: Daemon) -> binding.Cores | None:
    turns = ((me + step) % shares for step in range(shares))
    free = (turn for turn in turns if _claim(f"cores {pool[0].cpus} {turn}", daemon))
    return next((binding.share_of(pool, turn, shares) for turn in free), None)


def _bound_by_launcher(seat: Seat, daemon: Daemon, environment: Environment) -> bool:
    """Then these cores were dealt to this task already, and are not to be divided again."""
    in_job = number(environment, "SLURM_CPUS_ON_NODE")
    return len(seat.cpus) < min(len(daemon.cpus), in_job or math.inf)


def _in_rank_order(seat: Seat, gpus: Sequence[Gpu | None], sees_a_part: bool) -> str:
    """So that the device that a program picks by its local rank is the one that its cores are near."""
    if sees_a_part:
        evidence = "--visible all cannot show GPUs that have been hidden from this task."
        fix = "Let every task see all GPUs (Slurm: --gpus-per-node, and no --gpus-per-task or --gpu-bind)."
        raise LinproofError(Finding("gpu-isolation-breaks-ipc", "fail", seat.host, evidence, fix))
    keys = [gpu.key for gpu in gpus if gpu]
    used = list(dict.fromkeys(keys))
    if any(key != used[task % len(used)] for task, key in enumerate(keys)):
        evidence = "A program that takes its local rank modulo the number of GPUs cannot follow this order."
        raise bad_usage("--gpu-affinity", evidence, "Name the GPUs in turn, as in 0:1:0:1.")
    unused = [gpu.key for gpu in seat.gpus if gpu.key not in used] if used == keys else []
    return ",".join(used + unused)
