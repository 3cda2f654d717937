"""The lines of a file, ready to be quoted. Only the whole file shows where a key or a continued command begins."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from linproof.records.credential_search import credential_spans
from linproof.records.credential_shapes import Span
from linproof.records.credentials import MASK, masked

# A line is read with this many lines to each side, and each line up to this length.
_NEIGHBOURS, _LONGEST_LINE = 200, 1 << 14


def spans_by_line(lines: Sequence[str]) -> dict[int, list[Span]]:
    """Where the credentials stand in each line, by its index. One that runs over several lines has a part in each."""
    starts = [0, *accumulate(len(line) + 1 for line in lines)]
    spans: defaultdict[int, list[Span]] = defaultdict(list)
    for start, end in credential_spans("\n".join(lines)):
        for at in range(bisect_right(starts, start) - 1, bisect_right(starts, end - 1)):
            first, last = max(start - starts[at], 0), min(end - starts[at], len(lines[at]))
            if lines[at][first:last].strip():
                spans[at].append((first, last))
    return dict(spans)


def masked_lines(lines: Sequence[str], wanted: range | None = None) -> list[str]:
    """The lines at the `wanted` indexes, or all of them. A value that one line gives away is masked in the others."""
    wanted = range(len(lines)) if wanted is None else wanted
    first = max(wanted.start - _NEIGHBOURS, 0)
    near = [line[:_LONGEST_LINE] for line in lines[first : wanted.stop + _NEIGHBOURS]]
    spans = spans_by_line(near)
    known = {near[at][start:end] for at, found in spans.items() for start, end in found}
    shown = []
    for at in range(wanted.start - first, min(wanted.stop - first, len(near))):
        line = near[at]
        for start, end in reversed(spans.get(at, ())):
            line = line[:start] + MASK + line[end:]
        shown.append(masked(line, [value for value in known if value in line]))
    return shown


def masked_line(lines: Sequence[str], index: int) -> str:
    return masked_lines(lines, range(index, index + 1))[0]
