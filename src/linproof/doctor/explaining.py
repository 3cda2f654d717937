"""The doctor's word on a run of linproof's own that has failed."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from linproof.core.errors import LinproofError, UsageError
from linproof.core.finding import Finding
from linproof.core.logs import Block
from linproof.core.stderr_capture import Transcript, stderr_capture
from linproof.hpl.events import Event, Listener, Stopped

# Endings that do not name their own cause.
_UNEXPLAINED = {"rank-failed", "rank-lost", "rank-hung", "remote-launch-failed"}
# The check before the run has seen the GPUs.
_RULED_OUT = "gpu-not-requested"
# A launcher forwards stdout and stderr apart, so a rank's last message may trail its report.
_STRAGGLER_SECONDS = 0.2


def _causes(ending: Finding, transcript: Transcript) -> list[Finding]:
    if ending.id not in _UNEXPLAINED:
        return []
    time.sleep(_STRAGGLER_SECONDS)
    # Here, so that a run that passes does not wait for the doctor to load.
    from linproof.doctor.examination import examine
    from linproof.doctor.papers import Papers

    papers = Papers()
    papers.add("stderr", [Block(1, f"{transcript.text()}\n{ending.evidence}\n")])
    diagnoses = examine(papers, os.environ.items()).diagnoses
    # A guess says no more than the ending does: a kill may as well be someone's `kill -9`.
    proved = (each for each in diagnoses if each.severity == "fail" and not each.is_guess)
    return [each.finding for each in proved if each.id not in (ending.id, _RULED_OUT)]


@contextmanager
def explaining_failure(listener: Listener) -> Iterator[Listener]:
    """Causes come before the ending that they explain, whether that is an event or an error."""
    told: set[str] = set()

    def news(ending: Finding) -> list[Finding]:
        causes = [cause for cause in _causes(ending, transcript) if cause.id not in told]
        told.update(cause.id for cause in causes)
        return causes

    def explain(event: Event) -> None:
        if isinstance(event, Stopped):
            event = Stopped(event.finding, (*news(event.finding), *event.causes))
        listener(event)

    with stderr_capture() as transcript:
        try:
            yield explain
        except LinproofError as error:
            if isinstance(error, UsageError) or not (causes := news(error.findings[-1])):
                raise
            raise LinproofError(*causes, *error.findings) from None
