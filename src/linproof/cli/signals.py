"""Ctrl-C and the scheduler's SIGTERM: say so, keep what is finished, and go."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

from linproof.core.errors import ENDING_SIGNALS, Interrupted
from linproof.core.finding import Finding

_LAST_WORD_SECONDS = 3


def _handle(handler: Callable[[int, FrameType | None], None] | signal.Handlers) -> None:
    for number in ENDING_SIGNALS:
        # nohup has SIGHUP ignored, and means it.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def raise_on_signal() -> None:
    """For all but a rank. On the way out, children are ended and drafts removed."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        _handle(signal.SIG_IGN)
        raise Interrupted(number)

    _handle(interrupt)


def exit_on_signal(last_word: Callable[[Finding], None]) -> None:
    """For a rank. Python's handlers wait until BLAS or MPI returns, which may be never: a thread does not."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)

    def await_signal() -> None:
        interruption = Interrupted(os.read(reading, 1)[0])
        signal.alarm(_LAST_WORD_SECONDS)
        try:
            last_word(interruption.finding())
        finally:
            os._exit(interruption.exit_status)

    _handle(lambda number, frame: None)
    signal.set_wakeup_fd(writing)
    threading.Thread(target=await_signal, daemon=True).start()
