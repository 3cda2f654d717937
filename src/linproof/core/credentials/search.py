"""Finding the credentials in a text or a command, by their names or by their own shape."""

import binascii
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from linproof.core.credentials.names import (
    LONGEST_HARMLESS,
    LONGEST_NAME,
    Holds,
    classify_name,
    is_credential,
    looks_random,
    value_starts,
)

Span = tuple[int, int]

_TOKENS = (
    r"(?:hf|api_org|gh[pousr]|npm|gsk|r8)_[A-Za-z0-9]{20,}+",
    r"(?:github_pat|wandb_v1|dckr_pat|[sr]k_(?:live|test))_[\w-]{20,}+",
    r"gl(?:pat|ptt|rt|dt|cbt|oas|agent)-[\w-]{20,}+(?:\.[0-9a-z]{2,9}\b){0,2}",
    r"(?:nvapi-|pypi-AgE|ya29\.|hvs\.|AGE-SECRET-KEY-1)[\w-]{20,}+",
    # A host or a job may be called sk-something too, but has no capitals and no long run without a hyphen.
    r"sk-(?=[\w-]{0,40}(?:[A-Z]|[a-z0-9]{20}))[\w-]{20,}+",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    r"(?:xox[a-z]|xapp)-[\w-]{10,}+",
    r"AIza[\w-]{30,}+",
    # A JSON web token. Its first part is bounded because another may start after each hyphen in it.
    r"eyJ(?:(?!-eyJ)[\w-]){8,}+\.[\w-]{2,}+(?:\.[\w-]*+){1,3}",
)
_SHORTEST_TOKEN = 15
# It may follow an escape: `\n` in JSON, `%3D` in a URL.
_TOKEN = rf"(?:(?<![A-Za-z0-9])|(?<=\\[nt])|(?<=%[0-9A-F]{{2}}))(?:{'|'.join(_TOKENS)})"
_IN_URL = r"""[^\s"'<>&#\\]"""
_AFTER_MARK = (
    rf"(?:hooks\.slack\.com/(?:services|workflows|triggers)|discord(?:app)?\.com/api/webhooks)/({_IN_URL}++)",
    rf"(?i)[?&](?:amp;)?(?:sig|(?:x-amz-|x-goog-)?signature)=({_IN_URL}++)",
    r"(?i)<(?:password|passphrase|token|secret|api_?key)>([^<\n]++)</",
)
# A password may hold `@` and `/`. Text after a port, or before an image's digest, is no password.
_USER_AND_PASSWORD = (
    r"""(?:://|(?i:proxy)[= ]["']?)([^\s/:"']{0,200}+):(?!//|[0-9]{1,5}/)"""
    r"""((?:(?!://)[^\s@"]){0,500}+(?:@[^\s@/",]{0,100}+(?=@)){0,5}+)@(?!sha256:)"""
)
_USER_ALONE = r"""://([^\s/:@"']{16,}+)(?::|:x-oauth-basic)?@(?!sha256:)"""
_AUTHORIZATION = r"\b(Bearer|bearer|Basic) ([\w.~+/-]{8,}+=*+)"
_KEY_MARK = r"-----{} [A-Z0-9 ]{{0,30}}PRIVATE KEY(?: BLOCK)?-----"
_WHOLE_KEY = r"\s*+((?:[^-]|-(?!----))++)(?=-----END)"
_KEY_WITHOUT_END = r"\s*+((?:(?:\s|\\n)*+(?:[0-9]++: )?(?:[A-Za-z0-9+/=]{16,}+|(?:Proc-Type|DEK-Info): \S++))++)"
_KEY_WITHOUT_BEGINNING = rf"(?m)((?:^[ \t]*+[A-Za-z0-9+/=]++\r?\n)++)([ \t]*+{_KEY_MARK.format('END')})?"


def _spans_by_shape(text: str) -> Iterator[Span]:
    """Yield the credentials that need no name: tokens with a well-known prefix, parts of URLs, and private keys."""
    yield from (match.span() for match in re.finditer(_TOKEN, text, re.ASCII))
    for pattern in _AFTER_MARK:
        yield from (match.span(1) for match in re.finditer(pattern, text) if _is_literal(match[1]))
    if "@" in text:
        for match in re.finditer(_USER_AND_PASSWORD, text):
            if _is_literal(match[2]) and match[2] != "x-oauth-basic":
                yield match.span(2)
        yield from (match.span(1) for match in re.finditer(_USER_ALONE, text) if looks_random(match[1]))
    for match in re.finditer(_AUTHORIZATION, text):
        if _encodes_a_password(match[2]) if match[1] == "Basic" else not re.fullmatch(r"[A-Z]?[a-z.-]+", match[2]):
            yield match.span(2)
    if "PRIVATE KEY" in text:
        yield from ((start, start + len(text[start:end].rstrip())) for start, end in _private_keys(text))


def is_token(word: str) -> bool:
    """Return whether the whole word is a token with a well-known prefix."""
    return len(word) >= _SHORTEST_TOKEN and bool(re.fullmatch(_TOKEN, word, re.ASCII))


def _is_literal(value: str) -> bool:
    return is_credential(value, Holds.CREDENTIAL, expanded=True)


def _encodes_a_password(value: str) -> bool:
    try:
        decoded = binascii.a2b_base64(value + "==").decode()
    except ValueError:
        return False
    return ":" in decoded and decoded.isprintable()


def _private_keys(text: str) -> Iterator[Span]:
    """Yield the bodies of private keys, also of those that the start or the end of the text has cut."""
    whole, without_end = re.compile(_WHOLE_KEY), re.compile(_KEY_WITHOUT_END)
    for beginning in re.finditer(_KEY_MARK.format("BEGIN"), text):
        if body := whole.match(text, beginning.end()) or without_end.match(text, beginning.end()):
            yield body.span(1)
    yield from (match.span(1) for match in re.finditer(_KEY_WITHOUT_BEGINNING, text) if match[2])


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
_CONTEXT_LENGTH = 200


class _Candidate(NamedTuple):
    start: int
    kind: Holds
    # The pattern of the value if it has no quotes. By default it is one word of the shell.
    extent: str = ""
    expanded: bool = True


def credential_spans(text: str) -> list[Span]:
    """Return the spans of all credentials, sorted and without overlaps."""
    spans, end = list(_spans_by_shape(text)), 0
    for candidate in sorted(
        (*_named_values(text), *(_Candidate(*each) for each in value_starts(text))), key=lambda each: each.start
    ):
        if candidate.start >= end and (span := _value_span(text, candidate)):
            spans.append(span)
            end = span[1]
    return merge_spans(spans)


def spans_in_words(words: Sequence[str]) -> list[list[Span]]:
    """Return the spans in each word of a command. A value ends with its word, whatever blanks and quotes it has."""
    spans = [credential_spans(word) for word in words]
    plain = [re.sub(r"""[\s"'`;|&<>#\\(\[]""", "\x01", word) or "\x01" for word in words]
    starts = [0, *accumulate(len(word) + 1 for word in plain)]

    def add(index: int, start: int, end: int | None, kind: Holds) -> None:
        word = words[index]
        if span := _span_if_credential(word, start, len(word) if end is None else end, kind, expanded=False):
            spans[index].append(span)

    seen = set()
    for start, kind in value_starts(" ".join(plain)):
        if (index := bisect_right(starts, start) - 1) not in seen:
            seen.add(index)
            add(index, start - starts[index], None, kind)
    is_remote = False
    for index, word in enumerate(words):
        is_script = is_remote or (index > 0 and re.fullmatch(_SCRIPT_OPTION, words[index - 1]))
        is_remote = is_remote or word in ("ssh", "pdsh", "clush")
        if is_script or not (match := re.match(r"([\w.-]++)=(?:([\w.-]++)=)?", word)):
            continue
        if named := classify_name(match[1][-LONGEST_NAME:]):
            add(index, match.end(1) + 1, None, named)
        elif (
            match[2]
            and not re.fullmatch(_SCRIPT_OPTION, match[1])
            and (named := classify_name(match[2][-LONGEST_NAME:]))
        ):
            following = re.compile(r",(?:\w++=|ALL\b)").search(word, match.end())
            add(index, match.end(), following.start() if following else None, named)
    return [merge_spans(each) for each in spans]


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        elif start < end:
            merged.append((start, end))
    return merged


def _line_before(text: str, at: int) -> str:
    return text[max(at - _CONTEXT_LENGTH, 0) : at].rpartition("\n")[2]


def _named_values(text: str) -> Iterator[_Candidate]:
    """Find `NAME=value`, `--name=value`, `name: value`, `"name": "value"`, `("NAME", "value")`, `${NAME:-value}`."""
    for match in re.finditer(_NAMED, text):
        name, sign, start = match["name"][-LONGEST_NAME:], match["sign"], match.end("blank")
        if not (kind := classify_name(name)):
            continue
        before, ahead = _line_before(text, match.start()), text[start : start + _CONTEXT_LENGTH]
        if before.endswith("${"):
            if sign in (":-", ":=", "="):
                yield _Candidate(start, kind, r"[^}\n]*+")
        elif sign == ",":
            if before.endswith(('("', "('")) and ahead.startswith(("'", '"')) and name.isupper():
                yield _Candidate(start, kind)
        elif sign.strip() in (":", ":-") and not match["closing"]:
            if not before.endswith("//") and (candidate := _after_colon(match, kind, before, ahead)):
                yield candidate
        elif sign == "=" and match["blank"]:
            # In a shell this sets the variable to nothing, and the next word is the program.
            if ahead.startswith(("'", '"')) or before.endswith("export "):
                yield _Candidate(start, Holds.PROBABLY)
        elif before.endswith(("?", "&")):
            yield _Candidate(start, Holds.CREDENTIAL if kind is Holds.PROBABLY else kind, r"""[^\s&#"'<>\\]*+""")
        elif sign == "=" and not match["closing"] and (quote := _quote_of_word(before)):
            piece = rf"""'\\''|'"'"'|(?!,\w{{1,60}}=|,ALL\b|\\{quote})[^{quote}]"""
            yield _Candidate(start, kind, rf"(?:{piece})*+(?!\Z)|[^\n]*+", expanded=quote != "'")
        else:
            yield _Candidate(start, kind, _TO_END_OF_LINE if sign != "=" and not before.strip() else "")


def _quote_of_word(before: str) -> str:
    """Return the quote that opens a word such as `'PASSWORD=two words'`, unless the word is a shell script."""
    match = re.search(r"""(?:^|[\s\[=])(["'])(?:--env=)?$""", before[-10:])
    is_script = re.search(rf"""(?:{_SCRIPT_OPTION})(?:["'],)?[ =]["']$""", before[-14:]) or "ssh " in before
    return match[1] if match and not is_script else ""


def _after_colon(match: re.Match[str], kind: Holds, before: str, ahead: str) -> _Candidate | None:
    """Judge `name: value`. Headers and YAML have this form, but so does `Invalid token: permission denied`."""
    name, start = match["name"].lower(), match.end("blank")
    if name.endswith(("authorization", "cookie")) and (re.match(_SCHEME, ahead) or "=" in ahead.partition(" ")[0]):
        return _Candidate(start, kind, r"""(?:[^\s"'\\]|(?<==)"[^"\s]++"(?=[,;])|[ ]++(?=[^\s-]))*+""")
    if not match["blank"]:
        is_header = before.endswith(("'", '"')) and kind is Holds.CREDENTIAL
        return _Candidate(start, kind if is_header else Holds.POSSIBLY)
    if not before.strip(" \t-") and name == match["name"] and kind is Holds.CREDENTIAL and "pass" in name:
        return _Candidate(start, kind, _TO_END_OF_LINE)
    is_sentence = re.match(r"[A-Za-z][a-z']{0,15}[,:]? [A-Za-z(]|[0-9]+(?:\.[0-9]+|\.?[0-9]* ?[mu]?s\b)", ahead)
    is_verdict = match["name"] in ("PASS", "Pass")
    return _Candidate(start, Holds.POSSIBLY if is_sentence or is_verdict else kind)


def _value_span(text: str, candidate: _Candidate) -> Span | None:
    start, kind, extent, expanded = candidate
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
    return _span_if_credential(text, start, end, kind, expanded=expanded and first != "'")


def _end_of(pattern: str, text: str, start: int) -> int:
    match = re.compile(pattern).match(text, start)
    return match.end() if match else start


def _span_if_credential(text: str, start: int, end: int, kind: Holds, *, expanded: bool) -> Span | None:
    if end - start <= LONGEST_HARMLESS and (default := re.fullmatch(r"\$\{\w+:?[-=](.+)\}", text[start:end])):
        start, end = start + default.start(1), start + default.end(1)
    if scheme := re.compile(_SCHEME).match(text, start, end):
        start, kind = scheme.end(), Holds.CREDENTIAL
    return (start, end) if is_credential(text[start:end], kind, expanded=expanded) else None
