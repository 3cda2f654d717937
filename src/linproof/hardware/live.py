"""Read this node: its CPUs, memory, NICs and GPUs."""

import os
import re
import socket
import threading
from pathlib import Path

from msgspec.structs import replace

from linproof.core.errors import LinproofError
from linproof.core.finding import Finding
from linproof.core.units import format_seconds
from linproof.hardware import limits, processes, sysfs
from linproof.hardware.machine import Core, Driver, Gpu, Machine, distance
from linproof.hardware.nvidia import cuda_order, nvml, software
from linproof.hardware.readings import System

# Without persistence mode, the driver takes seconds for each GPU.
_DRIVER_SECONDS = 120
_CONTAINER_MARKS = (".dockerenv", "run/.containerenv", ".singularity.d")
_CONTAINER_VARIABLES = ("container", "ENROOT_PID", "KUBERNETES_SERVICE_HOST")


def read_machine(root: Path = Path("/")) -> Machine:
    return with_cuda_order(with_driver(root, read_host(root), _read_driver()), _DRIVER_SECONDS)


def _read_driver() -> Driver:
    """Read the driver in a thread, with a timeout. A rank must not fork after MPI has started, or miss a signal."""
    answers: list[Driver | Exception] = []

    def ask() -> None:
        try:
            answers.append(nvml.read_driver())
        except Exception as error:
            answers.append(error)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_DRIVER_SECONDS)
    if not answers:
        evidence = f"NVIDIA's driver gave no answer within {format_seconds(_DRIVER_SECONDS)}."
        fix = "`linproof check` names the GPU. Drain and reboot the node."
        raise LinproofError(Finding("driver-stuck", "fail", socket.gethostname(), evidence, fix))
    if isinstance(answers[0], Exception):
        raise answers[0]
    return answers[0]


def read_host(root: Path) -> Machine:
    """Read what needs no call to the GPU driver."""
    cpu_model, core_gflops = sysfs.cpu_model_and_peak(root)
    return Machine(
        host=socket.gethostname(),
        cpu_model=cpu_model,
        core_gflops=core_gflops,
        cores=sysfs.cores(root) or tuple(Core((cpu,)) for cpu in sorted(os.sched_getaffinity(0))),
        cpu_quota=limits.cpu_quota(root),
        available_bytes=limits.available_bytes(root),
        cgroup_available_bytes=limits.cgroup_available_bytes(root),
        shm_available_bytes=limits.shm_available_bytes(root),
        memlock_bytes=limits.memlock_bytes(root),
        in_container=any((root / mark).exists() for mark in _CONTAINER_MARKS)
        or any(name in os.environ for name in _CONTAINER_VARIABLES),
        nics=sysfs.nics(root),
        pci_gpus=sysfs.pci_gpus(root),
        mps_running=software.is_mps_running(root),
    )


def with_driver(root: Path, host: Machine, driver: Driver) -> Machine:
    return replace(
        host,
        gpus=tuple(_with_host_side(root, host, gpu) for gpu in driver.gpus),
        driver_version=driver.version,
        cuda_version=driver.cuda_version,
        driver_error=driver.error,
    )


def with_cuda_order(machine: Machine, seconds: float) -> Machine:
    """Add CUDA's numbers where the GPUs are of different models. CUDA then puts the fastest first, not bus order."""
    if len({gpu.name for gpu in machine.gpus}) < 2:
        return machine
    order = cuda_order.ordinals(seconds)
    return replace(machine, gpus=tuple(replace(gpu, cuda_index=order.get(gpu.key)) for gpu in machine.gpus))


def _with_host_side(root: Path, host: Machine, gpu: Gpu) -> Gpu:
    if gpu.processes:
        ours = processes.ancestors(root)
        others = (pid for pid in gpu.processes if pid not in ours)
        gpu = replace(gpu, processes=software.without_mps_server(root, others))
    if gpu.pci_address is None:
        return gpu
    device = root / sysfs.PCI_DEVICES / gpu.pci_address
    place = sysfs.pci_place(device)
    distances = {nic.name: distance(place, nic) for nic in host.nics}
    return replace(gpu, bridges=place.bridges, numa=place.numa, cpus=sysfs.local_cpus(device), nic_distances=distances)


def sysroot() -> Path:
    """Return the folder that holds /proc, /sys, /dev and /etc. A container may mount the host's elsewhere."""
    return Path(os.environ.get("LINPROOF_SYSROOT") or "/")


def boot_id(root: Path) -> str | None:
    return sysfs.read(root / "proc/sys/kernel/random/boot_id")


def read_system(root: Path) -> System:
    uptime, modules, release = (sysfs.read(root / name) for name in ("proc/uptime", "proc/modules", "etc/os-release"))
    ids = dict(re.findall(r"^(ID|ID_LIKE)=[\"']?([\w .-]*)", release or "", re.MULTILINE))
    system = System(
        boot_id=boot_id(root),
        uptime_seconds=float(uptime.split()[0]) if uptime else None,
        architecture=os.uname().machine,
        kernel=sysfs.read(root / "proc/sys/kernel/osrelease"),
        distribution=tuple(f"{ids.get('ID', '')} {ids.get('ID_LIKE', '')}".split()),
        is_guest=sysfs.is_guest(root),
        modules=None if modules is None else tuple(line.split()[0] for line in modules.splitlines()),
        pci=sysfs.read_devices(root),
        ports=sysfs.ports(root),
    )
    return software.with_driver_setup(root, system)
