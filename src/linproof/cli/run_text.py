"""Plans and results as text, for `run` and `plan`."""

from collections.abc import Sequence

from linproof.cli.text import table
from linproof.core.finding import Finding
from linproof.core.text import count_of, printable
from linproof.core.units import format_bytes, format_rate, format_seconds
from linproof.hpl.notices import emulation_notices, mixed_notice, steps_of_refinement
from linproof.hpl.plan.record import Forecast, Plan
from linproof.hpl.result import Result, best_result, shape

_TRANSPORTS = {"peer": "peer access", "nccl": "NCCL", "mpi": "MPI"}
_PIVOTS = {"peer": "peer access", "host": "the hosts' relay", "gathered": "a panel gathered on one rank"}


def forecast_table(forecasts: Sequence[Forecast]) -> str:
    rows = [
        (
            each.n,
            each.nb,
            f"{each.p}x{each.q}",
            format_bytes(each.rank_bytes)
            + (f" + {format_bytes(each.host_bytes)} on the host" if each.host_bytes else ""),
            {True: "yes", False: "no", None: "not known"}[each.fits],
            each.seconds and format_seconds(each.seconds),
            each.gflops and format_rate(each.gflops),
            each.efficiency and f"{each.efficiency:.0%}",
        )
        for each in forecasts
    ]
    return table(("N", "NB", "grid", "memory per rank", "fits", "time (model)", "rate (model)", "efficiency"), rows)


def headline(plan: Plan) -> str:
    assert plan.dat
    over = f", over {_TRANSPORTS[plan.transport]}" if plan.transport else ""
    tests, ranks = count_of(plan.dat.test_count, "test"), count_of(len(plan.placements), "rank")
    tests += " of HPL-MxP" if plan.solver.is_mixed else ""
    return f"{tests} on {printable(plan.hardware)}: {ranks} on {count_of(plan.nodes, 'node')}{over}.\n"


def summary(plan: Plan, results: Sequence[Result], skipped: int, rate_verdict: Finding | None = None) -> str:
    """Summarize a run. It avoids PASSED and FAILED in capitals, since scripts count those in HPL's report."""
    failed = sum(result.passed is False for result in results)
    best = best_result(results)
    tests = count_of(len(results), "test") + (" of HPL-MxP" if plan.solver.is_mixed else "")
    if failed:
        verdict = f"Failed: {failed:,} of {tests} did not pass the residual check."
    elif best and best.passed is None:
        verdict = f"Not checked: {tests} ran with the residual check off."
    else:
        verdict = f"Passed: {tests}, on {printable(plan.hardware)}."
    lines = [verdict]
    if skipped:
        lines = [f"Incomplete: {count_of(skipped, 'test')} did not fit in memory.", verdict]
    if best:
        label = "Rate" if len(results) == 1 else "Best rate"
        lines.append(f"  {label}: {format_rate(best.gflops)} in {format_seconds(best.seconds)} ({shape(best)})")
        lines += (f"  {line}" for line in (*_modes(best), *_details(best)))
    if rate_verdict:
        lines.append(f"  Is it good? {printable(rate_verdict.evidence)} {rate_verdict.fix}".rstrip())
    return "".join(f"{line}\n" for line in lines)


def _modes(result: Result) -> list[str]:
    lines = emulation_notices(result)
    if result.mixed_precision:
        steps, lu_rate = steps_of_refinement(result.iterations or 0), format_rate(result.lu_gflops or 0)
        lines += f"That is the whole solve, with {steps}. The LU alone: {lu_rate}", mixed_notice(result.matrix)
    if result.host_columns is not None:
        helped = f"took {result.cpu_share:.0%} of the update there" if result.cpu_share else "took no share"
        lines.append(f"Hybrid: {result.host_columns:,} columns began in host memory, and the CPUs {helped}.")
    return lines


def _settings(result: Result) -> list[str]:
    def span(name: str, words: str) -> str:
        values = [value for gpu in result.gpus if (value := getattr(gpu, name))]
        ends = (f"{end(values):,.0f}" for end in (min, max))
        return words.format(" to ".join(dict.fromkeys(ends))) if values else ""

    drivers = " and ".join(sorted({gpu.driver_version for gpu in result.gpus if gpu.driver_version}))
    parts = [drivers and f"driver {printable(drivers)}", span("power_limit_watts", "power limit {} W")]
    parts += span("clock_mhz", "mean clock {} MHz"), span("memory_clock_mhz", "memory clock {} MHz")
    return [f"GPUs: {', '.join(filter(None, parts))}"] if any(parts) else []


def _share_of_peak(result: Result) -> str:
    if peak := result.peak_gflops:
        return f"Share of peak: {result.gflops / peak:.1%} of the data sheet's {format_rate(peak)} in FP64"
    if timed := result.timed_gflops:
        return f"Share of a timed dgemm's {format_rate(timed)}: {result.gflops / timed:.1%}. No data sheet is known."
    return "Share of peak: no data sheet is known for this GPU."


def _details(result: Result) -> list[str]:
    if not result.gpus and result.mixed_precision:
        return ["Device: CPU, with the LU in FP32. Energy is given for GPUs only."]
    if not result.gpus:
        return ["Device: CPU. Share of peak and energy are given for GPUs only."]
    # The peak is that of FP64.
    lines = [] if result.mixed_precision else [_share_of_peak(result)]
    if joules := result.energy_joules:
        lines.append(
            f"Energy: {joules / 1000:,.1f} kJ on the GPU boards, {joules / result.seconds:,.0f} W on average, "
            f"{result.gflops_per_watt:.1f} GFLOP/s per watt"
        )
    else:
        lines.append("Energy: not measured. It takes a solve of a second or more, and a GPU with a counter.")
    lines += _settings(result)
    used = ("rows", result.row_routes, _TRANSPORTS), ("columns", result.column_routes, _TRANSPORTS)
    routes = [
        f"{what} by {' and '.join(names[route] for route in dict.fromkeys(taken))}"
        for what, taken, names in (*used, ("pivots", result.pivot_routes, _PIVOTS))
        if taken
    ]
    if routes:
        lines.append(f"Routes: {', '.join(routes)}")
    if result.nccl_routes:
        lines.append(f"NCCL used: {', '.join(result.nccl_routes)}")
    return lines
