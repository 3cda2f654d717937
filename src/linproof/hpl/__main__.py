"""The program of a rank that linproof itself has started."""

import os
import signal
import sys
import time

from linproof.core.children import die_with_parent
from linproof.core.errors import LinproofError
from linproof.core.messages import read_order, send
from linproof.hpl.events import Order, Stopped
from linproof.hpl.rank import join, serve
from linproof.launch.launchers import detect_launcher
from linproof.launch.resources import own_resources


def main() -> int:
    # So far this process has only computed, so its CPU time is about its age.
    born = time.monotonic() - time.process_time()
    die_with_parent(signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    order, launcher = read_order(Order), detect_launcher(os.environ)
    rank = launcher.rank if launcher else 0

    def report(event: object) -> None:
        if rank == 0 or isinstance(event, Stopped):
            send(event)

    try:
        world = join(order.options, report)
        if order.survey:
            # Rank 0 sends them all, since a launcher may mix the long lines of different ranks.
            for resources in world.gather(own_resources(os.environ, rank)):
                send(resources)
            return 0
        if order.tunes:
            from linproof.hpl.tune import rank as tuning

            tuning.serve(world, order.options, born + order.seconds, report)
        else:
            serve(world, order, report)
    except LinproofError as error:
        if rank == 0:
            send(Stopped(error.findings[0]))
        return error.exit_status
    return 0


sys.exit(main())
