"""A sitting from start to end: health, rounds of load, the suspects again, and health once more."""

import contextlib
import math
import resource
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from linproof.burnin.analysis.judge import ending_of, loads_left, suspects_of
from linproof.burnin.analysis.peers import LEAST_RUNS
from linproof.burnin.phases import Phases, Turn
from linproof.burnin.records import LOAD_TITLES, Ending, Entry, Load
from linproof.burnin.store import Attempt
from linproof.cluster.coordinator import AgentPool
from linproof.cluster.messages import AgentConfig
from linproof.cluster.nodes import Nodes
from linproof.core.errors import Interrupted, LinproofError
from linproof.launch.slurm import slurm_seconds_left, slurm_step_limit

# In their order, with their weights in a round.
_PHASES: dict[Load, float] = {"gpu": 10, "node": 3, "cpu": 1.2, "memory": 1, "pair": 3, "all": 2}
_LEAST_ROUNDS, _LONGEST_ROUND_SECONDS = 3, 1200
# A suspect pair takes two new pairings.
_PASSES_OVER_SUSPECTS = 2
# Left before the job's time limit, to halt the loads and check health: a tenth of the time, within these bounds.
_MARGIN_SECONDS = (15, 180)
# The rest are left for what the job ran before.
_OF_STEP_LIMIT = 0.95


class Standing(NamedTuple):
    """For a display."""

    stage: str
    spent: float
    nodes_alive: int


class _AtLimit(Exception):
    """Its text names the limit."""


def _deadline(nodes: Nodes) -> float:
    if (left := slurm_seconds_left(nodes.environment)) is None:
        return math.inf
    return time.monotonic() + left - min(max(left / 10, _MARGIN_SECONDS[0]), _MARGIN_SECONDS[1])


def _most_steps(nodes: Nodes) -> float:
    """Past Slurm's limit every pair would fail. One wave of them takes fewer steps than there are nodes."""
    limit = slurm_step_limit() if nodes.site.slurm_nodes else None
    return _OF_STEP_LIMIT * limit - len(nodes.hosts) if limit else math.inf


class Burn:
    def __init__(
        self,
        attempt: Attempt,
        nodes: Nodes,
        command: tuple[str, ...],
        timeout: float,
        listener: Callable[[Standing, Sequence[Entry]], None],
    ) -> None:
        """`command` is the site's, with its credentials."""
        campaign = attempt.log.campaign
        config = AgentConfig("", campaign.policy, campaign.device, timeout, campaign.seconds_a_point, campaign.id)
        self._attempt, self._listener, self._duration = attempt, listener, campaign.duration
        self._pool = AgentPool(nodes, config, attempt, self._tick)
        self._phases = Phases(self._pool, attempt, command)
        self._round_seconds = min(campaign.duration / _LEAST_ROUNDS, _LONGEST_ROUND_SECONDS)
        self._stage, self._is_loading = "Checking health", False
        self._deadline, self._most_steps = _deadline(nodes), _most_steps(nodes)

    def _tick(self, entries: Sequence[Entry]) -> None:
        pool = self._pool
        self._listener(Standing(self._stage, pool.spent, sum(each.is_alive for each in pool.members.values())), entries)
        if self._is_loading and time.monotonic() > self._deadline:
            raise _AtLimit("the job's time limit")
        if self._is_loading and pool.children.started > self._most_steps:
            raise _AtLimit("Slurm's limit on the steps of one job (MaxStepCount)")

    def run(self, stagger: float) -> None:
        pool, (files, most) = self._pool, resource.getrlimit(resource.RLIMIT_NOFILE)
        # Three pipes for each agent, and two for each pair. No more, since srun hands the limit to its tasks.
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(files + 4 * len(pool.members), most), most))
        try:
            pool.start_agents()
            pool.examine()
            cut_by = self._load(stagger)
            self._stage = "Checking health again"
            pool.halt()
            pool.examine()
            pool.settle()
            pool.record(ending_of(self._attempt.log, cut_by))
            pool.flush()
        except Interrupted:
            self._is_loading = False
            with contextlib.suppress(LinproofError):
                pool.record(Ending("a signal", silent=pool.silent_hosts()))
                pool.flush()
            raise
        finally:
            pool.dismiss()

    def _load(self, stagger: float) -> str | None:
        """What cut it short, if anything did."""
        log = self._attempt.log
        # A node or GPU that has joined late is owed the whole duration too.
        had = log.seconds_under_load()
        least = min((had[unit] for unit in log.attempts[-1].units()), default=0) if log.attempts else 0
        self._duration += max(self._pool.spent - least, 0)
        loads_done = {work.load for work in log.works} - loads_left(log) if log.works else set()
        self._is_loading = True
        self._pool.run_clock(True)
        try:
            self._rounds(stagger, loads_done)
            self._top_up()
            self._retry_suspects()
        except _AtLimit as limit:
            return str(limit)
        finally:
            self._is_loading = False
            self._pool.run_clock(False)
        return None

    def _shares(self) -> dict[Load, float]:
        """Seconds of one round."""
        if self._attempt.log.campaign.command:
            return {"command": self._duration} if self._phases.has_work("command") else {}
        weights = {phase: weight for phase, weight in _PHASES.items() if self._phases.has_work(phase)}
        return {phase: self._round_seconds * weight / sum(weights.values()) for phase, weight in weights.items()}

    def _rounds(self, stagger: float, had: set[Load]) -> None:
        """Every load that the campaign has not `had` gets at least one turn, however short the duration."""
        # So that a later sitting does not begin with the same pairs.
        number = int(self._pool.spent / self._round_seconds)
        while shares := self._shares():
            for phase, seconds in shares.items():
                left = self._duration - self._pool.spent
                if left > 0 or phase not in had:
                    self._stage = self._title(phase)
                    self._phases.run(phase, Turn(min(seconds, left) if phase in had else seconds, number, stagger))
                    had.add(phase)
                    stagger = 0
            number += 1
            if self._pool.spent >= self._duration:
                return

    def _top_up(self) -> None:
        """However short the duration, each unit gets enough runs to be judged by."""
        fewest = None if self._attempt.log.campaign.command else self._phases.fewest_runs()
        if fewest is not None and fewest < LEAST_RUNS:
            self._stage = self._title("gpu")
            self._phases.run("gpu", Turn(0, least_runs=LEAST_RUNS - fewest))

    def _title(self, phase: Load) -> str:
        return LOAD_TITLES["cpu" if phase == "gpu" and not self._attempt.log.gpus else phase]

    def _retry_suspects(self) -> None:
        for _ in range(_PASSES_OVER_SUSPECTS):
            suspects, shares = suspects_of(self._attempt.log), self._shares()
            for phase, seconds in shares.items():
                # A node without GPUs has its CPUs loaded in the GPUs' phase.
                loads = {
                    host: "cpu" if phase == "gpu" and not each.gpus else phase
                    for host, each in self._pool.members.items()
                }
                if hosts := {host for load, host in suspects if loads.get(host) == load}:
                    self._stage = "Trying suspects again"
                    self._phases.run(phase, Turn(seconds, suspects=hosts))
