"""Reading one row of a table of nccl-tests, in the columns of any version, even if NCCL's messages split it."""

import math
import re
from typing import NamedTuple

from linproof.results.collectives import TYPE_BYTES, CollectiveRow, CollectiveTiming

GAP = r"[ \t|\ufffd]++"
_NUMBER = r"[0-9]{1,20}+(?:\.[0-9]{1,20}+)?+(?:[eE][+-][0-9]{2,3})?+"
FIGURE = rf"(?:{_NUMBER}|-?nan|inf)"
# A count of wrong values, as %g prints it, or an old version's error. rccl-tests marks a large error with a star.
_CHECK = r"(?:N/A|-?nan|inf|[0-9](?:\.[0-9]{1,5})?[eE][+-][0-9]{2,3}|[0-9]{1,20}+)\*?"
_TYPES = "|".join(sorted(TYPE_BYTES, key=len, reverse=True))
_REDOPS = "sum|prod|max|min|avg|mulsum|none"
# NCCL's message starts with the host's name, right after the last cell. That name may start with digits.
_MESSAGE = r"[\w.-]{1,200}:[0-9]+:[0-9]+ \["
# A time without decimals has five digits or more, so a shorter one is the root.
START = (
    rf"(?<![\w.])(?P<bytes>[0-9]{{1,20}}+){GAP}(?P<count>[0-9]{{1,20}}+){GAP}(?P<type>{_TYPES})"
    rf"(?:{GAP}(?P<redop>{_REDOPS}))?(?:{GAP}(?P<root>-1|0|[1-9][0-9]{{0,3}}))?(?:(?![\w.])|(?={_MESSAGE}))"
)
# The middle of a whole row. It starts with a fixed character, which makes the search many times faster.
_MIDDLE = re.compile(rf"\.[0-9]{{1,2}}+{GAP}{_CHECK}(?:{GAP}[0-9]++\.?[0-9]*+){{3}}{GAP}{_CHECK}(?![\w.])")
_CELLS = re.compile(rf"(?:{GAP}(?:{FIGURE}\*?|N/A)(?![^ \t|\ufffd])){{0,64}}")
_LAST_CELL = re.compile(rf"{GAP}(N/A|[0-9]e[+-][0-9]{{2}}|0|[0-9]{{1,6}}){_MESSAGE}")
# A half on a line of its own, after a message.
REST = re.compile(rf"(?<![^ \t:])(?={FIGURE}(?:{GAP}{FIGURE}){{2}}{GAP}(?:{FIGURE}|N/A))")
_SAMPLE = 1 << 16
_TIMES = ("time", "cputime")
_CHECKS = ("#wrong", "wrong", "error", "res")


class Columns(NamedTuple):
    """The layout of each half of a row. It starts with time, algbw and busbw."""

    halves: int = 2
    width: int = 4
    check_at: int = 3
    check_name: str | None = None


# `-I` adds four statistics of the iterations to each half.
_PER_ITERATION = Columns(width=8)


def may_hold_rows(text: str) -> bool:
    """Return quickly whether a long text seems to hold a whole row."""
    # The pattern stops at every dot, so in a log full of numbers it is faster to look for the types first.
    if text.count(".", 0, _SAMPLE) > _SAMPLE // 32 and not any(name in text for name in TYPE_BYTES if name != "int"):
        return False
    return bool(_MIDDLE.search(text))


def columns_of(heading: str) -> Columns | None:
    """Return the layout that a heading names, from its first time on, or None if it is not one of nccl-tests."""
    names = re.split(GAP, heading.strip())
    starts = [at for at, name in enumerate(names) if name in _TIMES][:2]
    check_at = next((at for at, name in enumerate(names) if name in _CHECKS), None)
    if check_at is None:
        return None
    return Columns(len(starts), starts[1] if starts[1:] else check_at + 1, check_at, names[check_at])


class ReadRow(NamedTuple):
    row: CollectiveRow | None
    is_whole: bool
    is_wrong: bool


def _outcome(cell: str, column: str | None) -> tuple[int | None, float | None]:
    """Return a check's count of wrong values and its error, of which at most one is given."""
    if cell == "N/A":
        return None, None
    value = float(cell)
    # A count has an exponent only from a million on.
    is_error = column in ("error", "res") or not math.isfinite(value) or (not cell.isdigit() and value < 1e6)
    return (None, value) if is_error else (int(value), None)


class RowText:
    """The cells of a row. nccl-tests prints its start and each half separately, so messages can come between them."""

    def __init__(self, start: re.Match[str], columns: Columns | None) -> None:
        self._start = start.groupdict()
        self._cells: list[str] = []
        self._take(start.string, start.end())
        self._columns = columns or (_PER_ITERATION if len(self._cells) >= 16 else Columns())

    @property
    def lacks_cells(self) -> bool:
        return len(self._cells) <= (self._columns.halves - 1) * self._columns.width + self._columns.check_at

    def go_on(self, rest: re.Match[str]) -> None:
        """Add the cells of a later line, from a match of REST."""
        self._take(" " + rest.string[rest.start() :], 0)

    def _take(self, line: str, at: int) -> None:
        cells = _CELLS.match(line, at)
        assert cells
        last = _LAST_CELL.match(line, cells.end())
        self._cells += re.split(GAP, cells[0])[1:] + ([last[1]] if last else [])

    def read(self, only_in_place: bool) -> ReadRow:
        timings, start = self._timings(), self._start
        is_wrong = any(each.wrong or not math.isfinite(each.error or 0) for each in timings)
        is_wrong = is_wrong or any(cell.endswith("*") for cell in self._cells)
        if not timings:
            return ReadRow(None, False, is_wrong)
        halves = [None, *timings] if only_in_place and self._columns.halves == 1 else [*timings, None]
        redop = None if start["redop"] == "none" else start["redop"]
        root = None if start["root"] in (None, "-1") else int(start["root"])
        row = CollectiveRow(int(start["bytes"]), int(start["count"]), start["type"], redop, root, halves[0], halves[1])
        return ReadRow(row, len(timings) == self._columns.halves, is_wrong)

    def _timings(self) -> list[CollectiveTiming]:
        """Return the halves up to the first that is cut short or garbled."""
        halves, width, check_at, name = self._columns
        found = []
        for cells in (self._cells[half * width :][:width] for half in range(halves)):
            if not (len(cells) > check_at and re.fullmatch(_CHECK, cells[check_at])):
                break
            if not all(re.fullmatch(FIGURE, each) for each in cells[:3]):
                break
            time, algbw, busbw = map(float, cells[:3])
            # Until 2019 the time was in milliseconds, and only then did it have three decimals.
            if name == "res" or (name is None and re.search(r"\.[0-9]{3}$", cells[0])):
                time = round(time * 1000, 3)
            found.append(CollectiveTiming(time, algbw, busbw, *_outcome(cells[check_at].rstrip("*"), name)))
        return found
