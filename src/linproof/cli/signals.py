"""Handling Ctrl-C and the scheduler's SIGTERM: report the signal, keep the finished results, and exit."""

import os
import signal
import threading
from collections.abc import Callable

from linproof.core.errors import ENDING_SIGNALS, Interrupted
from linproof.core.finding import Finding

_REPORT_SECONDS = 3


def _handle(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for number in ENDING_SIGNALS:
        # Under nohup, SIGHUP must stay ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def raise_on_signal() -> None:
    """Raise Interrupted on the first signal, so that children are ended and temporary files are removed."""

    def interrupt(number: int, frame: object) -> None:
        _handle(signal.SIG_IGN)
        raise Interrupted(number)

    _handle(interrupt)


def exit_on_signal(report: Callable[[Finding], None]) -> None:
    """Make a rank report a signal and exit. A thread does it, since Python's handlers wait for BLAS or MPI."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)

    def await_signal() -> None:
        interruption = Interrupted(os.read(reading, 1)[0])
        signal.alarm(_REPORT_SECONDS)
        try:
            report(interruption.finding())
        finally:
            os._exit(interruption.exit_status)

    _handle(lambda number, frame: None)
    signal.set_wakeup_fd(writing)
    threading.Thread(target=await_signal, daemon=True).start()
