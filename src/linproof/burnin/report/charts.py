"""The page's charts, as SVG. However large the fleet is, only the units that need attention are named."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from linproof.burnin.analysis.floors import expectation_of
from linproof.burnin.analysis.judge import State
from linproof.burnin.analysis.peers import Peers
from linproof.burnin.analysis.speed import slow_runs
from linproof.burnin.loads import Load, Scope
from linproof.burnin.records import UnitName
from linproof.burnin.report.figures import Scale, scale_of
from linproof.burnin.report.summaries import CampaignReport
from linproof.policy.floors import Expectation

_STYLE: dict[Any, object] = {
    # Names stay text: they are neither drawn as outlines nor read as formulas.
    "svg.fonttype": "none",
    "path.simplify": False,
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
_FLEET, _BAND = "#46627f", "#c9d6e3"
_COLOURS: dict[State, str] = {"passed": _FLEET, "not tested": "#999999", "warning": "#b87400", "failed": "#c62828"}
_MARKERS: dict[State, str] = {"passed": "o", "not tested": "s", "warning": "D", "failed": "X"}
_DASHES = ("-", "--", "-.", ":")
_LINES = ("#c62828", "#e08600", "#6a3d9a", "#00838f", "#2e7d32", "#c2569c", "#795548", "#1565c0")
_MOST_TICKS, _MOST_SPANS, _LONGEST_LABEL = 24, 128, 28
_STRETCHES = 120
# A large fleet has millions of runs. So the band of rates is drawn from some units, and a line from some runs.
_MOST_IN_A_BAND, _MOST_POINTS = 64, 240
_Item = TypeVar("_Item")
_WIDTH, _CROWD = 10.5, 0.95
_TRACED = {"Temperature, °C": "temperature", "Power, W": "watts", "Clock, MHz": "clock_mhz"}

Series = tuple[Sequence[float], Sequence[float]]
# A title, and an SVG.
Chart = tuple[str, str]


def _spaced(items: Sequence[_Item], most: int) -> list[_Item]:
    """Return all items, or at most this many at even steps."""
    return [items[place] for place in range(0, len(items), -(-len(items) // most) or 1)]


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _label(burn: CampaignReport, name: UnitName) -> str:
    host = "".join(letter if letter.isprintable() else "?" for letter in name[0])
    gpu = burn.log.gpu(name)
    return (host if len(host) <= _LONGEST_LABEL else f"{host[:_LONGEST_LABEL]}…") + (f" GPU {gpu.index}" if gpu else "")


def _states(burn: CampaignReport, names: Sequence[UnitName]) -> list[State]:
    """Return the state of each unit. A node with GPUs has the worst state of any of them."""
    states = dict(burn.states)
    for (host, _), state in sorted(states.items(), key=lambda each: list(_COLOURS).index(each[1])):
        states[host, None] = state
    return [states.get(name, "passed") for name in names]


def _named(burn: CampaignReport, names: Sequence[UnitName]) -> list[UnitName]:
    """Return a few units that have findings, the worst first. In a chart of nodes, a GPU's finding names its node."""
    known = set(names)
    findings = [each for each in burn.findings if each.finding.severity != "info" and len(each.hosts) == 1]
    findings.sort(key=lambda each: (each.finding.severity != "fail", each.gpu is None))
    found = (name for each in findings for name in ((each.hosts[0], each.gpu), (each.hosts[0], None)) if name in known)
    return list(dict.fromkeys(found))[: len(_LINES)]


def _expected(burn: CampaignReport, peers: Peers) -> Expectation | None:
    unit = peers.units[0]
    own = burn.log.campaign.policy.for_host(unit.name[0]).linpack_gflops if peers.load is Load.NODE else None
    return expectation_of(burn.log, unit.runs[0], own)


def _dots(axes: Axes, places: list[int], levels: Any, colour: str, marker: str, label: str) -> None:
    """Draw a marker for each unit. Many units become one path of short strokes, which takes a third of the room."""
    if len(places) <= _MOST_SPANS:
        axes.plot(places, levels, marker, color=colour, markersize=6, label=label)
        return
    ends = np.add.outer(places, (0, len(places) / 2000, np.nan)).ravel()
    axes.plot(ends, np.repeat(levels, 3), color=colour, linewidth=1.5, solid_capstyle="round", snap=False, label=label)


def _against_the_fleet(burn: CampaignReport, peers: Peers) -> str:
    figure, scale = Figure((_WIDTH, 3)), scale_of(peers.load, peers.level)
    order = {name: place for place, name in enumerate(burn.log.campaign.hosts)}
    units = sorted(peers.units, key=lambda unit: (order.get(unit.name[0], 0), _label(burn, unit.name)))
    axes, places = figure.subplots(), np.arange(len(units))
    names = [unit.name for unit in units]
    levels, states = np.array([unit.level for unit in units]) / scale.size, _states(burn, names)
    if len(units) <= _MOST_SPANS:
        lows, highs = ([end(unit.rates) / scale.size for unit in units] for end in (min, max))
        axes.vlines(places, lows, highs, color=_BAND, linewidth=3, label="slowest to fastest run")
    for state, colour in _COLOURS.items():
        if chosen := [place for place, each in enumerate(states) if each == state]:
            _dots(axes, chosen, levels[chosen], colour, _MARKERS[state], f"{state} ({len(chosen):,})")
    axes.axhline(peers.level / scale.size, color="#222222", linewidth=0.8, label="median")
    expected = _expected(burn, peers)
    if floor := expected and (expected.floor.fail or expected.floor.warn):
        axes.axhline(floor / scale.size, color=_COLOURS["failed"], linewidth=0.8, linestyle="--", label="floor")

    ticks = places[:: -(-len(units) // _MOST_TICKS)]
    is_slanted = len(ticks) > 6
    labels = [_label(burn, names[place] if len(ticks) == len(units) else (names[place][0], None)) for place in ticks]
    axes.set_xticks(ticks, labels, rotation=35 * is_slanted, ha="right" if is_slanted else "center")
    if len(ticks) < len(units):
        # Names within the crowd would cover each other.
        for name in _named(burn, [unit.name for unit in units if unit.level < _CROWD * peers.level]):
            side = 1 if (place := names.index(name)) < 0.8 * len(units) else -1
            where = {"xytext": (6 * side, 0), "textcoords": "offset points", "ha": "left" if side > 0 else "right"}
            patch = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1}
            axes.annotate(_label(burn, name), (place, levels[place]), va="center", bbox=patch, **where)  # type: ignore[arg-type]
    axes.set(ylabel=scale.unit, xlim=(-0.7 - len(units) / 100, len(units) * 1.01 - 0.3))
    _widen(axes)
    figure.legend(loc="outside right upper")
    return _svg(figure)


def _widen(axes: Axes) -> None:
    """Make the y axis span at least a tenth of its top value, so that noise does not look like a fault."""
    low, high = axes.get_ylim()
    if (lacking := 0.1 * abs(high) - (high - low)) > 0:
        axes.set_ylim(low - lacking / 2, high + lacking / 2)


def _band(axes: Axes, series: Sequence[Series], time: Scale) -> None:
    times, values = (np.concatenate([np.asarray(each[part], np.float32) for each in series]) for part in (0, 1))
    times, values = times[~np.isnan(values)], values[~np.isnan(values)]
    if not times.size:
        return
    stretches = (times * np.float32(_STRETCHES / (times.max() or 1))).astype(np.uint8)
    order = np.argsort(stretches, kind="stable")
    starts = np.flatnonzero(np.diff(stretches[order])) + 1
    middles = np.array([part.mean() for part in np.split(times[order], starts)]) / time.size
    low, middle, high = np.transpose([np.percentile(part, (1, 50, 99)) for part in np.split(values[order], starts)])
    axes.fill_between(middles, low, high, color=_BAND, linewidth=0, label="the others, 1st to 99th percentile")
    axes.plot(middles, middle, color=_FLEET, linewidth=1.2, label="their median")


def _over_time(burn: CampaignReport, peers: Peers | None, gpus: Sequence[UnitName]) -> str:
    log, scale = burn.log, scale_of(peers.load, peers.level) if peers else Scale("", 1)
    time = Scale("s", 1) if log.spent < 600 else Scale("min", 60) if log.spent < 7200 else Scale("h", 3600)
    units = {unit.name: unit for unit in peers.units} if peers else {}

    def rates(name: UnitName) -> Series:
        runs = _spaced(units[name].runs, _MOST_POINTS) if name in units else []
        return [run.at for run in runs], [(run.rate or 0) / scale.size for run in runs]

    sources: dict[str, Callable[[UnitName], Series]] = {f"Rate, {scale.unit}": rates}
    sources |= {title: partial(log.series, name=quantity) for title, quantity in _TRACED.items()}
    names = list(dict.fromkeys((*units, *gpus)))
    panels = {title: get for title, get in sources.items() if any(np.isfinite(get(name)[1]).any() for name in names)}
    named = names if len(names) <= len(_LINES) else _named(burn, names)
    colours = (_FLEET,) if len(names) == 1 else _LINES
    figure, keys = Figure((_WIDTH, 0.6 + 1.5 * len(panels))), dict[str, Artist]()
    all_axes = figure.subplots(len(panels), sharex=True, squeeze=False).flat
    for axes, (title, get) in zip(all_axes, panels.items(), strict=True):
        note = ""
        if len(names) > len(_LINES):
            others = [name for name in names if name not in named]
            sample = _spaced(others, _MOST_IN_A_BAND) if get is rates else others
            _band(axes, list(map(get, sample)), time)
            note = f" (the band is of {len(sample)} of the others)" if len(sample) < len(others) else ""
            keys |= dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
        for name, colour, dashes in zip(named, colours, _DASHES * 2, strict=False):
            times, values = get(name)
            style = f".{dashes}" if get is rates else dashes
            line = axes.plot(np.divide(times, time.size), values, style, color=colour, linewidth=1, markersize=3)
            keys[_label(burn, name)] = line[0]
            if get is rates and peers and name in units and (slow := slow_runs(peers, units[name])):
                shown = _spaced(slow, _MOST_POINTS)
                points = [run.at / time.size for run in shown], [(run.rate or 0) / scale.size for run in shown]
                [keys["a slow run"]] = axes.plot(*points, "x", color="#222222", markersize=5)
        axes.set_title(title + note)
        axes.grid(axis="y", color="#eeeeee")
        _widen(axes)
    axes.set(xlabel=f"Time under load, {time.unit}", xlim=(0, None))
    figure.legend(list(keys.values()), list(keys), loc="outside right upper")
    return _svg(figure)


def _gpus_of(burn: CampaignReport, peers: Peers) -> list[UnitName]:
    if peers.load.scope is Scope.GPU:
        return [unit.name for unit in peers.units]
    hosts = {unit.name[0] for unit in peers.units} if peers.load is Load.COMMAND else ()
    return [name for name in burn.log.gpus if name[0] in hosts]


def _title(peers: Peers) -> str:
    return f"{peers.label}: {peers.title}"


def charts_of(burn: CampaignReport) -> tuple[list[Chart], list[Chart]]:
    """Return the charts against the fleet, and those of the main loads over time. GPUs with no run get their own."""
    groups, main = burn.groups, {summary.load for summary in burn.units.values()} | {Load.COMMAND}
    main |= {burn.log.main_load(host) for host in burn.log.campaign.hosts}
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The browser sets the text, in fonts that have more letters than matplotlib's own.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        # The heat maps show the other loads.
        drawn = (each for each in groups if not (each.load.is_benchmark or each.load.is_mixed) or each.load in main)
        compared = (each for each in drawn if each.units[1:] or _expected(burn, each))
        against = [(_title(each), _against_the_fleet(burn, each)) for each in compared]
        gpus = {each: _gpus_of(burn, each) for each in groups if each.load in main and each.variant in ("", "fp64")}
        over = [(_title(each), _over_time(burn, each, own)) for each, own in gpus.items()]
        unshown = sorted(set(burn.log.gpus).difference(*gpus.values()))
        if rest := [name for name in unshown if np.isfinite(burn.log.series(name, "temperature")[1]).any()]:
            over.append(("GPUs that finished no run", _over_time(burn, None, rest)))
    return against, over
