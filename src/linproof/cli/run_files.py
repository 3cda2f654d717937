"""The report and the JSON, which a run keeps up to date. Both are checked before it starts, and written once it has."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from linproof.core.errors import LinproofError, bad_usage
from linproof.core.outputs import LockedDestination, open_locked
from linproof.core.overwriting import is_same_file, json_kind, refuse_input
from linproof.hpl.events import RunDocument

# Saving may take this share of a run's time. It matters only where tests take milliseconds.
_SAVING_SHARE = 0.1


class RunJson(LockedDestination):
    """The JSON of a run. A file is updated during the run, while a stream gets only the final document."""

    def __init__(self, name: str, *inputs: str | None) -> None:
        super().__init__("--json", name, json_kind(RunDocument), *inputs)
        self._next_save = 0.0

    def save_so_far(self, text: Callable[[], str]) -> None:
        if self._is_replaced and (start := time.monotonic()) >= self._next_save:
            self.save(text())
            self._next_save = start + (time.monotonic() - start) / _SAVING_SHARE


class ReportDevice:
    """HPL.dat's output device. As in netlib's HPL, a file is emptied whatever it holds."""

    def __init__(self, output: str, json: RunJson | None, *inputs: str | None) -> None:
        """Raise the errors that `opening` would raise, without making or changing a file."""
        self._output, self._stream = output, {"stdout": sys.stdout, "stderr": sys.stderr}.get(output)
        if self._stream:
            return
        with self._explaining_failure():
            if os.path.exists(output) and not os.path.isfile(output):
                self._stream = open_locked(output)
                return
            refuse_input(output, inputs)
            if json and json.is_file and is_same_file(json.name, output):
                evidence = f"HPL.dat sends its report to {output} too, and one would overwrite the other."
                raise bad_usage("--json", evidence, "Name another file after --json, or on line 3 of the HPL.dat.")
            try:
                open_locked(output).close()
            except FileNotFoundError:
                folder = os.path.dirname(os.path.realpath(output) if os.path.islink(output) else output) or "."
                if not os.path.isdir(folder):
                    raise
                if not os.access(folder, os.W_OK):
                    raise OSError(errno.EACCES, os.strerror(errno.EACCES)) from None

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = "Name another file on line 3 of the HPL.dat, or write 6 on line 4 for stdout."
            raise bad_usage(self._output, f"cannot open file {self._output}. {error.strerror}.", fix) from None

    @contextmanager
    def opening(self) -> Iterator[TextIO]:
        """Lock the file before the block and empty it afterwards, so that an error in the block leaves it unchanged."""
        if self._stream:
            yield self._stream
            return
        is_new = not os.path.exists(self._output)
        with self._explaining_failure():
            report = open_locked(self._output, create=True)
        try:
            yield report
        except LinproofError:
            if is_new:
                os.unlink(os.path.realpath(self._output))
            report.close()
            raise
        with self._explaining_failure():
            report.truncate(0)
