"""Judging a result's rate against the site's limit, or else against a published figure."""

from linproof.core.finding import Finding
from linproof.core.units import format_rate
from linproof.hpl.plan.record import Plan
from linproof.hpl.result import Result
from linproof.policy.floors import Expectation, site_expectation, sourced_expectation
from linproof.policy.site import Policy

# The site's own floor is for a run of the default size, which takes at least this long on any GPU.
_FULL_SECONDS = 8
_FIX = "Look for a power cap, locked clocks, heat or another process: linproof check"


def _expectation(policy: Policy, plan: Plan, result: Result) -> Expectation | None:
    """Return the expected rate. There is none for a run that leaves ranks idle, shares GPUs, emulates or is hybrid."""
    ranks, names = result.p * result.q, [gpu.name for gpu in result.gpus]
    uses_all = ranks == len(plan.placements) and len(names) in (0, ranks)
    if not uses_all or result.math == "emulated" or result.host_columns:
        return None
    own = site_expectation(policy, plan.hardware, names, result.n, is_full_size=result.seconds >= _FULL_SECONDS)
    return own or sourced_expectation(names, result.n)


def judge_rate(policy: Policy, plan: Plan, result: Result) -> Finding:
    """Say whether the rate is good. This only warns: a slow run is still correct, and a script must go on."""
    subject = f"N = {result.n:,} on {plan.hardware}"
    if result.mixed_precision:
        evidence = "Not known: the floors are for FP64, and do not apply to HPL-MxP."
        return Finding("rate-unknown", "info", subject, evidence)
    if (expected := _expectation(policy, plan, result)) is None:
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
