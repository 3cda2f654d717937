"""The entry points. They load only the requested command, and load nothing before Ctrl-C can be caught."""

import atexit
import contextlib
import gc
import signal
import sys
from collections.abc import Iterator


def linproof() -> None:
    asked = next(iter(sys.argv[1:]), None)
    if asked in ("check", "report"):
        # Python's last garbage collection would take up to a tenth of their time, and no file is left open.
        atexit.register(gc.freeze)
    # bind's program must inherit the signals as the launcher has set them.
    with _process(handles_signals=asked != "bind"):
        if asked == "bind":
            from linproof.cli.bind import bind

            bind(sys.argv[2:])
        elif asked == "check" and {"--nagios", "--prolog"} & set(sys.argv):
            from linproof.cli.unattended import check_unattended

            check_unattended()
        else:
            from linproof.cli.applications import linproof_application

            linproof_application(asked)(prog_name="linproof")


def xhpl() -> None:
    with _process():
        from linproof.cli.applications import drop_in_application
        from linproof.cli.run import xhpl

        drop_in_application(xhpl)(prog_name="xhpl")


def xhpl_mxp() -> None:
    with _process():
        from linproof.cli.applications import drop_in_application
        from linproof.cli.hpl_mxp_sh import with_switch_values
        from linproof.cli.run import xhpl_mxp

        drop_in_application(xhpl_mxp)(with_switch_values(sys.argv[1:]), prog_name="xhpl_mxp")


def nvidia_healthmon() -> None:
    with _process():
        from linproof.cli.applications import drop_in_application
        from linproof.cli.healthmon import healthmon

        drop_in_application(healthmon)(prog_name="nvidia-healthmon")


@contextlib.contextmanager
def _process(*, handles_signals: bool = True) -> Iterator[None]:
    try:
        from linproof.cli.signals import raise_on_signal
        from linproof.cli.streams import reporting_failures

        if handles_signals:
            raise_on_signal()
        with reporting_failures():
            yield
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
