"""How much memory and CPU time the kernel, the cgroups and the resource limits leave to this process."""

import re
import resource
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from linproof.hardware.sysfs import numa_cpus, read, read_field, read_number

# cgroup v1 writes "no limit" as a huge number.
_UNLIMITED = 1 << 60
_CAP_IPC_LOCK = 14
_FREE_OR_CACHE = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")


def _node_bytes(nodes: Iterable[Path], *fields: str) -> int:
    """Return the sum of these fields of the NUMA nodes' meminfo."""
    sizes = (read_field(node / "meminfo", f"Node [0-9]+ {re.escape(field)}") for node in nodes for field in fields)
    return sum(int(kibibytes or 0) for kibibytes in sizes) << 10


def available_bytes(root: Path) -> int | None:
    """Return how much of the CPUs' own memory can be allocated without swapping.

    On Grace and POWER9 the driver adds the GPUs' memory as NUMA nodes without CPUs, and MemAvailable counts those.
    """
    if not (kibibytes := read_field(root / "proc/meminfo", "MemAvailable")):
        return None
    available, nodes = int(kibibytes) << 10, list(root.glob("sys/devices/system/node/node[0-9]*"))
    with_cpus = [node for node in nodes if numa_cpus(node)]
    elsewhere = _node_bytes((node for node in nodes if node not in with_cpus), *_FREE_OR_CACHE)
    if not (with_cpus and elsewhere):
        return available
    # A container's /proc/meminfo may show its own limit instead of the node's memory.
    if int(read_field(root / "proc/meminfo", "MemTotal") or 0) << 10 < _node_bytes(nodes, "MemTotal"):
        return min(available, _node_bytes(with_cpus, *_FREE_OR_CACHE))
    return max(available - elsewhere, 0)


def total_bytes(root: Path) -> int | None:
    """Return the CPUs' own memory. MemTotal may also count the GPUs' memory, or show only a container's limit."""
    total = int(read_field(root / "proc/meminfo", "MemTotal") or 0) << 10
    nodes = root.glob("sys/devices/system/node/node[0-9]*")
    return _node_bytes(filter(numa_cpus, nodes), "MemTotal") or total or None


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and all above it, in v1 and v2. A limit on any of them applies."""
    for line in (read(root / "proc/self/cgroup") or "").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, own = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def cgroup_available_bytes(root: Path) -> int | None:
    room = []
    for group in _cgroups(root, "memory"):
        # Past memory.high the kernel swaps or stalls the job.
        limits = [read_number(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
        if (limit := min(filter(None, limits), default=_UNLIMITED)) < _UNLIMITED:
            used = read_number(group / "memory.current") or read_number(group / "memory.usage_in_bytes") or 0
            stat = group / "memory.stat"
            cache = sum(
                int(read_field(stat, f"total_{pages}") or read_field(stat, pages) or 0)
                for pages in ("inactive_file", "active_file")
            )
            room.append(max(limit - max(used - cache, 0), 0))
    return min(room, default=None)


def cpu_quota(root: Path) -> float | None:
    quotas = []
    for group in _cgroups(root, "cpu"):
        both = read(group / "cpu.max") or f"{read(group / 'cpu.cfs_quota_us')} {read(group / 'cpu.cfs_period_us')}"
        if match := re.fullmatch(r"([0-9]+) ([1-9][0-9]*)", both):
            quotas.append(int(match[1]) / int(match[2]))
    return min(quotas, default=None)


def shm_available_bytes(root: Path) -> int | None:
    shm = root / "dev/shm"
    return shutil.disk_usage(shm).free if shm.is_dir() else None


def memlock_bytes(root: Path) -> int | None:
    """Return the hard limit on locked memory, to which a rank raises its soft limit, or None if there is none."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    exempt = int(read_field(root / "proc/self/status", "CapEff") or "0", 16) >> _CAP_IPC_LOCK & 1
    return None if exempt or limit == resource.RLIM_INFINITY else limit
