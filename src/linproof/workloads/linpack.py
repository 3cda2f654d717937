"""Linpack as a load: ordinary ranks, whose events become work."""

from collections.abc import Callable

from msgspec.structs import replace

from linproof.burnin.records import Work
from linproof.cluster.messages import Task
from linproof.core.children import Child, Children
from linproof.core.finding import failures
from linproof.core.messages import rank_program
from linproof.hpl.events import Ended, Event, Order, Planned, Solved, Stopped
from linproof.hpl.request import Request
from linproof.hpl.result import Result
from linproof.launch.supervisor import LAST_RESORT_SECONDS
from linproof.launch.targets import Command

# As a limit it takes nothing away, and lets the run go on beside a process that has come to share its GPU.
_ALL_MEMORY = 1 << 60


def _of_result(blank: Work, result: Result) -> Work:
    return replace(
        blank,
        started=result.started,
        seconds=result.seconds,
        rate=result.gflops,
        residual=result.residual,
        digest=result.digest,
        numerics=result.numerics,
        wrong=None if result.passed else f"a scaled residual of {result.residual:.4g}",
        watts=result.energy_joules / result.seconds if result.energy_joules and blank.gpu else None,
    )


def start_linpack(
    children: Children,
    launch: Callable[[int, list[str]], Command],
    task: Task,
    hosts: tuple[str, ...],
    timeout: float,
    on_work: Callable[[Work], None],
) -> Child:
    """`launch` gives the command that starts so many ranks of a program."""
    assert task.size
    request = Request(
        n=task.size.n,
        nb=task.size.nb,
        device=task.device,
        gpu_memory=_ALL_MEMORY if task.device == "gpu" else None,
        timeout=timeout,
        least_runs=task.least_runs,
        least_seconds=task.seconds,
    )
    blank = Work(task.load, hosts, task.gpu, n=task.size.n, is_full_size=task.size.is_full, rerun=task.rerun)
    causes, ended = list[str](), False

    def on_event(event: Event) -> None:
        nonlocal blank, ended
        match event:
            case Planned(plan):
                blank = replace(blank, hardware=plan.hardware)
                causes.extend(map(str, failures(plan.findings)))
            case Solved(result):
                on_work(_of_result(blank, result))
            case Stopped(finding):
                causes.append(str(finding))
            case Ended():
                ended = True

    def on_end(trouble: str | None) -> None:
        if not ended:
            on_work(replace(blank, error=next(iter(causes), trouble or "It ended before its solves were done.")))

    command = launch(task.size.ranks, rank_program(Order(request)))
    return children.start(command, Child(Event, on_event, on_end, timeout + LAST_RESORT_SECONDS))
