"""Starting and supervising children from one thread. Nothing blocks on one, since it may be stuck in a driver."""

import contextlib
import ctypes
import os
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO, Any, NamedTuple, Self

from linproof.core.errors import ENDING_SIGNALS
from linproof.core.messages import as_line, split_line
from linproof.core.streams import write_all
from linproof.core.text import decode, encode
from linproof.core.units import format_seconds

# Timeouts are counted in ticks, so that time in which this process is suspended or busy does not count.
TICK_SECONDS = 0.25
# How often a child that has closed its stdout is asked for its exit status.
_POLL_SECONDS = 0.005
# The time between SIGTERM and SIGKILL.
_GRACE_SECONDS = 5
_KEPT_BYTES, _QUOTED_LINES, _QUOTED_CHARACTERS = 1 << 14, 6, 600
_MAX_LINE_BYTES = 64 << 20
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def die_with_parent(by: signal.Signals) -> None:
    """Have Linux send this signal to this process when its parent ends."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(by))


def pass_to_stderr(data: bytes) -> None:
    """Write to stderr and ignore any failure, since a full or closed stderr must not end the work."""
    with contextlib.suppress(OSError):
        write_all(2, data)


class Command(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]
    # gforker ends a dead rank's peers by SIGINT, which causes a traceback in a Python that is still starting.
    blocks_sigint: bool = False


class Exit(NamedTuple):
    # None if the child could not be started, or has timed out. A negative status is the number of a signal.
    status: int | None
    # What went wrong, in sentences that quote its last output. None after status 0.
    error: str | None
    timed_out: bool = False


class Child:
    """One child process, and the callbacks for what it sends.

    `on_message` gets each message of the type `kind` from its stdout, and `on_output` all its other output. `on_exit`
    is called once, unless `stop` has ended it. A child that sends no message for `timeout` seconds is ended.
    The `credentials`, and whatever else looks like one, are masked where its output is quoted.
    """

    def __init__(
        self,
        kind: Any = None,
        on_message: Callable[[Any], None] = lambda message: None,
        on_exit: Callable[[Exit], None] = lambda ending: None,
        timeout: float | None = None,
        credentials: Sequence[str] = (),
        on_output: Callable[[bytes], None] = lambda data: None,
    ) -> None:
        self._kind, self._on_message, self._on_exit, self._on_output = kind, on_message, on_exit, on_output
        self.timeout, self._credentials = timeout, credentials
        self.process: subprocess.Popen[bytes] | None = None
        self.unsent = self._partial_line = self._output = b""
        self._has_new_output = False
        self.silent_seconds = 0.0
        # Whether it has exited, or is being stopped. No message is passed on after that.
        self.is_over = False
        self.kill_at: float | None = None

    @property
    def is_gone(self) -> bool:
        """Whether the process has ended too. Until then it holds its GPU and memory."""
        return self.is_over and self.process is None

    def send(self, message: object) -> None:
        """Queue a message for the child's stdin."""
        self.unsent += as_line(message).encode()

    def take_output(self, data: bytes) -> None:
        if data:
            self._has_new_output = True
            self._output = (self._output + data[-_KEPT_BYTES:])[-_KEPT_BYTES:]
            self._on_output(data)

    def take_stdout(self, data: bytes) -> None:
        if self._kind is None:
            self.take_output(data)
            return
        *lines, self._partial_line = (self._partial_line[-_MAX_LINE_BYTES:] + data).split(b"\n")
        for line in lines:
            text, message = split_line(decode(line) + "\n", self._kind)
            self.take_output(encode(text))
            if message is not None and not self.is_over:
                self.silent_seconds, self._has_new_output = 0.0, False
                self._on_message(message)

    def finish_line(self) -> None:
        """Pass on the last line of stdout, if it has no line end."""
        if self._partial_line:
            self.take_stdout(b"\n")

    def _last_lines(self) -> str:
        """Return the end of the output as one line, with credentials masked."""
        # Imported late, so that a health check starts without it.
        from linproof.core.credentials.masking import masked

        text = decode(self._output)
        if len(self._output) == _KEPT_BYTES:
            text = text.partition("\n")[2] or text
        # Masked first, since a cut may separate a credential from its name.
        lines = (" ".join(line.split()) for line in masked(text, self._credentials).splitlines())
        return " / ".join(list(filter(None, lines))[-_QUOTED_LINES:])[-_QUOTED_CHARACTERS:]

    def report(self, ending: Exit) -> None:
        """Call `on_exit`, unless the child has been reported or stopped already."""
        if not self.is_over:
            self.stop()
            # Output from before its last message does not explain a timeout.
            if ending.error and (self._has_new_output or not ending.timed_out) and (lines := self._last_lines()):
                ending = ending._replace(error=f'{ending.error} Its last output: "{lines}"')
            self._on_exit(ending)

    def stop(self) -> None:
        """End the child, by SIGTERM first, since only a launcher can end its ranks on other nodes."""
        if not self.is_over:
            self.is_over, self.kill_at = True, time.monotonic() + _GRACE_SECONDS
            self.signal(signal.SIGTERM)
            # A stopped process acts on no other signal until it runs again.
            self.signal(signal.SIGCONT)

    def signal(self, number: int) -> None:
        if self.process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, number)


def _exit_with(status: int) -> Exit:
    if status < 0:
        return Exit(status, f"It was ended by {signal.strsignal(-status) or 'a signal'} ({-status}).")
    return Exit(status, f"It ended with status {status}." if status else None)


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Run Python's handlers of the ending signals after the block. A mask would not stop other threads taking them."""
    numbers = ENDING_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {int(number): handler for number in numbers if callable(handler := signal.getsignal(number))}
    arrived: list[int] = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: arrived.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in arrived:
            handlers[number](number, None)


def _prepare_child(command: Command, parent: int) -> None:
    """Run in the child, between fork and exec."""
    # The parent's handler would swallow the signal, and an ignored one would stay ignored in the program.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    die_with_parent(signal.SIGTERM)
    if os.getppid() != parent:
        os._exit(1)
    if command.blocks_sigint:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


class Children:
    """The supervisor of a set of children. Leaving its `with` block ends those that still run."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._live: list[Child] = []
        # The children that have closed their stdout during this tick, and so are about to exit.
        self._closing: list[Child] = []
        self._ticked = time.monotonic()
        self.started = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for child in self._live:
                child.stop()
            self.serve_until(lambda: not self._live)
        finally:
            self.kill()
            self._selector.close()

    # An exception from a signal handler would lose track of the new process, or be dropped by a hook of fork.
    @_signals_deferred()
    def start(self, command: Command, child: Child) -> Child:
        """Start the command as this child. Its stdin is a pipe only if a message is queued for it already."""
        try:
            process = child.process = subprocess.Popen(
                command.arguments,
                env=command.environment,
                stdin=subprocess.PIPE if child.unsent else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                # Ctrl-C then reaches only this process, which ends the children in order.
                start_new_session=True,
                preexec_fn=partial(_prepare_child, command, os.getpid()),
            )
        except OSError as error:
            child.report(Exit(None, f"{command.arguments[0]} cannot be started: {error.strerror}."))
            return child
        assert process.stdout and process.stderr
        self._live.append(child)
        self.started += 1
        self.listen(process.stdout, child.take_stdout, partial(self._closing.append, child))
        self.listen(process.stderr, child.take_output)
        if process.stdin:
            os.set_blocking(process.stdin.fileno(), False)
        return child

    def listen(
        self, pipe: IO[bytes], on_data: Callable[[bytes], None], on_close: Callable[[], None] = lambda: None
    ) -> None:
        """Pass on what comes through a pipe, and close it at its end."""

        def read() -> None:
            if not self._read(pipe, on_data):
                self._close(pipe)
                on_close()

        os.set_blocking(pipe.fileno(), False)
        self._selector.register(pipe, selectors.EVENT_READ, read)

    def _read(self, pipe: IO[bytes], on_data: Callable[[bytes], None]) -> bool:
        """Pass on what a pipe holds now. Return False at its end."""
        try:
            data = b"" if pipe.closed else os.read(pipe.fileno(), 1 << 20)
        except BlockingIOError:
            return True
        on_data(data)
        return bool(data)

    def _close(self, pipe: IO[bytes]) -> None:
        if not pipe.closed:
            self._selector.unregister(pipe)
            pipe.close()

    def serve(self) -> None:
        """Pass messages both ways and notice exits and timeouts, for one tick at most."""
        for child in self._live:
            if child.unsent and child.process and child.process.stdin:
                with contextlib.suppress(OSError):
                    child.unsent = child.unsent[os.write(child.process.stdin.fileno(), child.unsent) :]
        left = max(self._ticked + TICK_SECONDS - time.monotonic(), 0)
        for key, _ in self._selector.select(min(left, _POLL_SECONDS) if self._closing else left):
            key.data()
        for child in self._closing:
            self._collect(child)
        if time.monotonic() >= self._ticked + TICK_SECONDS:
            self._ticked = time.monotonic()
            self._closing.clear()
            for child in list(self._live):
                self._collect(child)
                child.silent_seconds += TICK_SECONDS
                if child.timeout and child.silent_seconds > child.timeout:
                    child.report(Exit(None, f"It did not respond for {format_seconds(child.timeout)}.", timed_out=True))

    def serve_until(self, is_done: Callable[[], object]) -> None:
        while not is_done():
            self.serve()

    def _collect(self, child: Child) -> None:
        """Clean up after a child that has exited, or whose grace period is over."""
        process, now = child.process, time.monotonic()
        if process is None or ((status := process.poll()) is None and now <= (child.kill_at or now)):
            return
        assert process.stdout and process.stderr
        # Processes that it has left behind would hold the pipes open.
        child.signal(signal.SIGKILL)
        self._live.remove(child)
        child.process = None
        for pipe, take in ((process.stdout, child.take_stdout), (process.stderr, child.take_output)):
            self._read(pipe, take)
            self._close(pipe)
        child.finish_line()
        if process.stdin:
            process.stdin.close()
        child.report(_exit_with(status or 0))

    def end_within(self, seconds: float) -> None:
        """End all children, and kill those that still run after `seconds`."""
        end = time.monotonic() + seconds
        for child in self._live:
            child.stop()
        self.serve_until(lambda: not self._live or time.monotonic() >= end)
        self.kill()

    def kill(self) -> None:
        """End all children at once by SIGKILL, and wait for none of them."""
        for child in list(self._live):
            child.is_over, child.kill_at = True, time.monotonic() - 1
            self._collect(child)
