"""Write learned limits into a policy file. The site's own settings and comments stay as they are."""

from collections.abc import Sequence
from typing import Any

import msgspec
import tomlkit
from msgspec.structs import replace
from tomlkit.items import AoT, Table

from linproof.policy.site import Learned, LearnedRate, Policy, highest_floor

_TABLES = {Learned: "learned", LearnedRate: "learned_rate"}


def tightened(old: Learned | LearnedRate | None, new: Learned | LearnedRate) -> Learned | LearnedRate:
    """Return the stricter of each limit. If limits could loosen, they would follow a fleet's slow decay."""
    if isinstance(old, LearnedRate) and isinstance(new, LearnedRate):
        highest = highest_floor(old.floor, new.floor)
        return old if highest == old.floor else replace(new, floor=highest)
    if not (isinstance(old, Learned) and isinstance(new, Learned)):
        return new
    floor = highest_floor(old.linpack_gflops, new.linpack_gflops)
    degrees = min(filter(None, (old.warn_temperature, new.warn_temperature)), default=None)
    return replace(old if floor == old.linpack_gflops else new, linpack_gflops=floor, warn_temperature=degrees)


def _without_nulls(table: dict[str, Any]) -> dict[str, Any]:
    """Drop empty values, since TOML has no null."""
    inner = {key: _without_nulls(value) if isinstance(value, dict) else value for key, value in table.items()}
    return {key: value for key, value in inner.items() if value not in (None, {})}


def _fill(table: Table, limits: Learned | LearnedRate) -> Table:
    for key, value in _without_nulls(msgspec.to_builtins(limits)).items():
        if isinstance(value, dict):
            table[key] = floor = tomlkit.inline_table()
            floor.update(value)
        else:
            table[key] = value
    return table


def policy_text(policy: Policy) -> str:
    settings = _without_nulls(msgspec.to_builtins(policy))
    text = tomlkit.dumps({key: value for key, value in settings.items() if key not in _TABLES.values()})
    return with_learned(text, policy.learned_limits)


def with_learned(text: str, limits: Sequence[Learned | LearnedRate]) -> str:
    """Return the text of a valid policy with these limits added or updated."""
    policy = tomlkit.parse(text)
    for each in limits:
        name = _TABLES[type(each)]
        if not isinstance(tables := policy.get(name), AoT):
            tables = tomlkit.aot()
            tables.extend(map(dict, policy.pop(name, ())))
            policy[name] = tables
        if existing := [table for table in tables if msgspec.convert(table.unwrap(), type(each)).key == each.key]:
            _fill(existing[0], each)
        else:
            tables.append(table := _fill(tomlkit.table(), each))
            table.trivia.indent = "\n"
    return tomlkit.dumps(policy)
