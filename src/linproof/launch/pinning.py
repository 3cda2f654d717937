"""Applying a placement to this process. That should happen before NumPy loads and starts its threads."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterable
from pathlib import Path

from linproof.core.finding import Finding
from linproof.hardware.machine import Machine
from linproof.hardware.sysfs import read
from linproof.launch.binding import Placement
from linproof.launch.launchers import Environment

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "ppc64le": 261}
# Preferred, not bound: a full node then spills to its neighbour, where binding would make it swap.
_MPOL_PREFERRED = 1
_WORD_BITS = 64


def thread_variables(placement: Placement) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(placement.threads))


def nic_variables(own: str | None, node_nics: Iterable[str | None], machine: Machine) -> dict[str, str]:
    """Return the variables that choose NICs. NCCL needs the same list in all ranks of a node, and picks the nearest."""
    if own is None:
        return {}
    ports = {each.name: each.port for each in machine.nics}
    named = {nic: f"{nic}:{ports.get(nic, 1)}" for nic in (own, *node_nics) if nic}
    return {"UCX_NET_DEVICES": named[own], "NCCL_IB_HCA": f"={','.join(sorted(named.values()))}"}


def not_set_yet(variables: dict[str, str], environment: Environment) -> dict[str, str]:
    """Return the variables that neither the user nor one of NCCL's files has set."""
    files = (environment.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf")
    in_files = {line.partition("=")[0] for file in files for line in (read(Path(file)) or "").splitlines()}
    return {name: value for name, value in variables.items() if name not in environment and name not in in_files}


def pin(placement: Placement, machine: Machine) -> Finding | None:
    """Bind this process to its CPUs and memory. A refusal only costs speed, so it is returned as a warning."""
    try:
        # Threads that exist already, MPI's among them, do not follow the main one.
        for thread in os.listdir("/proc/self/task") if placement.cpus else ():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), placement.cpus)
    except OSError as error:
        evidence = f"Rank {placement.rank} cannot be bound to its CPUs ({error.strerror}), and runs unbound."
        return Finding("cpu-bind-denied", "warn", placement.host, evidence, "Widen the job's cpuset.")
    if placement.numa is not None and len(machine.numa_nodes) > 1 and (reason := _prefer_memory(placement.numa)):
        evidence = f"Memory cannot be bound to a NUMA node ({reason}), so it is placed by first touch."
        fix = "Start the container with --cap-add SYS_NICE."
        return Finding("numa-bind-denied", "warn", placement.host, evidence, fix)
    return None


def _prefer_memory(numa: int) -> str | None:
    """Prefer the memory of a NUMA node. Return the reason if that fails."""
    if (call := _SET_MEMPOLICY.get(platform.machine())) is None:
        return f"not known on {platform.machine()}"
    mask = (ctypes.c_uint64 * (numa // _WORD_BITS + 1))()
    mask[-1] = 1 << numa % _WORD_BITS
    bits = ctypes.c_ulong(len(mask) * _WORD_BITS + 1)
    failed = ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(call), ctypes.c_long(_MPOL_PREFERRED), mask, bits)
    return os.strerror(ctypes.get_errno()) if failed else None
