"""What a report was judged by: its policies, and the source of each floor."""

import hashlib
from typing import Literal, NamedTuple, TypeAlias

import msgspec

from linproof.burnin.analysis.outcomes import LOAD_OF, NODE_SCALING
from linproof.burnin.loads import Load
from linproof.burnin.log import grouped
from linproof.burnin.report.report import Report
from linproof.burnin.report.summaries import CampaignReport
from linproof.cluster.narrowing import COLLECTIVE_SPEED
from linproof.core.text import encode
from linproof.policy.floors import Expectation
from linproof.policy.requirement import Outcome
from linproof.policy.site import Policy

Basis: TypeAlias = Literal["policy", "learned", "default", "peers"]
_WITHOUT_FLOORS = {Load.SWING.workload.name, *(load.answers for load in Load)}


class FloorSource(msgspec.Struct, frozen=True):
    # As in the table of requirements.
    requirement: str
    required: str
    basis: Basis
    source: str


class UsedPolicy(NamedTuple):
    burns: list[CampaignReport]
    # In TOML, or "" if it states nothing.
    text: str

    @property
    def digest(self) -> str:
        """A short name for the text, which ties a signed sheet to it."""
        return hashlib.sha256(encode(self.text)).hexdigest()[:12]


def _used(burns: list[CampaignReport], policies: dict[str, Policy]) -> list[UsedPolicy]:
    from linproof.policy.learned_file import policy_text

    texts = {name: "" if policy == Policy() else policy_text(policy) for name, policy in policies.items()}
    own = (burn for burn in burns if burn.log.campaign.id in texts)
    return [UsedPolicy(alike, text) for text, alike in grouped(own, lambda burn: texts[burn.log.campaign.id]).items()]


def judging_policies(report: Report) -> list[UsedPolicy]:
    return _used(report.burns, {burn.log.campaign.id: burn.log.campaign.policy for burn in report.burns})


def overridden_policies(report: Report) -> list[UsedPolicy]:
    return _used(report.burns, report.overridden)


def _source(limit: Expectation) -> tuple[Basis, str]:
    return "default" if limit.basis == "reference" else limit.basis, limit.source


def _implied_source(outcome: Outcome, has_learned: bool) -> tuple[Basis, str] | None:
    """Return the source of a floor whose outcomes hold no limit: it is always the same, or no unit was held to it."""
    if outcome.name == COLLECTIVE_SPEED:
        return "peers", "like groups of nodes"
    if outcome.name.endswith("-speed"):
        return "peers", "the median of like units" + ", with the policy's slow_percent" * outcome.by_policy
    if outcome.by_policy:
        return "policy", "the policy" + ", or a learned limit in it" * (has_learned and outcome.name != Load.LINK.floor)
    if outcome.name == NODE_SCALING:
        return "default", "the sum of the node's GPUs, each alone"
    if outcome.required.startswith("near"):
        return "peers", "the upper quartile of like pairs"
    if outcome.name == Load.LINK.floor:
        return "default", "the port's rate"
    if outcome.required.startswith(("at least", "measured")):
        return "default", "linproof's default" + ", or a learned limit" * has_learned
    return None


def floor_sources(report: Report) -> list[FloorSource]:
    """Return the sources of each requirement that has a floor, in the order of the requirements."""
    has_learned = any(burn.log.campaign.policy.learned_limits for burn in report.burns)
    judged = (each for each in report.outcomes if each.outcome.name in LOAD_OF)
    rows = grouped(judged, lambda each: (each.outcome.name, each.outcome.required, each.outcome.by_policy))
    found: list[FloorSource] = []
    for row in (row for row in report.requirements if row.name in LOAD_OF and row.name not in _WITHOUT_FLOORS):
        own = rows[row.name, row.required, row.source == "policy"]
        sources = dict.fromkeys(_source(limit) for each in own for limit in each.limits)
        floors = [each for each in sources if each[0] != "peers"]
        floors = floors or list(filter(None, [_implied_source(own[0].outcome, has_learned)]))
        peers = [each for each in sources if each[0] == "peers"]
        found += (FloorSource(row.name, row.required, *source) for source in (*floors, *peers))
    return found
