"""The work of one rank. Every rank's listener gets the same plan, findings and results."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import count, groupby
from typing import TYPE_CHECKING

from msgspec.structs import replace

from linproof.backends.comm.base import HostComm
from linproof.core.errors import LinproofError
from linproof.hardware.recorded import RecordedNode, read_recorded
from linproof.hpl import events
from linproof.hpl.events import ANNOUNCED_ORDER, Listener, Order, Stage
from linproof.hpl.member import Member
from linproof.hpl.notices import result_findings
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.planner import make_plan
from linproof.hpl.plan.record import Plan
from linproof.hpl.problem import Problem
from linproof.launch.resources import host_name, own_resources
from linproof.launch.watchdog import Watchdog, ending_job_on_failure
from linproof.launch.world import join_world

if TYPE_CHECKING:
    from linproof.hpl.runner import ProblemRunner
    from linproof.hpl.trace.collector import TraceCollector

_PROGRESS_SECONDS = 0.25


def join(options: RunOptions, listener: Callable[[events.Stopped], None]) -> HostComm:
    nics, command = options.ucx_affinity or (), options.shell_command()
    return join_world(options.timeout, lambda finding: listener(events.Stopped(finding)), nics, command)


def serve(world: HostComm, order: Order, listener: Listener) -> None:
    """Run the order's plan, or the one that the ranks agree on. If a rank fails, the job ends inside this call."""
    options, began = order.options, time.monotonic()
    watchdog = Watchdog(world, host_name(os.environ), options.timeout, lambda cause: listener(events.Stopped(cause)))
    with ending_job_on_failure(watchdog, world):
        member = Member(world, own_resources(os.environ, world.node()), watchdog, listener)
        agreed = order.plan or member.agree_on_plan(options, make_plan)
        if isinstance(agreed, Plan) and not agreed.refused:
            rank = _Rank(member, agreed, listener)
            runs = max(order.least_runs, options.test_loop)
            rank.run_tests(runs, began + order.seconds, traces=options.trace is not None)
    watchdog.close()
    if isinstance(agreed, LinproofError):
        raise agreed


def _repeated(world: HostComm, least_runs: int, end: float, tests: Iterable[Problem]) -> Iterator[Problem]:
    """Yield each test until it has run often and long enough. Rank 0 starts another run if half of it fits."""
    for test in tests:
        for runs in count(1):
            started = time.monotonic()
            yield test
            now = time.monotonic()
            if not world.bcast(runs < least_runs or now + (now - started) / 2 < end):
                break


class _Rank:
    def __init__(self, member: Member, plan: Plan, listener: Listener) -> None:
        self._member, self._world, self._watchdog = member, member.world, member.watchdog
        self._plan, self._listener = plan, listener
        self._stage: Stage | None = None
        self._stage_began = self._last_reported = time.monotonic()
        self._runner: ProblemRunner | None = None

    def _load(self) -> None:
        plan, resources = self._plan, self._member.resources
        self._member.load(plan)
        if backend := self._member.backend:
            from linproof.hpl.runner import ProblemRunner

            uuid = plan.placements[self._world.rank].gpu_uuid
            gpu = next((gpu for gpu in resources.gpus if gpu.uuid == uuid), None)
            self._runner = ProblemRunner(plan, backend, resources, gpu if plan.device == "gpu" else None)

    def _configuration(self) -> tuple[RecordedNode, ...]:
        """Return the settings of all nodes. The first rank of each reads them."""
        here = self._member.resources
        own = read_recorded(here.host, here.machine) if self._world.rank == here.node else None
        return tuple(filter(None, self._world.allgather(own)))

    def run_tests(self, least_runs: int, end: float, *, traces: bool = False) -> None:
        world, plan, dat = self._world, self._plan, self._plan.dat
        assert dat
        self._load()
        self._listener(events.Started(self._configuration()))
        too_large = {each.shape for each in plan.forecasts if each.fits is False}
        collector = self._start_tracing(dat.test_count * least_runs) if traces else None

        for (p, q), tests in groupby(dat.tests(), lambda test: (test.p, test.q)):
            shape = Problem(0, 1, p, q, column_major=dat.pmap == "column")
            with self._member.grid(plan, shape, plan.routing) as grid:
                for test in _repeated(world, least_runs, end, tests):
                    if test.shape in too_large:
                        self._listener(events.Skipped(test))
                        continue
                    result = None
                    if grid and self._runner:
                        result = self._runner.run(test, grid, dat.threshold, partial(self._on_progress, test))
                    self._member.wait_for_grid(shape)
                    result = world.bcast(result)
                    self._listener(events.Solved(result))
                    for finding in result_findings(result, dat.threshold):
                        self._listener(events.Noted(finding))
                    if collector:
                        self._collect_trace(collector, test, result.seconds)
        self._listener(events.Ended())

    def _start_tracing(self, tests: int) -> "TraceCollector":
        from linproof.hpl.trace.collector import TraceCollector

        if self._runner:
            self._runner.traces = True
        return TraceCollector(self._world, self._plan.placements, tests)

    def _collect_trace(self, collector: "TraceCollector", test: Problem, seconds: float) -> None:
        """Collect a test's trace. Its result has been reported, so a failure here cannot lose that."""
        # The other ranks wait while rank 0 passes on their spans. If it gets stuck, its own watchdog ends the job.
        with self._watchdog.waiting() if self._world.rank else nullcontext():
            for event in collector.collect(test, seconds, self._runner.timeline if self._runner else ()):
                self._listener(event)
                self._watchdog.progressed()

    def _on_progress(self, test: Problem, stage: Stage, done: float) -> None:
        self._watchdog.progressed()
        now, changed = time.monotonic(), stage != self._stage
        if changed:
            self._stage, self._stage_began = stage, now
            if stage == "solving":
                self._watchdog.all_ranks_loaded()
        overdue = now - self._last_reported > _PROGRESS_SECONDS
        if overdue or (changed and test.n >= ANNOUNCED_ORDER):
            self._last_reported = now
            problem = replace(test, options=self._plan.solver)
            self._listener(events.Advanced(problem, stage, done, now - self._stage_began))
