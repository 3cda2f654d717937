"""The operating system's side of a node's health: modules, device nodes, services and ports."""

import os
import re
import shutil
from pathlib import Path

from linproof.hardware import sysfs
from linproof.hardware import sysfs as pci
from linproof.hardware.readings import System
from linproof.hardware.sysfs import read

_MODPROBE_FOLDERS = ("etc", "run", "usr/local/lib", "usr/lib", "lib")


def sysroot() -> Path:
    """Where /proc, /sys, /dev and /etc are: a container may have the host's under another folder."""
    return Path(os.environ.get("LINPROOF_SYSROOT") or "/")


def boot_id(root: Path) -> str | None:
    return read(root / "proc/sys/kernel/random/boot_id")


def read_system(root: Path) -> System:
    kernel, uptime = read(root / "proc/sys/kernel/osrelease"), read(root / "proc/uptime")
    modules, driver = read(root / "proc/modules"), read(root / "proc/driver/nvidia/version")
    devices = pci.read_devices(root)
    nodes = sorted((root / "dev").glob("nvidia*"))
    has_switches = any(device.kind == "nvswitch" for device in devices or ())
    return System(
        boot_id=boot_id(root),
        uptime_seconds=float(uptime.split()[0]) if uptime else None,
        architecture=os.uname().machine,
        kernel=kernel,
        distribution=_distribution(root),
        is_guest=sysfs.is_guest(root),
        modules=None if modules is None else tuple(line.split()[0] for line in modules.splitlines()),
        nouveau_blocked=_nouveau_blocked(root, kernel),
        open_driver=None if driver is None else "Open Kernel Module" in driver,
        has_nvidia_modprobe=shutil.which("nvidia-modprobe") is not None,
        device_nodes=tuple(node.name for node in nodes),
        gpus_denied=any(node.name[6:].isdigit() and not os.access(node, os.R_OK | os.W_OK) for node in nodes),
        fabric_manager_running=_is_running(root, "nv-fabricmanage") if has_switches else None,
        pci=devices,
        ports=sysfs.ports(root),
    )


def _distribution(root: Path) -> tuple[str, ...]:
    fields = dict(re.findall(r"^(ID|ID_LIKE)=[\"']?([\w .-]*)", read(root / "etc/os-release") or "", re.MULTILINE))
    return tuple(f"{fields.get('ID', '')} {fields.get('ID_LIKE', '')}".split())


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
    """None where /proc hides other users' processes."""
    names = {path.parent.name: read(path) for path in (root / "proc").glob("[0-9]*/comm")}
    return name in names.values() or (False if "1" in names else None)
