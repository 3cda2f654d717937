"""The work of one rank. Every rank's listener gets the same plan, findings and results."""

import os
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import count, groupby
from typing import TYPE_CHECKING

from linproof.backends.backend import Backend, open_grid
from linproof.backends.comm.base import HostComm
from linproof.core.errors import LinproofError, bad_usage
from linproof.core.finding import Finding
from linproof.hpl import events
from linproof.hpl.events import ANNOUNCED_ORDER, Listener, Order, Stage
from linproof.hpl.loading import bind_and_load
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.planner import make_plan
from linproof.hpl.plan.record import Plan
from linproof.hpl.problem import Problem
from linproof.hpl.result import residual_failure
from linproof.launch.resources import RankResources, host_name, own_resources
from linproof.launch.watchdog import Watchdog, ending_job_on_failure
from linproof.launch.world import join_world

if TYPE_CHECKING:
    from linproof.hpl.runner import ProblemRunner
    from linproof.hpl.trace.collector import TraceCollector

_PROGRESS_SECONDS = 0.25


def join(options: RunOptions, listener: Listener) -> HostComm:
    nics, command = options.ucx_affinity or (), options.shell_command()
    return join_world(options.timeout, lambda finding: listener(events.Stopped(finding)), nics, command)


def serve(world: HostComm, order: Order, listener: Listener) -> None:
    """Run the order's plan, or the one that the ranks agree on. If a rank fails, the job ends inside this call."""
    options, began = order.options, time.monotonic()
    watchdog = Watchdog(world, host_name(os.environ), options.timeout, lambda cause: listener(events.Stopped(cause)))
    with ending_job_on_failure(watchdog, world):
        resources = own_resources(os.environ, world.node())
        agreed = order.plan or _agree_on_plan(world, options, resources, listener)
        if isinstance(agreed, Plan) and not agreed.refused:
            rank = _Rank(world, agreed, resources, watchdog, listener)
            rank.run_tests(order.least_runs, began + order.seconds, traces=options.trace is not None)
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


def _agree_on_plan(
    world: HostComm, options: RunOptions, resources: RankResources, listener: Listener
) -> Plan | LinproofError:
    """Make the plan on rank 0, and broadcast it. An error is broadcast too, so that all ranks exit together."""
    rank_resources = world.gather(resources)
    decision: Plan | LinproofError | None = None
    if world.rank == 0:
        try:
            if options.ranks not in (None, world.size):
                evidence = f"It asks for {options.ranks}, and the launcher has started {world.size}."
                raise bad_usage("--ranks", evidence, "Drop --ranks, or drop the launcher.")
            decision = make_plan(options.with_dat(), rank_resources)
            listener(events.Planned(decision))
        except LinproofError as error:
            decision = error
    shared: Plan | LinproofError = world.bcast(decision)
    if world.rank and isinstance(shared, Plan):
        listener(events.Planned(shared))
    return shared


class _Rank:
    def __init__(
        self, world: HostComm, plan: Plan, resources: RankResources, watchdog: Watchdog, listener: Listener
    ) -> None:
        self._world, self._plan, self._resources = world, plan, resources
        self._watchdog, self._listener = watchdog, listener
        self._reported: set[tuple[str, str]] = set()
        self._stage: Stage | None = None
        self._stage_began = self._last_reported = time.monotonic()
        self._backend: Backend | None = None
        self._runner: ProblemRunner | None = None

    def _share_findings(self, own: Finding | None) -> None:
        """Gather at most one finding from each rank, and report each kind once for each host."""
        for finding in self._world.allgather(own):
            if finding and (key := (finding.id, finding.subject)) not in self._reported:
                self._reported.add(key)
                self._listener(events.Noted(finding))

    def _bind_and_load(self) -> Finding | None:
        plan, resources = self._plan, self._resources
        if self._world.rank >= len(plan.placements):
            return None
        placement = plan.placements[self._world.rank]
        self._backend, refusal = bind_and_load(plan, self._world.rank, resources)
        self._watchdog.before_ending = self._backend.flush_log

        from linproof.hpl.runner import ProblemRunner

        gpu = next((gpu for gpu in resources.gpus if gpu.uuid == placement.gpu_uuid), None)
        self._runner = ProblemRunner(plan, self._backend, resources.host, gpu if plan.device == "gpu" else None)
        return refusal

    def run_tests(self, least_runs: int, end: float, *, traces: bool = False) -> None:
        world, plan, dat = self._world, self._plan, self._plan.dat
        assert dat
        self._share_findings(self._bind_and_load())
        self._listener(events.Started())
        too_large = {each.shape for each in plan.forecasts if each.fits is False}
        collector = self._start_tracing(dat.test_count) if traces else None

        for (p, q), tests in groupby(dat.tests(), lambda test: (test.p, test.q)):
            position = Problem(0, 1, p, q, column_major=dat.pmap == "column").position(world.rank)
            with open_grid(world, (p, q), position, self._backend, plan.routing) as grid:
                for test in _repeated(world, least_runs, end, tests):
                    if test.shape in too_large:
                        self._listener(events.Skipped(test))
                        continue
                    result = None
                    if grid and self._runner:
                        result = self._runner.run(test, grid, dat.threshold, partial(self._on_progress, test))
                    if p * q < world.size:
                        with self._watchdog.waiting():
                            world.idle_barrier()
                    result = world.bcast(result)
                    self._listener(events.Solved(result))
                    if failure := residual_failure(result, dat.threshold):
                        self._listener(events.Noted(failure))
                    if collector:
                        self._collect_trace(collector, test, result.seconds)
            if self._backend:
                self._backend.flush_log()
            # Ranks that share a GPU reach each other by sockets on purpose.
            routes = self._backend.routes() if self._backend and not plan.shares_gpus else ()
            self._share_findings(tcp_fallback(self._resources, routes))
            self._share_findings(grid.finding if grid else None)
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
            self._listener(events.Advanced(test, stage, done, now - self._stage_began))


def tcp_fallback(resources: RankResources, routes: Collection[str]) -> Finding | None:
    active = [nic.name for nic in resources.machine.nics if nic.active]
    if not active or "NET/Socket" not in routes:
        return None
    evidence = f"NCCL sends over TCP sockets, although this node has active RDMA ports ({', '.join(active)})."
    fix = (
        "Unset NCCL_IB_DISABLE and NCCL_NET, check NCCL_IB_HCA, and install rdma-core (libibverbs); "
        "a container needs /dev/infiniband. NCCL_DEBUG=INFO shows NCCL's reason."
    )
    return Finding("tcp-fallback", "warn", resources.host, evidence, fix)
