"""Where the credentials stand in a text, or in the words of a command."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from linproof.core.credentials.names import LONGEST_HARMLESS, LONGEST_NAME, Holds, holds, is_credential
from linproof.core.credentials.options import announced
from linproof.core.credentials.shapes import Span, shaped

_NAMED = (
    r"""(?<![\w.-])(?P<name>[\w.-]++)(?=(?P<closing>\\*+["']\]?)?"""
    r"""(?P<sign>=(?!=)>?|[ \t]++(?::?=(?!=)>?|:(?=\s))|:[-=]?(?!:)|(?<=["']),)(?P<blank>[ \t]*+))"""
)
# A quoted value, with each way of quoting. The first three are quotes inside another quoted string.
_QUOTED = (
    r"""'"'"'([^'\n]*+)""",
    r"""'\\''([^'\n]*+)""",
    r"""\\++["']((?:[^\\\n]|\\++(?!["']))*+)""",
    r'"""([^"]*+)',
    r"'''([^']*+)",
    r"""[\u2018\u2019\u201c\u201d\u201e]([^\u2018\u2019\u201c\u201d"\n]*+)""",
    r'"((?:[^"\\]|\\.)*+)"',
    r"""[$b]?'((?:[^'\\]|\\'(?=\w)|\\|'\\''|'"'"')*+)'""",
    r"""["']([^\n]*+)""",
)
# Punctuation may be part of a password. It ends a value only where something else plainly begins.
_END = (
    r"""[;&|,)\]}"'`]{1,20}+(?!\S)|&&|\|\||[;&,][A-Za-z_][\w.-]{0,60}+=|,ALL\b|[;|][a-z./][\w./-]{0,60}+[ ]"""
    r"""|["'`][,;)\]}]|["'`)]{1,3}+[.:](?!\S)|\\{1,8}+["']|'"'"'|'\\''"""
)
_BARE = (
    r"""(?:\$\((?:[^()\n]|\([^()\n]*+\))*+\)?|\$\{\{[^}\n]*+\}*+|\$\{[^}\n]*+\}?"""
    r"""|(?<=[=\s])`[^`\n]*+`|<[\w /|-]{1,60}+>"""
    rf"""|(?<==)["'](?=\w)|\\\n(?=\S)|(?!{_END})(?:\\[^\n]|[^\s\\]))*+"""
)
_ANY_QUOTED = "(?s)" + "|".join(_QUOTED)
_TO_END_OF_LINE = r"(?:\S|[ \t]++(?=[^\s#]))*+"
# The shell joins `"abc"def` into one word.
_JOINED = r"""["']?\w|\\[^\s"n]"""
_SCHEME = r"(?i)(?:bearer|basic|token|digest|negotiate|ntlm|apikey|aws4-hmac-sha256) +"
_SCRIPT_OPTION = r"-[a-z]{0,3}c|--wrap|--command"
_LOOKING_BACK = 200


class _Place(NamedTuple):
    start: int
    kind: Holds
    # What the value is where it has no quotes of its own, if not a word of the shell.
    extent: str = ""
    expanded: bool = True


def credential_spans(text: str) -> list[Span]:
    """In order, and apart from each other."""
    spans, end = list(shaped(text)), 0
    for place in sorted((*_named(text), *(_Place(*each) for each in announced(text))), key=lambda each: each.start):
        if place.start >= end and (span := _value(text, place)):
            spans.append(span)
            end = span[1]
    return merged(spans)


def spans_in_words(words: Sequence[str]) -> list[list[Span]]:
    """Here a value ends with its word, whatever blanks and quotes it holds."""
    spans = [credential_spans(word) for word in words]
    plain = [re.sub(r"""[\s"'`;|&<>#\\(\[]""", "\x01", word) or "\x01" for word in words]
    starts = [0, *accumulate(len(word) + 1 for word in plain)]

    def add(index: int, start: int, end: int | None, kind: Holds) -> None:
        word = words[index]
        if span := _judged(word, start, len(word) if end is None else end, kind, expanded=False):
            spans[index].append(span)

    seen = set()
    for start, kind in announced(" ".join(plain)):
        if (index := bisect_right(starts, start) - 1) not in seen:
            seen.add(index)
            add(index, start - starts[index], None, kind)
    is_remote = False
    for index, word in enumerate(words):
        is_script = is_remote or (index > 0 and re.fullmatch(_SCRIPT_OPTION, words[index - 1]))
        is_remote = is_remote or word in ("ssh", "pdsh", "clush")
        if is_script or not (match := re.match(r"([\w.-]++)=(?:([\w.-]++)=)?", word)):
            continue
        if named := holds(match[1][-LONGEST_NAME:]):
            add(index, match.end(1) + 1, None, named)
        elif match[2] and not re.fullmatch(_SCRIPT_OPTION, match[1]) and (named := holds(match[2][-LONGEST_NAME:])):
            following = re.compile(r",(?:\w++=|ALL\b)").search(word, match.end())
            add(index, match.end(), following.start() if following else None, named)
    return [merged(each) for each in spans]


def merged(spans: Iterable[Span]) -> list[Span]:
    apart: list[Span] = []
    for start, end in sorted(spans):
        if apart and start <= apart[-1][1]:
            apart[-1] = (apart[-1][0], max(end, apart[-1][1]))
        elif start < end:
            apart.append((start, end))
    return apart


def _line_before(text: str, at: int) -> str:
    return text[max(at - _LOOKING_BACK, 0) : at].rpartition("\n")[2]


def _named(text: str) -> Iterator[_Place]:
    """`NAME=value`, `--name=value`, `name: value`, `"name": "value"`, `("NAME", "value")` and `${NAME:-value}`."""
    for match in re.finditer(_NAMED, text):
        name, sign, start = match["name"][-LONGEST_NAME:], match["sign"], match.end("blank")
        if not (kind := holds(name)):
            continue
        before, ahead = _line_before(text, match.start()), text[start : start + _LOOKING_BACK]
        if before.endswith("${"):
            if sign in (":-", ":=", "="):
                yield _Place(start, kind, r"[^}\n]*+")
        elif sign == ",":
            if before.endswith(('("', "('")) and ahead.startswith(("'", '"')) and name.isupper():
                yield _Place(start, kind)
        elif sign.strip() in (":", ":-") and not match["closing"]:
            if not before.endswith("//") and (place := _after_colon(match, kind, before, ahead)):
                yield place
        elif sign == "=" and match["blank"]:
            # In a shell this sets the variable to nothing, and the next word is the program.
            if ahead.startswith(("'", '"')) or before.endswith("export "):
                yield _Place(start, Holds.PROBABLY)
        elif before.endswith(("?", "&")):
            yield _Place(start, Holds.CREDENTIAL if kind is Holds.PROBABLY else kind, r"""[^\s&#"'<>\\]*+""")
        elif sign == "=" and not match["closing"] and (quote := _quote_of_word(before)):
            piece = rf"""'\\''|'"'"'|(?!,\w{{1,60}}=|,ALL\b|\\{quote})[^{quote}]"""
            yield _Place(start, kind, rf"(?:{piece})*+(?!\Z)|[^\n]*+", expanded=quote != "'")
        else:
            yield _Place(start, kind, _TO_END_OF_LINE if sign != "=" and not before.strip() else "")


def _quote_of_word(before: str) -> str:
    """The quote that opens a word such as `'PASSWORD=two words'`, unless that is a script for a shell."""
    match = re.search(r"""(?:^|[\s\[=])(["'])(?:--env=)?$""", before[-10:])
    is_script = re.search(rf"""(?:{_SCRIPT_OPTION})(?:["'],)?[ =]["']$""", before[-14:]) or "ssh " in before
    return match[1] if match and not is_script else ""


def _after_colon(match: re.Match[str], kind: Holds, before: str, ahead: str) -> _Place | None:
    """Headers and YAML are written so, but so are messages: `Invalid token: permission denied`."""
    name, start = match["name"].lower(), match.end("blank")
    if name.endswith(("authorization", "cookie")) and (re.match(_SCHEME, ahead) or "=" in ahead.partition(" ")[0]):
        return _Place(start, kind, r"""(?:[^\s"'\\]|(?<==)"[^"\s]++"(?=[,;])|[ ]++(?=[^\s-]))*+""")
    if not match["blank"]:
        is_header = before.endswith(("'", '"')) and kind is Holds.CREDENTIAL
        return _Place(start, kind if is_header else Holds.POSSIBLY)
    if not before.strip(" \t-") and name == match["name"] and kind is Holds.CREDENTIAL and "pass" in name:
        return _Place(start, kind, _TO_END_OF_LINE)
    is_sentence = re.match(r"[A-Za-z][a-z']{0,15}[,:]? [A-Za-z(]|[0-9]+(?:\.[0-9]+|\.?[0-9]* ?[mu]?s\b)", ahead)
    is_verdict = match["name"] in ("PASS", "Pass")
    return _Place(start, Holds.POSSIBLY if is_sentence or is_verdict else kind)


def _value(text: str, place: _Place) -> Span | None:
    start, kind, extent, expanded = place
    first = text[start : start + 1]
    # In `echo "Enter the password: "` the quote closes a string, and opens no value.
    if first in ("'", '"') and re.match(r"[\s$;)|>]|$", text[start + 1 : start + 2]):
        before = _line_before(text, start)
        if before.count(first) % 2 and not before.endswith(f"{first}:"):
            return None
    match = re.compile(_ANY_QUOTED).match(text, start)
    if match is None:
        scheme = None if extent else re.compile(_SCHEME).match(text, start)
        end = _end_of(extent or _BARE, text, scheme.end() if scheme else start)
    elif match.end(match.lastindex or 0) < match.end() and re.match(_JOINED, text[match.end() : match.end() + 2]):
        end = _end_of(_BARE, text, match.end())
    else:
        start, end = match.span(match.lastindex or 0)
    return _judged(text, start, end, kind, expanded=expanded and first != "'")


def _end_of(pattern: str, text: str, start: int) -> int:
    match = re.compile(pattern).match(text, start)
    return match.end() if match else start


def _judged(text: str, start: int, end: int, kind: Holds, *, expanded: bool) -> Span | None:
    if end - start <= LONGEST_HARMLESS and (default := re.fullmatch(r"\$\{\w+:?[-=](.+)\}", text[start:end])):
        start, end = start + default.start(1), start + default.end(1)
    if scheme := re.compile(_SCHEME).match(text, start, end):
        start, kind = scheme.end(), Holds.CREDENTIAL
    return (start, end) if is_credential(text[start:end], kind, expanded=expanded) else None
