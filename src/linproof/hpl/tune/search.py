"""Choosing the next trial, and the best setting, from the trials so far. It reads no clock and runs nothing."""

import math
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from linproof.core.finding import Finding
from linproof.core.text import count_of
from linproof.hpl.tune import windows
from linproof.hpl.tune.record import Candidate, Setting, Standings
from linproof.hpl.tune.space import Space

# Work is started only if this multiple of its expected time is left.
SAFETY_FACTOR = 1.25
# A trial should take about this share of the budget, if its windows can be that short.
_TRIAL_SHARE = 1 / 20
# This many leaders within this fraction of the fastest are timed again, and so is the default.
_LEADERS, _CLOSE = 3, 0.1
# They get this many trials before unpromising settings get one, and this many in the end.
_FIRST_TRIALS, _MOST_TRIALS = 3, 5
# A setting with less than this fraction of the best one's modelled rate waits until the leaders are timed again.
_PROMISING = 0.7
# The least noise between two whole solves, and where windows are compared. The last is assumed until it is measured.
_NOISE_OF_WHOLE, _NOISE_OF_WINDOWS, _UNKNOWN_NOISE = 0.01, 0.03, 0.05
_TOO_NOISY = 0.1


class Allowance(NamedTuple):
    """How long a trial should take."""

    seconds: float
    # The length of the windows, or 0 for a whole solve, as in this setting's first trial. None in that trial.
    steps: int | None


class Timing(NamedTuple):
    """What a trial gave."""

    # The estimate for a whole solve, and `steps` as in `Allowance`. Both are None if the time ran out.
    seconds: float | None
    steps: int | None
    # The time that was spent in steps of the solve.
    solving_seconds: float
    # If the time ran out: what the next part would have taken.
    needed_seconds: float = 0.0


class Search:
    """Varies one axis at a time from the best setting so far, which is at first the planner's."""

    def __init__(self, space: Space, budget: float) -> None:
        self._space, self._budget = space, budget
        self._candidates: dict[Setting, Candidate] = {}
        # For each setting that was started: the length of its windows, and the time that another trial would take.
        self._steps: dict[Setting, int | None] = {}
        self._costs: dict[Setting, float] = {}
        self._abandoned: set[Setting] = set()
        # The longest time that a trial has taken to connect, allocate, warm up and generate.
        self._overhead = 0.0
        self._add(space.default)

    def _add(self, setting: Setting) -> None:
        if setting not in self._candidates:
            problem, forecast, _, refusals = self._space.planning(setting)
            candidate = Candidate(setting, problem.n, "refused" if refusals else "not-tried", forecast.gflops)
            self._candidates[setting] = (
                replace(candidate, status="does-not-fit") if forecast.fits is False else candidate
            )

    def _timed(self) -> list[Candidate]:
        timed = (each for each in self._candidates.values() if each.status == "timed")
        return sorted(timed, key=lambda each: -_rate(each))

    def _untried(self) -> list[Candidate]:
        untried = (each for each in self._candidates.values() if each.status == "not-tried")
        return sorted(untried, key=lambda each: -(each.model_gflops or 0))

    def _noise(self, *compared: Candidate) -> float:
        """Return the difference between these candidates that may be chance. One trial borrows the others' spread."""
        spreads = [each.spread for each in self._timed() if each.spread is not None]
        usual = median(spreads) if spreads else _UNKNOWN_NOISE
        least = _NOISE_OF_WHOLE if all(each.method == "whole" for each in compared) else _NOISE_OF_WINDOWS
        return max(least, *(usual if each.spread is None else each.spread for each in compared))

    def _best(self) -> Candidate:
        default = self._candidates[self._space.default]
        fastest = next(iter(self._timed()), default)
        return fastest if _rate(fastest) > _rate(default) * (1 + self._noise(fastest, default)) else default

    def _in_order(self) -> Iterator[Candidate]:
        """Yield what is worth a trial, the most useful first."""
        best, timed = self._best(), self._timed()
        if not timed:
            yield best
            return
        near = self._space.neighbours(best.setting)
        untried = [each for each in self._untried() if each.setting in near]
        yield from (each for each in untried if (each.model_gflops or 0) >= _PROMISING * (best.model_gflops or 0))
        # They are chosen by their fastest trials, so that one disturbed trial does not rule a leader out.
        ahead = sorted(timed, key=lambda each: -_highest_rate(each))[:_LEADERS]
        leaders = [each for each in ahead if _highest_rate(each) >= (1 - _CLOSE) * _rate(timed[0])]
        contenders = dict.fromkeys((self._candidates[self._space.default], *leaders))
        again = sorted(contenders if len(contenders) > 1 else (), key=lambda each: len(each.estimated_seconds))
        yield from (each for each in again if len(each.estimated_seconds) < _FIRST_TRIALS)
        yield from untried
        # These were neighbours of an earlier leader.
        yield from self._untried()
        yield from (each for each in again if len(each.estimated_seconds) < _MOST_TRIALS)

    def _cost(self, setting: Setting) -> float:
        """Return the expected time of a trial. The model is scaled by what the default's trial has shown."""
        if setting in self._costs:
            return self._costs[setting]
        problem, forecast, *_ = self._space.planning(setting)
        default, whole = self._candidates[self._space.default], forecast.seconds or 0.0
        if default.estimated_gflops:
            slowdown = default.model_gflops / forecast.gflops if default.model_gflops and forecast.gflops else 1.0
            whole = slowdown * problem.flops / default.estimated_gflops / 1e9
        return self._overhead + whole * windows.least_share(problem)

    def next_trial(self, seconds_left: float) -> tuple[Setting, Allowance] | None:
        """Return the most useful trial that fits in the time, or None if the search is over."""
        for candidate in self._in_order():
            setting = candidate.setting
            if setting not in self._abandoned and SAFETY_FACTOR * self._cost(setting) < seconds_left:
                seconds = min(_TRIAL_SHARE * self._budget, seconds_left / 2)
                return setting, Allowance(seconds, self._steps.get(setting))
        return None

    def record(self, setting: Setting, timing: Timing, wall_seconds: float) -> None:
        self._costs[setting] = wall_seconds + timing.needed_seconds
        self._overhead = max(self._overhead, wall_seconds - timing.solving_seconds)
        if timing.seconds is None:
            self._abandoned.add(setting)
            return
        self._steps[setting] = timing.steps
        times = (*self._candidates[setting].estimated_seconds, timing.seconds)
        self._candidates[setting] = replace(
            self._candidates[setting],
            status="timed",
            method="windows" if timing.steps else "whole",
            estimated_seconds=times,
            estimated_gflops=self._space.planning(setting).problem.flops / median(times) / 1e9,
        )
        for neighbour in self._space.neighbours(self._best().setting):
            self._add(neighbour)

    def standings(self) -> Standings:
        timed, default = self._timed(), self._candidates[self._space.default]
        impossible = (each for each in self._candidates.values() if each.status in ("does-not-fit", "refused"))
        candidates = *timed, *self._untried(), *impossible
        noise = self._noise(next(each for each in timed if each != default), default) if timed[1:] else None
        return Standings(candidates, default, self._best() if timed else None, noise)

    def findings(self, seconds_left: float) -> Iterator[Finding]:
        """Say what was not tried and why, and whether the trials were too uneven to compare."""
        if (noise := self.standings().noise or 0) > _TOO_NOISY:
            evidence = f"Trials of one setting differ by {noise:.0%}, which hides any smaller gain."
            fix = "Tune while nothing else runs on these nodes, or give a larger --size."
            yield Finding("trials-noisy", "warn", "the tuning", evidence, fix)
        for setting in self._candidates:
            for refusal in self._space.planning(setting).refusals[:1]:
                evidence = f"A run with it would be refused. {refusal.subject}: {refusal.evidence}"
                yield Finding("candidate-refused", "info", setting.label, evidence, refusal.fix)
        untried = [each.setting for each in self._untried()]
        more = f"{max(math.ceil(SAFETY_FACTOR * sum(map(self._cost, untried)) - seconds_left), 1):,} s"
        if not self._timed():
            evidence = "It is too short to start the ranks and finish even one trial, so nothing was compared."
            fix = f"Add at least {more} for one trial, and allow for about 20. Or give a smaller --size."
            yield Finding("budget-too-small", "fail", "--budget", evidence, fix)
        elif untried:
            evidence = f"It left no time for {count_of(len(untried), 'candidate')}, which may be faster."
            fix = f"Add at least {more}, or give a smaller --size."
            yield Finding("budget-spent", "warn", "--budget", evidence, fix)


def _rate(candidate: Candidate) -> float:
    return candidate.estimated_gflops or 0.0


def _highest_rate(candidate: Candidate) -> float:
    return _rate(candidate) * median(candidate.estimated_seconds) / min(candidate.estimated_seconds)
