"""What /proc says of other processes."""

import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from linproof.core.units import parse_cpus
from linproof.hardware.sysfs import read

_MPS_SERVER = "nvidia-cuda-mps"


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
    """`task` is a folder of /proc. None once it has gone."""
    if not (found := re.fullmatch(r"([0-9]+) \((.*)\) (.*)", read(root / f"proc/{task}/stat") or "", re.DOTALL)):
        return None
    fields = found[3].split()
    return Status(int(found[1]), found[2], fields[0], int(fields[1]), int(fields[19]) / os.sysconf("SC_CLK_TCK"))


def start_of(pid: int) -> float | None:
    """None once it has died, also where its parent has not yet noticed."""
    status = status_of(pid)
    return status.started if status and status.state != "Z" else None


def ancestors(root: Path = Path("/")) -> list[int]:
    """This process, and then those that started it, by the numbers of that /proc, which may be the host's."""
    status = status_of("self", root)
    found = [status.pid] if status else []
    while status and status.parent:
        found.append(status.parent)
        status = status_of(status.parent, root)
    return found


def allowed_cpus(root: Path, pid: int) -> tuple[int, ...]:
    listed = re.search(r"^Cpus_allowed_list:\s+(\S+)", read(root / f"proc/{pid}/status") or "", re.MULTILINE)
    return parse_cpus(listed[1]) if listed else ()


def without_mps_server(root: Path, pids: Iterable[int]) -> list[int]:
    return [pid for pid in pids if not (read(root / f"proc/{pid}/comm") or "").startswith(_MPS_SERVER)]
