"""The tuning of one rank. Rank 0 decides each trial, and every rank's listener gets the same standings."""

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from linproof.backends.backend import Backend
from linproof.backends.comm.base import Grid, HostComm
from linproof.core.errors import LinproofError
from linproof.hpl.events import Noted, Stopped
from linproof.hpl.member import Member
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.planner import make_plan
from linproof.hpl.plan.record import Plan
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
        member = Member(world, own_resources(os.environ, world.node()), watchdog, listener)
        rank = _Rank(member, deadline, listener)
        agreed = member.agree_on_plan(options, rank.make_plan)
        if isinstance(agreed, Plan) and not agreed.refused:
            rank.tune(agreed)
    watchdog.close()
    if isinstance(agreed, LinproofError):
        raise agreed


class _Rank:
    def __init__(self, member: Member, deadline: float, listener: TuneListener) -> None:
        self._member, self._watchdog, self._deadline, self._listener = member, member.watchdog, deadline, listener
        # Only rank 0 has it.
        self._space: Space | None = None
        self._trying: Trying | None = None
        self._last_reported = 0.0

    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def make_plan(self, options: RunOptions, everyone: Sequence[RankResources]) -> Plan:
        plan = for_tuning(make_plan(options, everyone))
        self._space = None if plan.refused else Space(options, everyone, plan)
        return plan

    def tune(self, plan: Plan) -> None:
        world, space = self._member.world, self._space
        self._member.load(plan)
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
        backend, problem = self._member.backend, turn.planning.problem
        self._trying, self._last_reported = Trying(turn.setting, self._trying.trial + 1 if self._trying else 1), 0.0
        self._on_step()
        with self._member.grid(plan, problem, turn.planning.routing) as grid:
            timing = self._time(plan, turn, grid, backend) if grid and backend else None
            self._member.wait_for_grid(problem)
        return timing

    def _time(self, plan: Plan, turn: _Turn, grid: Grid, backend: Backend) -> Timing:
        """Allocate the system and time it. It is freed on return, before the next one is allocated."""
        from linproof.hpl.runner import ProblemRunner
        from linproof.hpl.solver.linpack import warm_up
        from linproof.hpl.tune.trial import Trial

        own_plan = replace(plan, forecasts=(turn.planning.forecast,), routing=turn.planning.routing)
        system = ProblemRunner(own_plan, backend, self._member.resources, None).system_for(turn.planning.problem, grid)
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
