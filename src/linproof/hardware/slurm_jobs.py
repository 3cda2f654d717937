"""Which Slurm job a process belongs to, from files that every user may read."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from linproof.hardware.processes import status_of
from linproof.hardware.sysfs import read, read_field

# The folders of cgroup v1 and v2. With several slurmds on a host, they hold the node's name too.
_NUMBERED = re.compile(r"(?:/slurm(?:_[^/\n]+)?/uid_[0-9]+|[/_]slurmstepd\.scope)/job_([0-9]{1,10})(?:/|$)", re.M)
# From Slurm 26.05 on, a job's folder in cgroup v2 has the name of its SLUID, which does not hold its number.
_WITH_SLUID = re.compile(r"^0::/(.*?slurmstepd\.scope/(s[0-9A-Z]{13}))(?:/|$)", re.M)
_STEP_DAEMON = re.compile(r"slurmstepd: \[([0-9]{1,10})\.")


def _job_of_step_daemon(root: Path, pids: Iterable[int]) -> str | None:
    """Return the job in the title of the first slurmstepd among these processes."""
    for pid in pids:
        # Any user can give a process such a title, and the title of a user's process may hang with its GPU.
        is_roots = read_field(root / f"proc/{pid}/status", "Uid") == "0"
        is_daemon = is_roots and read(root / f"proc/{pid}/comm") == "slurmstepd"
        if is_daemon and (title := _STEP_DAEMON.match(read(root / f"proc/{pid}/cmdline") or "")):
            return title[1]
    return None


def _ancestors(root: Path, pid: int) -> Iterator[int]:
    while (status := status_of(pid, root)) and (pid := status.parent):
        yield pid


def job_of(root: Path, pid: int) -> str | None:
    """Return the id of the process's job, or its SLUID if only that is known, or None if it is in no job."""
    cgroups = read(root / f"proc/{pid}/cgroup") or ""
    if numbered := _NUMBERED.search(cgroups):
        return numbered[1]
    if job := _WITH_SLUID.search(cgroups):
        lists = (root / "sys/fs/cgroup" / job[1]).glob("step_*/slurm/cgroup.procs")
        daemons = (int(word) for each in lists for word in (read(each) or "").split())
        # The job may end while its folder is listed.
        try:
            return _job_of_step_daemon(root, daemons) or job[2]
        except OSError:
            return None
    # Slurm uses no cgroups here, or this process is in no job.
    return _job_of_step_daemon(root, _ancestors(root, pid))
