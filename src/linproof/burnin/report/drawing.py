"""Laying a heat map out for SVG. All cells of one shade are one path, so that a thousand nodes take little room."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from linproof.burnin.report.figures import Scale, scale_of
from linproof.burnin.report.heat_maps import FEW_COLUMNS, HeatMap, Row
from linproof.burnin.report.nodes import BANDS, STATE_SHADES, Cell, Shade
from linproof.core.text import printable

WIDTH = 1000
_TITLES_WIDTH, _ROOM = 190, 808
# A wider map is cut into strips. Up to `_MOST_LABELLED` columns, each has its name, and each cell a tooltip.
_MOST_COLUMNS, _MOST_LABELLED, _LABEL_EVERY = 128, 64, 8
_LONGEST_LABEL, _LETTER_WIDTH = 24, 6.6
_WIDEST_CELL, _WIDE_CELL = 130, 100
_VERDICTS = {shade: state for state, shade in STATE_SHADES.items()}
# The marks keep the shades apart without colour. Each is a path from the middle of a square of side d = 2 r = 4 h.
_MARKS: dict[Shade, str] = {
    "low": "m0 -{r}l{r} {r}l-{r} {r}l-{r} -{r}z",
    "lowest": "m-{r} -{r}h{d}l-{r} {d}z",
    "failed": "m-{r} -{r}l{d} {d}m0 -{d}l-{d} {d}",
    "unshown": "m-{r} {r}l{d} -{d}",
    "passed": "m-{r} 0l{h} {r}L{right} {top}",
    "warning": "m0 -{r}v{r}m0 {h}v{h}",
}
MEANINGS: dict[Shade, str] = {
    "even": f"from {BANDS['even']:.0%} of the median",
    "near": f"from {BANDS['near']:.0%}",
    "low": f"from {BANDS['low']:.0%}",
    "lowest": f"under {BANDS['low']:.0%}",
    "alone": "measured, not compared",
    "unshown": "not measured, or not shown",
    "failed": "failed",
    "warning": "warning",
    "passed": "passed",
}


class Text(NamedTuple):
    x: float
    y: float
    words: str
    shade: str = ""


class Strip(NamedTuple):
    height: float
    cell: tuple[float, float]
    # Paths: the cells and the marks of each shade, and the lines between the cells.
    areas: dict[Shade, str]
    marks: dict[Shade, str]
    grid: str
    titles: list[Text]
    columns: list[Text]
    is_upright: bool
    numbers: list[Text]
    tooltips: list[Text]


def mark(shade: Shade, x: float, y: float, radius: float) -> str:
    """Return the path of a shade's mark around this point, or "" if it has none."""
    sizes = {"r": f"{radius:g}", "d": f"{2 * radius:g}", "h": f"{radius / 2:g}"}
    sizes |= {"right": f"{x + radius:g}", "top": f"{y - radius:g}"}
    return f"M{x:g} {y:g}{_MARKS[shade].format(**sizes)}" if shade in _MARKS else ""


def _shortened(name: str) -> str:
    """Drop the domain of a long name. If it is still too long, cut it in the middle: hosts differ at either end."""
    name, half = printable(name), _LONGEST_LABEL // 2
    name = re.sub(r"\.[A-Za-z]\S*", "", name) if name[_LONGEST_LABEL:] else name
    return name if len(name) <= _LONGEST_LABEL else f"{name[: half - 1]}…{name[-half:]}"


def _words(cell: Cell, scale: Scale | None, width: float) -> str:
    """Return what a cell says if there is room: a rate, and in a wide one also its share or its verdict."""
    is_wide = width >= _WIDE_CELL
    if scale is None:
        return _VERDICTS[cell.shade] * is_wide
    if cell.figure is None:
        return ""
    share = f" ({cell.figure.share:.0%})" if cell.figure.share and is_wide else ""
    return scale.number(cell.figure.rate) + share


def _tooltip(row: Row, column: str, cell: Cell) -> str:
    words = [row.load.format_rate(cell.figure.rate)] if cell.figure and row.load else []
    words += [f"{cell.figure.share:.1%} of the median"] if cell.figure and cell.figure.share else []
    return f"{column}, {row.title}: {', '.join(words + [MEANINGS[cell.shade]] * (cell.shade not in BANDS))}"


def _strip(heat_map: HeatMap, first: int, count: int) -> Strip:
    names = heat_map.columns[first : first + count]
    has_numbers, is_labelled = count <= FEW_COLUMNS, count <= _MOST_LABELLED
    width = min(_ROOM / count // 0.25 * 0.25, _WIDEST_CELL)
    height = 19 if has_numbers else 13
    labels = list(enumerate(map(_shortened, names)))[:: 1 if is_labelled else _LABEL_EVERY]
    longest = _LETTER_WIDTH * max(len(label) for _, label in labels)
    is_upright = longest + 4 > width
    top = round(longest + 10) if is_upright else 20
    areas, marks = defaultdict[Shade, list[str]](list), defaultdict[Shade, list[str]](list)
    titles, numbers, tooltips = list[Text](), list[Text](), list[Text]()
    for line, row in enumerate(heat_map.rows):
        y, cells, x = top + line * height, row.cells[first : first + count], float(_TITLES_WIDTH)
        rates = (cell.figure.rate for cell in cells if cell and cell.figure)
        scale = scale_of(row.load, max(rates, default=0)) if row.load else None
        unit = f", {scale.unit}" if scale and has_numbers and scale.unit not in heat_map.caption + row.title else ""
        titles.append(Text(_TITLES_WIDTH - 6, y + height / 2 + 4, _shortened(row.title) + unit))
        for shade, run in groupby(cell and cell.shade for cell in cells):
            length = width * len(list(run))
            if shade:
                areas[shade].append(f"M{x:g} {y}h{length:g}v{height}h-{length:g}z")
            x += length
        for place, cell in enumerate(cells):
            # In a dense strip, a mark on every node that has passed would hide the few others.
            if cell is None or (cell.shade == "passed" and not is_labelled):
                continue
            x, words = _TITLES_WIDTH + place * width, _words(cell, scale, width) if has_numbers else ""
            if path := mark(cell.shade, x + (8 if words else width / 2), y + height / 2, 3.5 if is_labelled else 2):
                marks[cell.shade].append(path)
            if words:
                numbers.append(Text(x + width - 3, y + height / 2 + 4, words, cell.shade))
            if is_labelled and cell.figure:
                tooltips.append(Text(x, y, _tooltip(row, names[place], cell)))
    bottom, right = top + height * len(heat_map.rows), _TITLES_WIDTH + width * len(names)
    grid = [f"M{_TITLES_WIDTH} {y}H{right:g}" for y in range(top, bottom + 1, height)]
    grid += (f"M{_TITLES_WIDTH + place * width:g} {top}V{bottom}" for place in range(len(names) + 1))
    columns = [Text(_TITLES_WIDTH + (place + 0.5) * width + 4 * is_upright, top - 6, label) for place, label in labels]
    joined = ({shade: "".join(paths) for shade, paths in each.items()} for each in (areas, marks))
    return Strip(
        bottom + 2,
        (width, height),
        next(joined),
        next(joined),
        "".join(grid),
        titles,
        columns,
        is_upright,
        numbers,
        tooltips,
    )


def strips_of(heat_map: HeatMap) -> Iterator[Strip]:
    count = min(len(heat_map.columns), _MOST_COLUMNS)
    return (_strip(heat_map, first, count) for first in range(0, len(heat_map.columns), count or 1))


def shades_in(heat_maps: Iterable[HeatMap]) -> set[Shade]:
    """Return the shades for the key of these maps. If they have any band, it has the whole scale."""
    used = {cell.shade for each in heat_maps for row in each.rows for cell in row.cells if cell}
    return used if used.isdisjoint(BANDS) else used.union(BANDS)
