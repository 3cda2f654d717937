"""Each node as it is after all burns: its state, its units' figures, and what is odd about it."""

from collections import defaultdict
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias, get_args

from linproof.burnin.analysis.judge import State
from linproof.burnin.analysis.outliers import GAP
from linproof.burnin.analysis.speed import DEFAULT_SLOW_PERCENT
from linproof.burnin.loads import Scope
from linproof.burnin.log import grouped
from linproof.burnin.records import UnitName
from linproof.burnin.report.figures import SERIES, Figure, Figures, Series
from linproof.burnin.report.replacements import Replacement
from linproof.burnin.report.report import Report
from linproof.core.finding import Finding
from linproof.hardware.configuration import Setting, settings_of
from linproof.health.drift import Difference, differences
from linproof.policy.requirement import Status

# A figure's band against the median; or why it has none; or the verdict on a node.
Shade: TypeAlias = Literal["even", "near", "low", "lowest", "alone", "unshown", "failed", "warning", "passed"]
# The least share of the median in each band. Healthy boards stay within the first two.
BANDS: dict[Shade, float] = {"even": 1 - GAP / 2, "near": 1 - GAP, "low": 1 - DEFAULT_SLOW_PERCENT / 100, "lowest": 0}
STATE_SHADES: dict[State, Shade] = {
    "failed": "failed",
    "not tested": "unshown",
    "warning": "warning",
    "passed": "passed",
}
_WORST_FIRST: tuple[State, ...] = get_args(State)
_STATES: dict[Status, State] = {"failed": "failed", "not-shown": "not tested"}


class Cell(NamedTuple):
    shade: Shade
    figure: Figure | None = None


def cell_of(figure: Figure | None) -> Cell:
    """Return the cell of a figure that no requirement speaks against."""
    if figure is None or figure.share is None:
        return Cell("alone" if figure else "unshown", figure)
    return Cell(next(shade for shade, least in BANDS.items() if figure.share >= least), figure)


class Node(NamedTuple):
    host: str
    state: State
    # Its GPUs in the order of their numbers, or else the node itself.
    units: list[UnitName]
    settings: list[Setting]
    differences: list[Difference]
    findings: list[Finding]
    replacements: list[Replacement]

    @property
    def has_gpus(self) -> bool:
        return any(key for _, key in self.units)

    @property
    def is_odd(self) -> bool:
        return self.state != "passed" or bool(self.differences or self.replacements)


class Nodes:
    def __init__(self, report: Report) -> None:
        self.report, self.figures = report, Figures(report)
        machines = {host: each.machine for burn in report.burns for host, each in burn.log.latest.items()}
        self.differences = differences(machines)
        # By host, requirement and GPU: the outcomes that are not met. A failure goes before a gap.
        self._unmet = defaultdict[str, dict[str, dict[str | None, Status]]](dict)
        for each in sorted(report.outcomes, key=lambda each: each.outcome.status == "failed"):
            if each.outcome.status != "met":
                self._unmet[each.unit[0]].setdefault(each.outcome.name, {})[each.unit[1]] = each.outcome.status

        differing, findings = defaultdict[str, list[Difference]](list), defaultdict[str, list[Finding]](list)
        for difference in self.differences:
            for host in difference.hosts:
                differing[host].append(difference)
        for item in report.findings:
            for host in item.hosts if item.finding.severity != "info" else ():
                findings[host].append(item.finding)
        replaced = grouped(report.replacements, lambda each: each.host)
        units = grouped(sorted(report.units, key=lambda name: report.units[name].gpu or 0), lambda name: name[0])
        # In the order of the burns' host lists.
        self.all: list[Node] = []
        for host in dict.fromkeys(host for burn in report.burns for host in burn.log.campaign.hosts):
            own, settings = units.get(host, []), settings_of(machines[host]) if host in machines else []
            state = self._state(host, own, findings[host])
            self.all.append(Node(host, state, own, settings, differing[host], findings[host], replaced.get(host, [])))

    def _state(self, host: str, units: list[UnitName], findings: list[Finding]) -> State:
        states = [self.report.units[name].state for name in units] or ["not tested"]
        states += (_STATES[status] for by_gpu in self._unmet[host].values() for status in by_gpu.values())
        states += ["warning"] if findings else []
        return min(states, key=_WORST_FIRST.index)

    @cached_property
    def odd_first(self) -> list[Node]:
        """The worst first. Within a state, a node that a finding names alone goes before those of a shared one."""
        named = {item.hosts[0] for item in self.report.findings if len(item.hosts) == 1}

        def rank(node: Node) -> tuple[int, bool, bool]:
            return _WORST_FIRST.index(node.state), not node.is_odd, not (node.is_odd and node.host in named)

        return sorted(self.all, key=rank)

    @cached_property
    def series(self) -> list[Series]:
        """Those that have a figure, and those that are due and have none."""
        gaps = {(name, node.has_gpus) for node in self.all for name in self._unmet[node.host]}

        def is_due(series: Series) -> bool:
            return any(name in series.requirements and series.runs_on(has_gpus) for name, has_gpus in gaps)

        return [each for each in SERIES if each in self.figures.of_units or is_due(each)]

    def judged(self, requirements: tuple[str, ...], unit: UnitName, figure: Figure | None) -> Cell:
        """Return a figure's cell, by the worst outcome of these requirements on a GPU, or anywhere in a node."""
        if not (unmet := self._unmet.get(unit[0])):
            return cell_of(figure)
        outcomes = (each for name in requirements for each in unmet.get(name, {}).items())
        statuses = {status for key, status in outcomes if unit[1] is None or key in (None, unit[1])}
        return Cell("failed" if "failed" in statuses else "unshown", figure) if statuses else cell_of(figure)

    def cell(self, series: Series, node: Node, unit: UnitName | None = None) -> Cell:
        """Return the cell of one GPU, or else of the node. That has its lowest GPU's figure, if all have one."""
        if series.load.scope is not Scope.GPU:
            unit = node.host, None
        figures = [self.figures.of(series, name) for name in ([unit] if unit else node.units)]
        lowest = min(filter(None, figures), key=lambda each: each.rank, default=None)
        if lowest is None and not series.runs_on(node.has_gpus):
            return Cell("unshown")
        cell = self.judged(self._requirements[series], unit or (node.host, None), lowest)
        return Cell("unshown", lowest) if None in figures and cell.shade != "failed" else cell

    @cached_property
    def _requirements(self) -> dict[Series, tuple[str, ...]]:
        return {each: each.requirements for each in SERIES}
