"""Writing notes and errors to stderr, whose own failure ends no work, and exiting after an error."""

import contextlib
import io
import os
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from linproof.cli.text import finding_text
from linproof.core.errors import LinproofError, UsageError
from linproof.core.finding import Finding
from linproof.core.streams import write_all
from linproof.launch.launchers import YIELD_TO_RANK_0_SECONDS, detect_launcher

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

    from linproof.workloads.measurement import Progress


class _ErrorIgnoringFile(io.FileIO):
    def write(self, data: "ReadableBuffer") -> int:
        with contextlib.suppress(OSError):
            write_all(self.fileno(), bytes(data))
        return memoryview(data).nbytes


def _prepare_streams() -> None:
    # Python has None for a stream that was closed. Each of these takes the lowest free descriptor, which is its own.
    sys.stdin = sys.stdin or open(os.devnull)  # noqa: SIM115
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    notes = _ErrorIgnoringFile(2, "w", closefd=False) if sys.stderr else _ErrorIgnoringFile(os.devnull, "w")
    sys.stderr = io.TextIOWrapper(notes, sys.stdout.encoding, "backslashreplace", write_through=True)


def print_new_findings(progress: "Progress") -> None:
    """Print the new findings. This is the progress callback of a command that shows no progress."""
    print_findings(*progress.findings)


def print_findings(*findings: Finding) -> None:
    sys.stderr.write("".join(map(finding_text, findings)))


_LIMITS = (
    "Check that the working folder still exists, the free space on its disk (df -h .), and the limits (ulimit -a)."
)


@contextlib.contextmanager
def reporting_failures() -> Iterator[None]:
    _prepare_streams()
    try:
        yield
    except LinproofError as error:
        launcher = detect_launcher(os.environ)
        if isinstance(error, UsageError) and launcher and launcher.rank:
            # All ranks were given the same options. Rank 0 prints the error, and the launcher then ends this one.
            time.sleep(YIELD_TO_RANK_0_SECONDS)
        else:
            print_findings(*error.findings)
        sys.exit(error.exit_status)
    except (OSError, MemoryError) as error:
        if os.environ.get("LINPROOF_DEBUG"):
            raise
        cause = "Out of memory" if isinstance(error, MemoryError) else error.strerror or error
        subject = getattr(error, "filename", None) or "linproof"
        print_findings(Finding("system-refused", "fail", str(subject), f"The system refused: {cause}.", _LIMITS))
        # What typer has left in the buffer would fail again as Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
