"""The trials of `linproof tune`: as a rank that a launcher has started, or on ranks that this process starts."""

import os
import time
from collections.abc import Callable

from msgspec.structs import replace

from linproof.core.children import Child, Children, Exit
from linproof.hpl.events import Order, Planned, Stopped
from linproof.hpl.options import TuneOptions
from linproof.hpl.plan.record import Plan
from linproof.hpl.start import raise_if_not_running, start_ranks
from linproof.hpl.tune import rank
from linproof.hpl.tune.record import Standings, TuneEvent, TuneListener
from linproof.hpl.tune.space import for_tuning
from linproof.launch.launchers import world_to_join
from linproof.launch.targets import LaunchTarget, Place
from linproof.workloads.linpack_run import join_launched, plan_launch, rank_lost, with_unseen_findings


def tune_linpack(
    options: TuneOptions, deadline: float, listener: TuneListener, on_output: Callable[[bytes], None]
) -> None:
    """Tune until `deadline`, a monotonic time. Once there is a plan, whatever happens goes to the listener.

    `on_output` gets what the launcher and the ranks write beside their events.
    """
    if world_to_join(os.environ):
        rank.serve(join_launched(options, listener), options, deadline, listener)
        return

    options, target, surveyed = plan_launch(options, on_output)
    plan = for_tuning(surveyed)
    if plan.refused:
        listener(Planned(plan))
        return
    order = Order(replace(options, ranks=None), seconds=deadline - time.monotonic(), tunes=True)
    _supervise(target, order, plan, listener, on_output)


def _supervise(
    target: LaunchTarget,
    order: Order,
    plan: Plan,
    listener: TuneListener,
    on_output: Callable[[bytes], None],
) -> None:
    endings, stops, has_ended = list[Exit](), list[Stopped](), False

    def on_event(event: TuneEvent) -> None:
        nonlocal has_ended
        if isinstance(event, Planned):
            has_ended = event.plan.refused
            event = with_unseen_findings(event, plan)
        elif isinstance(event, Standings):
            has_ended = event.is_final
        # A failure is passed on last, since the output that explains it may come after it.
        if isinstance(event, Stopped):
            stops.append(event)
        else:
            listener(event)

    place = Place(target.first(plan.nodes, plan.gpus_per_node))
    try:
        with Children() as children:
            child = Child(TuneEvent, on_event, endings.append, on_output=on_output)
            start_ranks(place, len(plan.placements), order, children, child)
            children.serve_until(lambda: endings)
    finally:
        for stop in stops:
            listener(stop)
    raise_if_not_running(endings[0], order.options.timeout)
    if not (has_ended or stops):
        listener(Stopped(rank_lost(plan.placements[0].host if target.is_here else "the job", endings[0].status or 0)))
