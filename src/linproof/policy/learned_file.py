"""Write learned limits into a policy file. The site's own settings and comments stay as they are."""

from collections.abc import Sequence
from typing import Any

import msgspec
import tomlkit
from msgspec.structs import replace
from tomlkit.items import AoT, Table

from linproof.policy.site import Learned, Policy, highest_floor


def tightened(old: Learned | None, new: Learned) -> Learned:
    """Return the stricter of each limit. If limits could loosen, they would follow a fleet's slow decay."""
    if old is None:
        return new
    floor = highest_floor(old.linpack_gflops, new.linpack_gflops)
    degrees = min(filter(None, (old.warn_temperature, new.warn_temperature)), default=None)
    return replace(old if floor == old.linpack_gflops else new, linpack_gflops=floor, warn_temperature=degrees)


def _without_nulls(table: dict[str, Any]) -> dict[str, Any]:
    """Drop empty values, since TOML has no null."""
    inner = {key: _without_nulls(value) if isinstance(value, dict) else value for key, value in table.items()}
    return {key: value for key, value in inner.items() if value not in (None, {})}


def _fill(table: Table, limits: Learned) -> Table:
    floor = tomlkit.inline_table()
    floor.update(_without_nulls(msgspec.to_builtins(limits.linpack_gflops)))
    table.update(_without_nulls(msgspec.to_builtins(limits)) | {"linpack_gflops": floor})
    return table


def policy_text(policy: Policy) -> str:
    text = tomlkit.dumps(_without_nulls(msgspec.to_builtins(replace(policy, learned=()))) | {"learned": tomlkit.aot()})
    return with_learned(text, policy.learned)


def with_learned(text: str, limits: Sequence[Learned]) -> str:
    """Return the text of a valid policy with these limits added or updated."""
    policy = tomlkit.parse(text)
    if not isinstance(tables := policy.get("learned"), AoT):
        tables = tomlkit.aot()
        tables.extend(map(dict, policy.pop("learned", ())))
        policy["learned"] = tables
    for each in limits:
        if existing := [table for table in tables if (table["hardware"], table["n"]) == (each.hardware, each.n)]:
            _fill(existing[0], each)
        else:
            tables.append(table := _fill(tomlkit.table(), each))
            table.trivia.indent = "\n"
    return tomlkit.dumps(policy)
