"""Finding the runs of nccl-tests in a log, even with prefixes on their lines or other text between them."""

import re
from enum import IntEnum, auto

from linproof.core.errors import bad_usage
from linproof.core.logs import Block, rank_tag
from linproof.results.collectives import (
    CollectiveRow,
    CollectiveRun,
    CollectiveVerdict,
    collective_of_program,
    deduced_collective,
    fits_ranks,
    largest_row,
)
from linproof.results.nccl_rows import FIGURE, GAP, REST, START, Columns, RowText, columns_of, may_hold_rows

MOST_ROWS = 100_000


class _Part(IntEnum):
    """The kinds of line, in the order in which a run prints them."""

    STARTING = auto()
    SETTINGS = auto()
    RANK = auto()
    IN_PLACE = auto()
    HEADING = auto()
    ROW = auto()
    BOUNDS = auto()
    AVERAGE = auto()
    CONCLUDED = auto()


_PROGRAM = r"(?:\S{0,400}[/\\])?(?P<program>\w{1,100})"
# No pattern needs the leading `#`, since forums take it for a title's mark and drop it.
_PATTERNS = {
    _Part.STARTING: re.compile(rf"Collective test starting: *{_PROGRAM}"),
    _Part.SETTINGS: re.compile(r"nThread +[0-9]+ +nGpus +[0-9]+ +minBytes(?:.{0,200}validation: +(?P<checks>[0-9]+))?"),
    _Part.RANK: re.compile(
        r"Rank +(?P<rank>[0-9]{1,6})(?: +Group +(?P<group>[0-9]{1,10}))?(?: +Pid +[0-9]+)?"
        r" +on +(?P<host>\S{1,300}) +device +[0-9]"
    ),
    _Part.IN_PLACE: re.compile(r"#\s++in-place\s*+$"),
    _Part.HEADING: re.compile(
        rf"type(?:{GAP}(?:redop|op|root)){{0,2}}{GAP}(?P<names>(?:cpu)?time{GAP}algbw{GAP}busbw.{{0,400}})"
    ),
    _Part.BOUNDS: re.compile(r"Out of bounds values *: *(?P<wrong>[0-9]{1,20}) +(?P<word>OK|FAILED)"),
    _Part.AVERAGE: re.compile(rf"Avg bus bandwidth *: *(?P<average>{FIGURE}) *(?P<word>FAILED)?"),
    _Part.CONCLUDED: re.compile(rf"Collective test concluded: *{_PROGRAM}"),
    _Part.ROW: re.compile(START),
}
_COMMENT = re.compile(
    r"#[ \t]*+(?:Collective test|nThread|Rank +[0-9]+ +(?:Group|Pid) |size +count|bytes +N |Out of bounds|Avg bus)"
)
# Most lines with NCCL_DEBUG=INFO. A row's cells, in front of a message or after one, would have a wider gap or a dot.
_ONLY_A_MESSAGE = re.compile(r"(?: *+[^ ]++){2,3} NCCL INFO(?: [^ .#]++)*+ ?")
# Open MPI marks each piece that a rank writes, so a row may have a tag in its middle.
_BEFORE_TAG = re.compile(r"(?=\[[\w@.,-]{1,70}\]<stdout>:)")
# pdsh and clush put the host's name in front of each line.
_HOST_TAG = re.compile(r"[A-Za-z][\w.-]{0,100}: ")


class _Run:
    """What has been read of one run."""

    def __init__(self, line: int) -> None:
        self.line = line
        self._parts: set[_Part] = set()
        self._collective: str | None = None
        # The group and the host of each rank.
        self._ranks: dict[int, tuple[str | None, str]] = {}
        self._columns: Columns | None = None
        self._rows: list[CollectiveRow] = []
        self._latest: RowText | None = None
        self._average: float | None = None
        self._has_failed = self._is_unchecked = self._has_cut_row = False

    @property
    def has_footer(self) -> bool:
        return _Part.BOUNDS in self._parts

    def can_take(self, part: _Part, match: re.Match[str]) -> bool:
        """Return whether a line comes in this run's order. If not, it belongs to the next run."""
        if part is _Part.RANK and int(match["rank"]) in self._ranks:
            return False
        latest = max(self._parts)
        return part > latest or (part is latest and part in (_Part.RANK, _Part.ROW))

    def take(self, part: _Part, match: re.Match[str]) -> None:
        self._end_row()
        self._parts.add(part)
        if part in (_Part.STARTING, _Part.CONCLUDED):
            self._collective = self._collective or collective_of_program(match["program"])
        elif part is _Part.SETTINGS:
            self._is_unchecked = match["checks"] == "0"
        elif part is _Part.RANK:
            self._ranks[int(match["rank"])] = match["group"], match["host"]
        elif part is _Part.HEADING:
            self._columns = columns_of(match["names"])
        elif part is _Part.ROW:
            self._latest = RowText(match, self._columns)
        elif part is _Part.BOUNDS:
            self._has_failed |= int(match["wrong"]) > 0 or match["word"] == "FAILED"
        elif part is _Part.AVERAGE:
            # It says FAILED if the average is below NCCL_TESTS_MIN_BW.
            self._has_failed |= match["word"] == "FAILED"
            self._average = float(match["average"])

    def take_rest(self, rest: re.Match[str]) -> None:
        if self._latest and self._latest.lacks_cells:
            self._latest.go_on(rest)

    def _end_row(self) -> None:
        if self._latest:
            row, is_whole, is_wrong = self._latest.read(_Part.IN_PLACE in self._parts)
            self._rows += [row] if row else []
            self._has_cut_row |= not is_whole
            self._has_failed |= is_wrong
        self._latest = None

    def _verdict(self) -> CollectiveVerdict:
        if self._has_failed:
            return "failed"
        if self._is_unchecked or not all(any(each.is_checked for each in row.timings) for row in self._rows):
            return "unchecked"
        is_whole = self.has_footer and not self._has_cut_row and any(row.bytes for row in self._rows)
        return "passed" if is_whole else "incomplete"

    def ended(self, file: str) -> CollectiveRun | None:
        """Return the run's record, or None if it has only lines that other programs may print too."""
        self._end_row()
        if not (self._rows or self._parts - {_Part.RANK, _Part.IN_PLACE, _Part.ROW, _Part.CONCLUDED}):
            return None
        largest = largest_row(self._rows)
        collective = self._collective or (deduced_collective(largest) if largest else None)
        groups = [group for group, _ in self._ranks.values()]
        is_listed = max(self._ranks, default=0) + 1 == len(groups)
        if is_listed and largest:
            is_listed = fits_ranks(largest, collective, groups.count(self._ranks[0][0]))
        return CollectiveRun(
            file=file,
            line=self.line,
            collective=collective,
            ranks=len(groups) if is_listed else None,
            nodes=len({host for _, host in self._ranks.values()}) if is_listed else None,
            groups=len(set(groups)) if is_listed else None,
            largest_bytes=largest.bytes if largest else None,
            busbw=largest.timings[0].busbw if largest else None,
            average_busbw=self._average,
            verdict=self._verdict(),
            rows=tuple(self._rows),
        )


def _source(before: str) -> str:
    """Return the mark of the rank or host that printed a line, from the text before nccl-tests's own."""
    host = _HOST_TAG.match(before)
    return (host[0] if host else "") + rank_tag(before)


class NcclReader:
    """Collects runs from the blocks of a file. Runs whose lines name different ranks or hosts may overlap."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._ended: list[CollectiveRun] = []
        self._current: dict[str, _Run] = {}
        self._rows = self._runs = 0

    def feed(self, block: Block) -> None:
        """Read a block. Raise UsageError if the file has too many rows."""
        text = block.text
        is_in_run = not all(run.has_footer for run in self._current.values())
        # These two searches are all that a log without nccl-tests costs.
        if is_in_run or ("#" in text and _COMMENT.search(text)) or may_hold_rows(text):
            for number, line in enumerate(text.split("\n"), block.line):
                for piece in _BEFORE_TAG.split(line) if line.count("<stdout>") > 1 else (line,):
                    self._read(number, piece)

    def runs(self) -> list[CollectiveRun]:
        for source in list(self._current):
            self._end(source)
        return sorted(self._ended, key=lambda run: run.line)

    def _read(self, number: int, line: str) -> None:
        if _ONLY_A_MESSAGE.fullmatch(line):
            return
        for part, pattern in _PATTERNS.items():
            if match := pattern.search(line):
                self._take(number, part, match)
                return
        if rest := REST.search(line):
            before = line[: rest.start()]
            if "NCCL" not in before and (run := self._current.get(_source(before))):
                run.take_rest(rest)

    def _take(self, number: int, part: _Part, match: re.Match[str]) -> None:
        source = _source(match.string[: match.start()])
        if source in self._current and not self._current[source].can_take(part, match):
            self._end(source)
        if source not in self._current:
            self._current[source] = _Run(number)
            self._runs += 1
        self._current[source].take(part, match)
        self._rows += part is _Part.ROW
        if max(self._rows, self._runs) > MOST_ROWS:
            evidence = f"It has over {MOST_ROWS:,} rows or runs of nccl-tests, the limit for one file."
            raise bad_usage(self._name, evidence, "Split it, and give the parts: split -n l/10 FILE")

    def _end(self, source: str) -> None:
        if run := self._current.pop(source).ended(self._name):
            self._ended.append(run)
