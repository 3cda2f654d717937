"""What a command cannot do ends as a message and an exit status."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator

from linproof.cli.streams import prepare_streams, say
from linproof.core.errors import LinproofError, UsageError
from linproof.core.finding import Finding
from linproof.launch.launchers import YIELD_TO_RANK_0_SECONDS, detect_launcher

_LIMITS = "Check that the working folder still exists, the room on its disk (df -h .), and the limits (ulimit -a)."


@contextlib.contextmanager
def reporting_failures() -> Iterator[None]:
    prepare_streams()
    try:
        yield
    except LinproofError as error:
        launcher = detect_launcher(os.environ)
        if isinstance(error, UsageError) and launcher and launcher.rank:
            # All ranks were given the same options. Rank 0 says so, and the launcher then ends this one.
            time.sleep(YIELD_TO_RANK_0_SECONDS)
        else:
            say(*error.findings)
        sys.exit(error.exit_status)
    except (OSError, MemoryError) as error:
        if os.environ.get("LINPROOF_DEBUG"):
            raise
        cause = "Out of memory" if isinstance(error, MemoryError) else error.strerror or error
        subject = getattr(error, "filename", None) or "linproof"
        say(Finding("system-refused", "fail", str(subject), f"The system refused: {cause}.", _LIMITS))
        # What typer has left in the buffer would fail again as Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
