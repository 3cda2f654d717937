"""What /proc says of other processes."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from linproof.machine.sysfs import read
from linproof.records.notation import parse_cpus

_MPS_SERVER = "nvidia-cuda-mps"


class Status(NamedTuple):
    name: str
    state: str
    parent: int
    # Seconds since the boot.
    started: float


def status_of(task: int | str) -> Status | None:
    """`task` is a folder of /proc. None once it has gone."""
    if not (found := re.fullmatch(r"[0-9]+ \((.*)\) (.*)", read(Path(f"/proc/{task}/stat")) or "", re.DOTALL)):
        return None
    fields = found[2].split()
    return Status(found[1], fields[0], int(fields[1]), int(fields[19]) / os.sysconf("SC_CLK_TCK"))


def start_of(pid: int) -> float | None:
    status = status_of(pid)
    return status.started if status else None


def ancestors() -> list[int]:
    """This process, and then those that started it."""
    found = [os.getpid()]
    while (status := status_of(found[-1])) and status.parent:
        found.append(status.parent)
    return found


def allowed_cpus(root: Path, pid: int) -> tuple[int, ...]:
    listed = re.search(r"^Cpus_allowed_list:\s+(\S+)", read(root / f"proc/{pid}/status") or "", re.MULTILINE)
    return parse_cpus(listed[1]) if listed else ()


def without_mps_server(root: Path, pids: Iterable[int]) -> list[int]:
    return [pid for pid in pids if not (read(root / f"proc/{pid}/comm") or "").startswith(_MPS_SERVER)]
