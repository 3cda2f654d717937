"""The lines of a run's summary that say where its time went, or how to find that out."""

from collections.abc import Sequence

from msgspec.structs import asdict

from linproof.core.text import count_of, name_hosts, printable
from linproof.core.units import format_seconds
from linproof.hpl.plan.record import Plan
from linproof.hpl.result import Result, shape
from linproof.hpl.trace.record import Breakdown, RankSummary, TraceSummary
from linproof.hpl.trace.sampling import MOST_SPANS

_MOST_TESTS = 4
# A grid is slow below this share of its forecast. The forecast of a shorter test means little.
_SLOW_SHARE, _SHORTEST_SECONDS = 0.8, 1.0
# Below these shares of the time, a wait or the panels are not worth naming as the limit.
_LONG_WAIT, _LONG_PANELS = 0.1, 0.25


def advice_to_trace(plan: Plan, results: Sequence[Result]) -> str:
    """Point to --trace if a grid ran clearly below its forecast."""
    forecasts = {each.shape: each.gflops for each in plan.forecasts}
    shares = [
        (each.gflops / forecast, shape(each))
        for each in results
        if each.p * each.q > 1 and each.seconds >= _SHORTEST_SECONDS
        if (forecast := forecasts.get((each.n, each.nb, each.p, each.q)))
    ]
    share, test = min(shares, default=(1.0, ""))
    if share >= _SLOW_SHARE:
        return ""
    return (
        f"  The test of {test} reached {share:.0%} of the model's rate. "
        "To see where the time goes and which rank holds up the others, add --trace trace.json\n"
    )


def summary(name: str, results: Sequence[Result], traces: Sequence[TraceSummary], *, is_written: bool) -> str:
    """Describe the traced tests. Among many, those with a slow rank are chosen first, and then the longest."""
    if not traces:
        return ""
    ranked = sorted(
        traces, key=lambda each: (not each.holdup.cause.startswith("slower"), -results[each.result].seconds)
    )
    lines: list[str] = []
    for trace in sorted(ranked[:_MOST_TESTS], key=lambda each: each.result):
        whose = f", as a mean over {len(trace.ranks):,} ranks" if trace.ranks[1:] else ""
        lines += f"Where the time went ({shape(results[trace.result])}){whose}:", f"  {_shares(trace.seconds)}"
        if trace.ranks[1:]:
            lines += (f"  {line}" for line in _holdup(trace))
        if is_written and trace.sample.stride != 1:
            lines.append(f"  The file holds {trace.sample.label}, to stay within {MOST_SPANS:,} spans.")
    if more := len(ranked[_MOST_TESTS:]):
        lines.append(f"--json has the same for {count_of(more, 'more test')}.")
    if is_written:
        lines.append(f"The trace is in {printable(name)}. Open it at https://ui.perfetto.dev")
    return "".join(f"{line}\n" for line in lines)


def _total(seconds: Breakdown) -> float:
    return sum(asdict(seconds).values()) or 1.0


def _shares(seconds: Breakdown) -> str:
    largest_first = sorted(asdict(seconds).items(), key=lambda each: -each[1])
    return ", ".join(f"{activity} {spent / _total(seconds):.1%}" for activity, spent in largest_first)


def _named(rank: RankSummary) -> str:
    return f"{rank.rank} on {printable(rank.host)}" + ("" if rank.gpu is None else f" (GPU {rank.gpu})")


def _holdup(trace: TraceSummary) -> list[str]:
    holdup = trace.holdup
    if holdup.cause == "not-shown":
        return ["The test is too short to compare the ranks. Use a larger N."]
    if holdup.cause == "none":
        return [
            f"No rank stands out: the slowest updates at {holdup.relative_rate:.0%} of the median rate.",
            *_limit(trace),
        ]
    first, *others = (trace.ranks[rank] for rank in holdup.ranks)
    opening, cost = f"Rank {_named(first)} held up the others:", format_seconds(holdup.lost_seconds or 0)
    if holdup.cause == "more-work":
        return [
            f"{opening} the block-cyclic layout gave it more work. "
            f"It had {holdup.relative_work:.0%} of the mean, which cost {cost}.",
            "That is no fault of its hardware. A larger N or a smaller NB evens out the work.",
        ]
    when = "throughout" if holdup.cause == "slower" else "at times"
    lines = [
        f"{opening} it was slower at the same work {when}. "
        f"It updated at {holdup.relative_rate:.0%} of the median rate, which cost {cost}."
    ]
    if others:
        lines.append(f"Also slow: rank {name_hosts([_named(rank) for rank in others], '; ')}.")
    suspects = "another process on its cores" if first.gpu is None else "a power cap, heat or another process"
    return [*lines, f"Look for {suspects}" + ("." if first.gpu is None else ": linproof check")]


def _limit(trace: TraceSummary) -> list[str]:
    seconds, total = trace.seconds, _total(trace.seconds)
    has_rows = any(rank.row for rank in trace.ranks)
    swap_limit = "a link within the process columns" if has_rows else "the speed of memory"
    wait, awaited, limit = max(
        (seconds.broadcast, "panels", "the panel's latency, or a link along the process rows"),
        (seconds.swap, "row exchanges", swap_limit),
        (seconds.idle, "their hosts", "the CPU time of a step, so look for ranks that share a core"),
    )
    if seconds.panel >= max(wait, _LONG_PANELS * total):
        exchange = ", which includes the exchange of pivots" if has_rows else ""
        return [f"Panels take {seconds.panel / total:.0%} of the time. The likely limit is their latency{exchange}."]
    if wait >= _LONG_WAIT * total:
        return [f"The ranks wait for {awaited} {wait / total:.0%} of the time. The likely limit is {limit}."]
    return []
