"""Masking credentials in what is shown or stored. It takes linear time, and masking twice changes nothing."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from linproof.core.credentials.search import Span, credential_spans, merge_spans, spans_in_words

MASK = "***"
# A shorter value may occur in a text by chance, above all if it is a plain word or a number.
_SHORTEST_KNOWN, _SHORTEST_KNOWN_WORD = 6, 8
# A mask can change how the text beside it reads, so masking is repeated until nothing changes.
_MOST_PASSES = 6


def masked(text: str, known: Iterable[str] = ()) -> str:
    """Mask free text or a shell line. The `known` values are also masked wherever they occur, unless they are short."""
    parts = {part for value in known for part in (value, *map(str.strip, value.splitlines()))}
    values = list(filter(_is_distinctive, parts))
    for _ in range(_MOST_PASSES):
        before, text = text, _replaced(text, merge_spans((*credential_spans(text), *_occurrences(values, text))))
        if text == before:
            return text
    return MASK


def masked_command(words: Sequence[str]) -> tuple[str, ...]:
    """Mask a command. The number of words stays the same."""
    return _masked_words(words)[0]


def credentials_in(words: Sequence[str]) -> tuple[str, ...]:
    """Return the values that `masked_command` hides, each once."""
    return _masked_words(words)[1]


def _masked_words(given: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    words, hidden = tuple(given), dict[str, None]()
    for _ in range(_MOST_PASSES):
        found = list(zip(words, spans_in_words(words), strict=True))
        hidden |= dict.fromkeys(word[start:end] for word, spans in found for start, end in spans)
        before, words = words, tuple(_replaced(word, spans) for word, spans in found)
        if words == before:
            break
    else:
        words = (MASK,) * len(words)
    return words, tuple(value for value in hidden if value != MASK)


def _is_distinctive(value: str) -> bool:
    is_plain = value.isalpha() or value.isdigit()
    return len(value.strip("* ")) >= (_SHORTEST_KNOWN_WORD if is_plain else _SHORTEST_KNOWN)


def _occurrences(values: Iterable[str], text: str) -> Iterator[Span]:
    for value in values:
        end = 0
        while (start := text.find(value, end)) >= 0:
            end = start + len(value)
            yield start, end


def _replaced(text: str, spans: Iterable[Span]) -> str:
    kept, at = [], 0
    for start, end in spans:
        kept.append(text[at:start])
        at = end
    return MASK.join((*kept, text[at:]))


# A line is read with this many lines to each side, and each line up to this length.
_NEIGHBOURS, _LONGEST_LINE = 200, 1 << 14


def spans_by_line(lines: Sequence[str]) -> dict[int, list[Span]]:
    """Return the spans of credentials by the line's index. A credential of several lines has a span in each."""
    starts = [0, *accumulate(len(line) + 1 for line in lines)]
    spans: defaultdict[int, list[Span]] = defaultdict(list)
    for start, end in credential_spans("\n".join(lines)):
        for at in range(bisect_right(starts, start) - 1, bisect_right(starts, end - 1)):
            first, last = max(start - starts[at], 0), min(end - starts[at], len(lines[at]))
            if lines[at][first:last].strip():
                spans[at].append((first, last))
    return dict(spans)


def masked_lines(lines: Sequence[str], wanted: range | None = None) -> list[str]:
    """Mask and return the `wanted` lines, or all. A value that is found in one line is masked in the others too."""
    wanted = range(len(lines)) if wanted is None else wanted
    first = max(wanted.start - _NEIGHBOURS, 0)
    near = [line[:_LONGEST_LINE] for line in lines[first : wanted.stop + _NEIGHBOURS]]
    spans = spans_by_line(near)
    known = {near[at][start:end] for at, found in spans.items() for start, end in found}
    shown = []
    for at in range(wanted.start - first, min(wanted.stop - first, len(near))):
        line = _replaced(near[at], spans.get(at, ()))
        shown.append(masked(line, [value for value in known if value in line]))
    return shown


def masked_line(lines: Sequence[str], index: int) -> str:
    return masked_lines(lines, range(index, index + 1))[0]
