"""The history of a fleet over several campaigns: their order, where each board has been, and what retests have shown.

A failure stands until its part has left the machine, or the same load has run on it for at least as long and met the
same requirement.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, cmp_to_key
from itertools import pairwise
from typing import Literal, NamedTuple, TypeAlias

from linproof.burnin.analysis.coverage import SLACK_SECONDS
from linproof.burnin.analysis.health import GPU_COUNT, boards_loaded, is_hidden
from linproof.burnin.analysis.outcomes import LOAD_OF, Judged
from linproof.burnin.loads import Load
from linproof.burnin.log import Log
from linproof.burnin.records import CLUSTER, UnitName
from linproof.burnin.report.summaries import CampaignReport, UnitSummary, has_uuid
from linproof.cluster.records import AttributedFinding

RetestStatus: TypeAlias = Literal["stands", "retested", "left"]
# A retest needs this share of the earlier N or tested memory. A burn of equal length picks about the same size.
_LEAST_SIZE_SHARE = 0.8
_SPEEDS = {name for name in LOAD_OF if name.endswith("-speed")}
_ON_ONE_NODE = tuple(load for load in Load if not load.spans_nodes)


class Appearance(NamedTuple):
    """A board in one campaign."""

    burn: CampaignReport
    name: UnitName

    @property
    def summary(self) -> UnitSummary:
        return self.burn.units[self.name]


Board: TypeAlias = list[Appearance]


def follow_boards(burns: Sequence[CampaignReport]) -> list[Board]:
    """Match boards by UUID, or else by a serial that no other GPU has. The GPUs of one card share a serial."""
    boards: list[Board] = []
    known: dict[str | None, Board] = {}
    for burn in burns:
        serials = Counter(summary.serial for summary in burn.units.values())
        for name, summary in burn.units.items():
            serial = summary.serial if serials[summary.serial] == 1 and (summary.serial or "").strip("0") else None
            if marks := [mark for mark in (summary.uuid, serial) if mark]:
                board = next((known[mark] for mark in marks if mark in known), [])
                boards += [] if board else [board]
                board.append(Appearance(burn, name))
                known |= dict.fromkeys(marks, board)
    return boards


def moves_of(board: Board) -> Iterator[AttributedFinding]:
    for before, now in pairwise(board):
        if (before.name[0], before.summary.pci_address) != (now.name[0], now.summary.pci_address):
            evidence = f"On {before.burn.began} it was GPU {before.summary.gpu} of {before.name[0]}."
            if before.summary.state == now.summary.state == "failed":
                evidence += " It failed in both places, which points to the board."
            yield now.burn.log.unit_finding(now.name, "board-moved", "info", evidence)


def _boots(log: Log) -> dict[tuple[str, str], list[float]]:
    """Return the uptimes at which a campaign saw each boot of each host."""
    seen: dict[tuple[str, str], list[float]] = {}
    for checkup in log.checkups:
        if (system := checkup.machine.system) and system.boot_id and system.uptime_seconds is not None:
            seen.setdefault((checkup.host, system.boot_id), []).append(system.uptime_seconds)
    return seen


class Order:
    """Decides which of two campaigns is the later one. A clock may be wrong, so it never decides alone."""

    def __init__(self, named: Sequence[Log]) -> None:
        """`named` are the campaigns in the order in which the user has given them."""
        self._place = {log: place for place, log in enumerate(named)}
        self._remembered = {log: {each for checkup in log.checkups for each in checkup.earlier_burns} for log in named}
        self._boots = {log: _boots(log) for log in named}
        self.is_later = cache(self._is_later)
        self.oldest_first = sorted(named, key=cmp_to_key(self._compare))

    def _ran_after(self, one: Log, other: Log) -> bool:
        """Return whether part of `one` ran after part of `other`, by a node's list of burns or its uptime."""
        theirs = self._boots[other]
        by_uptime = any(max(times) > min(theirs[boot]) for boot, times in self._boots[one].items() if boot in theirs)
        return other.campaign.id in self._remembered[one] or by_uptime

    def _is_later(self, one: Log, other: Log) -> bool:
        """Return whether `one` certainly began after `other` had ended."""
        by_clock = one.campaign.started > other.campaign.started and self._place[one] > self._place[other]
        return not self._ran_after(other, one) and (self._ran_after(one, other) or by_clock)

    def _compare(self, one: Log, other: Log) -> int:
        return self.is_later(one, other) - self.is_later(other, one) or self._place[one] - self._place[other]


def _has_the_policys_gpus(burn: CampaignReport, host: str) -> bool:
    """Return whether the policy gives this node's number of GPUs, and the node has them all."""
    count = burn.outcomes.get((GPU_COUNT, (host, None)))
    return bool(count and count.outcome.by_policy and count.outcome.status == "met")


class Retests:
    def __init__(self, burns: Sequence[CampaignReport], order: Order, boards: Sequence[Board]) -> None:
        self._burns, self._order = burns, order
        self._board = {appearance: board for board in boards for appearance in board}
        self.later = cache(self._later)
        self.departure = cache(self._departure)
        self.status = cache(self._status)

    def _later(self, burn: CampaignReport) -> list[CampaignReport]:
        return [each for each in self._burns if each is not burn and self._order.is_later(each.log, burn.log)]

    def place_in(self, other: CampaignReport, burn: CampaignReport, unit: UnitName) -> UnitName | None:
        """Return where a unit of `burn` is in the `other` campaign, whether or not it was loaded there."""
        if unit[1] is None or unit in other.installed:
            return unit if unit == CLUSTER or unit[0] in other.log.first else None
        board = self._board.get(Appearance(burn, unit), ())
        return next((each.name for each in board if each.burn is other), other.place_of.get(unit[1]))

    def last_place(self, burn: CampaignReport, unit: UnitName) -> tuple[CampaignReport, UnitName]:
        for other in reversed(self._burns[self._burns.index(burn) + 1 :]):
            if place := self.place_in(other, burn, unit):
                return other, place
        return burn, unit

    def board_of(self, burn: CampaignReport, unit: UnitName) -> UnitName:
        """Return a unit's board. One that has stopped giving its UUID is the last that had its number."""
        if unit[1] is None or has_uuid(unit):
            return burn.log.board_of(unit)
        board, keys = unit, dict[int, str]()
        for gpu in (gpu for each in burn.log.checkups if each.host == unit[0] for gpu in each.machine.gpus):
            if gpu.uuid:
                keys[gpu.index] = gpu.key
            elif gpu.key == unit[1]:
                board = unit[0], keys.get(gpu.index, gpu.key)
        return board

    def _departure(self, burn: CampaignReport, unit: UnitName) -> CampaignReport | None:
        """Return the campaign that shows that this board was taken out. Not seeing a board does not show that."""
        if not has_uuid(seen_as := self.board_of(burn, unit)):
            return None
        seen_in, (host, key) = self.last_place(burn, seen_as)
        if (host, key) in seen_in.replaced:
            return seen_in
        gpu, before = seen_in.log.gpu((host, key)) or burn.log.gpu(seen_as), seen_in.log.latest.get(host)
        others = sum(each.key != key for each in before.machine.gpus) if before else 0
        for later in self.later(seen_in):
            now = later.log.latest.get(host)
            if now is None or (gpu and is_hidden(gpu, now.machine)):
                continue
            if _has_the_policys_gpus(later, host) or boards_loaded(later.log, host) > others:
                return later
            # A known board may only have moved up to the address of one that has fallen off the bus.
            new = (each for each in now.machine.gpus if each.uuid and (host, each.key) not in seen_in.installed)
            if gpu and gpu.pci_address and any(each.pci_address == gpu.pci_address for each in new):
                return later
        return None

    def _is_as_wide(self, later: CampaignReport, place: UnitName, burn: CampaignReport, judged: Judged) -> bool:
        """Return whether the later campaign ran this requirement's loads for as long, and at about that size."""
        earlier, unit, name = burn.log.campaign, judged.unit, judged.outcome.name
        if not (later.log.is_finished and later.log.campaign.covers(earlier)):
            return False
        if unit == CLUSTER:
            is_as_long = later.log.spent + SLACK_SECONDS >= min(burn.log.spent, earlier.duration)
            return is_as_long and set(later.log.campaign.hosts) >= set(earlier.hosts)
        if later.seconds[place] + SLACK_SECONDS < min(burn.seconds[unit], earlier.duration):
            return False
        has_fewer = unit[1] is None and boards_loaded(later.log, unit[0]) < boards_loaded(burn.log, unit[0])
        if has_fewer and not _has_the_policys_gpus(later, unit[0]):
            return False
        links = (Load.LINK,) if unit[0] in burn.with_bad_ports else ()
        loads = (LOAD_OF[name],) if name in LOAD_OF else _ON_ONE_NODE + links
        sizes, before = later.sizes.get(place, {}), burn.sizes.get(unit, {})
        return all(sizes.get(kind, -1) >= _LEAST_SIZE_SHARE * size for kind, size in before.items() if kind[0] in loads)

    def _met_in(self, other: CampaignReport, burn: CampaignReport, judged: Judged) -> tuple[UnitName, Judged] | None:
        """Return the place and outcome at which the same part met the same requirement in the `other` campaign."""
        outcome = judged.outcome
        place = self.place_in(other, burn, judged.unit if has_uuid(judged.unit) else (judged.unit[0], None))
        again = other.outcome_for(outcome.name, place) if place else None
        if place is None or again is None or again.outcome.status != "met":
            return None
        is_as_strict = not outcome.by_policy or again.outcome.required == outcome.required
        return (place, again) if is_as_strict else None

    def _status(self, burn: CampaignReport, judged: Judged) -> RetestStatus:
        """Return what has become of an outcome of this campaign that is not met."""
        outcome = judged.outcome
        if self.departure(burn, judged.unit):
            return "left"
        # No later pass clears a board's wrong answer, since such faults appear only rarely.
        if judged.key in burn.wrong_boards:
            return "stands"
        # What the policy asks to be shown once may have been shown by any campaign.
        is_one_off = outcome.status == "not-shown" and outcome.by_policy and outcome.name not in _SPEEDS
        for other in self._burns if is_one_off else self.later(burn):
            if other is not burn and (met := self._met_in(other, burn, judged)):
                is_as_fast = (met[1].rate or 0) >= (judged.least_rate or 0)
                if is_one_off or (is_as_fast and self._is_as_wide(other, met[0], burn, judged)):
                    return "retested"
        return "stands"
