"""Known messages, and finding them in a log quickly. The wordings are data, in `messages/`."""

import re
import string
import sys
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.resources import files
from itertools import chain
from typing import NamedTuple

from linproof.core.logs import Block
from linproof.core.text import encode
from linproof.doctor.fixed_text import Choice, fixed_texts

# A wording is no longer looked for in a file once it has been seen this often.
MOST_SIGHTINGS = 500
LONGEST_QUOTE = 300
# A long line is matched only this far to each side of the wording's fixed text.
_REACH = 600
# Of a very long line, this much is kept to each side of a quote, for finding the credentials that reach into it.
_KEPT = 4000
_IN_TOKEN = string.ascii_letters + string.digits + "_.+/=-"
_OPENING = 16 << 20
_EXCERPTS_KEPT = 16
_TO_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())


class Quote(NamedTuple):
    file: str
    line: int
    # Up to LONGEST_QUOTE characters of the line.
    text: str
    # Where `text` is only a part: the line, which is needed to mask it, and where the part starts in it.
    whole: str = ""
    start: int = 0

    @property
    def uncut(self) -> str:
        return self.whole or self.text


def quote_of(file: str, line: int, text: str) -> Quote:
    return Quote(file, line, text[:LONGEST_QUOTE], text if len(text) > LONGEST_QUOTE else "")


class Sighting(NamedTuple):
    quote: Quote
    # The wording's named groups, where they matched.
    values: dict[str, str]
    # The text that matched.
    said: str

    def number(self, name: str) -> int | None:
        value = self.values.get(name, "")
        return int(value) if value.isdecimal() and len(value) < 10 else None


class Wording(NamedTuple):
    sign: str
    pattern: str
    in_opening_only: bool
    fixed: tuple[Choice, ...]
    # The outlines of that text, and the runs of four bytes in each.
    outlined: tuple[tuple[bytes, ...], ...]
    runs: tuple[tuple[set[int], ...], ...]

    def may_be_among(self, runs: set[int]) -> bool:
        return all(any(map(runs.issuperset, choice)) for choice in self.runs)


def _outline(text: str) -> bytes:
    """Without the digits of any number or address. A long log repeats itself, and so has few outlines of lines."""
    return encode(text).translate(_TO_LOWER, string.hexdigits.encode())


def _runs(text: bytes) -> set[int]:
    tails = (memoryview(text)[start:] for start in range(4))
    return set().union(*(tail[: len(tail) // 4 * 4].cast("I") for tail in tails))


def _dullness(choice: tuple[bytes, ...]) -> int:
    return -min(map(len, choice))


@cache
def wordings() -> tuple[Wording, ...]:
    def wording(file: str, sign: str, pattern: str) -> Wording:
        fixed = tuple(fixed_texts(pattern))
        outlined = tuple(sorted(filter(all, (tuple(map(_outline, choice)) for choice in fixed)), key=_dullness))
        runs = tuple(tuple(map(_runs, choice)) for choice in outlined)
        return Wording(sign, pattern, file == "opening.toml", fixed, outlined, runs)

    return tuple(
        wording(file.name, sign, pattern)
        for file in files("linproof.doctor").joinpath("messages").iterdir()
        for sign, patterns in tomllib.loads(file.read_text("utf-8")).items()
        for pattern in patterns
    )


@cache
def sign_names() -> frozenset[str]:
    return frozenset(each.sign for each in wordings())


@cache
def _compiled(pattern: str, flags: int = 0) -> re.Pattern[str]:
    return re.compile(pattern, flags)


class _Excerpt(NamedTuple):
    """Some lines of a block, in lower case. One search of their text is quicker than one of each."""

    places: list[int]
    lines: list[str]
    text: str
    has_long_line: bool


class _Lines:
    def __init__(self, text: str, outlines: list[bytes]) -> None:
        self.written, self._lowered = text.split("\n"), text.lower().split("\n")
        self._places: defaultdict[bytes, list[int]] = defaultdict(list)
        for at, outline in enumerate(outlines):
            self._places[outline].append(at)

    def with_outlines(self, outlines: frozenset[bytes]) -> _Excerpt:
        places = sorted(chain.from_iterable(map(self._places.__getitem__, outlines)))
        lines = list(map(self._lowered.__getitem__, places))
        return _Excerpt(places, lines, "\n".join(lines), max(map(len, lines), default=0) > 2 * _REACH)


class Scanner:
    """Feed it the blocks of one file."""

    def __init__(self, name: str) -> None:
        self._name, self._characters = name, 0
        self._wanted = list(wordings())
        self._times_seen: Counter[str] = Counter()
        self._found: defaultdict[str, dict[int, Sighting]] = defaultdict(dict)

    def sightings(self) -> dict[str, list[Sighting]]:
        return {sign: [found[line] for line in sorted(found)] for sign, found in self._found.items()}

    def feed(self, block: Block) -> None:
        """Each sieve is finer and dearer than the last: runs of bytes, outlines, fixed text, and then the pattern."""
        if self._characters > _OPENING:
            self._wanted = [each for each in self._wanted if not each.in_opening_only]
        self._characters += len(block.text)
        outlines = _outline(block.text).split(b"\n")
        distinct = b"\n".join(set(outlines))
        runs = _runs(distinct)
        likely = [
            (each, fitting)
            for each in self._wanted
            if each.may_be_among(runs) and (fitting := _fitting(each, distinct))
        ]
        if not likely:
            return
        lines = _Lines(block.text, outlines)
        excerpt = lru_cache(_EXCERPTS_KEPT)(lines.with_outlines)
        for each, fitting in likely:
            for at in _nearly_matching(each, excerpt(fitting)):
                self._note(each, lines.written[at], block.line + at)
                if self._times_seen[each.pattern] == MOST_SIGHTINGS:
                    break
        self._wanted = [each for each in self._wanted if self._times_seen[each.pattern] < MOST_SIGHTINGS]

    def _note(self, wording: Wording, line: str, number: int) -> None:
        """From the line as it was written, for names in their own case."""
        reach = _reach(wording, line)
        text = line[reach]
        if match := _compiled(wording.pattern, re.IGNORECASE).search(text):
            self._times_seen[wording.pattern] += 1
            values = {name: value for name, value in match.groupdict().items() if value is not None}
            quote = self._quote(line, number, reach, match.start())
            self._found[wording.sign].setdefault(number, Sighting(quote, values, sys.intern(match[0][:100])))

    def _quote(self, line: str, number: int, reach: slice, at: int) -> Quote:
        """The part of the line around a match, which is `at` this place within the reach."""
        text = line[reach]
        first = max(min(at - LONGEST_QUOTE // 4, len(text) - LONGEST_QUOTE), 0)
        if len(line) <= LONGEST_QUOTE:
            return Quote(self._name, number, line.strip())
        start = reach.start + first
        left, right = max(start - _KEPT, 0), start + LONGEST_QUOTE + _KEPT
        # A token that has lost its beginning cannot be recognised, so the rest of it goes too.
        before = line[left:start].lstrip(_IN_TOKEN if left else "")
        after = line[start:right]
        if left and not before:
            after = "..." + after.lstrip(_IN_TOKEN)
            return Quote(self._name, number, cut_at(after, 0), after)
        return Quote(self._name, number, cut_at(text, first), before + after, len(before))


def _fitting(wording: Wording, outlines: bytes) -> frozenset[bytes]:
    for choice in wording.outlined:
        outlines = b"\n".join({line for text in choice for line in _lines_with(text, outlines)})
        if not outlines:
            return frozenset()
    return frozenset(outlines.split(b"\n"))


def _lines_with(text: bytes, lines: bytes) -> Iterator[bytes]:
    end, lines = 0, lines + b"\n"
    while (at := lines.find(text, end)) >= 0:
        end = lines.find(b"\n", at)
        yield lines[lines.rfind(b"\n", 0, at) + 1 : end]


def _nearly_matching(wording: Wording, excerpt: _Excerpt) -> Iterator[int]:
    # `re` skips ahead to a pattern's first letters only if no boundary is demanded before them.
    search = _compiled(wording.pattern.removeprefix(r"\b"), re.MULTILINE).search
    has_fixed = all(any(text in excerpt.text for text in choice) for choice in wording.fixed)
    if has_fixed and (excerpt.has_long_line or search(excerpt.text)):
        for at, line in zip(excerpt.places, excerpt.lines, strict=True):
            if search(line[_reach(wording, line)]):
                yield at


def _reach(wording: Wording, line: str) -> slice:
    if len(line) <= 2 * _REACH:
        return slice(0, None)
    start = max(max(map(line.lower().find, wording.fixed[0])) - _REACH, 0)
    return slice(start, start + 2 * _REACH)


def cut_at(text: str, first: int) -> str:
    """A quote's length of the text from `first` on, with dots for what is left out."""
    first = max(min(first, len(text) - LONGEST_QUOTE), 0)
    last = first + LONGEST_QUOTE
    return ("..." if first else "") + text[first:last].strip() + ("..." if len(text) > last else "")
