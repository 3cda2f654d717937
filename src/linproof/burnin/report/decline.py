"""Boards that have become slower from one campaign to another."""

from collections.abc import Iterable, Iterator
from operator import attrgetter

from linproof.burnin.analysis.outliers import GAP
from linproof.burnin.analysis.peers import LEAST_RUNS
from linproof.burnin.report.history import Board
from linproof.cluster.records import AttributedFinding


def _decline_of(board: Board) -> Iterator[AttributedFinding]:
    """Compare a board's latest rate with its first on the same problem under the same power limit."""
    timed = [each for each in board if each.summary.runs >= LEAST_RUNS]
    if not timed:
        return
    now = timed[-1].summary
    problem = attrgetter("load", "n", "power_limit_watts")
    first = next(each for each in timed if problem(each.summary) == problem(now))
    if now.load and now.rate and (was := first.summary.rate) and now.rate < was * (1 - GAP):
        rate = now.load.format_rate(now.rate)
        evidence = f"It gives {rate}, {1 - now.rate / was:.1%} less than on {first.burn.began}."
        fix = "Compare the driver, the settings and its temperature in the two burns."
        yield timed[-1].burn.log.unit_finding(timed[-1].name, "board-declined", "warn", evidence, fix)


def with_declines(boards: Iterable[Board], findings: list[AttributedFinding]) -> list[AttributedFinding]:
    """Return a report's findings, and those about boards that have become slower."""
    return [*findings, *(each for board in boards for each in _decline_of(board))]
