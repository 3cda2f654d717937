"""Work that may never return, in a child that nobody waits for. A sick GPU can hold a call inside the kernel.

Such a child cannot even be killed. Its threads carry their deadline and their GPU in their names, so any later
probe can see in /proc what is still stuck, and need not join it there.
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

from linproof.hardware.processes import Status, status_of

T = TypeVar("T")
Send: TypeAlias = Callable[[object], None]
WHOLE_DRIVER = -1
MOST_SECONDS = 9999
_NAME = re.compile("lp:([0-9]+):(-?[0-9]+)")
# The time that a killed process may take to go.
_DYING_SECONDS = 2


class _Crash(NamedTuple):
    traceback: str


class _Done:
    pass


class Answers(NamedTuple):
    messages: list[object]
    # Whether the work was cut short by the deadline; it may also have died.
    late: bool

    def all(self, kind: type[T]) -> list[T]:
        return [message for message in self.messages if isinstance(message, kind)]

    def first(self, kind: type[T]) -> T | None:
        return next(iter(self.all(kind)), None)

    @property
    def complete(self) -> bool:
        return bool(self.all(_Done))


def name_thread(seconds: float, gpu: int = WHOLE_DRIVER) -> None:
    """`seconds` from the start of this process."""
    with contextlib.suppress(OSError):
        Path("/proc/thread-self/comm").write_text(f"lp:{min(math.ceil(seconds), MOST_SECONDS)}:{gpu}")


def _age(status: Status) -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME) - status.started


def renew(seconds: float, gpu: int) -> None:
    """For the main thread of a child whose messages renew its deadline, before each step."""
    signal.alarm(math.ceil(seconds) + 1)
    if own := status_of("self"):
        name_thread(_age(own) + seconds, gpu)


def _overdue(process: str) -> Iterator[int]:
    leader = status_of(process)
    if not (leader and (named := _NAME.fullmatch(leader.name))) or _age(leader) <= int(named[1]) + _DYING_SECONDS:
        return
    # Any user can give a process such a name.
    if os.stat(f"/proc/{process}").st_uid not in (0, os.geteuid()):
        return
    for thread in (status_of(f"{process}/task/{task}") for task in os.listdir(f"/proc/{process}/task")):
        # Neither one that has ended nor one that was suspended is stuck.
        if thread and thread.state not in "ZXTt" and (named := _NAME.fullmatch(thread.name)):
            yield int(named[2])


def still_stuck() -> dict[int, int]:
    """The process of an earlier probe, for each GPU, or WHOLE_DRIVER, in which one hangs."""
    stuck: dict[int, int] = {}
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            stuck |= dict.fromkeys(_overdue(process), int(process))
    return stuck


def _be_the_child(work: Callable[[Send], None], seconds: float, pipe: int) -> None:
    # It must hold neither the caller's output open nor the monitor's port.
    pipe, nothing = os.dup2(pipe, 3), os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nothing, stream)
    os.closerange(4, os.sysconf("SC_OPEN_MAX"))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    # In case the parent is killed first.
    signal.alarm(math.ceil(seconds) + 1)
    name_thread(seconds)
    stream_out, turn = open(pipe, "wb"), threading.Lock()  # noqa: SIM115

    def send(message: object) -> None:
        with turn:
            stream_out.write(pickle.dumps(message))
            stream_out.flush()

    threading.excepthook = lambda hook: send(_Crash("".join(traceback.format_exception(hook.exc_value))))
    try:
        work(send)
        send(_Done())
    except Exception:
        send(_Crash(traceback.format_exc()))
    stream_out.close()


def _read_until(pipe: int, seconds: float, renewed_until: float | None) -> tuple[bytes, bool]:
    received, left, end = b"", seconds, renewed_until or math.inf
    # In ticks, so that the time for which the caller was suspended does not count.
    while left > 0 and (began := time.monotonic()) < end:
        if select.select([pipe], [], [], min(left, end - began, 1))[0]:
            if not (more := os.read(pipe, 1 << 20)):
                return received, False
            received += more
            left = seconds if renewed_until else left
        left -= min(time.monotonic() - began, 1)
    return received, left <= 0


def within(seconds: float, work: Callable[[Send], None], renewed_until: float | None = None) -> Answers:
    """What `work` has sent by then. Until the monotonic time `renewed_until`, each message starts the count anew."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            _be_the_child(work, seconds, writing)
        finally:
            os._exit(0)
    os.close(writing)
    try:
        received, late = _read_until(reading, seconds, renewed_until)
    finally:
        os.close(reading)
        os.kill(child, signal.SIGKILL)
        reaper = threading.Thread(target=os.waitpid, args=(child, 0), daemon=True)
        reaper.start()
    if not late:
        # Until it has gone, its GPUs look busy.
        reaper.join(_DYING_SECONDS if renewed_until is None or time.monotonic() < renewed_until else 0)

    messages, stream = [], io.BytesIO(received)
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            messages.append(pickle.load(stream))
    answers = Answers(messages, late)
    if crash := answers.first(_Crash):
        # A fault of ours must not pass for one of the hardware.
        raise RuntimeError(f"the probe failed:\n{crash.traceback}")
    return answers
