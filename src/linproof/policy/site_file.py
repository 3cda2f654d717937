"""The policy's TOML file. A key that is not known is an error, since it would switch a check off unseen."""

import contextlib
import os
import re
import tomllib
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from itertools import islice
from typing import Any

import msgspec

from linproof.core.errors import UsageError, bad_usage
from linproof.core.files import read_text
from linproof.core.finding import Finding
from linproof.policy.site import ClusterPolicy, Floor, GpuPolicy, Learned, NodePolicy, Policy

SITE_FILE = "/etc/linproof/policy.toml"
POLICY_VARIABLE = "LINPROOF_POLICY"
LIMIT_BYTES = 1 << 20
TABLES: dict[str, type[msgspec.Struct]] = {
    "node": NodePolicy,
    "host": NodePolicy,
    "gpu": GpuPolicy,
    "model": GpuPolicy,
    "cluster": ClusterPolicy,
}
_HOMES = {GpuPolicy: '[gpu] or [model."NAME"]', NodePolicy: '[node] or [host."PATTERN"]', ClusterPolicy: "[cluster]"}
_MOST_ERRORS = 20
# tomllib's time grows with the square of a key's parts.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){32}""")
_FLOORS = {
    key for table in (GpuPolicy, NodePolicy) for key, kind in table.__annotations__.items() if kind == Floor | None
}


def suggestion(word: str, known: Collection[str]) -> str:
    near = get_close_matches(word[:100].lower(), known, n=1)
    return f"Did you mean {near[0]}?" if near else f"Write one of: {', '.join(known)}."


def policy_path(given: str | None) -> str | None:
    """A site's file that is there but cannot be read is an error, not an empty policy."""
    if given is not None:
        return given
    return os.environ.get(POLICY_VARIABLE) or (SITE_FILE if os.path.lexists(SITE_FILE) else None)


def load_policy(path: str | None, checks: Collection[str]) -> Policy:
    """`checks` are the names that `skip` may hold."""
    if path is None:
        return Policy()
    tables = parse_toml(read_text(path, LIMIT_BYTES, "a policy"), path)
    if errors := list(islice(_errors("", tables, Policy, checks), _MOST_ERRORS)):
        raise UsageError(*(Finding("bad-usage", "fail", path, *error) for error in errors))
    return msgspec.convert(tables, Policy)


def parse_toml(text: str, path: str) -> dict[str, Any]:
    fix = 'Write `key = value` under a [table], with text in straight "quotes".'
    try:
        if not _DEEP_KEY.search(text):
            return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # As repr() writes it, a pasted no-break space or a stray carriage return can be seen.
        at = re.search(r"at line ([0-9]+)", str(error))
        line = f" The line is {_quoted(text.split(chr(10)), int(at[1]) - 1, 80)}." if at else ""
        raise bad_usage(path, f"Not TOML: {error}.{line}", fix) from None
    except ValueError:
        raise bad_usage(path, "A number in it is too long.", "Check its values.") from None
    except RecursionError:
        pass
    raise bad_usage(path, "Its parts are nested too deeply: a policy has four levels.", fix)


def _quoted(lines: list[str], index: int, length: int) -> str:
    # Here, so that a check with a sound policy starts without it.
    from linproof.core.credentials.masking import masked_line

    return repr(masked_line(lines, index)[:length])


def _errors(
    where: str, table: object, kind: type[msgspec.Struct], checks: Collection[str]
) -> Iterator[tuple[str, str]]:
    if not isinstance(table, dict):
        example = "{ warn = 40, fail = 30 }" if kind is Floor else f"[{where}] on a line of its own, and its keys below"
        yield f"{where} is a value, and must be a table.", f"Write {example}."
        return
    for key, value in table.items():
        name = f"{where}.{key}" if where else key
        if key not in kind.__struct_fields__:
            yield f"{name} is not a key of the policy.", _right_key(key, value, kind)
        elif kind is Policy and key == "learned":
            yield from _learned_errors(value, checks)
        elif kind is Policy and key != "format":
            inner = TABLES[key]
            for title, each in _tables(key, value).items():
                yield from _errors(title, each, inner, checks)
        elif key in _FLOORS:
            yield from _errors(name, value, Floor, checks)
        else:
            yield from _value_errors(name, key, value, kind, checks)


def _learned_errors(tables: object, checks: Collection[str]) -> Iterator[tuple[str, str]]:
    fix = "Remove it, and learn again with `linproof report --learn`."
    if not isinstance(tables, list):
        yield "learned must be a list of [[learned]] tables.", fix
        return
    for table in tables:
        yield from _errors("learned", table, Learned, checks)
        for field in msgspec.structs.fields(Learned):
            if field.required and isinstance(table, dict) and field.name not in table:
                yield f"A [[learned]] table lacks {field.name}.", fix


def _tables(key: str, value: Any) -> dict[str, object]:
    if key in ("host", "model") and isinstance(value, dict):
        return {f'{key}."{name}"': table for name, table in value.items()}
    return {f'{key}."NAME"' if key in ("host", "model") else key: value}


def _right_key(key: str, value: object, kind: type[msgspec.Struct]) -> str:
    for table, home in _HOMES.items():
        if key in table.__struct_fields__ and isinstance(value, dict) == (key in _FLOORS):
            return f"Move it under {home}."
    return suggestion(key, kind.__struct_fields__)


def _value_errors(
    name: str, key: str, value: Any, kind: type[msgspec.Struct], checks: Collection[str]
) -> Iterator[tuple[str, str]]:
    try:
        msgspec.convert(value, kind.__annotations__[key])
    except msgspec.ValidationError as error:
        allowed = re.search(r"Literal\[(.*?)\]", str(kind.__annotations__[key]))
        reason = str(error).partition(" - at ")[0].replace(" | null", "")
        fix = f"Write one of: {allowed[1]}." if allowed else "Quote text, and not numbers, true or false."
        yield f"{name} cannot be {_quoted([str(value)], 0, 60)}: {reason}.", fix
        return
    if key == "skip":
        unknown = (check for check in value if check not in checks)
        yield from (
            (f"{name} names {_quoted([check], 0, 60)}, which is no check.", suggestion(check, checks))
            for check in unknown
        )


_EXEMPTIONS = ("skip", "harmless_xids", "timeout_seconds")
_TYPES = {**GpuPolicy.__annotations__, **NodePolicy.__annotations__}
_MOST_LINES = 2000
# A check is switched off only by a name that is this much like its own. A looser guess could hide a fault.
_A_LETTER_OR_TWO = 0.85
Table = dict[str, Any]


def _meant(word: object, known: Collection[str], likeness: float = 0.6) -> str | None:
    return next(iter(get_close_matches(str(word)[:100].lower(), known, n=1, cutoff=likeness)), None)


def _is_valid(key: str, value: object) -> bool:
    try:
        msgspec.convert(value, _TYPES[key])
    except msgspec.ValidationError:
        return False
    return True


def _entries(table: Table) -> Iterator[tuple[str, Any]]:
    """Every key and value in it, at any depth."""
    for key, value in table.items():
        yield key, value
        if isinstance(value, dict):
            yield from _entries(value)


def _line_by_line(text: str) -> Table:
    """Of a file that is not TOML. Which table a line belongs to is then not known."""
    lines: Table = {}
    for number, line in enumerate(text.splitlines()[:_MOST_LINES]):
        with contextlib.suppress(tomllib.TOMLDecodeError, ValueError, RecursionError):
            lines[f"line {number}"] = tomllib.loads(line[:1000])
    return lines


def _read(path: str) -> Table:
    text = ""
    try:
        return parse_toml(text := read_text(path, LIMIT_BYTES, "a policy"), path)
    except UsageError:
        return _line_by_line(text)


def _exemptions(doubted: list[tuple[str, Any]], checks: Collection[str]) -> Table:
    found: Table = {"skip": [], "harmless_xids": []}
    for key, value in doubted:
        items = value if isinstance(value, list) else [value]
        if key == "skip":
            found[key] += filter(None, (_meant(item, checks, _A_LETTER_OR_TWO) for item in items))
        elif key == "harmless_xids":
            found[key] += (int(text) for text in map(str, items) if text.isascii() and text.isdigit() and len(text) < 6)
        elif key == "timeout_seconds" and _is_valid(key, value):
            found[key] = value
        elif key == "nvlinks":
            # The site may have fewer links than the default expects.
            found["skip"].append("nvlink-state")
    return found


def salvage_policy(path: str, checks: Collection[str]) -> Policy:
    """The sound part of a policy that `load_policy` has refused. `checks` are the names that `skip` may hold."""
    kept: dict[tuple[str, str], Table] = {}
    doubts: list[tuple[str, Any]] = []
    for title, value in _read(path).items():
        tables = value if title in ("host", "model") and isinstance(value, dict) else {"": value}
        for name, table in tables.items() if title not in ("format", "learned", "cluster") else ():
            if title not in TABLES or not isinstance(table, dict):
                doubts += _entries({name or title: table})
                continue
            for key, item in table.items():
                is_sound = key in TABLES[title].__struct_fields__ and _is_valid(key, item)
                if is_sound and (key != "skip" or set(item) <= set(checks)):
                    kept.setdefault((title, name), {})[key] = item
                else:
                    doubts += _entries({key: item})
    doubted = [(meant, value) for key, value in doubts[:_MOST_LINES] if (meant := _meant(key, _TYPES))]
    dropped, exemptions = {key for key, _ in doubted} - set(_EXEMPTIONS), _exemptions(doubted, checks)

    policy: Table = {}
    for (title, name), table in {("node", ""): {}, **kept}.items():
        table = {key: value for key, value in table.items() if key not in dropped}
        for key, value in exemptions.items() if TABLES[title] is NodePolicy else ():
            if title == "node" or key in table:
                table[key] = [*table.get(key, ()), *value] if isinstance(value, list) else value
        policy[title] = {**policy.get(title, {}), name: table} if title in ("host", "model") else table
    return msgspec.convert(policy, Policy)
