"""A rank's seat: read from the process that it is, or drawn up for a saved machine."""

import os

from msgspec.structs import replace

from linproof.launch.ancestry import launcher_daemon
from linproof.launch.binding import cores_within
from linproof.launch.launchers import (
    Environment,
    detect_launcher,
    gpu_grant,
    job_scheduler,
    world_to_join,
)
from linproof.launch.slurm_grant import granted_gpus
from linproof.machine.live import read_machine
from linproof.machine.visibility import visible_gpus
from linproof.records.machine import Machine
from linproof.records.seat import Seat

_CHOSEN_BINDING = ("hwloc_base_binding_policy", "hwloc_base_cpu_list", "hwloc_base_cpu_set", "orte_rankfile")


def _allowed_cpus(machine: Machine, environment: Environment) -> tuple[int, ...]:
    """Open MPI 4 binds each rank unasked, knowing nothing of GPUs. That binding, and no other, is undone."""
    own, launcher = os.sched_getaffinity(0), detect_launcher(environment)
    asked = any(f"OMPI_MCA_{setting}" in environment for setting in _CHOSEN_BINDING)
    asked |= "pe=" in environment.get("OMPI_MCA_rmaps_base_mapping_policy", "").lower()
    if launcher is None or asked or "OMPI_MCA_orte_bound_at_launch" not in environment:
        return tuple(sorted(own))
    of_job = tuple(sorted(launcher_daemon(environment).cpus))
    cores, me = cores_within(Seat(machine, ""), of_job), launcher.local_rank or 0
    # Its default: the next core for up to two ranks, and whole NUMA nodes for more.
    numas = {core.numa for core in cores if own.intersection(core.cpus)}
    default = cores[me : me + 1] if (launcher.size or 1) <= 2 else [core for core in cores if core.numa in numas]
    return of_job if own == {cpu for core in default for cpu in core.cpus} else tuple(sorted(own))


def host_name(environment: Environment) -> str:
    """Slurm's name for the node, where that is to be trusted: mpirun copies its own node's to the others."""
    launcher = detect_launcher(environment)
    slurm_name = environment.get("SLURMD_NODENAME") if launcher is None or launcher.name == "Slurm" else None
    return slurm_name or os.uname().nodename


def task_seat(environment: Environment, machine: Machine | None = None) -> Seat:
    """For someone else's program, to which linproof's own packages do not matter."""
    machine, joined = machine or read_machine(), world_to_join(environment)
    visible_devices = environment.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None and machine.gpus:
        visible_devices = granted_gpus(environment, len(machine.gpus))
    return Seat(
        machine=machine,
        host=host_name(environment),
        cpus=_allowed_cpus(machine, environment),
        gpus=visible_gpus(machine, visible_devices),
        visible_devices=visible_devices,
        gpu_grant=gpu_grant(environment),
        scheduler=job_scheduler(environment),
        launcher=joined.name if joined else None,
    )


def own_seat(environment: Environment, node: int = 0, machine: Machine | None = None) -> Seat:
    from linproof.machine.software import gpu_software

    seat = task_seat(environment, machine)
    return replace(seat, node=node, software=gpu_software() if seat.machine.gpus else None)


def copies_of(seat: Seat, count: int) -> list[Seat]:
    """So many like nodes. One node does not show how many others its NVLink fabric reaches."""
    if count == 1:
        return [seat]
    gpus = tuple(replace(gpu, nvlink_fabric=None) for gpu in seat.gpus)
    return [replace(seat, host=f"node{node + 1}", node=node, gpus=gpus) for node in range(count)]


def saved_seat(machine: Machine) -> Seat:
    """What was running when the machine was saved will not be running then. A lost GPU will not be back."""
    working = (gpu for gpu in machine.gpus if not gpu.error)
    idle = (replace(gpu, processes=None, free_bytes=None) if gpu.processes else gpu for gpu in working)
    machine = replace(machine, gpus=tuple(idle))
    cpus = tuple(sorted(cpu for core in machine.cores for cpu in core.cpus))
    return Seat(machine, machine.host or "node", cpus=cpus, gpus=visible_gpus(machine, None))
