"""One attempt at a burn: a health check, rounds of load, reruns of the suspects, and a second health check."""

import contextlib
import math
import time

from msgspec.structs import replace

from linproof.burnin.analysis.judge import ending_of, loads_left, suspects_of
from linproof.burnin.analysis.peers import LEAST_RUNS
from linproof.burnin.loads import Load
from linproof.burnin.phases import Phases
from linproof.burnin.progress import BurnProgress
from linproof.burnin.recorder import Recorder
from linproof.burnin.records import Ending
from linproof.burnin.store import Attempt
from linproof.burnin.turn import Turn
from linproof.cluster.coordinator import AgentPool
from linproof.cluster.messages import AgentConfig
from linproof.core.errors import Interrupted, LinproofError
from linproof.launch.slurm import slurm_seconds_left, slurm_step_limit
from linproof.launch.targets import Place
from linproof.workloads.measurement import OnProgress

_LEAST_ROUNDS, _LONGEST_ROUND_SECONDS = 3, 1200
# Two new pairings are needed to find the faulty node of a suspect pair.
_PASSES_OVER_SUSPECTS = 2
# A tenth of the job's time, within these bounds, is kept for halting the loads and checking health.
_MARGIN_SECONDS = (15, 180)
# The share of Slurm's limit on steps that a burn may use. Beyond the limit every pair would fail.
_SHARE_OF_STEPS = 0.95


class _AtLimit(Exception):
    """A limit of the job is near. The exception's text names it."""


class Burn:
    def __init__(
        self, attempt: Attempt, nodes: Place, command: tuple[str, ...], timeout: float, progress: OnProgress
    ) -> None:
        """`command` is the site's command, with its credentials."""
        campaign = attempt.log.campaign
        config = AgentConfig(campaign.policy, campaign.device, timeout, campaign.seconds_per_point, campaign.id)
        config = replace(config, measured_later=campaign.tests)
        self._log, self._recorder, self._duration = attempt.log, Recorder(attempt), campaign.duration
        self._pool = AgentPool(nodes, config, self._recorder.on_message, self._tick)
        self._phases = Phases(self._pool, self._recorder, command)
        self._progress = BurnProgress(campaign, progress)
        self._round_seconds = min(campaign.duration / _LEAST_ROUNDS, _LONGEST_ROUND_SECONDS)
        self._stage, self._is_loading = "Checking health", False
        self._deadline = self._most_steps = math.inf
        if (left := slurm_seconds_left(nodes.environment)) is not None:
            self._deadline = time.monotonic() + left - min(max(left / 10, _MARGIN_SECONDS[0]), _MARGIN_SECONDS[1])
        if nodes.target.slurm_nodes and (limit := slurm_step_limit()):
            # One wave of pairs takes fewer steps than there are nodes.
            self._most_steps = _SHARE_OF_STEPS * limit - len(nodes.hosts)

    def _tick(self) -> None:
        self._progress.update(self._stage, self._recorder.spent, len(self._pool.alive()), *self._recorder.tick())
        if self._is_loading and time.monotonic() > self._deadline:
            raise _AtLimit("the job's time limit")
        if self._is_loading and self._pool.children.started > self._most_steps:
            raise _AtLimit("Slurm's limit on the steps of one job (MaxStepCount)")

    def run(self, stagger: float) -> None:
        with self._pool as pool:
            try:
                pool.start_agents()
                pool.inspect()
                cut_by = self._load(stagger)
                self._stage = "Checking health again"
                pool.halt()
                pool.inspect()
                self._recorder.record_trace()
                pool.report_lost_nodes()
                self._recorder.store()
                self._tick()
                self._recorder.record(ending_of(self._log, cut_by))
            except BaseException as error:
                # The loads stop cleanly. Without an ending, a later restart of a node would count as a crash.
                self._is_loading, is_signal = False, isinstance(error, Interrupted | KeyboardInterrupt)
                with contextlib.suppress(LinproofError):
                    self._recorder.record(Ending("a signal" if is_signal else "an error", silent=pool.silent_hosts()))
                    # The error may have come from the progress callback, which is then not called again.
                    (self._tick if is_signal else self._recorder.store)()
                raise
            self._tick()

    def _run_phase(self, load: Load, turn: Turn, stage: str = "") -> None:
        self._stage = stage or load.on_node(self._log.gpus).label
        self._phases.run(load, turn)
        self._recorder.store()
        self._tick()

    def _load(self, stagger: float) -> str | None:
        """Run all the loads. Return the limit that stopped them early, if one did."""
        log = self._log
        # A node or GPU that has joined late must get the whole duration too.
        had = log.seconds_under_load()
        least = min((had[unit] for unit in log.attempts[-1].units()), default=0) if log.attempts else 0
        self._duration += max(self._recorder.spent - least, 0)
        loads_done = {kind.load for kind in log.runs.kinds} - loads_left(log) if log.runs else set()
        self._is_loading = True
        self._recorder.run_clock(True)
        try:
            self._rounds(stagger, loads_done)
            self._top_up()
            self._retry_suspects()
        except _AtLimit as limit:
            return str(limit)
        finally:
            self._is_loading = False
            self._recorder.run_clock(False)
        return None

    def _shares(self) -> dict[Load, float]:
        """Return the seconds that each load has in one round."""
        if self._log.campaign.command:
            return {Load.COMMAND: self._duration} if self._phases.can_run(Load.COMMAND) else {}
        weights = {load: load.weight for load in Load if load.weight and self._phases.can_run(load)}
        return {phase: self._round_seconds * weight / sum(weights.values()) for phase, weight in weights.items()}

    def _rounds(self, stagger: float, had: set[Load]) -> None:
        """Run rounds until the time is up. Every load that the campaign has not `had` runs at least once."""
        # A resume continues the count, so that it does not begin with the same pairs.
        number = int(self._recorder.spent / self._round_seconds)
        while shares := self._shares():
            for phase, seconds in shares.items():
                left = self._duration - self._recorder.spent
                if left > 0 or phase not in had:
                    self._run_phase(phase, Turn(min(seconds, left) if phase in had else seconds, number, stagger))
                    had.add(phase)
                    stagger = 0
            number += 1
            if self._recorder.spent >= self._duration:
                return

    def _top_up(self) -> None:
        """Give each unit enough runs to be judged, however short the duration is."""
        # On CPUs, the short runs of the other loads could not be judged in any case.
        for phase in (Load.GPU, Load.GPU_MIXED, Load.GEMM, Load.GPU_MEMORY)[: None if self._log.gpus else 2]:
            fewest = self._phases.fewest_runs(phase) if self._phases.can_run(phase) else None
            if fewest is not None and fewest < LEAST_RUNS:
                self._run_phase(phase, Turn(0, least_runs=LEAST_RUNS - fewest))

    def _retry_suspects(self) -> None:
        for _ in range(_PASSES_OVER_SUSPECTS):
            suspects, shares = suspects_of(self._log), self._shares()
            for phase, seconds in shares.items():
                loads = {host: phase.on_node(each.gpus) for host, each in self._pool.members.items()}
                if hosts := {host for load, host in suspects if loads.get(host) == load}:
                    self._run_phase(phase, Turn(seconds, suspects=hosts), "Trying suspects again")
