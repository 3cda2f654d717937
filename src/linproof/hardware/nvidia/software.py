"""NVIDIA's software on the node, found without loading it: packages, the kernel's driver and its daemons."""

import os
import re
import shutil
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

import msgspec

from linproof.hardware.readings import System
from linproof.hardware.sysfs import read

# Linux keeps only 15 characters of a process's name.
MPS_SERVER, _FABRIC_MANAGER = "nvidia-cuda-mps", "nv-fabricmanage"
_MODPROBE_FOLDERS = ("etc", "run", "usr/local/lib", "usr/lib", "lib")


class GpuSoftware(msgspec.Struct, frozen=True):
    has_cupy: bool
    # The CUDA that CuPy was built for.
    cuda_major: int | None
    has_nccl: bool


def gpu_software() -> GpuSoftware:
    if find_spec("cupy") is None:
        return GpuSoftware(has_cupy=False, cuda_major=None, has_nccl=False)
    # These are slow to load, and a passive check and `bind` do not need them.
    import ctypes.util
    from importlib.metadata import distributions

    major = next((major for major in (13, 12) if list(distributions(name=f"cupy-cuda{major}x"))), None)
    has_nccl = bool(list(distributions(name=f"nvidia-nccl-cu{major}")) or ctypes.util.find_library("nccl"))
    return GpuSoftware(has_cupy=True, cuda_major=major, has_nccl=has_nccl)


def is_mps_running(root: Path) -> bool:
    return Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", root / "tmp/nvidia-mps"), "control").exists()


def without_mps_server(root: Path, pids: Iterable[int]) -> tuple[int, ...]:
    return tuple(pid for pid in pids if not (read(root / f"proc/{pid}/comm") or "").startswith(MPS_SERVER))


def with_driver_setup(root: Path, system: System) -> System:
    """Add the state of the kernel's driver, its device nodes and the fabric manager."""
    version, nodes = read(root / "proc/driver/nvidia/version"), sorted((root / "dev").glob("nvidia*"))
    has_switches = any(device.kind == "nvswitch" for device in system.pci or ())
    return msgspec.structs.replace(
        system,
        nouveau_blocked=_nouveau_blocked(root, system.kernel),
        open_driver=None if version is None else "Open Kernel Module" in version,
        has_nvidia_modprobe=shutil.which("nvidia-modprobe") is not None,
        device_nodes=tuple(node.name for node in nodes),
        gpus_denied=any(node.name[6:].isdigit() and not os.access(node, os.R_OK | os.W_OK) for node in nodes),
        fabric_manager_running=_is_running(root, _FABRIC_MANAGER) if has_switches else None,
    )


def _nouveau_blocked(root: Path, kernel: str | None) -> bool | None:
    if re.search(r"blacklist=\S*\bnouveau\b|\bnouveau\.modeset=0", read(root / "proc/cmdline") or ""):
        return True
    files = (file for folder in _MODPROBE_FOLDERS for file in (root / folder / "modprobe.d").glob("*.conf"))
    blocking = re.compile(r"^[ \t]*(blacklist|install|alias)[ \t]+nouveau\b", re.MULTILINE)
    if any(blocking.search(read(file) or "") for file in files):
        return True
    installed = read(root / f"lib/modules/{kernel}/modules.dep")
    return None if installed is None else "/nouveau.ko" not in installed


def _is_running(root: Path, name: str) -> bool | None:
    """Return whether a process of this name runs, or None if /proc hides other users' processes."""
    names = {path.parent.name: read(path) for path in (root / "proc").glob("[0-9]*/comm")}
    return name in names.values() or (False if "1" in names else None)
