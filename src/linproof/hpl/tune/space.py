"""The settings that may be tried, and the planner's view of each. It is a pure function of the options and ranks."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from linproof.backends.comm.base import Routing, TransportChoice
from linproof.core.errors import bad_usage
from linproof.core.finding import Finding, failures
from linproof.hpl.options import RankOrder, RunOptions, grid_text
from linproof.hpl.plan.grids import grids_for
from linproof.hpl.plan.planner import make_plan
from linproof.hpl.plan.record import Forecast, Plan
from linproof.hpl.plan.routes import routing_for
from linproof.hpl.plan.sizing import FEWEST_MIXED_BLOCKS
from linproof.hpl.problem import Problem
from linproof.hpl.tune.record import Setting
from linproof.launch.resources import RankResources

# The block sizes that are tried, as multiples of the planner's, and their range on each device.
_NB_FACTORS = (1 / 4, 1 / 2, 3 / 4, 1, 3 / 2, 2, 4)
_NB_RANGES = {"cpu": range(32, 1025), "gpu": range(256, 8193)}
# The table of candidates says these better.
_SHOWN_BY_CANDIDATE = ("gpu-out-of-memory", "host-out-of-memory")
_MEASURED_INSTEAD = ("nb-costly", "low-predicted-efficiency")


class Planning(NamedTuple):
    """What the planner makes of one setting."""

    problem: Problem
    forecast: Forecast
    routing: Routing
    # Why a run with it would be refused, although it fits in memory.
    refusals: tuple[Finding, ...] = ()


def for_tuning(plan: Plan) -> Plan:
    """Return a run's plan without the findings that tuning replaces. Raise UsageError if it cannot be tuned."""
    if plan.refused or plan.dat is None:
        return plan
    if len({p * q for p, q in plan.dat.grids}) > 1:
        # A smaller grid would be bound differently in a run of its own.
        evidence = f"{', '.join(map(grid_text, plan.dat.grids))} do not have the same number of ranks."
        raise bad_usage("the grids", evidence, "List grids of one size with --grid, and tune each size separately.")
    if not any(each.n and each.fits is not False for each in plan.forecasts):
        raise bad_usage("N = 0", "There is nothing to time.", "Give a larger --size.")

    def is_kept(finding: Finding) -> bool:
        is_too_large = finding.severity == "fail" and finding.id in _SHOWN_BY_CANDIDATE
        return not is_too_large and finding.id not in _MEASURED_INSTEAD

    return replace(plan, findings=tuple(filter(is_kept, plan.findings)))


class Space:
    """The values of each axis. An option that the user gave fixes its axis, or lists its values."""

    def __init__(self, options: RunOptions, resources: Sequence[RankResources], plan: Plan) -> None:
        """`plan` is that of a run with these options, on these `resources`."""
        assert plan.dat
        dat, fitting = plan.dat, [each for each in plan.forecasts if each.fits is not False]
        # Without lists there is one forecast, which is the planner's choice.
        first = max(fitting, key=lambda each: (each.n, each.gflops or 0))
        self.default = Setting(first.nb, first.p, first.q, dat.pmap, options.transport)
        self._options = replace(options, size=first.n) if options.parsed_dat and options.size is None else options
        self._resources, self._plan, self._look_ahead = resources, plan, max(dat.depths) > 0
        self.planning = cache(self._planning)

        scaled = (int(first.nb * factor) for factor in _NB_FACTORS)
        largest = max(first.n // FEWEST_MIXED_BLOCKS, first.nb) if options.is_mixed else first.n
        usual = [nb for nb in scaled if nb in _NB_RANGES[plan.device] and nb <= min(largest, first.n)]
        self._nbs = dat.nbs if options.nbs or options.parsed_dat else usual
        self._grids = options.grids or grids_for(first.p * first.q)
        self._pmaps: tuple[RankOrder, ...] = (options.pmap,) if options.pmap else ("row", "column")
        self._transports: tuple[TransportChoice, ...] = (options.transport,)
        if options.transport == "auto" and plan.device == "gpu" and first.p * first.q > 1:
            self._transports += plan.routing.routes[1:]

    def neighbours(self, centre: Setting) -> list[Setting]:
        """Return the settings that differ from this one on a single axis."""
        varied = [
            *(replace(centre, nb=nb) for nb in self._nbs),
            *(replace(centre, p=p, q=q) for p, q in self._grids),
            *(replace(centre, pmap=pmap) for pmap in self._pmaps),
            *(replace(centre, transport=transport) for transport in self._transports),
        ]
        distinct = (each if each.has_rank_order else replace(each, pmap=self.default.pmap) for each in varied)
        return [each for each in dict.fromkeys(distinct) if each != centre]

    def _planning(self, setting: Setting) -> Planning:
        options = replace(self._options, nb=setting.nb, grid=(setting.p, setting.q), pmap=setting.pmap)
        routing = self._plan.routing
        if setting.transport != options.transport:
            # The ranks keep the memory that all routes need, so another transport cannot have a larger N here.
            n = self.planning(replace(setting, transport=options.transport)).problem.n
            options = replace(options, size=n, transport=setting.transport)
            routing = routing_for(self._plan, setting.transport)
        plan = make_plan(options, self._resources)
        [forecast] = plan.forecasts
        problem = Problem(*forecast.shape, look_ahead=self._look_ahead, column_major=setting.pmap == "column")
        return Planning(problem, forecast, routing, () if forecast.fits is False else tuple(failures(plan.findings)))
