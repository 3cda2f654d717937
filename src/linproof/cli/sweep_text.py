"""A collective's sweep in the layout of nccl-tests, so that the parsers of its output apply."""

from statistics import fmean

from linproof.backends.comm.collective import SweepRank, Timing
from linproof.core.text import printable
from linproof.core.version import __version__
from linproof.workloads.measurement import Measurement

_PROGRAMS = {"all-to-all": "alltoall"}
_WIDTHS = (12, 12, 8, 6, 6, *(7, 6, 6, 6) * 2)
_NAMES = ("size", "count", "type", "redop", "root", *("time", "algbw", "busbw", "#wrong") * 2)
_UNITS = ("(B)", "(elements)", "", "", "", *("(us)", "(GB/s)", "(GB/s)", "") * 2)


def _line(cells: tuple[object, ...]) -> str:
    return "  ".join(f"{cell:>{width}}" for cell, width in zip(cells, _WIDTHS, strict=True)).rstrip()


def _cells(timing: Timing) -> tuple[object, ...]:
    microseconds = 1e6 * timing.seconds
    decimals = 2 if microseconds < 1e4 else 1 if microseconds < 1e5 else 0
    rates = (f"{rate:.2f}" for rate in (timing.algorithm_bandwidth, timing.bus_bandwidth))
    return f"{microseconds:.{decimals}f}", *rates, "N/A" if timing.wrong is None else timing.wrong


def _rank_line(number: int, rank: SweepRank) -> str:
    place = f"device {rank.gpu or 0:2} [{(rank.pci_address or 'cpu').removesuffix('.0')}]"
    return printable(f"#  Rank {number:2} Group  0 Pid {rank.pid:6} on {rank.host:>10} {place} {rank.device}")


def sweep_text(made: Measurement) -> str:
    """Return the table of a collective. That of one that has failed on the way has no footer."""
    sweep = made.sweep
    assert sweep
    program = _PROGRAMS.get(made.test, made.test.replace("-", "_")) + "_perf"
    reduction = "sum" if "reduce" in made.test else "none"
    lines = [
        f"# Collective test starting: {program}",
        f"# linproof {__version__}, {sweep.library}, route: {', '.join(sweep.routes) or 'unknown'}",
        "# Using devices",
        *(_rank_line(*each) for each in enumerate(sweep.ranks)),
        "#",
        f"#{'out-of-place':>74}{'in-place':>31}",
        *(f"#{_line(cells)[1:]}" for cells in (_NAMES, _UNITS)),
    ]
    for row in sweep.rows:
        timings = *_cells(row.out_of_place), *_cells(row.in_place)
        lines.append(_line((row.bytes, row.count, "float", reduction, -1, *timings)))
    if not made.error:
        wrong = sum(row.wrong for row in sweep.rows)
        mean = fmean(each.bus_bandwidth for row in sweep.rows for each in (row.out_of_place, row.in_place))
        lines.append(f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}")
        lines += (f"# Avg bus bandwidth    : {mean:g}", "#", f"# Collective test concluded: {program}")
    return "".join(f"{line}\n" for line in lines)
