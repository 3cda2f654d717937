"""The trials of `linproof tune`: as a rank that a launcher has started, or on ranks that this process starts."""

import os
import time
from collections.abc import Callable

from msgspec.structs import replace

from linproof.core.children import Child, Children, Exit
from linproof.core.errors import bad_usage
from linproof.core.finding import Finding
from linproof.hpl.events import Planned, Stopped
from linproof.hpl.options import TuneOptions
from linproof.hpl.plan.planner import plan_for_nodes
from linproof.hpl.plan.record import Plan
from linproof.hpl.start import Assignment, raise_if_not_running, start_ranks, survey
from linproof.hpl.tune import rank
from linproof.hpl.tune.record import Standings, TuneEvent, TuneListener
from linproof.hpl.tune.space import for_tuning
from linproof.launch.launchers import world_to_join
from linproof.launch.targets import LaunchTarget, Place, find_target, target_finding
from linproof.launch.world import join_world
from linproof.workloads.linpack_run import _rank_lost


def tune_linpack(
    options: TuneOptions, deadline: float, listener: TuneListener, on_output: Callable[[bytes], None]
) -> None:
    """Tune until `deadline`, a monotonic time. Once there is a plan, whatever happens goes to the listener.

    `on_output` gets what the launcher and the ranks write beside their events.
    """
    if world_to_join(os.environ):
        if options.hosts or options.hostfile:
            flag = "--hosts" if options.hosts else "--hostfile"
            raise bad_usage(flag, "A launcher has started the ranks already.", "Give the hosts to the launcher.")
        nics, command = options.ucx_affinity or (), options.shell_command()
        world = join_world(options.timeout, lambda finding: listener(Stopped(finding)), nics, command)
        rank.serve(world, options, deadline, listener)
        return

    options = options.with_dat()
    target = find_target(options, os.environ)
    note = target_finding(target, options, os.environ, replace(options, here=True).command())
    if note and note.severity == "fail":
        listener(Planned(Plan("cpu", "", (note,))))
        return
    # The ranks do not need the list of hosts, which may not fit on their command line.
    options = replace(options, hosts=None)
    plan = for_tuning(plan_for_nodes(options, survey(target, options, on_output)))
    notes = (note,) if note else ()
    if plan.refused:
        listener(Planned(replace(plan, findings=plan.findings + notes)))
        return
    # Only the survey has seen the nodes and GPUs that no rank is started for.
    unseen = tuple(finding for finding in plan.findings if finding.id in ("uneven-nodes", "nodes-idle")) + notes
    assignment = Assignment(replace(options, ranks=None), seconds=deadline - time.monotonic(), tunes=True)
    _supervise(target, assignment, plan, unseen, listener, on_output)


def _supervise(
    target: LaunchTarget,
    assignment: Assignment,
    plan: Plan,
    unseen: tuple[Finding, ...],
    listener: TuneListener,
    on_output: Callable[[bytes], None],
) -> None:
    endings, stops, has_ended = list[Exit](), list[Stopped](), False

    def on_event(event: TuneEvent) -> None:
        nonlocal has_ended
        if isinstance(event, Planned):
            has_ended = event.plan.refused
            event = Planned(replace(event.plan, findings=event.plan.findings + unseen))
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
            start_ranks(place, len(plan.placements), assignment, children, child)
            children.serve_until(lambda: endings)
    finally:
        for stop in stops:
            listener(stop)
    raise_if_not_running(endings[0], assignment.options.timeout)
    if not (has_ended or stops):
        listener(Stopped(_rank_lost(plan.placements[0].host if target.is_here else "the job", endings[0].status or 0)))
