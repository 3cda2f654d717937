"""A launcher's stderr passes through to ours, and a copy is kept for explaining a failure."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar

_CHUNK_BYTES = 1 << 14
# A cause is told at the start of a run, or just before its end.
_CHUNKS_AT_EACH_END = 256
# An ssh master that outlives the launcher may keep the pipe open for ever.
_LAST_WORDS_SECONDS = 1


class Transcript:
    def __init__(self) -> None:
        self._first: list[bytes] = []
        self._last: deque[bytes] = deque(maxlen=_CHUNKS_AT_EACH_END)

    def add(self, chunk: bytes) -> None:
        (self._first if len(self._first) < _CHUNKS_AT_EACH_END else self._last).append(chunk)

    def text(self) -> str:
        return b"".join([*self._first, *self._last.copy()]).decode(errors="replace")


_transcript: ContextVar[Transcript | None] = ContextVar("transcript", default=None)


@contextlib.contextmanager
def stderr_capture() -> Iterator[Transcript]:
    """Of every launcher that is supervised meanwhile."""
    token = _transcript.set(transcript := Transcript())
    try:
        yield transcript
    finally:
        _transcript.reset(token)


def capture_text(text: str) -> None:
    """For what comes another way: NCCL and Hydra complain on stdout."""
    if transcript := _transcript.get():
        transcript.add(text.encode())


@contextlib.contextmanager
def stderr_for_launcher() -> Iterator[int | None]:
    """None, which is our own, where nobody is overhearing."""
    if (transcript := _transcript.get()) is None:
        yield None
        return
    reading, writing = os.pipe()
    relay = threading.Thread(target=_relay, args=(reading, transcript), daemon=True)
    relay.start()
    try:
        yield writing
    finally:
        os.close(writing)
        relay.join(_LAST_WORDS_SECONDS)


def _relay(reading: int, transcript: Transcript) -> None:
    while chunk := os.read(reading, _CHUNK_BYTES):
        transcript.add(chunk)
        # Our stderr may be closed or full, and the launcher must not block on that.
        with contextlib.suppress(OSError):
            while chunk:
                chunk = chunk[os.write(2, chunk) :]
    os.close(reading)
