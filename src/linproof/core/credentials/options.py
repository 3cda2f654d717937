"""Where the words of a command announce that a credential comes next: `--password`, `setenv TOKEN`, `sshpass -p`."""

import re
from collections.abc import Iterator

from linproof.core.credentials.names import LONGEST_NAME, Holds, holds

# What stands between two words, also in a continued line and in a list that Python has printed.
BLANK = r"""(?:["'],)?(?:[ \t\xa0]|\\[ \t]*+\r?\n)++"""
_NEXT = rf"""{BLANK}["']?"""
_WORD_START = r"""(?<![^\s"'`(\[])"""
# A word processor turns two hyphens into a long dash.
_DASH = r"[-\u2013\u2014]"
_OPTION = rf"{_WORD_START}({_DASH}[\w.-]++){BLANK}"
_ANOTHER_OPTION = rf"""["']?(?:--[A-Za-z]|{_DASH}[A-Za-z][a-z_-]{{0,30}}(?![^\s="'])|--?(?!\S)|[0-9]?[<>|&;#])"""
_TAKES_NO_VALUE = r"-+(?:no|ask|use|with|without|skip|prompt|show|enable|disable|require)[-_]"
_SETTING = rf"{_WORD_START}(?:setenv|ENV|-g?env|set(?: -[a-zA-Z]+)?)(?={_NEXT}([\w./:-]++)({BLANK}))"
_USER = r"""(?:["']?[^\s:"']{0,200}+:(?=[^\s"']|["']\w)|(?=["']?[^\s:"']{16,200}+:))"""
_LOGIN = rf"login(?={BLANK})"
# For each program, what comes before the credential among its arguments.
_PROGRAMS = (
    ("curl", rf"(?:-[a-zA-Z]{{0,5}}u|--user)(?:=|{BLANK})?{_USER}"),
    ("curl", rf"(?:-U|--proxy-user)(?:=|{BLANK})?{_USER}"),
    ("curl", rf"-b{BLANK}(?=\S{{1,200}}=)"),
    ("https?", rf"-a{BLANK}{_USER}"),
    ("mysql|mysqldump|mysqladmin|mariadb|7za?", r"-p(?![\s]|[\"'],)"),
    ("mongo|mongosh|mongodump|mongorestore|racadm", rf"-p{BLANK}"),
    ("redis-cli", rf"-a{BLANK}"),
    ("ipmitool|zip|unzip", rf"-P(?:{BLANK})?"),
    ("ldap(?:search|add|modify|whoami)", rf"-w{BLANK}"),
    ("smbclient", rf"-U{_NEXT}[^\s%]{{1,200}}+%"),
    (
        rf"(?:docker|podman|nerdctl|buildah|skopeo|oras|registry|remote|auth|az|oc){_NEXT}{_LOGIN}",
        rf"-p(?:=|{BLANK})?",
    ),
)
_SEQUENCES = (
    # Only before the program that it starts, since `ssh -p` names a port.
    rf"\bsshpass(?:{_NEXT}-v)?{_NEXT}-p(?:{BLANK})?",
    rf"\b(?:wandb|vault){_NEXT}login(?:{_NEXT}(?:--host{BLANK}\S++|--?[a-z][^\s\"']*+)){{0,8}}+{BLANK}",
    # A line of .netrc.
    r"\b(?:machine|login)\s++\S{1,200}+\s++password[ \t]++",
)
_READS_STDIN = r"--password-stdin|--with-token|\bsudo -k?S\b|\b(?:kinit|chpasswd)\b|\b(?:wandb|huggingface-cli) login"


def _rest_of_command(unless: str) -> str:
    """It stops at `unless`, where the next search starts, so that no part of the text is searched twice."""
    return rf"(?:\\[ \t]*+\r?\n|(?!{unless}|&&|;\s)[^\n|])*?"


def announced(text: str) -> Iterator[tuple[int, Holds]]:
    """Where each announced value starts."""
    for match in re.finditer(_OPTION, text):
        name = match[1][-LONGEST_NAME:]
        if (kind := holds(name)) and not re.match(_TAKES_NO_VALUE, name) and _is_value(text, match.end(), name):
            yield match.end(), kind
    for match in re.finditer(_SETTING, text):
        if kind := holds(match[1][-LONGEST_NAME:]):
            yield match.end(2), kind
    for program, option in _PROGRAMS:
        name = rf"""(?<![\w.-])(?:{program})(?=[\s"'])"""
        if re.search(name, text):
            for match in re.finditer(f"{name}{_rest_of_command(name)}{_WORD_START}{option}", text):
                yield match.end(), Holds.CREDENTIAL
    for pattern in _SEQUENCES:
        for match in re.finditer(pattern, text):
            if pattern is _SEQUENCES[0] or _is_value(text, match.end()):
                yield match.end(), Holds.CREDENTIAL
    if re.search(_READS_STDIN, text):
        yield from ((start, Holds.CREDENTIAL) for start in _given_on_stdin(text))


def _is_value(text: str, start: int, option: str = "") -> bool:
    """It is neither the next option nor the `TOKEN` of a usage message's `--token TOKEN`."""
    usage = option.lstrip("-").upper().replace("-", "_")
    ahead = text[start : start + LONGEST_NAME + 1]
    return not re.match(_ANOTHER_OPTION, ahead) and not (usage and re.split(r"[\s\]]", ahead)[0] == usage)


def _given_on_stdin(text: str) -> Iterator[int]:
    echo = r"\b(?:echo|printf)\s"
    options = rf"""(?:{BLANK}(?:-[neE]{{1,3}}|["']?%s(?:\\{{1,2}}n)?["']?)(?=\s)){{0,3}}+"""
    value = rf"""(?:'[^'\n]{{0,300}}+'|"[^"\n]{{0,300}}+")?+{_rest_of_command(echo)}"""
    piped = rf"\b(?:echo|printf){options}{BLANK}(){value}\|\s*+{_rest_of_command(echo)}(?:{_READS_STDIN})"
    yield from (match.end(1) for match in re.finditer(piped, text))
    here_string = rf"(?:{_READS_STDIN}){_rest_of_command(_READS_STDIN)}<<<[ \t]*+"
    yield from (match.end() for match in re.finditer(here_string, text))
