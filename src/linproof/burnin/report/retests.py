"""What later campaigns make of an earlier one's outcomes.

A failure stands until its part has left the machine, or the same load has run on it for at least as long and met the
same requirement.
"""

from collections.abc import Sequence
from functools import cache
from typing import Literal, TypeAlias

from linproof.burnin.analysis.coverage import SLACK_SECONDS, is_finished
from linproof.burnin.analysis.health import GPU_COUNT
from linproof.burnin.analysis.nodes import boards_loaded, is_hidden
from linproof.burnin.analysis.outcomes import LOAD_OF, Judged
from linproof.burnin.loads import Load
from linproof.burnin.records import CLUSTER, UnitName
from linproof.burnin.report.boards import Board, Stay
from linproof.burnin.report.chapter import CampaignReport, has_uuid
from linproof.burnin.report.order import Order

Fate: TypeAlias = Literal["stands", "retested", "left"]
# Of the earlier order N, or of the memory that was tested. A burn of equal length picks about the same.
_OF_EARLIER_SIZE = 0.8
_SPEEDS = {load.speed for load in Load}
_ON_ONE_NODE = tuple(load for load in Load if not load.spans_nodes)


def _has_the_policys_gpus(chapter: CampaignReport, host: str) -> bool:
    """Whether the policy gives this node's number of GPUs, and it has them all."""
    count = chapter.assessment.outcomes.get((GPU_COUNT, (host, None)))
    return bool(count and count.outcome.by_policy and count.outcome.status == "met")


class Retests:
    def __init__(self, chapters: Sequence[CampaignReport], order: Order, boards: Sequence[Board]) -> None:
        self._chapters, self._order = chapters, order
        self._board = {stay: board for board in boards for stay in board}
        self.later = cache(self._later)
        self.departure = cache(self._departure)

    def _later(self, chapter: CampaignReport) -> list[CampaignReport]:
        return [each for each in self._chapters if each is not chapter and self._order.is_later(each.log, chapter.log)]

    def place_in(self, other: CampaignReport, chapter: CampaignReport, unit: UnitName) -> UnitName | None:
        """Where a unit of `chapter` is in the `other`, whether or not that loaded it."""
        if unit[1] is None or unit in other.installed:
            return unit if unit == CLUSTER or unit[0] in other.log.first else None
        stays = self._board.get(Stay(chapter, unit), ())
        return next((stay.name for stay in stays if stay.chapter is other), other.place_of.get(unit[1]))

    def last_place(self, chapter: CampaignReport, unit: UnitName) -> tuple[CampaignReport, UnitName]:
        for other in reversed(self._chapters[self._chapters.index(chapter) + 1 :]):
            if place := self.place_in(other, chapter, unit):
                return other, place
        return chapter, unit

    def _departure(self, chapter: CampaignReport, unit: UnitName) -> CampaignReport | None:
        """The campaign which shows that this board was taken out. One that is only not seen may still be there."""
        if not has_uuid(unit):
            return None
        seen_in, (host, key) = self.last_place(chapter, seen_as := chapter.log.board_of(unit))
        if (host, key) in seen_in.replaced:
            return seen_in
        gpu, before = seen_in.log.gpu((host, key)) or chapter.log.gpu(seen_as), seen_in.log.latest.get(host)
        others = sum(each.key != key for each in before.machine.gpus) if before else 0
        for later in self.later(seen_in):
            now = later.log.latest.get(host)
            if now is None or (gpu and is_hidden(gpu, now.machine)):
                continue
            if _has_the_policys_gpus(later, host) or boards_loaded(later.log, host) > others:
                return later
        return None

    def _is_as_wide(self, later: CampaignReport, place: UnitName, chapter: CampaignReport, judged: Judged) -> bool:
        """Whether the later campaign ran the loads that this requirement is about, for as long and at that size."""
        earlier, unit, name = chapter.log.campaign, judged.unit, judged.outcome.name
        if not (is_finished(later.log) and later.log.campaign.covers(earlier)):
            return False
        if unit == CLUSTER:
            is_as_long = later.log.spent + SLACK_SECONDS >= min(chapter.log.spent, earlier.duration)
            return is_as_long and set(later.log.campaign.hosts) >= set(earlier.hosts)
        if later.seconds[place] + SLACK_SECONDS < min(chapter.seconds[unit], earlier.duration):
            return False
        has_fewer = unit[1] is None and boards_loaded(later.log, unit[0]) < boards_loaded(chapter.log, unit[0])
        if has_fewer and not _has_the_policys_gpus(later, unit[0]):
            return False
        loads = (
            (LOAD_OF[name],)
            if name in LOAD_OF
            else _ON_ONE_NODE + ((Load.LINK,) if unit[0] in chapter.with_bad_ports else ())
        )
        sizes = later.sizes.get(place, {})
        return all(
            sizes.get(run, -1) >= _OF_EARLIER_SIZE * size
            for run, size in chapter.sizes.get(unit, {}).items()
            if run[0] in loads
        )

    def _met_in(self, other: CampaignReport, chapter: CampaignReport, judged: Judged) -> tuple[UnitName, Judged] | None:
        """The same requirement, met by the same part in the `other` campaign."""
        outcome = judged.outcome
        place = self.place_in(other, chapter, judged.unit if has_uuid(judged.unit) else (judged.unit[0], None))
        again = other.outcome_for(outcome.name, place) if place else None
        if place is None or again is None or again.outcome.status != "met":
            return None
        is_as_strict = not outcome.by_policy or again.outcome.required == outcome.required
        return (place, again) if is_as_strict else None

    def fate(self, chapter: CampaignReport, judged: Judged) -> Fate:
        """Of an outcome that is not met."""
        outcome = judged.outcome
        if self.departure(chapter, judged.unit):
            return "left"
        # No later pass makes up for a board's wrong answer, since such faults are rare by nature.
        if judged.key in chapter.wrong_boards:
            return "stands"
        # What the policy asks to be shown once may have been shown by any campaign.
        is_one_off = outcome.status == "not-shown" and outcome.by_policy and outcome.name not in _SPEEDS
        for other in self._chapters if is_one_off else self.later(chapter):
            if other is not chapter and (met := self._met_in(other, chapter, judged)):
                is_as_fast = (met[1].rate or 0) >= (judged.least_rate or 0)
                if is_one_off or (is_as_fast and self._is_as_wide(other, met[0], chapter, judged)):
                    return "retested"
        return "stands"
