"""Reading the results from the report of any HPL, even with prefixes on its lines or other text between them."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from linproof.core.errors import bad_usage
from linproof.core.logs import Block, rank_tag, read_blocks, shown_name, unpasted
from linproof.hpl.dat.reader import MOST_TESTS
from linproof.hpl.problem import Problem
from linproof.hpl.result import USUAL_THRESHOLD, Result

_GAP = r"[ \t|\ufffd]++"
_WHOLE = r"[0-9]{1,10}"
_REAL = r"[0-9]{1,400}+(?:\.[0-9]{0,40}+)?+(?:[eE][+-]?[0-9]{1,3})?+"
_FIGURE = rf"[+-]?(?:{_REAL}|(?i:nan|inf))"
# Each pattern starts with a fixed letter, which makes the search many times faster.
_ROW = re.compile(
    rf"(W(?<![A-Za-z]W)[RC0-9][0-9A-Za-z]{{0,14}}){_GAP}({_WHOLE}){_GAP}({_WHOLE}){_GAP}({_WHOLE}){_GAP}({_WHOLE})"
    rf"((?:{_GAP}{_FIGURE}){{2,4}})({_GAP}HPL-MxP)?"
)
# Forums turn the dots into an ellipsis, and swallow the stars and bars of the formula.
_CHECK = re.compile(rf"Ax-b([^=\n]{{0,140}}+)=[ \t\ufffd]*+({_FIGURE})[^\w\n]{{1,40}}+(PASSED|FAILED)")
_MXP_SHAPE = re.compile(rf"N = +({_WHOLE}), +NB = +({_WHOLE}), +NPROW = +({_WHOLE}), +NPCOL = +({_WHOLE})")
_MXP_RATE = re.compile(rf"GFLOPS(?<!LU GFLOPS) = +({_FIGURE}), +per GPU")
_MXP_LU_RATE = re.compile(rf"LU GFLOPS = +({_FIGURE}), +per GPU")
# What linproof adds under a result of HPL-MxP: in the layout of xhpl_mxp, and in netlib's.
_MXP_DETAILS = re.compile(rf"MATRIX = +(mild|dominant), +ITERATIONS = +({_WHOLE}), +SECONDS = +({_REAL})")
_MIXED_DETAILS = re.compile(
    rf"HPL-MxP: +(mild|dominant) matrix, +({_WHOLE}) steps? of refinement, +LU alone at +({_FIGURE}) Gflops"
)
# Intel's Linpack for one node: size, leading dimension, alignment, time, rate, residual, scaled residual and verdict.
_SMP_HEADING = "Residual(norm)"
_EXPONENTIAL = r"(?:[0-9]\.[0-9]{1,20}[eE][+-][0-9]{2,3}|-?(?i:nan|inf))"
_SMP_ROW = re.compile(
    rf"(?<![\w.])({_WHOLE}){_GAP}{_WHOLE}{_GAP}{_WHOLE}{_GAP}({_REAL}){_GAP}({_REAL}){_GAP}{_EXPONENTIAL}"
    rf"{_GAP}({_EXPONENTIAL})(?:{_GAP}(pass|FAIL))?"
)
# RIKEN's HPL-AI.
_RIKEN_SHAPE = re.compile(rf"n=({_WHOLE}) +b=({_WHOLE}) +r=({_WHOLE}) +c=({_WHOLE})")
_RIKEN_RATE = re.compile(
    rf"(?<![\w.])({_REAL}) +sec\. +({_FIGURE}) +GFlop/s +resid = +{_FIGURE} +hpl-harness = +(-?[0-9]+\.[0-9]{{9}})"
)
_PROGRAM = re.compile(r"HPL(?:(MXP_p)|(-AI|-MxP)[\w-]{0,20}(?: +[\w.]{1,20})? +(?:--|\u2013)|-NVIDIA )")
_EMULATED = re.compile(r"FP64 is emulated in INT8, with ([0-9]{1,2}) moduli")
_END = re.compile(r"End of Tests")
# This ends the mode of the report before it, which may have been cut short.
_OWN_HEADING = re.compile(r"linproof \S{1,40} +(?:--|\u2013) +High-Performance Linpack")
_MIXED_ROW = re.compile(r"HPL\\?[_-](?:AI|MxP)\s+$", re.I)
_LOOK_BACK = 200
# Other output may come between a result and the lines that belong to it.
_MOST_LINES_BELOW = 10


class Reported(NamedTuple):
    result: Result
    file: str
    line: int


class _Check(NamedTuple):
    residual: float
    passed: bool


class _Stream:
    """What one rank has printed since the last end of tests."""

    def __init__(self) -> None:
        self.unchecked: list[int] = []
        # Each check is stored with the latest unchecked result before it.
        self.checks: list[tuple[int, _Check]] = []


class ReportReader:
    """Collects results from the blocks of a file. It keeps at most MOST_TESTS, and sets `full` if there are more."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._rows: list[Reported] = []
        self._streams: defaultdict[str, _Stream] = defaultdict(_Stream)
        self._latest = _Stream()
        self._mixed = False
        self._moduli: int | None = None
        # NVIDIA's HPL-MxP prints the check first, then the shape, then the rate.
        self._early_check: _Check | None = None
        self._mxp_shape: tuple[int, ...] = ()
        self._riken_shape: tuple[int, ...] = ()
        self._has_smp_heading = False
        self._line = 0
        self.full = False

    def feed(self, block: Block) -> None:
        if self.full:
            return
        text, counted, self._line = block.text, 0, block.line
        readers: dict[re.Pattern[str], Callable[[re.Match[str], str], None]] = {
            _ROW: self._row,
            _CHECK: self._check,
            _PROGRAM: self._program,
            _EMULATED: self._emulation,
            _END: lambda *_: self._end_of_tests(),
            _OWN_HEADING: self._own_heading,
        }
        if "LU alone" in text:
            readers[_MIXED_DETAILS] = self._mixed_details
        if "LU GFLOPS" in text or "ITERATIONS" in text:
            readers |= {_MXP_LU_RATE: self._mxp_lu_rate_line, _MXP_DETAILS: self._mxp_details}
        if "NPROW" in text or self._mxp_shape:
            readers |= {_MXP_SHAPE: self._mxp_shape_line, _MXP_RATE: self._mxp_rate_line}
        self._has_smp_heading = self._has_smp_heading or _SMP_HEADING in text
        if self._has_smp_heading:
            readers[_SMP_ROW] = self._smp_row
        readers[_RIKEN_SHAPE] = self._riken_shape_line
        if "hpl-harness" in text:
            readers[_RIKEN_RATE] = self._riken_rate_line
        for match in sorted((match for pattern in readers for match in pattern.finditer(text)), key=re.Match.start):
            self._line += text.count("\n", counted, match.start())
            counted = match.start()
            readers[match.re](match, text[max(counted - _LOOK_BACK, 0) : counted].rpartition("\n")[2])

    def results(self) -> list[Reported]:
        self._end_of_tests()
        return self._rows

    def _add(self, result: Result) -> bool:
        self.full = len(self._rows) == MOST_TESTS
        if not self.full:
            self._rows.append(Reported(result, self._name, self._line))
        return not self.full

    def _amend(self, at: int, **changes: Any) -> None:
        self._rows[at] = self._rows[at]._replace(result=replace(self._rows[at].result, **changes))

    def _row(self, match: re.Match[str], before: str) -> None:
        n, nb, p, q = map(int, match.group(2, 3, 4, 5))
        seconds, *words = re.findall(_FIGURE, match[6])
        # HPL-GPU has a CPU time before the rate, which alone has an exponent.
        place = next((at for at, word in enumerate(words) if re.search(r"e[+-][0-9]{2}|nan|inf", word, re.I)), None)
        rate = float(words[place or 0])
        # A rate without an exponent was retyped or cut short, so it must agree with the time.
        if place is None and not math.isclose(rate * float(seconds), Problem(n, nb).flops / 1e9, rel_tol=0.05):
            return
        is_mixed = self._mixed or bool(match[7] or _MIXED_ROW.search(before))
        refined = float(words[2]) if is_mixed and len(words) == 3 else None
        result = Result(n, nb, p, q, float(seconds), rate, None, None, variant=match[1])
        result = replace(result, mixed_precision=is_mixed, gflops_with_refinement=refined)
        if match[7]:
            result = replace(result, math="mixed")
        elif self._moduli:
            result = replace(result, math="emulated", moduli=self._moduli)
        if nb and p and q and self._add(result):
            self._latest = self._streams[rank_tag(before)]
            self._latest.unchecked.append(len(self._rows) - 1)

    def _check(self, match: re.Match[str], before: str) -> None:
        residual = abs(float(match[2]))
        check = _Check(residual, match[3] == "PASSED" and math.isfinite(residual))
        stream = self._streams.get(rank_tag(before), self._latest)
        # HPL 1.0 has three checks of each result. The later two are scaled by x and not by N.
        further = "N" not in match[1] and "x" in match[1]
        if "EPS" in match[1] and not stream.unchecked:
            self._early_check = check
        elif stream.unchecked and not further:
            stream.checks.append((stream.unchecked.pop(), check))
        elif stream.checks and further:
            row, first = stream.checks[-1]
            largest = max(first.residual, residual, key=lambda value: math.inf if math.isnan(value) else value)
            stream.checks[-1] = row, _Check(largest, first.passed and check.passed)

    def _program(self, match: re.Match[str], before: str) -> None:
        if not match[1]:
            self._mixed = bool(match[2])
        elif self._latest.unchecked:
            # rocHPL-MxP names its routine under the result.
            self._amend(self._latest.unchecked[-1], mixed_precision=True, gflops_with_refinement=None)

    def _emulation(self, match: re.Match[str], before: str) -> None:
        """Mark results as emulated. linproof prints this in its heading, and again under each result for excerpts."""
        self._moduli = int(match[1])
        if self._rows and self._line - self._rows[-1].line <= 2:
            self._amend(-1, math="emulated", moduli=self._moduli)

    def _own_heading(self, match: re.Match[str], before: str) -> None:
        self._mixed, self._moduli = False, None

    def _amend_mixed(self, at: int, **changes: Any) -> None:
        """Add the figures of a line that follows a result of HPL-MxP. Without their own result they are dropped."""
        result = self._rows[at].result if self._rows else None
        if result and result.mixed_precision and self._line - self._rows[at].line <= _MOST_LINES_BELOW:
            self._amend(at, **changes)

    def _mixed_details(self, match: re.Match[str], before: str) -> None:
        if rows := self._streams.get(rank_tag(before), self._latest).unchecked:
            self._amend_mixed(rows[-1], matrix=match[1], iterations=int(match[2]), lu_gflops=float(match[3]))

    def _mxp_lu_rate_line(self, match: re.Match[str], before: str) -> None:
        self._amend_mixed(-1, lu_gflops=float(match[1]))

    def _mxp_details(self, match: re.Match[str], before: str) -> None:
        self._amend_mixed(-1, math="mixed", matrix=match[1], iterations=int(match[2]), seconds=float(match[3]))

    def _mxp_shape_line(self, match: re.Match[str], before: str) -> None:
        self._mxp_shape = tuple(map(int, match.groups()))

    def _mxp_rate_line(self, match: re.Match[str], before: str) -> None:
        if self._mxp_shape:
            n, nb, p, q = self._mxp_shape
            residual, passed = self._early_check or (None, None)
            self._add(Result(n, nb, p, q, None, float(match[1]), residual, passed, mixed_precision=True))
        self._early_check, self._mxp_shape, self._mixed = None, (), False

    def _smp_row(self, match: re.Match[str], before: str) -> None:
        residual = abs(float(match[4]))
        # Old versions print no verdict.
        passed = None if match[5] is None else match[5] == "pass" and math.isfinite(residual)
        self._add(Result(int(match[1]), None, None, None, float(match[2]), float(match[3]), residual, passed))

    def _riken_shape_line(self, match: re.Match[str], before: str) -> None:
        self._riken_shape = tuple(map(int, match.groups()))

    def _riken_rate_line(self, match: re.Match[str], before: str) -> None:
        if self._riken_shape:
            n, nb, p, q = self._riken_shape
            seconds, rate, residual = map(float, match.groups())
            # It prints -1 if the refinement does not converge.
            passed, shown = 0 <= residual < USUAL_THRESHOLD, residual if residual >= 0 else None
            self._add(Result(n, nb, p, q, seconds, rate, shown, passed, mixed_precision=True))
        self._riken_shape = ()

    def _end_of_tests(self) -> None:
        """Pair checks with results in their order, since overlapping reports may not name the rank on each line."""
        for stream in self._streams.values():
            otherwise = dict(stream.checks)
            for row, (_, check) in zip(sorted(otherwise), stream.checks, strict=True):
                # A result is not called passed if it would have failed in the other order.
                if otherwise[row].passed or not check.passed:
                    self._amend(row, residual=check.residual, passed=check.passed)
            stream.checks.clear()
        self._mixed, self._moduli = False, None


def read_report(path: str, also_feed: Callable[[Block], None] = lambda block: None) -> list[Reported]:
    """Read a file's results. `also_feed` gets each block too, since stdin cannot be read twice."""
    reader = ReportReader(shown_name(path))
    for block in read_blocks(path):
        plain = Block(block.line, unpasted(block.text))
        reader.feed(plain)
        also_feed(plain)
        if reader.full:
            evidence = f"It has over {MOST_TESTS:,} results, the limit for one file."
            raise bad_usage(shown_name(path), evidence, "Split it, and give the parts: split -n l/10 FILE")
    return reader.results()
