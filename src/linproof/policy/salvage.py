"""What can still be trusted of a policy with a mistake in it, for the checks that guard a node unattended.

A hardware fault must still drain the node, and the mistake must not. So an expectation that the mistake may have
touched is dropped from every table, and an exemption is kept even where its name is mistyped.
"""

import contextlib
import tomllib
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import Any

import msgspec

from linproof.core.errors import UsageError
from linproof.core.files import read_text
from linproof.policy.site import GpuPolicy, NodePolicy, Policy
from linproof.policy.site_file import LIMIT_BYTES, TABLES, parse_toml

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
