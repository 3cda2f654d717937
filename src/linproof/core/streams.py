"""Writing to stdout and other streams, so that a failure becomes a finding."""

import contextlib
import io
import os
import select
import sys
from collections.abc import Iterator
from typing import TextIO

from linproof.core.errors import LinproofError
from linproof.core.finding import Finding
from linproof.core.text import decode


def write_all(descriptor: int, data: bytes) -> None:
    """Write without Python's buffer. After a failure, buffered data would fail again as Python exits."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            # ssh and some launchers leave a pipe non-blocking.
            select.select([], [descriptor], [])


@contextlib.contextmanager
def writing_to(name: str) -> Iterator[None]:
    """Turn an OSError into a LinproofError about this output."""
    try:
        yield
    except OSError as error:
        evidence = f"It cannot be written: {error.strerror}."
        fix = "" if isinstance(error, BrokenPipeError) else "Make room, or write to another place."
        raise LinproofError(Finding("write-failed", "fail", name, evidence, fix)) from None


def put(stream: TextIO, text: str | bytes) -> None:
    """Write to a stream at once. Raises LinproofError if that fails."""
    with writing_to("stdout" if stream is sys.stdout else "stderr" if stream is sys.stderr else stream.name):
        # A Python caller may have redirected stdout to an object that has no descriptor, such as a StringIO.
        if not (isinstance(stream, io.TextIOWrapper) and hasattr(stream.buffer, "name")):
            stream.write(decode(text) if isinstance(text, bytes) else text)
            return
        stream.flush()
        data = text if isinstance(text, bytes) else text.encode(stream.encoding, "backslashreplace")
        write_all(stream.fileno(), data)
