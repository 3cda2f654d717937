"""Running Linpack: as a rank of a launcher's world, or by starting ranks."""

import os
import resource
import signal

from msgspec.structs import replace

from linproof.core.errors import LinproofError, bad_usage
from linproof.core.finding import Finding, failures
from linproof.core.messages import rank_program, receive
from linproof.core.stderr_capture import capture_text
from linproof.doctor.explaining import explaining_failure
from linproof.hardware.machine import Machine
from linproof.hardware.saved import load_machine
from linproof.hpl.events import Event, Listener, Order, Outcome, Planned, Stopped
from linproof.hpl.options import make_request, with_dat
from linproof.hpl.plan.planner import plan_for_nodes
from linproof.hpl.plan.record import Plan
from linproof.hpl.rank import serve
from linproof.hpl.request import DEFAULT_TIMEOUT_SECONDS, Request
from linproof.hpl.result import Result
from linproof.launch.launchers import world_to_join
from linproof.launch.resources import RankResources, copies_of, own_resources, saved_resources
from linproof.launch.supervisor import supervise
from linproof.launch.targets import LaunchTarget, find_target, start_command, target_finding, uneven_grant
from linproof.launch.world import join_world

# What a rank dies of with no word that says so. No limit is -1.
_FATAL_LIMITS = {
    resource.RLIMIT_FSIZE: "`ulimit -f` is set, and MPI's shared memory counts as files: lift it.",
    resource.RLIMIT_AS: "`ulimit -v` is set, and BLAS, MPI and CUDA reserve more than they use: lift it.",
}


def run(
    dat: str | os.PathLike[str] | None = None,
    *,
    size: int | str | None = None,
    nb: int | None = None,
    grid: str | tuple[int, int] | None = None,
    ranks: int | None = None,
    device: str = "auto",
    math: str = "fp64",
    moduli: int | None = None,
    hybrid: bool = False,
    gpu_memory: int | str | None = None,
    ranks_per_gpu: int = 1,
    transport: str | None = None,
    hostfile: str | os.PathLike[str] | None = None,
    here: bool = False,
    timeout: float | str = DEFAULT_TIMEOUT_SECONDS,
) -> list[Result]:
    """Run Linpack as `linproof run` does with the options of the same names, but print no report.

    A test that fails its residual check is returned, with `passed` False. Raises UsageError for a bad
    argument or file, and LinproofError if a test could not run; its `results` are those that did.
    """
    request, outcome = make_request(**locals()), Outcome()
    execute(request, outcome)
    if not outcome.complete:
        error = LinproofError(*failures(outcome.findings))
        error.results = outcome.results
        raise error
    return outcome.results


def execute(request: Request, listener: Listener) -> None:
    """Whatever happens once there is a plan, a refusal included, goes to the listener."""
    with explaining_failure(listener) as explaining:
        if world_to_join(os.environ) is None:
            _start_ranks(with_dat(request), explaining)
        elif request.hostfile:
            fix = "Give the hosts to the launcher."
            raise bad_usage("--hostfile", "A launcher has started the ranks already.", fix)
        else:
            serve(join_world(request, explaining), request, None, explaining)


def _start_ranks(request: Request, listener: Listener) -> None:
    site = find_target(request, os.environ)
    caution = target_finding(request, os.environ) if site.is_here else uneven_grant(site)
    if caution and caution.severity == "fail":
        listener(Planned(Plan("cpu", "", (caution,))))
        return
    plan = plan_for_nodes(request, survey(site, request))
    if caution:
        plan = replace(plan, findings=(*plan.findings, caution))
    if plan.refused:
        listener(Planned(plan))
    elif site.is_here:
        listener(Planned(plan))
        # A command line has no room for thousands, and the ranks need only these.
        unusual = tuple(each for each in plan.forecasts if each.fits is False or each.host_blocks)
        _supervise_ranks(site, plan, Order(request, replace(plan, findings=(), forecasts=unusual)), listener)
    else:
        # The scheduler decides which rank lands where, so the ranks plan again from where they are.
        _supervise_ranks(site, plan, Order(replace(request, ranks=None)), listener)


def _supervise_ranks(site: LaunchTarget, plan: Plan, order: Order, listener: Listener) -> None:
    heard = Outcome()

    def on_line(line: str) -> None:
        event: Event | None = receive(line, Event)
        if isinstance(event, Planned):
            # Only the survey has seen the nodes and GPUs that no rank was started for.
            unseen = tuple(finding for finding in plan.findings if finding.id in ("uneven-nodes", "nodes-idle"))
            event = Planned(replace(event.plan, findings=event.plan.findings + unseen))
        if event is None:
            capture_text(line)
        else:
            heard(event)
            listener(event)

    # A step on some of the job's nodes cannot have all of the job's GPUs.
    gpus_per_node = plan.gpus_per_node if plan.nodes < site.nodes else 0
    command = start_command(site, len(plan.placements), plan.nodes, rank_program(order), os.environ, gpus_per_node)
    status = supervise(command, on_line, order.request.timeout)
    if not (heard.ended or heard.stopped or (heard.plan and heard.plan.refused)):
        subject = plan.placements[0].host if site.is_here else "the job"
        # gforker's status is 0 where a rank was killed.
        ending = f" by {signal.Signals(-status).name}" if status < 0 else f" with status {status}" if status else ""
        evidence = f"A rank died, and the run ended{ending} before its tests were done."
        fix = "See any message above, and look for an out-of-memory kill or a hardware error (dmesg)."
        limited = (words for limit, words in _FATAL_LIMITS.items() if resource.getrlimit(limit)[0] >= 0)
        fix = " ".join((fix, *limited))
        listener(Stopped(Finding("rank-lost", "fail", subject, evidence, fix)))


def survey(site: LaunchTarget, request: Request) -> list[RankResources]:
    """What each node of the site offers."""
    if site.is_here:
        return [own_resources(os.environ)]
    messages: list[RankResources | Stopped | None] = []
    program = rank_program(Order(request, survey=True))
    command = start_command(site, site.nodes, site.nodes, program, os.environ)
    status = supervise(command, lambda line: messages.append(receive(line, RankResources | Stopped)), request.timeout)
    all_resources = [replace(message, launcher=None) for message in messages if isinstance(message, RankResources)]
    if len(all_resources) == site.nodes:
        return all_resources
    evidence = (
        f"linproof did not start on all of them: {os.path.basename(command.arguments[0])} ended with status {status}."
    )
    fix = f"See the launcher's message above. Each node must have {program[0]} and this folder"
    fix += ", and take ssh with no password." if site.hosts else "."
    causes = [message.finding for message in messages if isinstance(message, Stopped)]
    raise LinproofError(*causes, Finding("remote-launch-failed", "fail", "the job's nodes", evidence, fix))


def plan(request: Request, machine_path: str | None, nodes: int | None) -> tuple[Plan, Machine]:
    """`nodes` copies of one machine, or else the nodes that a run from here would use."""
    if machine_path is None and nodes is None:
        all_resources = survey(find_target(request, os.environ), request)
    else:
        resources = own_resources(os.environ) if machine_path is None else saved_resources(load_machine(machine_path))
        all_resources = copies_of(resources, nodes or 1)
    return plan_for_nodes(request, all_resources), all_resources[0].machine
