"""Is this number good? Against the site's limit, or else a figure with a source."""

from linproof.core.finding import Finding
from linproof.core.units import format_rate
from linproof.hpl.plan.record import Plan
from linproof.hpl.result import Result
from linproof.policy.floors import Expectation, site_expectation, sourced_expectation
from linproof.policy.site import Policy

# The policy's own floor is for a run of the default size, which takes at least this long on any GPU.
_FULL_SECONDS = 8
_FIX = "Look for a power cap, locked clocks, heat or another process: linproof check"


def expectation_for(site: Policy, plan: Plan, result: Result) -> Expectation | None:
    """Nothing is expected of a run that leaves ranks idle, shares GPUs, emulates or uses the host."""
    ranks, names = result.p * result.q, [gpu.name for gpu in result.gpus]
    if (
        ranks != len(plan.placements)
        or len(names) not in (0, ranks)
        or result.math == "emulated"
        or result.host_columns
    ):
        return None
    own = site_expectation(site, plan.hardware, names, result.n, is_full_size=result.seconds >= _FULL_SECONDS)
    return own or sourced_expectation(names, result.n)


def judge_rate(site: Policy, plan: Plan, result: Result) -> Finding:
    """It warns at most: a slow run is still a right one, and a script that times xhpl must go on."""
    subject, expected = f"N = {result.n:,} on {plan.hardware}", expectation_for(site, plan, result)
    if expected is None:
        evidence = "Not known: there is no learned limit or sourced figure for such a run, at this size."
        return Finding("rate-unknown", "info", subject, evidence)
    floor, typical = max(expected.floor.warn or 0, expected.floor.fail or 0), expected.typical_gflops
    share = f"{result.gflops / typical:.0%} of the usual {format_rate(typical)}, and " if typical else ""
    against = f"the floor of {format_rate(floor)}, from {expected.source}."
    if result.gflops >= floor:
        return Finding("rate-good", "info", subject, f"Yes: it is {share}above {against}")
    costly = (each for each in plan.findings if (each.id, each.subject) == ("nb-costly", f"NB = {result.nb}"))
    fix = next((f"Its NB is costly. {each.fix}" for each in costly), _FIX)
    return Finding("rate-low", "warn", subject, f"No: it is {share}below {against}", fix)
