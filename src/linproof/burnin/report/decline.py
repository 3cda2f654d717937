"""Boards that have become slower from one campaign to another, alone or together with others."""

import math
from collections.abc import Iterator, Sequence
from functools import cache

from msgspec.structs import replace

from linproof.burnin.analysis.folding import SLOW_GPU_FINDINGS
from linproof.burnin.analysis.outcomes import LOAD_OF
from linproof.burnin.analysis.outliers import GAP
from linproof.burnin.analysis.peers import LEAST_RUNS
from linproof.burnin.loads import Load
from linproof.burnin.log import grouped
from linproof.burnin.records import UnitName
from linproof.burnin.report.comparable import figures_of, kind_of
from linproof.burnin.report.history import Appearance, Board
from linproof.burnin.report.summaries import CampaignReport
from linproof.changes.causes import Cause, causes_of
from linproof.changes.effects import Judged, judge_pairs
from linproof.changes.records import Change, Figure, Kind, Pair
from linproof.changes.settings import IDENTITIES, changes_between
from linproof.changes.wording import Wording
from linproof.cluster.records import AttributedFinding
from linproof.core.text import count_of
from linproof.hardware.recorded import RecordedNode, recorded_node

# The loads that show a board's own speed, by their workloads' names.
_LOADS = {kind_of(load, "", "", None).workload: load for load in (Load.GPU, Load.GEMM, Load.GPU_MEMORY)}
# The findings that say no more than that a rate is too low.
_LOW = ("slow-unit", "fleet-slow", *SLOW_GPU_FINDINGS)


class _History:
    """Each board's latest figures, beside its first ones of the same kind."""

    def __init__(self, boards: Sequence[Board]) -> None:
        self._figures, self._node = cache(self._figures_in), cache(self._node_in)
        self._changes = cache(self._changes_between)
        # By a board's latest place: its first and its latest appearance among the pairs.
        self.ends: dict[UnitName, tuple[Appearance, Appearance]] = {}
        self.pairs = [pair for board in boards for pair in self._pairs_of(board)]

    @staticmethod
    def _figures_in(burn: CampaignReport) -> dict[UnitName, list[Figure]]:
        timed = (each for each in figures_of(burn, *_LOADS.values()) if each.runs >= LEAST_RUNS and each.gpus)
        return grouped(timed, lambda each: (each.hosts[0], each.gpus[0]))

    @staticmethod
    def _node_in(burn: CampaignReport, host: str) -> RecordedNode:
        checkup = burn.log.first.get(host)
        return recorded_node(host, checkup.machine) if checkup else RecordedNode(host)

    def _settings(self, board: Appearance) -> dict[str, str]:
        node, key = self._node(board.burn, board.name[0]), board.name[1]
        return node.settings | next((gpu.settings for gpu in node.gpus if key in (gpu.uuid, *gpu.mig_devices)), {})

    def _changes_between(self, before: Appearance, after: Appearance) -> frozenset[Change]:
        changes = changes_between(self._settings(before), self._settings(after))
        return frozenset(each for each in changes if each.name not in IDENTITIES)

    def _pairs_of(self, board: Board) -> Iterator[Pair]:
        seen: dict[Kind, list[tuple[Appearance, Figure]]] = {}
        for each in board:
            for figure in self._figures(each.burn).get(each.name, ()):
                seen.setdefault(figure.kind, []).append((each, figure))
        for *earlier, (now, after) in seen.values():
            if earlier:
                # A board that was set to another power limit is measured against its first burn under that limit.
                limit = now.summary.power_limit_watts
                first, before = next(
                    (each for each in earlier if each[0].summary.power_limit_watts == limit), earlier[0]
                )
                host, key = board[-1].name
                self.ends.setdefault((host, key), (first, now))
                yield Pair(before, replace(after, hosts=(host,), gpus=(key,)), self._changes(first, now))


class _SharedLoss:
    """A loss that several boards share, and the findings of low rates that it explains."""

    def __init__(self, cause: Cause, history: _History, kinds: Sequence[Judged]) -> None:
        self._cause, self._history, self._hosts = cause, history, set(cause.hosts)
        self._loads = {_LOADS[each.kind.workload] for each in cause.effects}
        # A node's Linpack goes at the pace of its GPUs.
        self._loads |= {Load.NODE} if Load.GPU in self._loads else set()
        # HPL-MxP is mostly GEMM.
        self._loads |= {Load.GPU_MIXED} if Load.GEMM in self._loads else set()
        sizes = {each.kind: len(each.pairs) for each in kinds}
        self._moves_the_median = any(2 * len(each.pairs) > sizes[each.kind] for each in cause.effects)
        # The slow GPUs and nodes of the earlier burns, each with the severities that it had there.
        self._was_low: set[tuple[str, str | None, str]] = set()
        for burn in {history.ends[board][0].burn for board in cause.boards}:
            low = (each for each in burn.findings if each.finding.id in _LOW)
            self._was_low |= {(host, each.gpu, each.finding.severity) for each in low for host in each.hosts}

    def explains(self, item: AttributedFinding) -> bool:
        """Return whether a finding would not be there without this loss."""
        load, is_of_peers = LOAD_OF.get(item.requirement), item.requirement.endswith("-speed")
        # Burns of different lengths solve different N. Linpack is mostly GEMM, so GEMM then speaks for it.
        follows_gemm = load is Load.GPU and Load.GEMM in self._loads and not is_of_peers
        if item.finding.id not in _LOW or not (load in self._loads or follows_gemm):
            return False
        # Peers that have all lost the same have not left one of them behind.
        if self._moves_the_median and is_of_peers:
            return False
        places: list[UnitName] = [(host, None) for host in item.hosts]
        if item.gpu:
            if (item.hosts[0], item.gpu) not in self._cause.boards:
                return False
            places.append(self._history.ends[item.hosts[0], item.gpu][0].name)
        was_low = any((*place, each) in self._was_low for place in places for each in ("fail", item.finding.severity))
        return bool(item.hosts) and self._hosts.issuperset(item.hosts) and not was_low


def _with_consequences(loss: AttributedFinding, explained: Sequence[AttributedFinding]) -> AttributedFinding:
    """Make one finding of a shared loss and the low rates that it has caused. It is as severe as the worst."""
    if not explained:
        return loss
    worst = min(explained, key=lambda each: each.finding.severity != "fail")
    gpus = len({(each.hosts, each.gpu) for each in explained if each.gpu})
    whose = count_of(gpus, "GPU") if gpus and all(each.gpu for each in explained) else "them"
    example = f"{worst.finding.subject.partition(' (')[0]}: {worst.finding.evidence}"
    evidence = f"{loss.finding.evidence} This has taken {whose} below a limit. On {example}"
    finding = replace(loss.finding, severity=worst.finding.severity, evidence=evidence)
    return replace(loss, finding=finding, requirement=worst.requirement)


def _is_a_decline(cause: Cause) -> bool:
    """Return whether a board's own loss is worth a warning. One from a lower power limit has a finding of its own."""
    is_set_so = any(each.name == "power-limit" for each in cause.suspects)
    return not is_set_so and min(each.shift for each in cause.effects) <= math.log(1 - GAP)


def with_declines(boards: Sequence[Board], findings: list[AttributedFinding]) -> list[AttributedFinding]:
    """Return a report's findings, and those about boards that have become slower.

    A loss that boards share is one finding, which takes the place of those about the rates that it has made too low.
    """
    history = _History([board for board in boards if board[1:]])
    kinds = judge_pairs(history.pairs)
    latest = {board[-1].name: board[-1].burn for board in boards}
    wording = Wording(kinds, lambda board: latest[board].log.describe(board))
    losses = [each for each in causes_of(kinds) if each.is_loss]
    own_losses, added = {each.board for each in losses}, []
    for cause in losses:
        finding, first = wording.finding(cause, "warn"), history.ends[min(cause.boards)][0]
        finding = replace(finding, evidence=f"Since {first.burn.began}, {finding.evidence}")
        if cause.board is None:
            loss = _SharedLoss(cause, history, kinds)
            others = (each for each in findings if not each.gpu or (each.hosts[0], each.gpu) not in own_losses)
            explained = dict.fromkeys(filter(loss.explains, others))
            findings = [each for each in findings if each not in explained] if explained else findings
            added.append(_with_consequences(AttributedFinding(finding, cause.hosts), list(explained)))
        elif _is_a_decline(cause):
            added.append(AttributedFinding(replace(finding, id="board-declined"), cause.board[:1], cause.board[1]))
    return [*findings, *added]
