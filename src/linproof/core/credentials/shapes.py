"""Credentials that their own shape gives away: tokens with a well-known prefix, parts of URLs, and private keys."""

import binascii
import re
from collections.abc import Iterator

from linproof.core.credentials.names import Holds, is_credential, looks_random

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
# A password may hold `@` and `/`. What follows a port, or stands before an image's digest, is none.
_USER_AND_PASSWORD = (
    r"""(?:://|(?i:proxy)[= ]["']?)([^\s/:"']{0,200}+):(?!//|[0-9]{1,5}/)"""
    r"""((?:(?!://)[^\s@"]){0,500}+(?:@[^\s@/",]{0,100}+(?=@)){0,5}+)@(?!sha256:)"""
)
_USER_ALONE = r"""://([^\s/:@"']{16,}+)(?::|:x-oauth-basic)?@(?!sha256:)"""
_SCHEME = r"\b(Bearer|bearer|Basic) ([\w.~+/-]{8,}+=*+)"
_KEY_MARK = r"-----{} [A-Z0-9 ]{{0,30}}PRIVATE KEY(?: BLOCK)?-----"
_WHOLE_KEY = r"\s*+((?:[^-]|-(?!----))++)(?=-----END)"
_KEY_WITHOUT_END = r"\s*+((?:(?:\s|\\n)*+(?:[0-9]++: )?(?:[A-Za-z0-9+/=]{16,}+|(?:Proc-Type|DEK-Info): \S++))++)"
_KEY_WITHOUT_BEGINNING = rf"(?m)((?:^[ \t]*+[A-Za-z0-9+/=]++\r?\n)++)([ \t]*+{_KEY_MARK.format('END')})?"


def shaped(text: str) -> Iterator[Span]:
    yield from (match.span() for match in re.finditer(_TOKEN, text, re.ASCII))
    for pattern in _AFTER_MARK:
        yield from (match.span(1) for match in re.finditer(pattern, text) if _is_literal(match[1]))
    if "@" in text:
        for match in re.finditer(_USER_AND_PASSWORD, text):
            if _is_literal(match[2]) and match[2] != "x-oauth-basic":
                yield match.span(2)
        yield from (match.span(1) for match in re.finditer(_USER_ALONE, text) if looks_random(match[1]))
    for match in re.finditer(_SCHEME, text):
        if _encodes_a_password(match[2]) if match[1] == "Basic" else not re.fullmatch(r"[A-Z]?[a-z.-]+", match[2]):
            yield match.span(2)
    if "PRIVATE KEY" in text:
        yield from ((start, start + len(text[start:end].rstrip())) for start, end in _private_keys(text))


def is_token(word: str) -> bool:
    """Whether the whole word is a token with a well-known prefix."""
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
    """The first or last lines of an output may hold only a part of a key."""
    whole, without_end = re.compile(_WHOLE_KEY), re.compile(_KEY_WITHOUT_END)
    for beginning in re.finditer(_KEY_MARK.format("BEGIN"), text):
        if body := whole.match(text, beginning.end()) or without_end.match(text, beginning.end()):
            yield body.span(1)
    yield from (match.span(1) for match in re.finditer(_KEY_WITHOUT_BEGINNING, text) if match[2])
