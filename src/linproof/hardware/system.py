"""The operating system's side of a node's health."""

import os
import re
from pathlib import Path

from linproof.hardware import sysfs
from linproof.hardware.nvidia import software
from linproof.hardware.readings import System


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
