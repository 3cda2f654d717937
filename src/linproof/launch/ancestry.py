"""The launcher's own process on this node. Wrapper scripts may stand between it and us."""

import os
from pathlib import Path
from typing import NamedTuple

from linproof.launch.launchers import Environment, detect_launcher
from linproof.machine.processes import ancestors


class Daemon(NamedTuple):
    pid: int
    # Empty where it may not be read, as with Slurm's.
    environment: Environment

    @property
    def cpus(self) -> set[int]:
        """Those of the whole job on this node, before any rank was bound."""
        return os.sched_getaffinity(self.pid)


def _environment(pid: int) -> dict[str, str]:
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def launcher_daemon(environment: Environment) -> Daemon:
    """The nearest process above this one that is not itself this rank."""
    me = detect_launcher(environment)
    above = (Daemon(pid, _environment(pid)) for pid in ancestors()[1:])
    # A container's first process has none.
    return next((each for each in above if me is None or detect_launcher(each.environment) != me), Daemon(0, {}))
