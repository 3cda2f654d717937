"""The program that checks or lists one node for another host. Its order is the first line on stdin."""

import contextlib
import os
import socket
import sys

from msgspec.structs import replace

from linproof.core.errors import LinproofError
from linproof.core.messages import send, split_line
from linproof.core.version import __version__
from linproof.health.check import Check
from linproof.health.fleet.messages import NodeAnswer, Order, checked, inventoried, policy_for
from linproof.health.passive import driver_timeout
from linproof.launch.fanout import Greeting
from linproof.launch.routes import end_with_the_caller


def _answer(order: Order) -> NodeAnswer:
    own_name = socket.gethostname()
    timeout = min(driver_timeout(order.policy, None), order.driver_seconds)
    try:
        if order.check is None:
            return inventoried(timeout, order.host, None, own_name)
        options = replace(order.check, timeout=timeout)
        return checked(Check(options, policy_for(order.policy, own_name), name=order.host), own_name)
    except LinproofError as error:
        return NodeAnswer(None, error.findings)


def main() -> None:
    send(Greeting(__version__))
    if (order := split_line(sys.stdin.readline(), Order)[1]) is None:
        sys.exit("linproof got no order. Does a start-up file of the shell read stdin?")
    end_with_the_caller(order.seconds_left + 1)
    for name, value in order.settings.items():
        os.environ.setdefault(name, value)
    send(_answer(order))


with contextlib.suppress(BrokenPipeError):
    main()
# Exit without flushing stdout, since its reader may have gone.
os._exit(0)
