"""Results go out through `put`, which says when it fails. Notes go to stderr, whose failure ends no work."""

import contextlib
import io
import os
import select
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, TextIO

from linproof.cli.text import finding_text
from linproof.core.errors import LinproofError
from linproof.core.finding import Finding

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _Forgiving(io.FileIO):
    def write(self, data: "ReadableBuffer") -> int:
        with contextlib.suppress(OSError):
            _write_all(self.fileno(), bytes(data))
        return memoryview(data).nbytes


def _write_all(descriptor: int, data: bytes) -> None:
    """Past Python's buffer, whose remains would fail again, with a traceback, as Python exits."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            # ssh and some launchers leave a pipe non-blocking.
            select.select([], [descriptor], [])


def prepare_streams() -> None:
    # Python has None for a stream that was closed. Each of these takes the lowest free descriptor, which is its own.
    sys.stdin = sys.stdin or open(os.devnull)  # noqa: SIM115
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    notes = _Forgiving(2, "w", closefd=False) if sys.stderr else _Forgiving(os.devnull, "w")
    sys.stderr = io.TextIOWrapper(notes, sys.stdout.encoding, "backslashreplace", write_through=True)


@contextlib.contextmanager
def writing_to(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        evidence = f"It cannot be written: {error.strerror}."
        fix = "" if isinstance(error, BrokenPipeError) else "Make room, or write to another place."
        raise LinproofError(Finding("write-failed", "fail", name, evidence, fix)) from None


def put(stream: TextIO, text: str | bytes) -> None:
    data = text if isinstance(text, bytes) else text.encode(stream.encoding, "backslashreplace")
    with writing_to("stdout" if stream is sys.stdout else "stderr" if stream is sys.stderr else stream.name):
        _write_all(stream.fileno(), data)


def tell(text: str) -> None:
    sys.stderr.write(text)


def say(*findings: Finding) -> None:
    tell("".join(map(finding_text, findings)))
