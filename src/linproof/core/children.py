"""Many child processes, served by one thread. None is ever waited for: a stuck one may never go."""

import contextlib
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, Any

from linproof.core.credentials.masking import masked
from linproof.core.messages import as_line, receive
from linproof.core.units import format_seconds
from linproof.launch.supervisor import die_with_parent
from linproof.launch.targets import Command

TICK_SECONDS = 0.25
_GRACE_SECONDS = 5
_LAST_LINES, _LONGEST_WORDS = 6, 600
_KEPT_BYTES = 1 << 14
_LONGEST_LINE = 64 << 20


class Child:
    """`on_end` is called once: with None after a clean end, or else with what went wrong.

    That quotes the child's last words, in which the `credentials`, and whatever else looks like one, are masked.
    """

    def __init__(
        self,
        kind: Any = None,
        on_message: Callable[[Any], None] = lambda message: None,
        on_end: Callable[[str | None], None] = lambda trouble: None,
        patience: float | None = None,
        credentials: Sequence[str] = (),
    ) -> None:
        self._kind, self._on_message, self._on_end, self.patience = kind, on_message, on_end, patience
        self.process: subprocess.Popen[bytes] | None = None
        self.unsent = b""
        self.silent_seconds = 0.0
        self.is_over = False
        self.kill_at: float | None = None
        self._words, self._credentials = b"", credentials
        self._has_spoken_since = False
        self._partial = b""

    @property
    def is_gone(self) -> bool:
        """One that is over but still dying holds its GPU and memory."""
        return self.is_over and self.process is None

    def tell(self, message: object) -> None:
        self.unsent += as_line(message).encode()

    def hear_words(self, data: bytes) -> None:
        self._has_spoken_since = True
        self._words = (self._words + data[-_KEPT_BYTES:])[-_KEPT_BYTES:]

    def hear_messages(self, data: bytes) -> None:
        if self._kind is None:
            self.hear_words(data)
            return
        *lines, self._partial = (self._partial[-_LONGEST_LINE:] + data).split(b"\n")
        for line in lines:
            message = receive(line.decode(errors="replace"), self._kind, self._note)
            if message is not None and not self.is_over:
                self.silent_seconds, self._has_spoken_since = 0.0, False
                self._on_message(message)

    def _note(self, text: str) -> None:
        self._words = (self._words + f"{text}\n".encode(errors="replace"))[-_KEPT_BYTES:]

    def _last_words(self) -> str:
        """Masked before they are cut, since a cut may part a credential from its name."""
        text = self._words.decode(errors="replace")
        if len(self._words) == _KEPT_BYTES:
            text = text.partition("\n")[2] or text
        lines = (" ".join(line.split()) for line in masked(text, self._credentials).splitlines())
        return " / ".join(list(filter(None, lines))[-_LAST_LINES:])[-_LONGEST_WORDS:]

    def conclude(self, trouble: str | None) -> None:
        if not self.is_over:
            self.end()
            words = self._last_words() if trouble else ""
            self._on_end(trouble and (f'{trouble} Its last words: "{words}"' if words else trouble))

    def give_up(self) -> None:
        """What it said before its last sign of life has nothing to do with its silence."""
        if not self._has_spoken_since:
            self._words = b""
        self.conclude(f"It gave no sign of life for {format_seconds(self.patience or 0)}.")

    def end(self) -> None:
        """Without a word to `on_end`. Gently first: only a launcher can end its ranks on other nodes."""
        if not self.is_over:
            self.is_over, self.kill_at = True, time.monotonic() + _GRACE_SECONDS
            self.signal(signal.SIGTERM)
            # A stopped process acts on no other signal until it runs again.
            self.signal(signal.SIGCONT)

    def signal(self, number: int) -> None:
        if self.process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, number)


def _trouble(status: int) -> str | None:
    if status < 0:
        return f"It was ended by {signal.strsignal(-status) or 'a signal'} ({-status})."
    return f"It ended with status {status}." if status else None


class Children:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._live: list[Child] = []
        self._ticked = time.monotonic()
        self.started = 0

    def start(self, command: Command, child: Child) -> Child:
        """Its stdin is open only if it has been told something already."""
        try:
            process = child.process = subprocess.Popen(
                command.arguments,
                env=command.environment,
                stdin=subprocess.PIPE if child.unsent else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,
                preexec_fn=partial(die_with_parent, signal.SIGTERM),
            )
        except OSError as error:
            child.conclude(f"{command.arguments[0]} cannot be started: {error.strerror}.")
            return child
        assert process.stdout and process.stderr
        self._live.append(child)
        self.started += 1
        self.listen(process.stdout, child.hear_messages)
        self.listen(process.stderr, child.hear_words)
        if process.stdin:
            os.set_blocking(process.stdin.fileno(), False)
        return child

    def listen(self, pipe: IO[bytes], on_data: Callable[[bytes], None]) -> None:
        """At its end the pipe is closed."""
        os.set_blocking(pipe.fileno(), False)
        self._selector.register(pipe, selectors.EVENT_READ, partial(self._read, pipe, on_data))

    def _read(self, pipe: IO[bytes], on_data: Callable[[bytes], None]) -> None:
        try:
            data = b"" if pipe.closed else os.read(pipe.fileno(), 1 << 20)
        except BlockingIOError:
            return
        if data:
            on_data(data)
        else:
            self._close(pipe)

    def _close(self, pipe: IO[bytes]) -> None:
        if not pipe.closed:
            self._selector.unregister(pipe)
            pipe.close()

    def serve(self) -> None:
        """For a tick at most."""
        for child in self._live:
            if child.unsent and child.process and child.process.stdin:
                with contextlib.suppress(OSError):
                    child.unsent = child.unsent[os.write(child.process.stdin.fileno(), child.unsent) :]
        for key, _ in self._selector.select(max(self._ticked + TICK_SECONDS - time.monotonic(), 0)):
            key.data()
        if (now := time.monotonic()) >= self._ticked + TICK_SECONDS:
            # In ticks, so that the time for which this process was suspended or busy is not held against a child.
            self._ticked = now
            for child in list(self._live):
                self._look_after(child, now)

    def _look_after(self, child: Child, now: float) -> None:
        process = child.process
        assert process and process.stdout and process.stderr
        child.silent_seconds += TICK_SECONDS
        if (status := process.poll()) is not None or now > (child.kill_at or now):
            # What it has left running goes too, and would otherwise hold the pipes open.
            child.signal(signal.SIGKILL)
            for pipe, hear in ((process.stdout, child.hear_messages), (process.stderr, child.hear_words)):
                self._read(pipe, hear)
                self._close(pipe)
            if process.stdin:
                process.stdin.close()
            self._live.remove(child)
            child.process = None
            child.conclude(_trouble(status or 0))
        elif child.patience and child.silent_seconds > child.patience:
            child.give_up()

    def close(self) -> None:
        for child in self._live:
            child.end()
        while self._live:
            self.serve()
        self._selector.close()
