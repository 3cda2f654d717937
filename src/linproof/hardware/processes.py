"""The status of processes, from /proc."""

import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from linproof.core.units import parse_cpus
from linproof.hardware.sysfs import read, read_field


class Status(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    # Seconds since the boot.
    started: float

    @property
    def age(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.started


def status_of(task: int | str, root: Path = Path("/")) -> Status | None:
    """Return the status of a process or thread, by its folder in /proc, or None if it is gone."""
    if not (found := re.fullmatch(r"([0-9]+) \((.*)\) (.*)", read(root / f"proc/{task}/stat") or "", re.DOTALL)):
        return None
    fields = found[3].split()
    return Status(int(found[1]), found[2], fields[0], int(fields[1]), int(fields[19]) / os.sysconf("SC_CLK_TCK"))


def start_of(pid: int) -> float | None:
    """Return when the process started, in seconds since boot, or None if it is gone or a zombie."""
    status = status_of(pid)
    return status.started if status and status.state != "Z" else None


def ancestors(root: Path = Path("/")) -> list[int]:
    """Return the pids of this process and its ancestors, as the /proc under `root` shows them. It may be the host's."""
    status = status_of("self", root)
    found = [status.pid] if status else []
    while status and status.parent:
        found.append(status.parent)
        status = status_of(status.parent, root)
    return found


def allowed_cpus(root: Path, pid: int) -> tuple[int, ...]:
    return parse_cpus(read_field(root / f"proc/{pid}/status", "Cpus_allowed_list") or "")
