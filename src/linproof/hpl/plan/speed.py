"""What a plan says about its GPUs' speed: where it was timed, and whether the other --math would be faster."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from linproof.core.finding import Finding
from linproof.core.units import format_rate
from linproof.hpl.plan.rates import Rates
from linproof.hpl.plan.record import Rank
from linproof.hpl.problem import Problem, SolverOptions

# Emulation gives up a result that is valid for the TOP500, so it is suggested only for a large gain.
_WORTHWHILE_GAIN = 3
# The modes are compared on a deep update, since the planner chooses one for an emulated run.
_DEPTH = 4096


def timed_gflops(ranks: Sequence[Rank]) -> float | None:
    """Return the timed dgemm rate of the slowest GPU, or None unless all were timed."""
    timed = [rank.gpu and rank.gpu.readings and rank.gpu.readings.gemm_rates for rank in ranks]
    return min(each.fp64_gflops for each in timed if each) if timed and all(timed) else None


def speed_findings(ranks: Sequence[Rank], rates: Rates | None, options: SolverOptions) -> Iterator[Finding]:
    if not (rates and (gpu := ranks[0].gpu)):
        return
    model = gpu.name or "the GPU"
    if options.is_mixed:
        if timed_gflops(ranks):
            evidence = "No data sheet is known for it, so the plan infers its FP16 rate from a short product in INT8."
            yield Finding("speed-timed", "info", model, evidence)
        return
    if gflops := timed_gflops(ranks):
        evidence = f"No data sheet is known for it, so the plan rests on a short dgemm: {format_rate(gflops)}."
        yield Finding("speed-timed", "info", model, evidence)

    emulating = Problem(_DEPTH, _DEPTH, options=replace(options, math="emulated"))
    gain = rates.update_flops(emulating) / rates.gemm_flops(_DEPTH)
    if options.is_emulated and gain < 1:
        evidence = f"Its emulated update is predicted to reach only {gain:.0%} of its rate in FP64."
        yield Finding("emulation-slower", "warn", model, evidence, "Use --math fp64.")
    elif not options.is_emulated and gain >= _WORTHWHILE_GAIN:
        evidence = f"Its FP64 is slow: an emulated update is predicted to be {gain:.0f} times as fast."
        fix = "Add --math emulated, unless the result must be valid for the TOP500."
        yield Finding("emulation-faster", "info", model, evidence, fix)
