"""The numbers and units in a power log. A number that could have two values is refused."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from linproof.core.errors import bad_usage
from linproof.submission.options import LogOptions

_CELL = re.compile(r"([+-]?[0-9.,][0-9.,' ]{0,40}?)([Ee][+-]?[0-9]{1,3})? ?([A-Za-zμ][A-Za-z-]{0,14})?")
# By the decimal mark: a number with it, and what may separate its thousands.
_FORMS = {
    mark: (re.compile(rf"[+-]?(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{groups}][0-9]{{3}})+)(?:[{decimal}][0-9]*)?"), groups)
    for mark, decimal, groups in (("point", ".", ",' "), ("comma", ",", ".' "))
}
_PREFIXES = {"": 1.0, "k": 1e3, "kilo": 1e3, "mega": 1e6, "milli": 1e-3, "u": 1e-6, "μ": 1e-6, "micro": 1e-6}
_UNIT = re.compile(
    r"(?<![^\W\d_])((?:k|kilo|mega|milli|micro)[ _-]?|[muμ])?"
    r"(?:(wh|watt[ _-]?hours?)|(j|joules?)|w|watts?)(?![^\W\d_])",
    re.IGNORECASE,
)


class Unit(NamedTuple):
    # The watts in one of it, or the joules.
    scale: float
    is_energy: bool


def _unit(match: re.Match[str]) -> Unit | None:
    prefix = (match[1] or "").rstrip(" _-")
    # Only the case tells milliwatts from megawatts, and "mw" has lost it.
    if prefix in ("m", "M") and match[0][1].islower():
        return None
    scale = {"m": 1e-3, "M": 1e6}.get(prefix) or _PREFIXES[prefix.lower()]
    return Unit(scale * (3600 if match[2] else 1), bool(match[2] or match[3]))


@lru_cache(maxsize=1024)
def unit_named(word: str) -> Unit | None:
    match = _UNIT.fullmatch(word)
    return _unit(match) if match else None


def unit_in(heading: str) -> Unit | None:
    """Return the unit in a heading such as `Power (kW)`, `Pwr.kW` or `PowerConsumedWatts`.

    A rack may be called J or W too, so a unit in brackets comes first, and then the last one.
    """
    for bracketed in re.findall(r"[(\[] ?([^()\[\]]{1,20}?) ?[)\]]", heading):
        if unit := unit_named(bracketed):
            return unit
    matches = list(_UNIT.finditer(re.sub(r"(?<=[a-z]{3})(?=Watt|Joule|K[Ww]|W$)", " ", heading)))
    return _unit(matches[-1]) if matches else None


class Number(NamedTuple):
    # Its value under each decimal mark that it fits.
    values: dict[str, float]
    # The word after it.
    unit: str


@lru_cache(maxsize=4096)
def number_in(cell: str) -> Number | None:
    if not (match := _CELL.fullmatch(cell)) or not any(map(str.isdigit, match[1])):
        return None
    values = {
        mark: float(re.sub(f"[{groups}]", "", match[1]).replace(",", ".") + (match[2] or ""))
        for mark, (form, groups) in _FORMS.items()
        if form.fullmatch(match[1])
    }
    return Number(values, match[3] or "") if values else None


def _marks(numbers: Iterable[Number | None]) -> set[str]:
    """Return the decimal marks of the numbers that can have only one."""
    return {mark for each in numbers if each and len(each.values) == 1 for mark in each.values}


def decimal_mark(cells: Iterable[tuple[int, str]], others: Iterable[str], separator: str, log: LogOptions) -> str:
    """Return the decimal mark of a column, whose `cells` come with their lines. `others` are cells from elsewhere."""
    numbers = [(line, cell, number) for line, cell in cells if (number := number_in(cell))]
    marks = [log.decimal] if log.decimal else list(_FORMS)
    for line, cell, number in numbers:
        if not (marks := [mark for mark in marks if mark in number.values]):
            evidence = f"{cell!r} does not have the decimal {log.decimal or 'mark of the lines above'}."
            raise bad_usage(f"{log.file}, line {line}", evidence, "Write all numbers alike, and check --decimal.")
    unclear = [(line, cell) for line, cell, number in numbers if len({number.values[mark] for mark in marks}) > 1]
    if not unclear:
        return marks[0]
    if len(elsewhere := _marks(map(number_in, others))) == 1:
        return elsewhere.pop()
    # Where a point separates thousands, the comma is the decimal mark, and so does not separate cells.
    if separator == "," and not any("," in cell for _, cell in unclear):
        return "point"
    line, cell = unclear[0]
    evidence = f"The mark in {cell!r} may separate either decimals or thousands."
    raise bad_usage(f"{log.file}, line {line}", evidence, "Add --decimal point or --decimal comma.")
