"""The fleet as it stands after all its campaigns: its requirements, its verdict, and the boards to pull."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

from msgspec.structs import replace

from linproof.burnin.analysis.coverage import is_finished
from linproof.burnin.analysis.health import GPU_COUNT
from linproof.burnin.analysis.judge import OF_SPEED, State, assess, states_of
from linproof.burnin.analysis.nodes import is_hidden
from linproof.burnin.analysis.outcomes import Asked, Judged, Key
from linproof.burnin.log import Log, blame_hosts
from linproof.burnin.records import UnitName
from linproof.burnin.report.boards import changes_of, follow_boards
from linproof.burnin.report.chapter import CampaignReport, has_uuid
from linproof.burnin.report.order import Order
from linproof.burnin.report.retests import Fate, Retests
from linproof.burnin.report.tallies import UnitTally, blank_tally
from linproof.cluster.records import AttributedFinding
from linproof.core.finding import Finding
from linproof.core.text import count_of
from linproof.core.units import format_seconds
from linproof.health.rules.judge import drains
from linproof.policy.requirement import FinalVerdict, requirements_of, verdict_on
from linproof.policy.site import Learned

_OF_THE_BOARD = ("silent-corruption", "slow-unit", "cooling", "unsteady", "run-failed")
_STATES: dict[State, str] = {
    "failed": "failed",
    "not tested": "not fully tested",
    "warning": "passed with a warning",
    "passed": "passed",
}
_SEVERITIES = ("fail", "warn", "info")


class Pull(NamedTuple):
    """A board to take out, and why."""

    board: UnitTally
    findings: list[Finding]


def _distinct(logs: Sequence[Log]) -> list[Log]:
    """In the order given. Of a campaign and its copy, the one that has got further."""
    best = {log.campaign.id: log for log in sorted(logs, key=lambda log: len(log.works) + len(log.checkups))}
    return [best[name] for name in dict.fromkeys(log.campaign.id for log in logs)]


def _urgency(blame: AttributedFinding) -> tuple[object, ...]:
    finding = blame.finding
    return _SEVERITIES.index(finding.severity), finding.id != "silent-corruption", blame.gpu is None, blame.hosts


def _latest(newest_first: Iterable[AttributedFinding]) -> Iterator[AttributedFinding]:
    """A unit that is slow in several burns has one fault, and the latest says how it stands."""
    seen = set[object]()
    for blame in newest_first:
        key = blame.finding.id, blame.finding.severity, blame.hosts, blame.gpu, blame.requirement
        if blame.finding.id not in OF_SPEED or key not in seen:
            yield blame
        seen.add(key)


def _amended(blame: AttributedFinding, words: str, **changes: str) -> AttributedFinding:
    return replace(blame, finding=replace(blame.finding, evidence=f"{blame.finding.evidence} {words}", **changes))


class Report:
    def __init__(self, logs: Sequence[Log]) -> None:
        """`logs` are as the user has named them, which should be the oldest first."""
        # The limits that `--learn` has drawn from it, each with whether it changed the policy.
        self.learned: list[tuple[Learned, bool]] = []
        self._order = Order(_distinct(logs))
        self.chapters = [CampaignReport(assess(log, self._order.oldest_first)) for log in self._order.oldest_first]
        self.boards = follow_boards(self.chapters)
        self._retests = Retests(self.chapters, self._order, self.boards)
        self._fates: dict[CampaignReport, dict[Key, Fate]] = {
            chapter: {
                key: self._retests.fate(chapter, each)
                for key, each in chapter.assessment.outcomes.items()
                if each.outcome.status != "met"
            }
            for chapter in self.chapters
        }
        vanished = list(self._vanished())
        self._outcomes = [*self._standing_outcomes(), *(judged for judged, _ in vanished)]
        self.requirements = requirements_of(each.outcome for each in self._outcomes)
        self.verdict: FinalVerdict = verdict_on(self.requirements)

        found = list(_latest(blame for chapter in reversed(self.chapters) for blame in self._standing_blames(chapter)))
        found += (*(blame for _, blame in vanished), *self._doubtful_orders())
        found += (blame for board in self.boards for blame in changes_of(board))
        self.blames = sorted(found, key=_urgency)

    def _standing_outcomes(self) -> Iterator[Judged]:
        """For each requirement and part, where that now is: what is still not met, or else the latest that is."""
        unmet, met, inherited = list[Judged](), dict[Key, Judged](), dict[Key, Judged]()
        for chapter in self.chapters:
            for key, each in chapter.assessment.outcomes.items():
                if later := self._retests.departure(chapter, each.unit):
                    inherited |= {heir.key: heir for heir in self._inherited(each, chapter, later)}
                    continue
                now_in, unit = self._retests.last_place(chapter, each.unit) if each.unit[1] else (chapter, each.unit)
                if unit != each.unit:
                    each = Judged(unit, replace(each.outcome, subject=now_in.log.describe(unit)))
                if each.outcome.status == "met":
                    met[each.key] = each
                elif self._fates[chapter][key] == "stands":
                    unmet.append(each)
        keys = {each.key for each in unmet}
        yield from (*unmet, *(each for key, each in met.items() if key not in keys))
        yield from (each for key, each in inherited.items() if key not in keys and key not in met)

    def _inherited(self, judged: Judged, chapter: CampaignReport, later: CampaignReport) -> Iterator[Judged]:
        """What the policy asked of a board that has left is asked of the one in its place."""
        outcome, host = judged.outcome, judged.unit[0]
        folders = shlex.join(each.log.folder for each in self.chapters)
        for unit in ((host, gpu.key) for gpu in later.log.gpus_of(host) if outcome.by_policy):
            if unit not in chapter.installed and not self._retests.departure(later, unit):
                reason = "It has replaced a board of which the policy asked this, and its own burn had no such policy."
                asked = Asked(outcome.name, outcome.required, by_policy=True)
                yield asked.not_shown(later.log, unit, reason, f"linproof report {folders} --policy FILE")

    def _vanished(self) -> Iterator[tuple[Judged, AttributedFinding]]:
        """Boards that a later burn of their node did not find, with none in their place."""
        asked = Asked(GPU_COUNT, "every board of the earlier burn, or one in its place")
        for chapter in self.chapters:
            for unit in sorted(filter(has_uuid, chapter.installed)):
                if self._retests.last_place(chapter, unit)[0] is not chapter or self._retests.departure(chapter, unit):
                    continue
                gpu = chapter.log.gpu(unit)
                later = (each.log.latest.get(unit[0]) for each in self._retests.later(chapter))
                machines = [checkup.machine for checkup in later if checkup]
                if not (gpu and machines) or gpu.is_mig_device or is_hidden(gpu, machines[-1]):
                    continue
                if len(machines[-1].gpus) < len(chapter.log.latest[unit[0]].machine.gpus):
                    evidence = f"It was there on {chapter.began}, and a later burn of its node did not find it."
                    fix = "Inspect its power and seating. If it was taken out for good, set gpus in the policy."
                    blame = chapter.log.blame(unit, "gpus-missing", "fail", evidence, fix)
                    yield asked.judged(chapter.log, unit, "failed", "gone", evidence), blame

    def _doubtful_orders(self) -> Iterator[AttributedFinding]:
        for one, other in combinations(self._order.oldest_first, 2):
            share_hosts = not set(one.campaign.hosts).isdisjoint(other.campaign.hosts)
            if share_hosts and not (self._order.is_later(one, other) or self._order.is_later(other, one)):
                evidence = f"It is not certain whether {one.folder} or {other.folder} ran first"
                evidence += ", so neither clears a failure of the other."
                fix = "Name the burns oldest first, and check the clocks."
                yield blame_hosts((), "order-unknown", "warn", evidence, fix)

    def _standing_blames(self, chapter: CampaignReport) -> Iterator[AttributedFinding]:
        again = (each.log for each in self._retests.later(chapter) if each.log.campaign.covers(chapter.log.campaign))
        burnt_again = {host for log in again if is_finished(log) for host in log.campaign.hosts}
        is_in_doubt = any(
            fate == "stands" and chapter.assessment.outcomes[key].outcome.status == "not-shown"
            for key, fate in self._fates[chapter].items()
        )
        kept = {"incomplete": is_in_doubt, "interrupted": True}
        for blame in chapter.assessment.blames:
            is_burnt_again = burnt_again.issuperset(blame.hosts or chapter.log.campaign.hosts)
            if blame.finding.severity == "fail":
                yield self._as_it_stands(chapter, blame, is_burnt_again)
            elif kept.get(blame.finding.id, not is_burnt_again):
                yield _amended(blame, f"That was on {chapter.began}.") if self.chapters[1:] else blame

    def _as_it_stands(
        self, chapter: CampaignReport, failure: AttributedFinding, is_burnt_again: bool
    ) -> AttributedFinding:
        """The failure after all later campaigns, set against the place where its board now is."""
        fates = {self._fates[chapter][key] for key in chapter.assessment.broken[failure]}
        when = f"That was on {chapter.began}"
        if failure.gpu:
            now_in, unit = self._retests.last_place(chapter, (failure.hosts[0], failure.gpu))
            if unit[0] != failure.hosts[0]:
                when += f" on {failure.hosts[0]}"
                finding = replace(failure.finding, subject=now_in.log.describe(unit))
                failure = replace(failure, finding=finding, hosts=unit[:1], gpu=unit[1])
        if fates == {"left"}:
            return _amended(failure, f"{when}, and the board has left: it is in no later burn.", severity="info")
        if "stands" not in fates:
            return _amended(failure, f"{when}, before a retest that it passed.", severity="warn")
        if is_burnt_again:
            why = "No later burn has cleared it, which takes the same load on it for at least as long."
            return _amended(failure, f"{when}. {why}")
        return _amended(failure, f"{when}.") if self.chapters[1:] else failure

    @cached_property
    def units(self) -> dict[UnitName, UnitTally]:
        """Each as it was last loaded, less the boards that have left."""
        units: dict[UnitName, tuple[CampaignReport, UnitTally]] = {}
        for chapter in self.chapters:
            for name, tally in chapter.units.items():
                if not self._retests.departure(chapter, name):
                    units[self._retests.last_place(chapter, name)[1]] = chapter, tally
        with_gpus = {host for host, key in units if key}
        warned = {(host, each.gpu) for each in self.blames if each.finding.severity == "warn" for host in each.hosts}
        states: dict[UnitName, State] = {}
        for chapter in self.chapters:
            states |= states_of(
                chapter.log, (name for name, own in units.items() if own[0] is chapter), self._outcomes, warned
            )
        return {
            name: replace(tally, state=states[name])
            for name, (_, tally) in units.items()
            if name[1] or name[0] not in with_gpus
        }

    @cached_property
    def to_pull(self) -> list[Pull]:
        """A board that is only set wrongly, or busy, stays."""
        pulls: dict[UnitName, Pull] = {}
        for blame in self.blames:
            finding = blame.finding
            if blame.gpu and finding.severity == "fail" and (finding.id in _OF_THE_BOARD or drains(finding)):
                name = blame.hosts[0], blame.gpu
                gpu = next(filter(None, (chapter.log.gpu(name) for chapter in reversed(self.chapters))), None)
                board = self.units.get(name) or blank_tally(name[0], "failed", gpu)
                pulls.setdefault(name, Pull(board, [])).findings.append(finding)
        return list(pulls.values())

    @property
    def waived(self) -> list[str]:
        """The checks that a policy has switched off on any node."""
        campaigns = (chapter.log.campaign for chapter in self.chapters)
        return sorted(
            {name for each in campaigns for host in each.hosts for name in each.policy.for_host(host).skip or ()}
        )

    @property
    def headline(self) -> str:
        hosts, gpus = {host for host, _ in self.units}, sum(gpu is not None for _, gpu in self.units)
        fleet = (f"{count_of(gpus, 'GPU')} on " if gpus else "") + count_of(len(hosts), "node")
        counts = Counter(tally.state for tally in self.units.values())
        states = ", ".join(f"{counts[state]:,} {words}" for state, words in _STATES.items() if state in counts)
        load = format_seconds(sum(chapter.log.spent for chapter in self.chapters))
        burns = f" in {len(self.chapters)} burns" if len(self.chapters) > 1 else ""
        return f"{self.verdict.capitalize()}: {fleet}, after {load} of load{burns}. {states}."
