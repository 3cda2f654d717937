"""The latest figure of each workload on each GPU, node and link, over all burns of a report."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property
from statistics import median_high
from typing import Generic, NamedTuple, TypeVar

from linproof.backends.comm.collective import OPERATIONS
from linproof.burnin.loads import Load, Scope
from linproof.burnin.records import UnitName
from linproof.burnin.report.refinement import Refinement, refinement_of
from linproof.burnin.report.report import Report
from linproof.hardware.precision import PRECISIONS
from linproof.workloads.host_bandwidth import AT_ONCE
from linproof.workloads.measurement import Measurement
from linproof.workloads.peer_bandwidth import BOTH_WAYS

_Key = TypeVar("_Key")
# Their rates say how much was tested, and not how fast the hardware is.
_NOT_TIMED = (Load.SWING, Load.MEMORY)
_ALL_AT_ONCE, _BOTH_WAYS = "all at once", "both ways"
_VARIANTS: dict[Load, tuple[str, ...]] = {
    Load.GEMM: PRECISIONS,
    Load.CPU_GEMM: PRECISIONS,
    Load.NODE_COLLECTIVES: OPERATIONS,
    Load.HOST: ("", _ALL_AT_ONCE),
    Load.PEER: ("", _BOTH_WAYS),
}
_TITLES = {
    Load.GPU: "Linpack",
    Load.GEMM: "GEMM",
    Load.GPU_MIXED: "HPL-MxP",
    Load.GPU_MEMORY: "GPU memory",
    Load.HOST: "Host copies",
    Load.PEER: "Peer copies",
    Load.NODE_COLLECTIVES: "",
    Load.NODE: "Node Linpack",
    Load.CPU: "CPU Linpack",
    Load.CPU_GEMM: "CPU GEMM",
    Load.CPU_MIXED: "CPU HPL-MxP",
    Load.CPU_MEMORY: "Host memory copies",
    Load.MEMORY: "Host memory test",
}


class Series(NamedTuple):
    """One load in one variant, such as GEMM in FP8."""

    load: Load
    variant: str = ""

    @property
    def title(self) -> str:
        return f"{_TITLES.get(self.load, self.load.label)} {self.variant}".strip()

    @property
    def is_secondary(self) -> bool:
        """Whether it is a copy's second figure, to which no floor of a policy applies."""
        return self.variant in (_ALL_AT_ONCE, _BOTH_WAYS)

    @property
    def requirements(self) -> tuple[str, ...]:
        """The names of the requirements that its runs meet or break."""
        load, workload = self.load, self.load.workload
        if workload.is_collective:
            return (self.variant,)
        own = workload.requirement(Measurement(workload.name, variant=self.variant)) if load.is_benchmark else ""
        return tuple(filter(None, (own, load.answers, load.floor, load.if_slow and load.speed(self.variant))))

    def runs_on(self, has_gpus: bool) -> bool:
        """Return whether a node with or without GPUs has this load."""
        if self.load in (Load.CPU_GEMM, Load.CPU_MIXED, Load.CPU_MEMORY):
            return not has_gpus
        return has_gpus or self.load.scope is Scope.HOST or self.load is Load.COMMAND


SERIES = [Series(load, variant) for load in Load if not load.spans_nodes for variant in _VARIANTS.get(load, ("",))]


class Figure(NamedTuple):
    rate: float
    # Of the median of the like hardware that the fleet has now. None if there is nothing to compare it with.
    share: float | None

    @property
    def rank(self) -> tuple[float, float]:
        """A key that sorts the lowest first."""
        return self.share or 1, self.rate


class Scale(NamedTuple):
    unit: str
    size: float = 1

    def number(self, value: float) -> str:
        """Return a value in this unit, without the unit and with at least three digits."""
        value /= self.size
        return f"{value:,.0f}" if value >= 99.95 or self.unit == Load.SWING.workload.unit else f"{value:#.3g}"


def scale_of(load: Load, rate: float) -> Scale:
    """Return the unit in which to show a load's rates of about this size."""
    unit = load.workload.unit
    return Scale("TFLOP/s", 1e3) if unit == "GFLOP/s" and rate >= 1e3 else Scale(unit)


class Link(NamedTuple):
    """The runs between two nodes. Linpack on the pair has no port."""

    hosts: tuple[str, ...]
    port: str | None
    # Those of the two for which they are the latest.
    ends: tuple[str, ...]


class _Rates(Generic[_Key]):
    """Rates, of which a later one replaces an earlier one, and which are then compared with their like."""

    def __init__(self) -> None:
        self._rates: dict[_Key, tuple[float, int | None]] = {}
        self._kinds: dict[Hashable, int] = {}

    def put(self, key: _Key, rate: float, kind: Hashable | None) -> None:
        self._rates[key] = rate, None if kind is None else self._kinds.setdefault(kind, len(self._kinds))

    def figures(self) -> Iterator[tuple[_Key, Figure]]:
        """Yield the figures. The only rate of its kind is not compared."""
        alike = defaultdict[int | None, list[float]](list)
        for rate, kind in self._rates.values():
            alike[kind].append(rate)
        medians = {kind: median_high(rates) for kind, rates in alike.items() if kind is not None and rates[1:]}
        for key, (rate, kind) in self._rates.items():
            yield key, Figure(rate, rate / medians[kind] if kind in medians else None)


def _keep_lowest(figures: dict[_Key, Figure], key: _Key, figure: Figure) -> None:
    if key not in figures or figure.rank < figures[key].rank:
        figures[key] = figure


def _series_of(load: Load, variant: str) -> Series:
    if load is Load.HOST:
        return Series(load, _ALL_AT_ONCE if variant.endswith(AT_ONCE) else "")
    return Series(load, _BOTH_WAYS * (variant == BOTH_WAYS) if load is Load.PEER else variant)


class Figures:
    """A board that has left has no figures, and one that has moved has taken its own along."""

    def __init__(self, report: Report) -> None:
        self._report = report
        # A unit with several figures in a series, such as one for each peer, has the lowest.
        self.of_units: dict[Series, dict[UnitName, Figure]] = defaultdict(dict)
        # By host: the copies one way, from one GPU's key to another's.
        self.between_gpus: dict[str, dict[tuple[str | None, str | None], Figure]] = defaultdict(dict)
        for (load, variant, unit, peer), figure in self._rates().figures():
            series = _series_of(load, variant)
            _keep_lowest(self.of_units[series], unit, figure)
            if peer and series.variant:
                _keep_lowest(self.of_units[series], peer, figure)
            elif peer:
                self.between_gpus[unit[0]][unit[1], peer[1]] = figure

    def _rates(self) -> _Rates[tuple[Load, str, UnitName, UnitName | None]]:
        rates = _Rates[tuple[Load, str, UnitName, UnitName | None]]()
        for burn in self._report.burns:
            names = (*burn.installed, *((host, None) for host in burn.log.campaign.hosts))
            places = {name: self._report.place_now(burn, name) for name in names}
            # Where the verdict has compared units, their figures are those that it used.
            for peers in burn.groups:
                kind = peers.load, peers.variant, peers.hardware, peers.n, peers.configuration
                for unit in peers.units:
                    if place := places.get(unit.name):
                        rates.put(
                            (peers.load, peers.variant, place, None), unit.level, kind if peers.is_timed else None
                        )
            for level in burn.levels(*(load for load in Load if not (load.if_slow or load.spans_nodes))):
                host, like = level.hosts[0], (level.load, level.variant, level.hardware)
                place, peer = places.get((host, level.gpu)), places.get((host, level.peer)) if level.peer else None
                if place and (not level.peer or (peer and peer[0] == place[0])):
                    key = level.load, level.variant, place, peer
                    rates.put(key, level.rate, None if level.load in _NOT_TIMED else like)
        return rates

    @cached_property
    def links(self) -> list[tuple[Link, Figure]]:
        """A node's links are from the latest burn that was to run that load on it."""
        rates, burns = _Rates[Link](), self._report.burns
        for load in (Load.LINK, Load.PAIR):
            latest = {unit[0]: burn for burn in burns for name, unit in burn.outcomes if name == load.answers}
            for burn in burns:
                for level in burn.levels(load):
                    if ends := tuple(host for host in level.hosts if latest.get(host, burn) is burn):
                        link = Link(level.hosts, level.port, level.hosts if ends[1:] else ends)
                        rates.put(link, level.rate, (load, level.hardware, level.n))
        return list(rates.figures())

    @cached_property
    def ports(self) -> dict[str, dict[str | None, Figure]]:
        """By host and port: the figure with its middle partner, so that one bad partner does not count against it."""
        alike = defaultdict[tuple[str, str | None], list[Figure]](list)
        for link, figure in self.links:
            for host in link.ends:
                alike[host, link.port].append(figure)
        ports = defaultdict[str, dict[str | None, Figure]](dict)
        for (host, port), own in alike.items():
            ports[host][port] = sorted(own, key=lambda each: each.rank)[len(own) // 2]
        return dict(ports)

    @cached_property
    def refinements(self) -> dict[UnitName, Refinement]:
        """What goes with each unit's figure of HPL-MxP."""
        return {
            place: refinement_of([unit.own_runs])
            for burn in self._report.burns
            for peers in burn.groups
            if peers.load.is_mixed
            for unit in peers.units
            if (place := self._report.place_now(burn, unit.name))
        }

    def of(self, series: Series, unit: UnitName) -> Figure | None:
        return self.of_units[series].get(unit) if series in self.of_units else None


def port_title(port: str | None) -> str:
    return "Linpack on pairs" if port is None else port or "default route"


def port_load(port: str | None) -> Load:
    return Load.PAIR if port is None else Load.LINK
