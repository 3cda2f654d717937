"""The CPUs and GPUs that a rank may use, as found before there is a plan."""

import os
from collections.abc import Sequence
from typing import Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from linproof.hardware.libfabric import LibfabricNetwork, libfabric_network
from linproof.hardware.live import read_machine, sysroot
from linproof.hardware.machine import Core, Gpu, Machine
from linproof.hardware.nvidia.software import GpuSoftware, gpu_software
from linproof.hardware.nvidia.visibility import visible_gpus
from linproof.launch import launchers
from linproof.launch.launchers import Environment, detect_launcher
from linproof.launch.slurm import granted_gpus


class RankResources(msgspec.Struct, frozen=True, tag=True):
    machine: Machine
    host: str
    # Ranks on one node have the same number here. In containers, host names may not show that.
    node: int = 0
    # The CPUs and GPUs that this rank may use.
    cpus: tuple[int, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    # CUDA_VISIBLE_DEVICES, and the variable by which a scheduler says that it has granted GPUs.
    visible_devices: str | None = None
    gpu_grant: str | None = None
    scheduler: str | None = None
    launcher: str | None = None
    # None for a saved machine, whose software is unknown.
    software: GpuSoftware | None = None
    # The node's network, if NCCL reaches it only through libfabric.
    libfabric: LibfabricNetwork | None = None

    @property
    def lacks_nccl(self) -> bool:
        """Whether it has GPUs, and no NCCL to join them."""
        return bool(self.gpus) and not (self.software and self.software.has_nccl)


DeviceKind: TypeAlias = Literal["cpu", "gpu"]
DeviceChoice: TypeAlias = Literal["auto", "cpu", "gpu"]
Cores = tuple[Core, ...]


def hardware_key(node: RankResources) -> str:
    """Return a description that is equal for nodes that should give the same rate."""
    if not node.gpus:
        return f"{len(node.cpus)} CPUs of {node.machine.cpu_model}"
    return " + ".join(sorted(f"{gpu.name} of {(gpu.memory_bytes or 0) / 2**30:.0f} GiB" for gpu in node.gpus))


def cores_within(resources: RankResources, cpus: Sequence[int]) -> Cores:
    """Return the machine's cores, cut down to these CPUs and sorted by NUMA node."""
    allowed = set(cpus)
    cut = (replace(core, cpus=tuple(cpu for cpu in core.cpus if cpu in allowed)) for core in resources.machine.cores)
    return tuple(sorted((core for core in cut if core.cpus), key=lambda core: (core.numa or 0, core.cpus)))


_CHOSEN_BINDING = ("hwloc_base_binding_policy", "hwloc_base_cpu_list", "hwloc_base_cpu_set", "orte_rankfile")


def _allowed_cpus(machine: Machine, environment: Environment) -> tuple[int, ...]:
    """Return the CPUs that this rank may use. Only Open MPI 4's default binding is undone, since it ignores GPUs."""
    own, launcher = os.sched_getaffinity(0), detect_launcher(environment)
    asked = any(f"OMPI_MCA_{setting}" in environment for setting in _CHOSEN_BINDING)
    asked |= "pe=" in environment.get("OMPI_MCA_rmaps_base_mapping_policy", "").lower()
    if launcher is None or asked or "OMPI_MCA_orte_bound_at_launch" not in environment:
        return tuple(sorted(own))
    job_cpus = tuple(sorted(launchers.launcher_daemon(environment).cpus))
    cores, me = cores_within(RankResources(machine, ""), job_cpus), launcher.local_rank or 0
    # By default it binds to the next core for up to two ranks, and to whole NUMA nodes for more.
    numas = {core.numa for core in cores if own.intersection(core.cpus)}
    default = cores[me : me + 1] if (launcher.size or 1) <= 2 else [core for core in cores if core.numa in numas]
    return job_cpus if own == {cpu for core in default for cpu in core.cpus} else tuple(sorted(own))


def host_name(environment: Environment) -> str:
    """Return this node's name. Slurm's is not used under mpirun, which copies its own node's name to the others."""
    launcher = detect_launcher(environment)
    slurm_name = environment.get("SLURMD_NODENAME") if launcher is None or launcher.name == "Slurm" else None
    return slurm_name or os.uname().nodename


def task_resources(environment: Environment, machine: Machine | None = None) -> RankResources:
    """Return the resources for a task of another program, to which linproof's GPU packages do not matter."""
    machine, joined = machine or read_machine(), launchers.world_to_join(environment)
    visible_devices = environment.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None and machine.gpus:
        visible_devices = granted_gpus(environment, len(machine.gpus))
    return RankResources(
        machine=machine,
        host=host_name(environment),
        cpus=_allowed_cpus(machine, environment),
        gpus=visible_gpus(machine, visible_devices),
        visible_devices=visible_devices,
        gpu_grant=launchers.gpu_grant(environment),
        scheduler=launchers.job_scheduler(environment),
        launcher=joined.name if joined else None,
    )


def own_resources(environment: Environment, node: int = 0, machine: Machine | None = None) -> RankResources:
    resources = task_resources(environment, machine)
    software = gpu_software() if resources.machine.gpus else None
    libfabric = libfabric_network(sysroot(), resources.machine.nics)
    return replace(resources, node=node, software=software, libfabric=libfabric)


def identical_nodes(resources: RankResources, count: int) -> list[RankResources]:
    """Return `count` identical nodes. They get no NVLink fabric, since one node does not show how far that reaches."""
    if count == 1:
        return [resources]
    gpus = tuple(replace(gpu, nvlink_fabric=None) for gpu in resources.gpus)
    return [replace(resources, host=f"node{node + 1}", node=node, gpus=gpus) for node in range(count)]


def saved_resources(machine: Machine) -> RankResources:
    """Return the resources of a saved machine. Its processes are taken to have ended, and lost GPUs to stay lost."""
    working = (gpu for gpu in machine.gpus if not gpu.error)
    idle = (replace(gpu, processes=None, free_bytes=None) if gpu.processes else gpu for gpu in working)
    machine = replace(machine, gpus=tuple(idle))
    cpus = tuple(sorted(cpu for core in machine.cores for cpu in core.cpus))
    return RankResources(machine, machine.host or "node", cpus=cpus, gpus=visible_gpus(machine, None))
