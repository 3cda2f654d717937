"""Read the policy's TOML file. An unknown key is an error, since a typo could silently switch a check off."""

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
from linproof.hardware.configuration import COMPARED, GROUPS
from linproof.policy.site import ClusterPolicy, Floor, GpuPolicy, Learned, LearnedRate, NodePolicy, Policy

_SITE_FILE = "/etc/linproof/policy.toml"
POLICY_VARIABLE = "LINPROOF_POLICY"
LIMIT_BYTES = 1 << 20
_TABLES: dict[str, type[msgspec.Struct]] = {
    "node": NodePolicy,
    "host": NodePolicy,
    "gpu": GpuPolicy,
    "model": GpuPolicy,
    "cluster": ClusterPolicy,
}
_HEADERS = {GpuPolicy: '[gpu] or [model."NAME"]', NodePolicy: '[node] or [host."PATTERN"]', ClusterPolicy: "[cluster]"}
# These hold a table for each pattern of host names, or for each model.
_NESTED = ("host", "model")
_TYPES = {**GpuPolicy.__annotations__, **NodePolicy.__annotations__}
_FLOORS = {key for key, kind in _TYPES.items() if kind == Floor | None} | {"floor"}
_LEARNED: dict[str, type[msgspec.Struct]] = {"learned": Learned, "learned_rate": LearnedRate}
_EXEMPTIONS = ("skip", "harmless_xids", "timeout_seconds")
# A misspelt name switches a check off only if it is this much like the check's name. A looser guess could hide a fault.
_SKIP_LIKENESS = 0.85
_MOST_ERRORS, _MOST_LINES = 20, 2000
# tomllib's time grows with the square of a key's parts.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){32}""")
Table = dict[str, Any]


def _closest(word: object, known: Collection[str], likeness: float = 0.6) -> str | None:
    return next(iter(get_close_matches(str(word)[:100].lower(), known, n=1, cutoff=likeness)), None)


def suggestion(word: str, known: Collection[str]) -> str:
    return f"Did you mean {near}?" if (near := _closest(word, known)) else f"Write one of: {', '.join(known)}."


def policy_path(given: str | None) -> str | None:
    """Return the policy file to use. One that exists but cannot be read is returned too, so that it gives an error."""
    if given is not None:
        return given
    return os.environ.get(POLICY_VARIABLE) or (_SITE_FILE if os.path.lexists(_SITE_FILE) else None)


def load_policy(path: str | None, checks: Collection[str]) -> Policy:
    """Read a policy, or raise UsageError with its mistakes. `checks` are the names that `skip` may hold."""
    if path is None:
        return Policy()
    tables = _parse_toml(read_text(path, LIMIT_BYTES, "a policy"), path)
    if errors := list(islice(_errors("", tables, Policy, checks), _MOST_ERRORS)):
        raise UsageError(*(Finding("bad-usage", "fail", path, *error) for error in errors))
    return msgspec.convert(tables, Policy)


def _parse_toml(text: str, path: str) -> Table:
    fix = 'Write `key = value` under a [table], with text in straight "quotes".'
    try:
        if not _DEEP_KEY.search(text):
            return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # The line is quoted by repr(), which shows a pasted no-break space or a stray carriage return.
        at = re.search(r"at line ([0-9]+)", str(error))
        line = f" The line is {_quoted(text.split(chr(10)), int(at[1]) - 1, 80)}." if at else ""
        if str(error).startswith(("Cannot declare", "Cannot overwrite")):
            fix = "Each table and key may stand only once. Merge this one with the first of its name."
        raise bad_usage(path, f"Not TOML: {error}.{line}", fix) from None
    except ValueError:
        raise bad_usage(path, "A number in it is too long.", "Check its values.") from None
    except RecursionError:
        pass
    raise bad_usage(path, "Its parts are nested too deeply: a policy has four levels.", fix)


def _quoted(lines: list[str], index: int, length: int) -> str:
    # Imported only for an error, so that a check starts faster.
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
            yield f"{name} is not a key of the policy.", _fix_for_key(key, value, kind)
        elif key in _LEARNED:
            yield from _learned_errors(key, value, checks)
        elif key in _NESTED:
            for title, each in value.items() if isinstance(value, dict) else [("NAME", value)]:
                yield from _errors(f'{key}."{title}"', each, _TABLES[key], checks)
        elif key in _TABLES:
            yield from _errors(key, value, _TABLES[key], checks)
        elif key in _FLOORS:
            yield from _errors(name, value, Floor, checks)
        else:
            yield from _value_errors(name, key, value, kind.__annotations__[key], checks)


def _learned_errors(key: str, tables: object, checks: Collection[str]) -> Iterator[tuple[str, str]]:
    fix = "Remove it, and learn again with `linproof report --learn`."
    if not isinstance(tables, list):
        yield f"{key} must be a list of [[{key}]] tables.", fix
        return
    for table in tables:
        yield from _errors(key, table, _LEARNED[key], checks)
        for field in msgspec.structs.fields(_LEARNED[key]):
            if field.required and isinstance(table, dict) and field.name not in table:
                yield f"A [[{key}]] table lacks {field.name}.", fix


def _fix_for_key(key: str, value: object, kind: type[msgspec.Struct]) -> str:
    for table, header in _HEADERS.items():
        if key in table.__struct_fields__ and isinstance(value, dict) == (key in _FLOORS):
            return f"Move it under {header}."
    return suggestion(key, kind.__struct_fields__)


def _why_invalid(value: object, kind: Any) -> str | None:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        return str(error).partition(" - at ")[0].replace(" | null", "")
    except UnicodeError:
        return "It has bytes that are not UTF-8"
    return None


def _value_errors(name: str, key: str, value: Any, kind: Any, checks: Collection[str]) -> Iterator[tuple[str, str]]:
    if reason := _why_invalid(value, kind):
        allowed = re.search(r"Literal\[(.*?)\]", str(kind))
        fix = f"Write one of: {allowed[1]}." if allowed else "Put text in quotes, but not numbers, true or false."
        if "`array" in reason:
            fix = f"Write a list: {key} = [A, B]"
        yield f"{name} cannot be {_quoted([str(value)], 0, 60)}: {reason}.", fix
    elif key == "skip":
        for check in (check for check in value if check not in checks):
            yield f"{name} names {_quoted([check], 0, 60)}, which is not a check.", suggestion(check, checks)
    elif key in ("same", "may_differ"):
        known = (*GROUPS, *COMPARED)
        for setting in (setting for setting in value if setting not in known):
            yield (
                f"{name} names {_quoted([setting], 0, 60)}, which is not a setting.",
                suggestion(setting, known),
            )


def _entries(table: Table) -> Iterator[tuple[str, Any]]:
    """Yield every key and value of a table, at any depth."""
    for key, value in table.items():
        yield key, value
        if isinstance(value, dict):
            yield from _entries(value)


def _read_leniently(path: str) -> Table:
    """Read the file as TOML or else line by line. The table to which a line belongs is then unknown."""
    text, lines = "", Table()
    with contextlib.suppress(UsageError):
        return _parse_toml(text := read_text(path, LIMIT_BYTES, "a policy"), path)
    for number, line in enumerate(text.splitlines()[:_MOST_LINES]):
        with contextlib.suppress(ValueError, RecursionError):
            lines[f"line {number}"] = tomllib.loads(line[:1000])
    return lines


def _exemptions(guessed: list[tuple[str, Any]], checks: Collection[str]) -> Table:
    """Return the exemptions that these invalid entries were probably meant to make."""
    found: Table = {"skip": [], "harmless_xids": []}
    for key, value in guessed:
        items = value if isinstance(value, list) else [value]
        if key == "skip":
            found[key] += filter(None, (_closest(item, checks, _SKIP_LIKENESS) for item in items))
        elif key == "harmless_xids":
            found[key] += (int(text) for text in map(str, items) if text.isascii() and text.isdigit() and len(text) < 6)
        elif key == "timeout_seconds" and not _why_invalid(value, _TYPES[key]):
            found[key] = value
        elif key == "nvlinks":
            # The site may have fewer links than the default expects.
            found["skip"].append("nvlink-state")
    return found


def salvage_policy(path: str, checks: Collection[str]) -> Policy:
    """Return the valid part of a policy that `load_policy` has refused. A key with a mistake is dropped everywhere."""
    kept: dict[tuple[str, str], Table] = {}
    invalid: list[tuple[str, Any]] = []
    for title, value in _read_leniently(path).items():
        tables = value if title in _NESTED and isinstance(value, dict) else {"": value}
        for name, table in tables.items() if title not in ("format", "cluster", *_LEARNED) else ():
            if title not in _TABLES or not isinstance(table, dict):
                invalid += _entries({name or title: table})
                continue
            for key, item in table.items():
                is_valid = key in _TABLES[title].__struct_fields__ and not _why_invalid(item, _TYPES[key])
                if is_valid and (key != "skip" or set(item) <= set(checks)):
                    kept.setdefault((title, name), {})[key] = item
                else:
                    invalid += _entries({key: item})
    guessed = [(meant, value) for key, value in invalid[:_MOST_LINES] if (meant := _closest(key, _TYPES))]
    dropped, exemptions = {key for key, _ in guessed} - set(_EXEMPTIONS), _exemptions(guessed, checks)

    policy: Table = {}
    for (title, name), table in {("node", ""): {}, **kept}.items():
        table = {key: value for key, value in table.items() if key not in dropped}
        for key, value in exemptions.items() if _TABLES[title] is NodePolicy else ():
            if title == "node" or key in table:
                table[key] = [*table.get(key, ()), *value] if isinstance(value, list) else value
        policy[title] = {**policy.get(title, {}), name: table} if title in _NESTED else table
    return msgspec.convert(policy, Policy)
