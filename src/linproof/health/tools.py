"""Running the site's own programs, such as scontrol and gmetric."""

import subprocess
from collections.abc import Sequence

from linproof.core.errors import LinproofError
from linproof.core.finding import Finding
from linproof.core.text import KEEP_BYTES


def run_tool(command: Sequence[str], timeout: float, failure_id: str, consequence: str, fix: str) -> str:
    """Return a program's stdout. If it fails, raise an error whose evidence is `consequence` and the cause."""
    try:
        done = subprocess.run(command, capture_output=True, errors=KEEP_BYTES, timeout=timeout)
        if done.returncode == 0:
            return done.stdout
        cause = " ".join((done.stderr or done.stdout).split())
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    raise LinproofError(Finding(failure_id, "fail", command[0], f"{consequence}: {cause}", fix))
