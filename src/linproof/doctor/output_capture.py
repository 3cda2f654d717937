"""Explaining a failed run of linproof itself from its output."""

import os

from linproof.core.finding import Finding
from linproof.core.logs import Block
from linproof.core.text import decode

# Endings that do not name their own cause.
_UNEXPLAINED = {"rank-failed", "rank-lost", "rank-hung", "remote-launch-failed"}
# The check before the run has already found the GPUs.
_RULED_OUT = ("gpu-not-requested", "no-gpu")
# A cause shows at the start of a run or just before its end, so only this many bytes are kept of each part.
_KEPT_BYTES = 4 << 20


class OutputCapture:
    """Keeps the output of a launcher and its ranks, to explain a failure."""

    def __init__(self) -> None:
        self._first, self._last = bytearray(), bytearray()
        self._reported: set[str] = set()

    def add(self, data: bytes) -> None:
        (self._first if len(self._first) < _KEPT_BYTES else self._last).extend(data)
        del self._last[:-_KEPT_BYTES]

    def causes_of(self, ending: Finding) -> list[Finding]:
        """Return the causes that the output proves, and that no earlier call has returned."""
        if ending.id not in _UNEXPLAINED:
            return []

        # Imported late, so that a run that passes does not load the doctor.
        from linproof.doctor.examination import examine
        from linproof.doctor.job_files import JobFiles

        files = JobFiles()
        files.add("stderr", [Block(1, f"{decode(bytes(self._first + self._last))}\n{ending.evidence}\n")])
        diagnoses = examine(files, os.environ.items()).diagnoses
        # A guess adds nothing to the ending: a SIGKILL may also come from someone's `kill -9`.
        proved = (each for each in diagnoses if each.severity == "fail" and not each.is_guess)
        causes = [each.finding for each in proved if each.id not in (ending.id, *_RULED_OUT, *self._reported)]
        self._reported.update(cause.id for cause in causes)
        return causes
