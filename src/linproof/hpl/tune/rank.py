"""The tuning of one rank. Rank 0 decides each trial, and every rank's listener gets the same standings."""

import os
import time
from typing import NamedTuple

from msgspec.structs import replace

from linproof.backends.backend import Backend, open_grid
from linproof.backends.comm.base import Grid, HostComm
from linproof.core.errors import LinproofError, bad_usage
from linproof.core.finding import Finding
from linproof.hpl.events import Noted, Planned, Stopped
from linproof.hpl.loading import bind_and_load
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.planner import make_plan
from linproof.hpl.plan.record import Plan
from linproof.hpl.rank import tcp_fallback
from linproof.hpl.tune.record import Setting, Trying, TuneListener
from linproof.hpl.tune.search import Allowance, Search, Timing
from linproof.hpl.tune.space import Planning, Space, for_tuning
from linproof.launch.resources import RankResources, host_name, own_resources
from linproof.launch.watchdog import Watchdog, ending_job_on_failure

_PROGRESS_SECONDS = 0.5


class _Turn(NamedTuple):
    setting: Setting
    planning: Planning
    allowance: Allowance


def serve(world: HostComm, options: RunOptions, deadline: float, listener: TuneListener) -> None:
    """Tune until rank 0's `deadline`, a monotonic time. If a rank fails, the job ends inside this call."""
    watchdog = Watchdog(world, host_name(os.environ), options.timeout, lambda cause: listener(Stopped(cause)))
    with ending_job_on_failure(watchdog, world):
        resources = own_resources(os.environ, world.node())
        rank = _Rank(world, resources, deadline, watchdog, listener)
        agreed = rank.agree_on_plan(options)
        if isinstance(agreed, Plan) and not agreed.refused:
            rank.tune(agreed)
    watchdog.close()
    if isinstance(agreed, LinproofError):
        raise agreed


class _Rank:
    def __init__(
        self, world: HostComm, resources: RankResources, deadline: float, watchdog: Watchdog, listener: TuneListener
    ) -> None:
        self._world, self._resources, self._deadline = world, resources, deadline
        self._watchdog, self._listener = watchdog, listener
        # Only rank 0 has it.
        self._space: Space | None = None
        self._backend: Backend | None = None
        self._reported: set[Finding] = set()
        self._trying: Trying | None = None
        self._last_reported = 0.0

    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def agree_on_plan(self, options: RunOptions) -> Plan | LinproofError:
        """Make the plan on rank 0, and broadcast it. An error is broadcast too, so that all ranks exit together."""
        world = self._world
        everyone = world.gather(self._resources)
        decision: Plan | LinproofError | None = None
        if world.rank == 0:
            try:
                if options.ranks not in (None, world.size):
                    evidence = f"It asks for {options.ranks}, and the launcher has started {world.size}."
                    raise bad_usage("--ranks", evidence, "Drop --ranks, or drop the launcher.")
                options = options.with_dat()
                decision = for_tuning(make_plan(options, everyone))
                self._space = None if decision.refused else Space(options, everyone, decision)
                self._listener(Planned(decision))
            except LinproofError as error:
                decision = error
        shared: Plan | LinproofError = world.bcast(decision)
        if world.rank and isinstance(shared, Plan):
            self._listener(Planned(shared))
        return shared

    def _share_findings(self, own: Finding | None) -> None:
        for finding in self._world.allgather(own):
            if finding and finding not in self._reported:
                self._reported.add(finding)
                self._listener(Noted(finding))

    def tune(self, plan: Plan) -> None:
        world, space, refusal = self._world, self._space, None
        if world.rank < len(plan.placements):
            self._backend, refusal = bind_and_load(plan, world.rank, self._resources)
            self._watchdog.before_ending = self._backend.flush_log
        self._share_findings(refusal)
        search = Search(space, self._seconds_left()) if space else None

        while True:
            chosen = search.next_trial(self._seconds_left()) if search else None
            turn = _Turn(chosen[0], space.planning(chosen[0]), chosen[1]) if chosen and space else None
            standings, turn = world.bcast((search.standings(), turn) if search else None)
            if turn is None:
                break
            self._listener(standings)
            started = time.monotonic()
            timing = self._try(plan, turn)
            if search and timing:
                search.record(turn.setting, timing, time.monotonic() - started)

        for finding in world.bcast(list(search.findings(self._seconds_left())) if search else None):
            self._listener(Noted(finding))
        self._listener(replace(standings, is_final=True))

    def _try(self, plan: Plan, turn: _Turn) -> Timing | None:
        """Run a trial on a grid of its own. A spare rank only waits."""
        world, backend, problem = self._world, self._backend, turn.planning.problem
        self._trying, self._last_reported = Trying(turn.setting, self._trying.trial + 1 if self._trying else 1), 0.0
        self._on_step()
        position = problem.position(world.rank)
        with open_grid(world, (problem.p, problem.q), position, backend, turn.planning.routing) as grid:
            timing = self._time(plan, turn, grid, backend) if grid and backend else None
            if problem.ranks < world.size:
                with self._watchdog.waiting():
                    world.idle_barrier()
        if backend:
            backend.flush_log()
        # Ranks that share a GPU reach each other by sockets on purpose.
        routes = backend.routes() if backend and not plan.shares_gpus else ()
        self._share_findings(tcp_fallback(self._resources, routes))
        self._share_findings(grid.finding if grid else None)
        return timing

    def _time(self, plan: Plan, turn: _Turn, grid: Grid, backend: Backend) -> Timing:
        """Allocate the system and time it. It is freed on return, before the next one is allocated."""
        from linproof.hpl.runner import ProblemRunner
        from linproof.hpl.solver.linpack import warm_up
        from linproof.hpl.tune.trial import Trial

        own_plan = replace(plan, forecasts=(turn.planning.forecast,), routing=turn.planning.routing)
        system = ProblemRunner(own_plan, backend, self._resources.host, None).system_for(turn.planning.problem, grid)
        if backend.needs_warm_up:
            warm_up(system, self._on_step)
        grid.comm.barrier()
        self._watchdog.all_ranks_loaded()
        return Trial(system, self._seconds_left, self._on_step).run(turn.allowance)

    def _on_step(self) -> None:
        self._watchdog.progressed()
        if self._trying and (now := time.monotonic()) - self._last_reported > _PROGRESS_SECONDS:
            self._last_reported = now
            self._listener(self._trying)
