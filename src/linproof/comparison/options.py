"""The options of `linproof compare`."""

import re
from typing import Annotated

from linproof.core.errors import bad_usage
from linproof.core.options import NUMBER, JsonFile, Option, Options, bad_value, paths
from linproof.core.text import count_of

_MOST_PERCENT = 50


def _two_paths(flag: str, value: object) -> tuple[str, ...]:
    if len(names := paths(flag, value)) != 2:
        fix = "Name two JSON files of one command, or two burns, the earlier one first."
        raise bad_usage("BEFORE AFTER", f"It takes two names, and got {count_of(len(names), 'name')}.", fix)
    return names


def _percent(flag: str, value: object) -> float:
    match = re.fullmatch(NUMBER + " ?%?", str(value).strip())
    if not (match and 0 < float(match[1]) <= _MOST_PERCENT):
        raise bad_value(flag, value, f"a percentage above 0 and up to {_MOST_PERCENT}", "Write 2 or 0.5.")
    return float(match[1])


class CompareOptions(Options, frozen=True, kw_only=True):
    files: Annotated[
        tuple[str, ...],
        Option(
            "Two JSON files of `run`, `bench`, `check` or `inventory`, or two burns, as folders or JSON.",
            "BEFORE AFTER",
            _two_paths,
            is_argument=True,
        ),
    ]
    scatter: Annotated[
        float | None,
        Option(
            "The standard deviation of one run's rate that is assumed until repeats or like GPUs show it. "
            "Default: 1 for a GPU's own work, 3 for the rest, and more for short runs.",
            "PERCENT",
            _percent,
        ),
    ] = None
    json: JsonFile = None
