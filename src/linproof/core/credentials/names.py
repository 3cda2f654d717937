"""Recognizing a credential by what precedes it: a name such as `HF_TOKEN`, or an option such as `sshpass -p`."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache

# A longer value is masked without a closer look, which keeps the time linear.
LONGEST_HARMLESS = 300
LONGEST_NAME = 100


class Holds(Enum):
    """How surely a name marks its value as a credential."""

    # `HF_TOKEN`, `--password`: any value is a credential.
    CREDENTIAL = auto()
    # `--key`, `auth`: a small number or a plain word is not one.
    PROBABLY = auto()
    # `TOKEN_PROD`, but also `token_dispatcher`: only a value that looks random is one.
    POSSIBLY = auto()


_STEM = r"token|secret|pass|pw|key|cred|auth|jwt|cookie|bearer|pat|webhook"
_SURE_ENDING = (
    r"(?:token|secrets?|passw(?:or)?ds?|passphrase|passcode|credentials?|jwt|authorization|cookie|bearer"
    r"|(?:api|access|secret|private|license|account|app|auth|master|encryption|signing|client|wandb|ngc)_?keys?"
    r"|(?:ssh|db|user|admin|root|store|key)_?pass|access_key_id|secret_key_base|webhook(?:_url)?"
    r"|(?:^|_)(?:creds|pwd|pw|passin|passout))$"
)
_WEAK_ENDINGS = {"key", "pass", "auth", "pat"}
_ANYWHERE = {"token", "tokens", "secret", "key", "keys", "apikey", "auth", "pass", "jwt", "credential", "credentials"}
# After `token` or `password`, these say that the value only describes the credential.
_DESCRIBING = (
    r"files?|filename|path|dir|stdin|fd|env|var|name|type|ids?|len|length|size|count|limit|ur[il]|endpoint|sock|mode"
    r"|method|helper|command|cmd|prompts?|policy|authentication|timeout|ttl|expiry|format|hash|fingerprint|user|host"
)
# Before `token`, `key` or `pass`, these give it another of its meanings.
_OTHER_MEANING = (
    r"(?:^|_)(?:(?:[be]os|eo[dt]|pad|unk|sep|cls|mask|stop|start|end|special|image|per|max|min|next|first|last)_token"
    r"|(?:pub|public|host|sort|cache|primary|foreign|partition|json|input|output|text|label|metric|p|q)_key"
    r"|(?:forward|backward|first|second|single|multi|per)_pass)$"
)
_SWITCH = r"(?i)true|false|yes|no|on|off|none|null|nil|unset|\(null\)|required|optional|enabled|disabled|[01]"
# As in a parser's "unclosed token: line 4".
_POSITION = "line"
_PLACEHOLDER = r"\*+|\.\.\.|<[\w /|-]*>|\[[A-Z]+\]|\{\{?[\w. ]*\}\}?|%s|[|>][-+]?|[\[{(]+[\]})]*"
_CODE = r"os\.(?:environ|getenv)\b.*|(?:args|self|cfg|config|opts)\.[a-z_.]+"
_EXPANSION = r"\$\{[\w\[\]@]+(?::?[?+].*|:?-)?\}|\$\{\{.*\}\}|(?:\$\(|`)(?!echo |printf ).*"
_PATH = r"(?:~|\.\.?|\$\w+|\$\{\w+\}|/[a-z][a-z0-9_.-]*)/[\w./${}@-]*|[\w./-]+\.(?:pem|key|json|txt|crt|pub|ya?ml)"


@lru_cache(maxsize=1024)
def classify_name(name: str) -> Holds | None:
    """Return what a variable, option or field holds, or None if its name suggests no credential."""
    if not re.search(_STEM, name.lower()) or name in ("PWD", "OLDPWD"):
        return None
    parts = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    joined = "_".join(parts)
    if re.search(_OTHER_MEANING, joined):
        return None
    # For Apptainer this is the working folder.
    if name == "--pwd":
        return Holds.PROBABLY
    if re.search(_SURE_ENDING, joined):
        return Holds.CREDENTIAL
    if parts[-1] in _WEAK_ENDINGS:
        is_sure = (name.isupper() and len(parts) > 1) or (parts[-1] == "pass" and name.startswith("-"))
        return Holds.CREDENTIAL if is_sure else Holds.PROBABLY
    if re.fullmatch(_DESCRIBING, parts[-1]):
        return None
    if {"password", "passwd"} & set(parts) or (name.isupper() and {"token", "secret"} & set(parts[1:])):
        return Holds.PROBABLY
    return Holds.POSSIBLY if _ANYWHERE & set(parts) else None


def is_credential(value: str, kind: Holds, *, expanded: bool) -> bool:
    """Return whether this value of such a name is a credential.

    `expanded` means that a shell would expand `$name` here. Otherwise `$ecret` is a password, and only `$NAME` is a
    variable.
    """
    if len(value) > LONGEST_HARMLESS:
        return True
    variable = r"\$(?:[A-Za-z_]\w*|[0-9@*])" if expanded else r"\$[A-Z_][A-Z0-9_]*"
    harmless = (_SWITCH, _POSITION, _PLACEHOLDER, _CODE, _EXPANSION, variable)
    if not value.strip() or any(re.fullmatch(pattern, value) for pattern in harmless):
        return False
    # One AWS secret key in 64 begins with a slash.
    if re.fullmatch(_PATH, value) and not (re.fullmatch(r"[A-Za-z0-9/]{40}", value) and looks_random(value)):
        return False
    if kind is Holds.PROBABLY:
        return not re.fullmatch(r"[0-9.,]{1,5}|(?:/|[A-Z]{2,8}_)?[a-z]{1,12}(?:[_./-][a-z]{1,12})*", value)
    return kind is Holds.CREDENTIAL or looks_random(value)


def looks_random(value: str) -> bool:
    """Return whether a value changes between letters and digits, or between cases, as often as generated keys do."""
    changes = re.findall(r"[A-Za-z](?=[0-9])|[0-9](?=[A-Za-z])|[a-z](?=[A-Z])", value)
    return len(value) >= 12 and len(changes) >= 4 and " " not in value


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
    """Return a pattern for the rest of a command. It stops at `unless`, so that no text is searched twice."""
    return rf"(?:\\[ \t]*+\r?\n|(?!{unless}|&&|;\s)[^\n|])*?"


def value_starts(text: str) -> Iterator[tuple[int, Holds]]:
    """Yield the start of each value that an option or a command marks as a credential."""
    for match in re.finditer(_OPTION, text):
        name = match[1][-LONGEST_NAME:]
        if (kind := classify_name(name)) and not re.match(_TAKES_NO_VALUE, name) and _is_value(text, match.end(), name):
            yield match.end(), kind
    for match in re.finditer(_SETTING, text):
        if kind := classify_name(match[1][-LONGEST_NAME:]):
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
    """Return False for the next option, and for the `TOKEN` in the usage message `--token TOKEN`."""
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
