"""The options of `linproof submit`."""

import re
from collections.abc import Iterable, Mapping
from datetime import UTC, timedelta, timezone, tzinfo
from functools import lru_cache
from itertools import combinations
from typing import Annotated, Any, NamedTuple, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from linproof.core.errors import bad_usage
from linproof.core.options import (
    NUMBER,
    JsonFile,
    Option,
    Options,
    Parser,
    bad_value,
    choice,
    flag_of,
    path,
    paths,
    seconds,
    whole_number,
)
from linproof.core.overwriting import is_same_file
from linproof.core.text import count_of

# The headings in the help.
_LEVEL_1, _LOGS = "What only the site knows", "Reading a log (give each once, or once for each log)"
UNITS = ("W", "kW", "MW", "J", "kJ", "MJ", "Wh", "kWh", "MWh")
ALL, INCLUDED = "all", "included"
_STATEMENTS = ("measured_nodes", "interconnect", "conversion_loss", "meter_accuracy", "meter_sampling")
_MOST_PERCENT = 50


@lru_cache(maxsize=64)
def fixed_zone(text: str) -> tzinfo | None:
    """Return the zone that `Z`, `UTC`, `+02:00`, `-0530` or `UTC+2` names, or None."""
    match = re.fullmatch(r"(?:Z|UTC|GMT)? ?(?:([+-])(1[0-4]|0?[0-9])(?::?([0-5][0-9]))?)?", text, re.IGNORECASE)
    if not (text and match):
        return None
    offset = timedelta(hours=int(match[2] or 0), minutes=int(match[3] or 0))
    return timezone(-offset if match[1] == "-" else offset) if offset else UTC


def _zone(flag: str, value: object) -> tzinfo:
    if isinstance(value, ZoneInfo | timezone):
        return value
    try:
        return fixed_zone(str(value).strip()) or ZoneInfo(str(value).strip())
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise bad_value(flag, value, "a time zone", "Write Europe/Berlin, UTC or +02:00.") from None


def _offset(flag: str, value: object) -> float:
    text = f"{value:.9f}" if isinstance(value, float) else str(value).strip()
    if not (match := re.fullmatch(f"([+-]?){NUMBER} ?([smh]?)", text)):
        raise bad_value(flag, value, "a difference in time", "Write 90s if the meter is ahead, or -2m if it is behind.")
    return float(match[1] + match[2]) * {"m": 60, "h": 3600}.get(match[3], 1)


def _encoding(flag: str, value: Any) -> str:
    try:
        "text".encode(value).decode(value)
    except (LookupError, TypeError, ValueError):
        raise bad_value(flag, value, "an encoding", "Write utf-16, cp1252 or shift-jis.") from None
    return str(value)


def _heading(flag: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise bad_value(flag, value, "the heading or number of a column", "Copy it from the log.")
    return str(value)


def _percent(flag: str, value: object) -> float:
    match = re.fullmatch(NUMBER + " ?%?", str(value).strip())
    if not (match and float(match[1]) <= _MOST_PERCENT):
        raise bad_value(flag, value, f"a percentage from 0 to {_MOST_PERCENT}", "Write 2 or 0.5.")
    return float(match[1])


def _nodes(flag: str, value: object) -> int | str:
    if str(value) != ALL and not str(value).strip().isdigit():
        raise bad_value(flag, value, "a number of nodes", "Write all, or plain digits.")
    return ALL if str(value) == ALL else whole_number(1)(flag, value)


def _interconnect(flag: str, value: object) -> float | str:
    """Parse `included`, or a power. A number is in watts, and text must have a unit."""
    text = f"{value}W" if isinstance(value, int | float) else str(value).strip()
    if match := re.fullmatch(NUMBER + " ?([kM]?)W", text):
        return float(match[1]) * {"k": 1e3, "M": 1e6}.get(match[2], 1)
    if text != INCLUDED:
        raise bad_value(flag, value, "a power", "Write 750W or 1.5kW, or included if the logs measure it.")
    return INCLUDED


def _repeated(help: str, metavar: str, parse: Parser, group: str | None = _LOGS) -> Option:
    def parse_each(flag: str, value: object) -> tuple[Any, ...]:
        values = value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
        return tuple(parse(flag, each) for each in values)

    return Option(help, metavar, parse_each, group=group, entries=tuple)


def _repeated_choice(help: str, *words: str) -> Option:
    single = choice(help, words)
    return _repeated(help, single.metavar, single.parse)


class LogOptions(NamedTuple):
    """How to read one log. None is what the user did not say."""

    file: str
    time_zone: tzinfo | None = None
    clock_offset: float | None = None
    date_order: str | None = None
    unit: str | None = None
    decimal: str | None = None
    encoding: str | None = None


class SubmitOptions(Options, frozen=True, kw_only=True):
    run: Annotated[str | None, Option("The JSON of `linproof run` or `xhpl`.", "RUN", path, is_argument=True)] = None
    power: Annotated[
        tuple[str, ...],
        Option(
            "The CSV log of a meter or PDU. Repeat it to add up several. Default: the nodes' own meters.",
            "LOG",
            paths,
            entries=tuple,
        ),
    ] = ()
    column: Annotated[
        tuple[str, ...],
        _repeated(
            "The heading or number of a column to add up. Repeat it, or write `*` for any text. "
            "Default: a log's only column of power, or else of energy.",
            "NAME",
            _heading,
            None,
        ),
    ] = ()
    meter_column: Annotated[
        str | None, Option("The column that names each row's meter, if a log has several to add up.", "NAME", _heading)
    ] = None
    json: JsonFile = None
    measured_nodes: Annotated[
        int | str | None, Option("How many of the run's nodes the logs measure.", "all|COUNT", _nodes, group=_LEVEL_1)
    ] = None
    interconnect: Annotated[
        float | str | None,
        Option(
            "`included` if the logs measure the network too, or else its highest specified power, such as 1.5kW.",
            "included|POWER",
            _interconnect,
            group=_LEVEL_1,
        ),
    ] = None
    conversion_loss: Annotated[
        float | None,
        Option(
            "The share of the power that is lost before it reaches the meters. 0 if they are upstream of the supplies.",
            "PERCENT",
            _percent,
            group=_LEVEL_1,
        ),
    ] = None
    meter_accuracy: Annotated[
        float | None, Option("The documented error of the least exact meter.", "PERCENT", _percent, group=_LEVEL_1)
    ] = None
    meter_sampling: Annotated[
        float | None,
        Option("The time between the samples that a meter averages.", "DURATION", seconds(3600), group=_LEVEL_1),
    ] = None
    time_zone: Annotated[
        tuple[tzinfo, ...], _repeated("The zone of times that name none: Europe/Berlin, UTC or +02:00.", "ZONE", _zone)
    ] = ()
    clock_offset: Annotated[
        tuple[float, ...],
        _repeated(
            "How far the meter's clock is ahead of the first node's: 90s, or -2m if behind.", "DURATION", _offset
        ),
    ] = ()
    date_order: Annotated[
        tuple[str, ...], _repeated_choice("The order in a date such as 03/04/26.", "dmy", "mdy", "ymd")
    ] = ()
    unit: Annotated[tuple[str, ...], _repeated_choice("The unit of columns that name none.", *UNITS)] = ()
    decimal: Annotated[
        tuple[str, ...], _repeated_choice("The decimal mark, if all numbers are like 1,234.", "point", "comma")
    ] = ()
    encoding: Annotated[tuple[str, ...], _repeated("Such as utf-16. Default: utf-8.", "NAME", _encoding)] = ()

    def completed(self, given: Mapping[str, object]) -> Self:
        if self.run is None:
            raise bad_usage("RUN", "No file is named.", "Name the JSON that `linproof run --json FILE` has written.")
        for name in ("column", "meter_column", "measured_nodes", *LogOptions._fields[1:]):
            if getattr(self, name) and not self.power:
                raise bad_usage(flag_of(name), "It describes a log, and none is named.", "Add --power LOG.")
        if self.interconnect == INCLUDED and not self.power:
            fix = "Give its highest specified power, or add --power LOG."
            raise bad_usage("--interconnect", "The nodes' own meters do not include the network.", fix)
        for name in LogOptions._fields[1:]:
            if len(values := getattr(self, name)) not in (0, 1, len(self.power)):
                evidence = f"It has {len(values)} values for {count_of(len(self.power), 'log')}."
                raise bad_usage(flag_of(name), evidence, "Give one for all logs, or one for each, in their order.")
        for first, second in combinations(self.power, 2):
            if is_same_file(first, second):
                raise bad_usage(second, "It is named twice, and would count twice.", "Name each log once.")
        return self

    @property
    def asks_for_power(self) -> bool:
        return bool(self.power) or any(getattr(self, name) is not None for name in _STATEMENTS)

    def logs(self) -> list[LogOptions]:
        settings = [getattr(self, name) or (None,) for name in LogOptions._fields[1:]]
        return [LogOptions(file, *(each[at % len(each)] for each in settings)) for at, file in enumerate(self.power)]
