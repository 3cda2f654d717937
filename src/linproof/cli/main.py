"""The entry points. They load only the command that is asked for, and nothing before Ctrl-C can be caught."""

import contextlib
import signal
import sys
from collections.abc import Iterator


def linproof() -> None:
    with _process():
        if sys.argv[1:2] == ["bind"]:
            from linproof.cli.bind import bind

            bind(sys.argv[2:])
            return

        from linproof.cli.applications import linproof_application
        from linproof.cli.signals import unwind_on_signal

        unwind_on_signal()
        if sys.argv[1:2] == ["check"] and {"--nagios", "--prolog"} & set(sys.argv):
            from linproof.cli.unattended import check_unattended

            check_unattended(linproof_application("check"))
        else:
            linproof_application(next(iter(sys.argv[1:]), None))(prog_name="linproof")


def xhpl() -> None:
    with _process():
        from linproof.cli.applications import drop_in_application
        from linproof.cli.run import xhpl

        drop_in_application(xhpl)(prog_name="xhpl")


def nvidia_healthmon() -> None:
    with _process():
        from linproof.cli.applications import drop_in_application
        from linproof.cli.healthmon import healthmon
        from linproof.cli.signals import unwind_on_signal

        unwind_on_signal()
        drop_in_application(healthmon)(prog_name="nvidia-healthmon")


@contextlib.contextmanager
def _process() -> Iterator[None]:
    try:
        from linproof.cli.failures import reporting_failures

        with reporting_failures():
            yield
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
