"""The Linpack of `linproof run`: as a rank that a launcher has started, or on ranks that this process starts."""

import os
import resource
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TypeVar

from msgspec.structs import replace

from linproof.backends.comm.base import HostComm
from linproof.core.children import Children, Exit
from linproof.core.errors import bad_usage
from linproof.core.finding import Finding
from linproof.hpl import rank
from linproof.hpl.events import Advanced, Event, Listener, Order, Planned, RunLog, Solved, Stopped
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.planner import plan_for_nodes
from linproof.hpl.plan.record import Plan
from linproof.hpl.start import raise_if_not_running, survey
from linproof.hpl.timed_gpus import with_timed_gpus
from linproof.hpl.trace.writer import TraceWriter
from linproof.launch.launchers import world_to_join
from linproof.launch.targets import LaunchTarget, Place, find_target, target_finding
from linproof.workloads.linpack import Linpack, measurement_of
from linproof.workloads.measurement import Progress

# Limits that kill a rank without a message. The value -1 means no limit.
_FATAL_LIMITS = {
    resource.RLIMIT_FSIZE: "`ulimit -f` is set, and MPI's shared memory counts as files: lift it.",
    resource.RLIMIT_AS: "`ulimit -v` is set, and BLAS, MPI and CUDA reserve more than they use: lift it.",
}
# A launcher forwards stdout and stderr separately, so a rank's last output may come after its report of a failure.
_LATE_OUTPUT_SECONDS = 0.2
_FOUND_BY_SURVEY = ("uneven-nodes", "nodes-idle", "one-node-only")
Asked = TypeVar("Asked", bound=RunOptions)


def run_linpack(options: RunOptions, listener: Listener, on_output: Callable[[bytes], None]) -> None:
    """Run all the tests. Once there is a plan, whatever happens goes to the listener, a refusal included.

    `on_output` gets what the launcher and the ranks write beside their events.
    """
    launcher = world_to_join(os.environ)
    if options.trace is None or (launcher and launcher.rank):
        _run(options, listener, on_output)
        return
    with closing(TraceWriter(options, listener)) as writer:
        if not launcher:
            options = options.with_dat()
            writer.check_file(options.parsed_dat)
        _run(options, writer, on_output)


def join_launched(options: RunOptions, listener: Callable[[Stopped], None]) -> HostComm:
    """Join the ranks that a launcher has started."""
    if options.hosts or options.hostfile:
        flag = "--hosts" if options.hosts else "--hostfile"
        raise bad_usage(flag, "A launcher has started the ranks already.", "Give the hosts to the launcher.")
    return rank.join(options, listener)


def plan_launch(options: Asked, on_output: Callable[[bytes], None]) -> tuple[Asked, LaunchTarget, Plan]:
    """Plan for ranks that this process is to start. Return their options, where they go, and the plan."""
    options = options.with_dat()
    target = find_target(options, os.environ)
    note = target_finding(target, options, os.environ, replace(options, here=True).command())
    if note and note.severity == "fail":
        return options, target, Plan("cpu", "", (note,))
    # The ranks do not need the list of hosts, which may not fit on their command line.
    options = replace(options, hosts=None)
    nodes = survey(target, options, on_output)
    plan = plan_for_nodes(options, with_timed_gpus(options, nodes[0], nodes) if target.is_here else nodes)
    return options, target, replace(plan, findings=(*plan.findings, note)) if note else plan


def with_unseen_findings(event: Planned, surveyed: Plan) -> Planned:
    """Add to the ranks' own plan what only the survey could find, such as nodes and GPUs that have no rank."""
    known = {finding.id for finding in event.plan.findings}
    unseen = (finding for finding in surveyed.findings if finding.id in _FOUND_BY_SURVEY and finding.id not in known)
    return Planned(replace(event.plan, findings=(*event.plan.findings, *unseen)))


def _run(options: RunOptions, listener: Listener, on_output: Callable[[bytes], None]) -> None:
    if world_to_join(os.environ):
        rank.serve(join_launched(options, listener), Order(options), listener)
        return
    options, target, plan = plan_launch(options, on_output)
    if plan.refused or target.is_here:
        listener(Planned(plan))
    if not plan.refused:
        _supervise(target, options, plan, listener, on_output)


def _supervise(
    target: LaunchTarget, options: RunOptions, plan: Plan, listener: Listener, on_output: Callable[[bytes], None]
) -> None:
    log, endings, stops = RunLog(), list[Exit](), list[tuple[float, Stopped]]()

    def on_event(event: Event) -> None:
        if isinstance(event, Planned):
            event = with_unseen_findings(event, plan)
        log(event)
        if isinstance(event, Stopped):
            stops.append((time.monotonic() + _LATE_OUTPUT_SECONDS, event))
        else:
            listener(event)

    # A command line has no room for thousands of forecasts, and the ranks need only these.
    unusual = tuple(each for each in plan.forecasts if each.fits is False or each.host_blocks)
    # On other nodes the scheduler decides which rank lands where, so the ranks plan again from where they are.
    fixed_plan = replace(plan, findings=(), forecasts=unusual) if target.is_here else None
    workload = Linpack(options=replace(options, ranks=None), ranks=len(plan.placements), timeout=options.timeout)
    place = Place(target.first(plan.nodes, plan.gpus_per_node))
    with Children() as children:
        workload.start_ranks(place, children, on_event, endings.append, fixed_plan, on_output)
        try:
            while not endings:
                children.serve()
                while stops and stops[0][0] < time.monotonic():
                    listener(stops.pop(0)[1])
        finally:
            for _, stop in stops:
                listener(stop)
    raise_if_not_running(endings[0], options.timeout)
    if not (log.ended or log.stopped or (log.plan and log.plan.refused)):
        listener(Stopped(rank_lost(plan.placements[0].host if target.is_here else "the job", endings[0].status or 0)))


def rank_lost(subject: str, status: int) -> Finding:
    # gforker's status is 0 if a rank was killed.
    name = {each.value: each.name for each in signal.Signals}.get(-status, f"signal {-status}")
    how = f" by {name}" if status < 0 else f" with status {status}" if status else ""
    evidence = f"A rank died, and the run ended{how} before its tests were done."
    fix = "See any message above, and look for an out-of-memory kill or a hardware error (dmesg)."
    limits = (words for limit, words in _FATAL_LIMITS.items() if resource.getrlimit(limit)[0] >= 0)
    return Finding("rank-lost", "fail", subject, evidence, " ".join((fix, *limits)))


def progress_of(event: Event, options: RunOptions, hardware: str, findings: Sequence[Finding]) -> Progress:
    """Return an event of a run, and the findings that came with it, as `Progress`."""
    name = "HPL-MxP" if options.is_mixed else "Linpack"
    title = f"{name} on {hardware}" if hardware else name
    progress = Progress(title, type(event).__name__.lower(), findings=tuple(findings))
    match event:
        case Advanced(problem, stage, done, seconds):
            total = seconds / done if stage == "solving" and done else None
            return replace(progress, stage=stage, detail=problem.label, done=done, total_seconds=total)
        case Solved(result):
            return replace(progress, done=1.0, measurements=(measurement_of(result, hardware),))
    return progress
