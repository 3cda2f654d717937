"""Each board through all campaigns, wherever it sat."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from linproof.burnin.analysis.outliers import GAP
from linproof.burnin.analysis.peers import LEAST_RUNS
from linproof.burnin.records import UnitName
from linproof.burnin.report.chapter import CampaignReport
from linproof.burnin.report.tallies import UnitTally
from linproof.cluster.records import AttributedFinding
from linproof.core.units import format_rate


class Stay(NamedTuple):
    """A board in one campaign."""

    chapter: CampaignReport
    name: UnitName

    @property
    def tally(self) -> UnitTally:
        return self.chapter.units[self.name]


Board: TypeAlias = list[Stay]


def follow_boards(chapters: Sequence[CampaignReport]) -> list[Board]:
    """By UUID, or else by a serial that no other GPU has: those of one card share theirs."""
    boards: list[Board] = []
    known: dict[str | None, Board] = {}
    for chapter in chapters:
        serials = Counter(tally.serial for tally in chapter.units.values())
        for name, tally in chapter.units.items():
            serial = tally.serial if serials[tally.serial] == 1 and (tally.serial or "").strip("0") else None
            if marks := [mark for mark in (tally.uuid, serial) if mark]:
                board = next((known[mark] for mark in marks if mark in known), [])
                boards += [] if board else [board]
                board.append(Stay(chapter, name))
                known |= dict.fromkeys(marks, board)
    return boards


def _moves(board: Board) -> Iterator[AttributedFinding]:
    for before, now in pairwise(board):
        if (before.name[0], before.tally.pci_address) != (now.name[0], now.tally.pci_address):
            evidence = f"On {before.chapter.began} it was GPU {before.tally.gpu} of {before.name[0]}."
            if before.tally.state == now.tally.state == "failed":
                evidence += " It failed in both places, which points to the board."
            yield now.chapter.log.blame(now.name, "board-moved", "info", evidence)


def _decline(board: Board) -> Iterator[AttributedFinding]:
    """Against the first time that it ran the same problem under the same power limit."""
    timed = [stay for stay in board if stay.tally.runs >= LEAST_RUNS]
    if not timed:
        return
    now = timed[-1].tally
    first = next(
        each for each in timed if (each.tally.n, each.tally.power_limit_watts) == (now.n, now.power_limit_watts)
    )
    if now.rate and (was := first.tally.rate) and now.rate < was * (1 - GAP):
        evidence = f"It gives {format_rate(now.rate)}, {1 - now.rate / was:.1%} less than on {first.chapter.began}."
        fix = "Compare the driver, the settings and its temperature in the two burns."
        yield timed[-1].chapter.log.blame(timed[-1].name, "board-declined", "warn", evidence, fix)


def changes_of(board: Board) -> Iterator[AttributedFinding]:
    yield from _moves(board)
    yield from _decline(board)
