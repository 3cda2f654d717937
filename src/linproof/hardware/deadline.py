"""Run work that may never return in a probe: a forked child with a deadline, for which nothing waits.

A faulty GPU can block a call inside the kernel, and the probe then cannot even be killed. Its threads carry their
deadline and their GPU in their names, so a later check sees in /proc which GPUs are still stuck, and avoids them.
"""

import contextlib
import io
import math
import os
import pickle
import re
import select
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

from linproof.core.children import die_with_parent
from linproof.hardware.processes import status_of

T = TypeVar("T")
Send: TypeAlias = Callable[[object], None]
# In place of a GPU's number, for a call that belongs to no single GPU.
WHOLE_DRIVER = -1
# A thread's name has at most 15 characters.
_LONGEST_NAMED_SECONDS = 9999
_THREAD_NAME = re.compile("lp:([0-9]+):(-?[0-9]+)")
# How long a killed process may take to end.
_DYING_SECONDS = 2
_TICK_SECONDS = 0.1
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGTERM, signal.SIGINT)


class _Finished(NamedTuple):
    # The traceback, if the work raised an exception.
    error: str | None = None


class Answers(NamedTuple):
    messages: list[object]
    # Whether the deadline cut the work short. A probe that has died is neither late nor complete.
    late: bool

    def all(self, kind: type[T]) -> list[T]:
        return [message for message in self.messages if isinstance(message, kind)]

    def first(self, kind: type[T]) -> T | None:
        return next(iter(self.all(kind)), None)

    @property
    def complete(self) -> bool:
        return bool(self.all(_Finished))


def name_thread(seconds: float, gpu: int = WHOLE_DRIVER) -> None:
    """Name this thread after its GPU and its deadline, which is `seconds` after the start of the process."""
    _set_thread_name(f"lp:{min(math.ceil(seconds), _LONGEST_NAMED_SECONDS)}:{gpu}")


def disown_thread() -> None:
    """Drop the name that this thread has inherited, so that no later check takes its hang for the driver's."""
    _set_thread_name("linproof")


def _set_thread_name(name: str) -> None:
    with contextlib.suppress(OSError):
        Path("/proc/thread-self/comm").write_text(name)


def renew(seconds: float, gpu: int) -> None:
    """Give the probe `seconds` for its next step. Call it from the probe's main thread."""
    signal.alarm(math.ceil(seconds) + 1)
    if own := status_of("self"):
        name_thread(own.age + seconds, gpu)


def _overdue_gpus(process: str) -> Iterator[int]:
    leader = status_of(process)
    if not (leader and (named := _THREAD_NAME.fullmatch(leader.name))) or leader.age <= int(named[1]) + _DYING_SECONDS:
        return
    # Any user can give a process such a name.
    if os.stat(f"/proc/{process}").st_uid not in (0, os.geteuid()):
        return
    for thread in (status_of(f"{process}/task/{task}") for task in os.listdir(f"/proc/{process}/task")):
        # A thread that has ended or was suspended is not stuck.
        if thread and thread.state not in "ZXTt" and (named := _THREAD_NAME.fullmatch(thread.name)):
            yield int(named[2])


def still_stuck() -> dict[int, int]:
    """Return the pid of each earlier probe that still hangs, by the number of its GPU or WHOLE_DRIVER."""
    stuck: dict[int, int] = {}
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            stuck |= dict.fromkeys(_overdue_gpus(process), int(process))
    return stuck


@contextlib.contextmanager
def _deferred_signals() -> Iterator[Callable[[], None]]:
    """Defer the handlers of the ending signals until the block ends, or until the function that it yields is called.

    These handlers raise, and an exception just after the fork or in the clean-up would leave the probe running.
    A signal mask is not enough: another thread would take the signal, and Python would still run the handler here.
    """
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {each: handler for each in _ENDING_SIGNALS if is_main and callable(handler := signal.getsignal(each))}
    parent, pending = os.getpid(), list[signal.Signals]()

    def defer(number: int, frame: object) -> None:
        if os.getpid() != parent:
            os._exit(128 + number)
        pending.append(signal.Signals(number))

    def handle_pending() -> None:
        while pending:
            handlers[pending[0]](pending.pop(0), None)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield handle_pending
    finally:
        for number, handler in handlers.items():
            # A handler that has run may have set another one.
            if signal.getsignal(number) is defer:
                signal.signal(number, handler)
        for number in pending:
            signal.raise_signal(number)


def _run_probe(work: Callable[[Send], None], seconds: float, pipe: int, parent: int) -> None:
    die_with_parent(signal.SIGKILL)
    # The parent may have died before that call.
    if os.getppid() != parent:
        return
    # The probe must hold neither the caller's output nor the monitor's port open.
    pipe, null = os.dup2(pipe, 3), os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(null, descriptor)
    os.closerange(4, os.sysconf("SC_OPEN_MAX"))
    for number in (*_ENDING_SIGNALS, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    # A parent that is suspended cannot enforce the deadline.
    signal.alarm(math.ceil(seconds) + 1)
    name_thread(seconds)
    with open(pipe, "wb") as stream:
        lock = threading.Lock()

        def send(message: object) -> None:
            with lock:
                stream.write(pickle.dumps(message))
                stream.flush()

        threading.excepthook = lambda hook: send(_Finished("".join(traceback.format_exception(hook.exc_value))))
        try:
            work(send)
            send(_Finished())
        except Exception:
            send(_Finished(traceback.format_exc()))


def _read(pipe: int, seconds: float, renewed_until: float | None, on_tick: Callable[[], None]) -> tuple[bytes, bool]:
    """Return what the probe has written, and whether it was late."""
    received, left, end = b"", seconds, renewed_until or math.inf
    # Time is counted in ticks, so that it does not run while the caller is suspended.
    while left > 0 and (began := time.monotonic()) < end:
        on_tick()
        if select.select([pipe], [], [], min(left, end - began, _TICK_SECONDS))[0]:
            if not (more := os.read(pipe, 1 << 20)):
                return received, False
            received += more
            left = seconds if renewed_until else left
        left -= min(time.monotonic() - began, 1)
    return received, left <= 0


def within(seconds: float, work: Callable[[Send], None], renewed_until: float | None = None) -> Answers:
    """Run `work` in a probe, and return what it has sent within `seconds`.

    With `renewed_until`, a monotonic time, each message starts those seconds again until then.
    """
    with _deferred_signals() as handle_signals:
        parent, (reading, writing) = os.getpid(), os.pipe()
        try:
            if (child := os.fork()) == 0:
                _run_probe(work, seconds, writing, parent)
        finally:
            if os.getpid() != parent:
                os._exit(0)
        try:
            os.close(writing)
            received, late = _read(reading, seconds, renewed_until, handle_signals)
        finally:
            os.close(reading)
            os.kill(child, signal.SIGKILL)
            reaper = threading.Thread(target=os.waitpid, args=(child, 0), daemon=True)
            reaper.start()
    if not late:
        # Its GPUs look busy until it has ended.
        reaper.join(_DYING_SECONDS if renewed_until is None or time.monotonic() < renewed_until else 0)

    answers, stream = Answers([], late), io.BytesIO(received)
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            answers.messages.append(pickle.load(stream))
    if errors := [each.error for each in answers.all(_Finished) if each.error]:
        # A bug in linproof must not look like a fault of the hardware.
        raise RuntimeError(f"the probe failed:\n{errors[0]}")
    return answers
