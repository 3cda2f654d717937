"""Following each board through all campaigns, in whichever node it was."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from linproof.burnin.analysis.outliers import GAP
from linproof.burnin.analysis.peers import LEAST_RUNS
from linproof.burnin.records import UnitName
from linproof.burnin.report.summaries import CampaignReport, UnitSummary
from linproof.cluster.records import AttributedFinding


class Appearance(NamedTuple):
    """A board in one campaign."""

    burn: CampaignReport
    name: UnitName

    @property
    def summary(self) -> UnitSummary:
        return self.burn.units[self.name]


Board: TypeAlias = list[Appearance]


def follow_boards(burns: Sequence[CampaignReport]) -> list[Board]:
    """Match boards by UUID, or else by a serial that no other GPU has. The GPUs of one card share a serial."""
    boards: list[Board] = []
    known: dict[str | None, Board] = {}
    for burn in burns:
        serials = Counter(summary.serial for summary in burn.units.values())
        for name, summary in burn.units.items():
            serial = summary.serial if serials[summary.serial] == 1 and (summary.serial or "").strip("0") else None
            if marks := [mark for mark in (summary.uuid, serial) if mark]:
                board = next((known[mark] for mark in marks if mark in known), [])
                boards += [] if board else [board]
                board.append(Appearance(burn, name))
                known |= dict.fromkeys(marks, board)
    return boards


def moves_of(board: Board) -> Iterator[AttributedFinding]:
    for before, now in pairwise(board):
        if (before.name[0], before.summary.pci_address) != (now.name[0], now.summary.pci_address):
            evidence = f"On {before.burn.began} it was GPU {before.summary.gpu} of {before.name[0]}."
            if before.summary.state == now.summary.state == "failed":
                evidence += " It failed in both places, which points to the board."
            yield now.burn.log.unit_finding(now.name, "board-moved", "info", evidence)


def decline_of(board: Board) -> Iterator[AttributedFinding]:
    """Compare a board's latest rate with its first on the same problem under the same power limit."""
    timed = [appearance for appearance in board if appearance.summary.runs >= LEAST_RUNS]
    if not timed:
        return
    now = timed[-1].summary
    problem = now.n, now.power_limit_watts
    first = next(each for each in timed if (each.summary.n, each.summary.power_limit_watts) == problem)
    if now.load and now.rate and (was := first.summary.rate) and now.rate < was * (1 - GAP):
        evidence = (
            f"It gives {now.load.format_rate(now.rate)}, {1 - now.rate / was:.1%} less than on {first.burn.began}."
        )
        fix = "Compare the driver, the settings and its temperature in the two burns."
        yield timed[-1].burn.log.unit_finding(timed[-1].name, "board-declined", "warn", evidence, fix)
