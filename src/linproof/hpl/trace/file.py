"""The file of `--trace`. It grows by one test at a time, and is a whole JSON document after each."""

import contextlib
import os
from collections.abc import Iterable
from typing import TextIO

from linproof.core.errors import LinproofError, bad_usage
from linproof.core.finding import Finding
from linproof.core.outputs import LockedDestination, open_locked
from linproof.core.overwriting import STDOUT, is_same_file
from linproof.core.streams import write_all, writing_to
from linproof.hpl.dat.record import Dat
from linproof.hpl.options import RunOptions
from linproof.hpl.trace.chrome import CLOSING, TRACE

_FLAG = "--trace"


def _refuse_shared(name: str, json: str | None, dat: Dat | None) -> None:
    if is_same_file(name, os.devnull):
        return
    report = dat.output if dat and dat.output not in ("stdout", "stderr") else None
    for other, content in (
        ("/dev/stdout", "this command's stdout"),
        ("/dev/stderr", "this command's stderr"),
        (None if json == STDOUT else json, "the JSON of --json"),
        (report, "the report that HPL.dat names"),
    ):
        if other and is_same_file("/dev/stdout" if name == STDOUT else name, other):
            evidence = f"The trace would go to the same place as {content}."
            raise bad_usage(_FLAG, evidence, "Give the trace a file of its own, such as trace.json.")


class TraceFile(LockedDestination):
    """Tests are appended, since a file of this size cannot be written anew after each. A pipe is closed at the end."""

    def __init__(self, name: str, options: RunOptions, dat: Dat | None) -> None:
        """Refuse a file that cannot be written or must not be replaced. Nothing is changed before `begin`."""
        if name == STDOUT:
            raise bad_usage(
                _FLAG, "It cannot go to stdout, which holds the report.", "Name a file, such as trace.json."
            )
        _refuse_shared(name, options.json, dat)
        super().__init__(_FLAG, name, TRACE, options.dat, options.hostfile)
        self._pipe: TextIO | None = None
        self._size = 0

    def begin(self, opening: str) -> None:
        with writing_to(self.name):
            if self.is_file:
                self.save(opening + CLOSING)
                self._size = len(opening + CLOSING)
            else:
                self._pipe = open_locked(self.name)
                write_all(self._pipe.fileno(), opening.encode())

    def append(self, texts: Iterable[str]) -> None:
        with writing_to(self.name):
            if self._pipe:
                for text in texts:
                    write_all(self._pipe.fileno(), text.encode())
            else:
                self._append_to_file(texts)

    def _is_unchanged(self, file: TextIO) -> bool:
        status = os.fstat(file.fileno())
        return (
            status.st_size == self._size and os.path.exists(self.name) and os.path.samestat(status, os.stat(self.name))
        )

    def _append_to_file(self, texts: Iterable[str]) -> None:
        """Add all the texts. After a failure or a signal, the file is as it was before."""
        file = self.locked_file
        if not (file and self._is_unchanged(file)):
            evidence = "It gets no more tests: something else has changed or removed it during the run."
            raise LinproofError(Finding("write-failed", "fail", self.name, evidence, "Name another file."))
        end = self._size - len(CLOSING)
        try:
            file.truncate(end)
            for text in (*texts, CLOSING):
                write_all(file.fileno(), text.encode())
        except BaseException:
            with contextlib.suppress(OSError):
                file.truncate(end)
                write_all(file.fileno(), CLOSING.encode())
            raise
        self._size = os.fstat(file.fileno()).st_size

    def close(self) -> None:
        self.unlock()
        pipe, self._pipe = self._pipe, None
        if pipe:
            with writing_to(self.name), pipe:
                write_all(pipe.fileno(), CLOSING.encode())
