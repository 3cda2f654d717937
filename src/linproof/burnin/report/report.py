"""The state of the fleet after all its campaigns: its requirements, its verdict, and the boards to pull."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import combinations
from typing import get_args

import msgspec
from msgspec.structs import replace

from linproof.burnin import store
from linproof.burnin.analysis.coverage import TIME
from linproof.burnin.analysis.folding import SLOW_GPU_FINDINGS
from linproof.burnin.analysis.health import GPU_COUNT, is_hidden
from linproof.burnin.analysis.judge import SPEED_FINDINGS, State, states_of
from linproof.burnin.analysis.outcomes import LOAD_OF, Asked, Judged, Key, new_burn_command
from linproof.burnin.log import Log, grouped
from linproof.burnin.records import CLUSTER, UnitName
from linproof.burnin.report.decline import with_declines
from linproof.burnin.report.history import Order, Retests, follow_boards, moves_of
from linproof.burnin.report.next_burns import unless_outdated, with_next_burns
from linproof.burnin.report.replacements import as_history, departure_words, replacements_of
from linproof.burnin.report.summaries import CampaignReport, UnitSummary, blank_summary, has_uuid
from linproof.cluster.records import AttributedFinding, hosts_finding
from linproof.core.garbage import without_full_collections
from linproof.core.text import count_of
from linproof.core.units import format_seconds
from linproof.health.rules.judge import drains
from linproof.health.site_policy import site_policy
from linproof.policy.requirement import FinalVerdict, requirements_of, verdict_on
from linproof.policy.site import Learned, LearnedRate, Policy

_BOARD_FAULTS = ("silent-corruption", "slow-unit", "cooling", "unsteady", "run-failed", *SLOW_GPU_FINDINGS)
_STATE_WORDS = {"not tested": "not fully tested", "warning": "passed with a warning"}
_SEVERITIES = ("fail", "warn", "info")
_RETEST_FIX = "Burn the node again with the same loads, for at least as long."


class BoardToPull(msgspec.Struct, frozen=True):
    host: str
    gpu: int | None
    model: str | None
    serial: str | None
    uuid: str | None
    pci_address: str | None
    # The ids of the findings.
    reasons: tuple[str, ...]


def _distinct(logs: Sequence[Log]) -> list[Log]:
    """Return each campaign once, in the order given. Of a campaign and its copy, keep the one with more entries."""
    best = {log.campaign.id: log for log in sorted(logs, key=lambda log: len(log.runs) + len(log.checkups))}
    return [best[name] for name in dict.fromkeys(log.campaign.id for log in logs)]


def _urgency(item: AttributedFinding) -> tuple[object, ...]:
    finding = item.finding
    # What the fleet shares may explain the findings about its boards.
    kinds = finding.id != "silent-corruption", finding.id != "fleet-slow"
    return (_SEVERITIES.index(finding.severity), *kinds, item.gpu is None, item.hosts)


def _latest(newest_first: Iterable[AttributedFinding]) -> Iterator[AttributedFinding]:
    """Drop repeated findings about speed. A unit that is slow in several burns has one fault: the latest."""
    seen = set[object]()
    for item in newest_first:
        key = (item.finding.id, item.finding.severity, item.hosts, item.gpu, item.requirement)
        if item.finding.id not in SPEED_FINDINGS or key not in seen:
            yield item
        seen.add(key)


def _amended(item: AttributedFinding, words: str, **changes: str) -> AttributedFinding:
    return replace(item, finding=replace(item.finding, evidence=f"{item.finding.evidence} {words}", **changes))


class Report:
    @without_full_collections()
    def __init__(self, logs: Sequence[Log]) -> None:
        """`logs` are in the order in which the user has named them, which should be the oldest first."""
        # The limits that `--learn` has learned from it, each with whether it changed the policy.
        self.learned: list[tuple[Learned | LearnedRate, bool]] = []
        # By campaign id: the policy that it ran under, if the report is judged by another.
        self.overridden: dict[str, Policy] = {}
        self._order = Order(_distinct(logs))
        self.burns = [CampaignReport(log, self._order.oldest_first) for log in self._order.oldest_first]
        self.boards = follow_boards(self.burns)
        self._retests = Retests(self.burns, self._order, self.boards)
        vanished = list(self._vanished())
        self.replacements = replacements_of(self.burns, self._retests)
        self.outcomes = [*self._standing_outcomes(), *(judged for judged, _ in vanished), *self._unloaded_new_boards()]
        self.requirements = requirements_of(each.outcome for each in self.outcomes)
        self.verdict: FinalVerdict = verdict_on(self.requirements)

        found = list(_latest(each for burn in reversed(self.burns) for each in self._standing_findings(burn)))
        found += (*(each for _, each in vanished), *self._doubtful_orders())
        found += (each for board in self.boards for each in moves_of(board))
        installed = [board for board in self.boards if not self._retests.departure(*board[-1])]
        self.findings = sorted(with_declines(installed, found), key=_urgency)

    def place_now(self, burn: CampaignReport, unit: UnitName) -> UnitName | None:
        """Return where a unit of this burn is after all burns, or None if it is a board that has left."""
        if unit[1] is None:
            return unit
        return None if self._retests.departure(burn, unit) else self._retests.last_place(burn, unit)[1]

    def _standing_outcomes(self) -> Iterator[Judged]:
        """Yield the outcomes of each requirement and part: those still not met, or else the latest met."""
        standing, met, inherited = list[tuple[CampaignReport, Judged]](), dict[Key, Judged](), dict[Key, Judged]()
        most_hosts = 0
        for burn in self.burns:
            # A retest of a few nodes does not give the cluster's figures.
            is_partial = len(burn.log.campaign.hosts) < most_hosts
            most_hosts = max(most_hosts, len(burn.log.campaign.hosts))
            for judged in burn.outcomes.values():
                if later := self._retests.departure(burn, judged.unit):
                    inherited |= {heir.key: heir for heir in self._inherited(judged, burn, later)}
                    continue
                now_in, unit = self._retests.last_place(burn, judged.unit) if judged.unit[1] else (burn, judged.unit)
                now = judged
                if unit != judged.unit:
                    now = judged._replace(unit=unit, outcome=replace(judged.outcome, subject=now_in.log.describe(unit)))
                if now.outcome.status != "met":
                    standing += [(burn, now)] if self._retests.status(burn, judged) == "stands" else []
                elif not (is_partial and unit == CLUSTER and now.outcome.name in LOAD_OF and not now.outcome.by_policy):
                    # A short burn at the end does not stand for the unit's time under load.
                    longest = (met.get(now.key, now).outcome.value or 0) if now.outcome.name == TIME else 0
                    if not longest or (now.outcome.value or 0) >= longest:
                        met[now.key] = unless_outdated(now, burn, self.burns, self.replacements)
        unmet = with_next_burns(standing, self.burns)
        keys = {each.key for each in unmet}
        yield from (*unmet, *(each for key, each in met.items() if key not in keys))
        yield from (each for key, each in inherited.items() if key not in keys and key not in met)

    def _inherited(self, judged: Judged, burn: CampaignReport, later: CampaignReport) -> Iterator[Judged]:
        """Yield a policy's requirement on a board that has left as not shown for the board in its place."""
        outcome, host = judged.outcome, judged.unit[0]
        folders = shlex.join(each.log.folder for each in self.burns)
        for unit in ((host, gpu.key) for gpu in later.log.gpus_of(host) if outcome.by_policy):
            if unit not in burn.installed and not self._retests.departure(later, unit):
                reason = "The policy required this of the board that it replaced, but its own burn had no such policy."
                asked = Asked(later.log, outcome.name, outcome.required, by_policy=True)
                yield asked.not_shown(unit, reason, f"linproof report {folders} --policy FILE")

    def _vanished(self) -> Iterator[tuple[Judged, AttributedFinding]]:
        """Yield the boards that a later burn of their node did not find, and that nothing has replaced."""
        for burn in self.burns:
            asked = Asked(burn.log, GPU_COUNT, "every board of the earlier burn, or one in its place")
            for unit in sorted(filter(has_uuid, burn.installed)):
                if self._retests.last_place(burn, unit)[0] is not burn or self._retests.departure(burn, unit):
                    continue
                gpu = burn.log.gpu(unit)
                later = (each.log.latest.get(unit[0]) for each in self._retests.later(burn))
                machines = [checkup.machine for checkup in later if checkup]
                if not (gpu and machines) or gpu.is_mig_device or is_hidden(gpu, machines[-1]):
                    continue
                if len(machines[-1].gpus) < len(burn.log.latest[unit[0]].machine.gpus):
                    evidence = f"It was there on {burn.began}, and a later burn of its node did not find it."
                    fix = "Inspect its power and seating. If it was taken out for good, set gpus in the policy."
                    failure = burn.log.unit_finding(unit, "gpus-missing", "fail", evidence, fix)
                    yield asked.judged(unit, "failed", "gone", evidence), failure

    def _unloaded_new_boards(self) -> Iterator[Judged]:
        """Yield the boards that have replaced a failed or loaded one, and that no burn has loaded."""
        loaded = {burn.log.board_of(unit)[1] for burn in self.burns for unit in burn.log.gpus if self.replacements}
        burns = {burn.log.campaign.id: burn for burn in self.burns}
        for each in self.replacements:
            burn, unit = burns[each.campaign], (each.host, each.new_uuid)
            if (each.reasons or each.old_uuid in loaded) and each.new_uuid not in loaded and self.place_now(burn, unit):
                asked = Asked(burn.log, GPU_COUNT, "every new board burnt in")
                yield asked.not_shown(unit, "It has replaced another, and has had no load.", new_burn_command(burn.log))

    def _doubtful_orders(self) -> Iterator[AttributedFinding]:
        for one, other in combinations(self._order.oldest_first, 2):
            share_hosts = not set(one.campaign.hosts).isdisjoint(other.campaign.hosts)
            if share_hosts and not (self._order.is_later(one, other) or self._order.is_later(other, one)):
                evidence = f"It is not certain whether {one.folder} or {other.folder} ran first"
                evidence += ", so neither clears a failure of the other."
                fix = "Name the burns oldest first, and check the clocks."
                yield hosts_finding((), "order-unknown", "warn", evidence, fix)

    def _standing_findings(self, burn: CampaignReport) -> Iterator[AttributedFinding]:
        again = (each.log for each in self._retests.later(burn) if each.log.campaign.covers(burn.log.campaign))
        burnt_again = {host for log in again if log.is_finished for host in log.campaign.hosts}
        gaps = (each for each in burn.outcomes.values() if each.outcome.status == "not-shown")
        is_in_doubt = any(self._retests.status(burn, each) == "stands" for each in gaps)
        kept = {"incomplete": is_in_doubt, "interrupted": True}
        for item in burn.findings:
            is_burnt_again = burnt_again.issuperset(item.hosts or burn.log.campaign.hosts)
            if item.gpu and self._retests.departure(burn, (item.hosts[0], item.gpu)):
                if item.finding.severity == "fail" or not is_burnt_again:
                    yield self._after_departure(burn, item)
            elif item.finding.severity == "fail":
                yield self._as_it_stands(burn, item, is_burnt_again)
            elif kept.get(item.finding.id, not is_burnt_again):
                yield _amended(item, f"That was on {burn.began}.") if self.burns[1:] else item

    def _after_departure(self, burn: CampaignReport, item: AttributedFinding) -> AttributedFinding:
        """Return a finding about a board that has left. What it broke of its node's requirements may still stand."""
        board = self._retests.board_of(burn, (item.hosts[0], item.gpu))
        words = f"That was on {burn.began}. {departure_words(board, self.replacements)}"
        outcomes = (burn.outcomes[key] for key in burn.broken.get(item, ()))
        if standing := [each.outcome.name for each in outcomes if self._retests.status(burn, each) == "stands"]:
            words += f" No later burn has cleared its node of {', '.join(dict.fromkeys(standing))}."
            return replace(_amended(item, words, fix=_RETEST_FIX), gpu=None)
        return as_history(_amended(item, words))

    def _as_it_stands(
        self, burn: CampaignReport, failure: AttributedFinding, is_burnt_again: bool
    ) -> AttributedFinding:
        """Return a failure as it stands after all later campaigns, on the host where its board now is."""
        statuses = {self._retests.status(burn, burn.outcomes[key]) for key in burn.broken[failure]}
        when = f"That was on {burn.began}"
        if failure.gpu:
            now_in, unit = self._retests.last_place(burn, (failure.hosts[0], failure.gpu))
            if unit[0] != failure.hosts[0]:
                when += f" on {failure.hosts[0]}"
                finding = replace(failure.finding, subject=now_in.log.describe(unit))
                failure = replace(failure, finding=finding, hosts=unit[:1], gpu=unit[1])
        if statuses == {"left"}:
            return as_history(_amended(failure, f"{when}, and its boards have left: they are in no later burn."))
        if "stands" not in statuses:
            return _amended(failure, f"{when}, before a retest that it passed.", severity="warn", fix="")
        if is_burnt_again:
            why = "No later burn has cleared it, which takes the same load on it for at least as long."
            return _amended(failure, f"{when}. {why}")
        return _amended(failure, f"{when}.") if self.burns[1:] else failure

    @cached_property
    def units(self) -> dict[UnitName, UnitSummary]:
        """Each unit as it was last loaded, without the boards that have left."""
        units: dict[UnitName, tuple[CampaignReport, UnitSummary]] = {}
        for burn in self.burns:
            for name, summary in burn.units.items():
                if place := self.place_now(burn, name):
                    units[place] = burn, summary
        with_gpus = {host for host, key in units if key}
        states: dict[UnitName, State] = {}
        for burn in self.burns:
            names = (name for name, own in units.items() if own[0] is burn)
            states |= states_of(burn.log, names, self.outcomes, self.findings)
        kept = (name for name in units if name[1] or name[0] not in with_gpus)
        return {name: replace(units[name][1], state=states[name]) for name in kept}

    @cached_property
    def to_pull(self) -> list[BoardToPull]:
        """The boards that are faulty. One that is only set wrongly, or is busy, is not listed."""
        failures = (each for each in self.findings if each.gpu and each.finding.severity == "fail")
        faults, pulls = (each for each in failures if each.finding.id in _BOARD_FAULTS or drains(each.finding)), []
        for name, own in grouped(faults, lambda each: (each.hosts[0], each.gpu)).items():
            gpu = next(filter(None, (burn.log.gpu(name) for burn in reversed(self.burns))), None)
            unit = self.units.get(name) or blank_summary(name[0], "failed", gpu)
            ids = tuple(each.finding.id for each in own)
            pulls.append(BoardToPull(unit.host, unit.gpu, unit.model, unit.serial, unit.uuid, unit.pci_address, ids))
        return pulls

    @property
    def waived(self) -> list[str]:
        """The checks that a policy has switched off on any node."""
        policies = (burn.log.campaign.policy.for_host(host) for burn in self.burns for host in burn.log.campaign.hosts)
        return sorted({name for each in policies for name in each.skip or ()})

    @property
    def headline(self) -> str:
        hosts, gpus = {host for host, _ in self.units}, sum(gpu is not None for _, gpu in self.units)
        fleet = (f"{count_of(gpus, 'GPU')} on " if gpus else "") + count_of(len(hosts), "node")
        counts = Counter(summary.state for summary in self.units.values())
        states = (f"{counts[each]:,} {_STATE_WORDS.get(each, each)}" for each in get_args(State) if counts[each])
        load = format_seconds(sum(burn.log.spent for burn in self.burns))
        burns = f" in {len(self.burns)} burns" if len(self.burns) > 1 else ""
        return f"{self.verdict.capitalize()}: {fleet}, after {load} of load{burns}. {', '.join(states)}."


def read_report(folders: Sequence[str], policy_file: str | None) -> Report:
    """Judge the campaigns in these folders, each by the policy that it ran under unless another is given."""
    policy = None if policy_file is None else site_policy(policy_file)
    logs = [store.load(folder) for folder in folders]
    overridden = {log.campaign.id: log.campaign.policy for log in logs if policy and policy != log.campaign.policy}
    for log in logs if policy else ():
        log.campaign, log.policy_file = replace(log.campaign, policy=policy), policy_file
    report = Report(logs)
    report.overridden = overridden
    return report
