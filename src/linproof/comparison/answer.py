"""A comparison of two sides: its findings, its verdict and its document."""

import math
from collections.abc import Iterator
from functools import cached_property

from msgspec.structs import asdict, replace

from linproof.changes.causes import causes_of
from linproof.changes.effects import Judged, judge_pairs
from linproof.changes.wording import Wording, medians
from linproof.comparison import hardware, health
from linproof.comparison.boards import Boards, Installed
from linproof.comparison.document import (
    ComparedFigure,
    CompareDocument,
    ComparedRate,
    ComparedSide,
    CompareFinding,
    ComparisonVerdict,
    Direction,
    NotCompared,
)
from linproof.comparison.pairing import Pairing
from linproof.comparison.side import Side
from linproof.core.overwriting import is_same_file
from linproof.core.text import name_hosts
from linproof.hpl.notices import mixed_notice

_IMPROVEMENTS = ("shared-gain", "board-faster", "faster", "verdict-better", "finding-cleared")
# These are about the comparison, and not about a change.
_REMARKS = ("same-result", "order-swapped", "not-compared", "settings-unrecorded", "mixed-precision")


def _share(shift: float) -> float:
    return round(math.expm1(min(shift, 20)), 5)


def _summary(side: Side) -> ComparedSide:
    gpus = sum(len(node.gpus) for node in side.nodes.values())
    return ComparedSide(side.file, side.version, side.started, side.verdict, len(side.nodes) + len(side.silent), gpus)


def _directions(judged: Judged) -> dict[int, Direction]:
    """Return the direction of each pair that has moved, by its `id`. Its narrowest effect counts."""
    return {id(pair): "slower" if each.shift < 0 else "faster" for each in judged.effects for pair in each.pairs}


def _title(each: NotCompared) -> str:
    return f"{each.workload} {each.variant or ''}".rstrip()


def _kind(each: NotCompared) -> tuple[str, tuple[tuple[str, str], ...]]:
    return _title(each), tuple(each.parameters.items())


class Comparison:
    def __init__(self, before: Side, after: Side, stated_scatter: float | None = None) -> None:
        self.before, self.after, self.stated_scatter = before, after, stated_scatter
        self._boards = Boards(before, after)
        self._pairing = Pairing(before, after, self._boards)
        self._kinds = judge_pairs(self._pairing.pairs, stated_scatter)
        methods = sorted({change for each in self._kinds for change in self._pairing.methods(each.kind)})
        self.settings = hardware.changed_settings(before, after, self._boards, methods)
        self._installed = {
            (host, key): board
            for host, node in after.nodes.items()
            for board in (Installed(host, gpu) for gpu in node.gpus)
            for key in (board.key, *board.gpu.mig_devices)
        }

    def _describe(self, place: tuple[str, str]) -> str:
        return self._installed[place].described() if place in self._installed else ", ".join(place)

    def _remark(self, name: str, evidence: str, fix: str = "") -> CompareFinding:
        return CompareFinding(name, "warn", self.after.file, evidence, fix)

    def _order(self) -> Iterator[CompareFinding]:
        before, after = self.before, self.after
        is_copy = before.started and before.started == after.started and before.figures == after.figures
        if is_same_file(before.file, after.file) or (is_copy and before.nodes == after.nodes):
            evidence = f"It is the same result as {before.file}, so nothing can differ."
            yield self._remark("same-result", evidence, "Name the later result second.")
        by_uptime = any(seconds < before.uptimes.get(boot, 0) for boot, seconds in after.uptimes.items())
        if by_uptime or (before.started and after.started and after.started < before.started):
            evidence = f"It is older than {before.file}, so a loss here may be a gain over time."
            yield self._remark("order-swapped", evidence, "Name the earlier result first, or check the clocks.")

    @property
    def is_comparable(self) -> bool:
        """Whether the two have a figure in common. For checks and inventories, a node or a board is enough."""
        needs_no_rates = self.after.command in ("check", "inventory")
        return bool(self._kinds or (needs_no_rates and (self._boards.hosts or self._boards.same)))

    def _gaps(self) -> Iterator[CompareFinding]:
        """Yield what could not be compared. What only AFTER has is new, and so is only a note."""
        alike: dict[tuple[str, str], list[NotCompared]] = {}
        unpaired = self._pairing.unpaired
        explained = {_title(each) for each in unpaired if each.side == "before"}
        for each in unpaired:
            if each.side == "before" or _title(each) not in explained:
                alike.setdefault((each.side, each.reason), []).append(each)
        # What AFTER has measured too, though on other boards or nodes, is no gap.
        measured = {(each.kind.title, each.kind.parameters) for each in self._kinds}
        measured |= {_kind(each) for each in unpaired if each.side == "after"}
        for (side, reason), own in alike.items():
            titles, count = list(dict.fromkeys(map(_title, own))), sum(each.count for each in own)
            evidence = f"Not compared ({count:,} of {side.upper()}'s figures): {reason}."
            is_a_gap = side == "before" and not measured.issuperset(map(_kind, own))
            yield CompareFinding("not-compared", "warn" if is_a_gap else "info", name_hosts(titles), evidence)
        if not self.is_comparable:
            evidence = f"Nothing in it can be compared with {self.before.file}, so it is not known what has changed."
            fix = "Repeat the earlier command with the same options, on the same nodes."
            yield replace(self._remark("nothing-comparable", evidence, fix), severity="fail")

    def _all_findings(self) -> Iterator[CompareFinding]:
        before, after, boards = self.before, self.after, self._boards
        unrecorded, causes = hardware.unrecorded(before, after), causes_of(self._kinds)
        wording = Wording(self._kinds, self._describe, unrecorded)
        yield from self._order()
        # A solve's `numerics` do not name the driver, and another one may choose other kernels.
        if not any(each.name == "driver" for each in self.settings):
            yield from health.digest_findings(before, after)
        yield from (CompareFinding(**asdict(wording.finding(each, "fail")), hosts=each.hosts) for each in causes)
        yield from hardware.node_findings(before, after, boards)
        yield from hardware.board_findings(before, after, boards)
        yield from health.verdict_findings(before, after)
        yield from health.finding_changes(before, after, boards, any(each.is_loss for each in causes))
        yield from self._gaps()
        for matrix in dict.fromkeys(
            dict(kind.parameters).get("matrix") for kind in before.iterations | after.iterations
        ):
            yield CompareFinding("mixed-precision", "info", "linpack HPL-MxP", mixed_notice(matrix))
        yield from map(hardware.setting_finding, self.settings)
        if unrecorded:
            yield CompareFinding("settings-unrecorded", "info", "the configuration", unrecorded)

    @cached_property
    def findings(self) -> list[CompareFinding]:
        return sorted(self._all_findings(), key=lambda each: ("fail", "warn", "info").index(each.severity))

    @cached_property
    def verdict(self) -> ComparisonVerdict:
        changes = [each for each in self.findings if each.id not in (*_REMARKS, "nothing-comparable")]
        if any(each.severity == "fail" for each in changes):
            return "worse"
        if not self.is_comparable:
            return "not-comparable"
        if any(each.id in _IMPROVEMENTS for each in changes) and all(each.severity == "info" for each in changes):
            return "better"
        return "changed" if changes else "unchanged"

    def _rates(self, judged: Judged) -> Iterator[ComparedRate]:
        directions = _directions(judged)
        for pair in judged.pairs:
            now = pair.after
            is_link = bool(now.gpus[1:] or (len(now.hosts) == 2 and judged.pairs[1:]))
            if (direction := directions.get(id(pair), "same")) != "same" or not is_link:
                board = self._installed.get((now.hosts[0], now.gpus[0])) if now.gpus else None
                place = now.hosts, now.gpus, board.serial if board else None, now.port or None
                yield ComparedRate(*place, pair.before.rate, now.rate, _share(pair.shift), direction)

    def _figure(self, judged: Judged) -> ComparedFigure:
        kind, directions = judged.kind, list(_directions(judged).values())
        before, after = medians(judged.pairs, "rate") or (0, 0)
        old, new = self.before.iterations.get(kind), self.after.iterations.get(kind)
        return ComparedFigure(
            workload=kind.workload,
            variant=kind.variant or None,
            parameters=dict(kind.parameters),
            unit=kind.unit,
            count=len(judged.pairs),
            before=before,
            after=after,
            change=_share(judged.shift),
            slower=directions.count("slower"),
            faster=directions.count("faster"),
            limit=-_share(-judged.limit),
            limit_of_one=-_share(-judged.limit_of_one),
            basis=judged.basis,
            watts=medians(judged.pairs, "watts"),
            clock_mhz=medians(judged.pairs, "clock_mhz"),
            iterations=None if old is None or new is None else (old, new),
        )

    @cached_property
    def figures(self) -> list[ComparedFigure]:
        """Each kind of figure, without the rates of its GPUs and nodes."""
        return list(map(self._figure, self._kinds))

    def document(self) -> CompareDocument:
        pairs = zip(self.figures, self._kinds, strict=True)
        return CompareDocument(
            verdict=self.verdict,
            command=self.after.command,
            before=_summary(self.before),
            after=_summary(self.after),
            findings=tuple(self.findings),
            configuration=tuple(self.settings),
            boards=hardware.changed_boards(self._boards),
            not_compared=tuple(self._pairing.unpaired),
            figures=tuple(replace(figure, rates=tuple(self._rates(judged))) for figure, judged in pairs),
        )
