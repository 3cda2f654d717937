"""The requirements that only a new burn can show, and the command of that burn."""

import math
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from linproof.burnin.analysis.coverage import HOURS, HOURS_ANEW
from linproof.burnin.analysis.outcomes import LOAD_OF, Judged, resume_command
from linproof.burnin.loads import Load
from linproof.burnin.records import CLUSTER
from linproof.burnin.report.replacements import Replacement
from linproof.burnin.report.summaries import CampaignReport
from linproof.launch.hosts import fold_hosts
from linproof.policy.site import Policy

_LONGEST_LIST = 200
# Every GPU of a node takes part in these.
_JOINT_LOADS = (Load.NODE, Load.NODE_COLLECTIVES, Load.ALL, Load.COLLECTIVES)


def _duration(seconds: float) -> str:
    whole = math.ceil(seconds)
    return next(f"{whole // size}{unit}" for unit, size in (("h", 3600), ("m", 60), ("s", 1)) if whole % size == 0)


def _new_burn(burn: CampaignReport, *options: str) -> str:
    log = burn.log
    policy = ("--policy", log.policy_file or "FILE") if log.campaign.policy != Policy() else ()
    return shlex.join(("linproof", "burn", *options, *policy, "--out", "NEW"))


def _short_burn(burn: CampaignReport, floor: str) -> str:
    """Return the command that measures one floor of a node or of the cluster."""
    workload = floor.removeprefix("cluster-").removeprefix("node-")
    return _new_burn(burn, "--duration", "10m", "--workloads", workload)


def _then_report(burns: Sequence[CampaignReport]) -> str:
    return f"then: linproof report {shlex.join(burn.log.folder for burn in burns)} NEW"


def unless_outdated(
    met: Judged, burn: CampaignReport, burns: Sequence[CampaignReport], replacements: Sequence[Replacement]
) -> Judged:
    """Return a met outcome of `burn`. A floor of the policy is no longer shown if a board that earned it has left."""
    outcome, (host, gpu) = met.outcome, met.unit
    if gpu or not outcome.by_policy or LOAD_OF.get(outcome.name) not in _JOINT_LOADS:
        return met
    later = {each.log.campaign.id for each in burns[burns.index(burn) + 1 :]}
    if not any(each.campaign in later and (met.unit == CLUSTER or each.host == host) for each in replacements):
        return met
    nodes = "all nodes" if met.unit == CLUSTER else "the repaired nodes"
    command = f"On {nodes}: {_short_burn(burn, outcome.name)}; {_then_report(burns)}"
    evidence = "It was measured before a board was replaced."
    return met._replace(outcome=replace(outcome, status="not-shown", evidence=evidence, command=command))


def with_next_burns(standing: Sequence[tuple[CampaignReport, Judged]], burns: Sequence[CampaignReport]) -> list[Judged]:
    """Return the outcomes that are not met, with a new burn as the command of those that no resume would show.

    A finished burn that has failed runs no more, and a retest of a few nodes never has the whole cluster.
    """
    fleet = {host for burn in burns for host in burn.log.campaign.hosts}
    failed = {burn for burn in burns if burn.broken and burn.log.is_finished}
    to_retest = sorted({each.unit[0] for burn, each in standing if _needs_retest(burn, each, burn in failed)})
    nodes = fold_hosts(to_retest, _LONGEST_LIST) + (" and a few healthy nodes" if fleet - {*to_retest} else "")
    report = _then_report(burns)

    def command(burn: CampaignReport, judged: Judged) -> str:
        log, outcome, policy = burn.log, judged.outcome, burn.log.campaign.policy
        if _needs_retest(burn, judged, burn in failed):
            seconds = max(log.campaign.duration, 3600 * (policy.for_host(judged.unit[0]).hours_under_load or 0))
            new = _new_burn(burn, "--duration", _duration(seconds))
            is_unusual = log.campaign.device == "cpu" or (log.campaign.runs(Load.CPU_MIXED) and not log.gpus)
            new += ", with the same load" if log.campaign.command or is_unusual else ""
            return f"After the repair, on {nodes}: {new}; {report}"
        is_partial = len(log.campaign.hosts) < (policy.cluster.nodes or len(fleet))
        if judged.unit == CLUSTER and outcome.by_policy and outcome.name in LOAD_OF and (is_partial or burn in failed):
            return f"On all nodes, once they are sound: {_short_burn(burn, outcome.name)}; {report}"
        return outcome.command

    return [
        each._replace(outcome=replace(each.outcome, command=command(burn, each)))
        if each.outcome.status == "not-shown"
        else each
        for burn, each in standing
    ]


def _needs_retest(burn: CampaignReport, judged: Judged, has_failed: bool) -> bool:
    outcome = judged.outcome
    if judged.unit == CLUSTER:
        return False
    is_stuck = has_failed and outcome.command == resume_command(burn.log)
    return outcome.status == "failed" or is_stuck or (outcome.name, outcome.evidence) == (HOURS, HOURS_ANEW)
