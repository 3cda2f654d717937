"""Drift in a burn: the nodes that differ from their peers now, and the settings that changed on the way.

Each node is judged once, as the latest of the report's burns saw it, against all other nodes in their latest state.
So a retest of a few nodes is compared with the whole fleet, and a node that has been flashed keeps no old failure.
"""

import shlex
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal

from msgspec.structs import replace

from linproof.burnin.analysis.outcomes import Found, Judged, resume_command
from linproof.burnin.log import Log, grouped
from linproof.burnin.records import Checkup
from linproof.cluster.records import AttributedFinding, hosts_finding
from linproof.core.text import name_hosts
from linproof.hardware.configuration import Setting, contrast, settings_of
from linproof.hardware.machine import Machine
from linproof.health.drift import ALONE, DRIFT, judge_drift, requirement_name
from linproof.launch.hosts import fold_hosts
from linproof.policy.requirement import Outcome
from linproof.policy.site import Policy

# A burn has rules of its own for a GPU or a port that is missing.
_JUDGED_ELSEWHERE = ("gpu-count", "ports")
_WHEN = {
    "load": "under load",
    "resume": "between two attempts of the burn",
    "burn": "since the earlier burn",
}
_MIXED_RUNS = "Its results are from both. If that was not intended, find out what changed it."


def _policy(fleet: Sequence[Log]) -> Policy:
    """Return the policy to judge by. What an earlier burn demanded still holds in a retest that had no policy."""
    policies = [log.campaign.policy for log in fleet]
    demanded = tuple(dict.fromkeys(name for each in policies for name in each.cluster.same_settings))
    latest = next((each for each in reversed(policies) if each.cluster.same_settings), policies[-1])
    allowed = tuple(name for name in (*latest.cluster.differing_settings, *_JUDGED_ELSEWHERE) if name not in demanded)
    return replace(latest, cluster=replace(latest.cluster, same=demanded, may_differ=allowed))


def _latest_machine(log: Log, host: str) -> Machine:
    """Return a node as it was last seen. A busy BMC may have answered only before the load."""
    machine = log.latest[host].machine
    before = next((each.before[host].machine for each in reversed(log.attempts) if host in each.before), machine)
    if machine.platform and before.platform and not machine.platform.bmc_firmware:
        return replace(machine, platform=replace(machine.platform, bmc_firmware=before.platform.bmc_firmware))
    return machine


def _changes(before: Machine, after: Machine) -> Iterator[tuple[Setting, Setting]]:
    """Yield each setting that both machines give, with different values. A GPU is compared only with itself."""
    earlier = {(each.name, each.gpu or each.part): each for each in settings_of(before)}
    for now in settings_of(after):
        was = earlier.get((now.name, now.gpu or now.part))
        if was and not was.agrees_with(now) and now.name not in _JUDGED_ELSEWHERE:
            yield was, now


def _steps(log: Log, earlier: Sequence[Log]) -> Iterator[tuple[Literal["load", "resume", "burn"], Checkup, Checkup]]:
    """Yield each two checkups of a node that follow each other, with what lay between them."""
    for host, checkups in grouped(log.checkups, lambda each: each.host).items():
        if last := next((each.latest[host] for each in reversed(earlier) if host in each.latest), None):
            yield "burn", last, checkups[0]
        yield from (
            ("load" if after.when == "after" else "resume", before, after) for before, after in pairwise(checkups)
        )


def _changed(log: Log, earlier: Sequence[Log], policy: Policy) -> Iterator[AttributedFinding]:
    """Yield one finding for each change, with all the nodes that made it."""
    found: dict[tuple[str, str, str, str], list[tuple[str, Setting]]] = {}
    for step, before, after in _steps(log, earlier):
        for was, now in _changes(before.machine, after.machine):
            values = contrast(now.name, was.value, now.value), contrast(now.name, now.value, was.value)
            found.setdefault((step, now.name, *values), []).append((after.host, now))
    for (between, name, old, new), changed in found.items():
        hosts = tuple(dict.fromkeys(host for host, _ in changed if DRIFT not in (policy.for_host(host).skip or ())))
        if not hosts or name in policy.cluster.differing_settings:
            continue
        setting, parts = changed[0][1], name_hosts(list(dict.fromkeys(each.part for _, each in changed)))
        evidence = (
            f"The {setting.label}{parts and f' on {parts}'} changed {_WHEN[between]}: it was {old}, and is {new}."
        )
        if between == "burn" or setting.is_identity:
            yield hosts_finding(hosts, "setting-changed", "info", evidence)
        else:
            yield hosts_finding(hosts, "setting-changed", "warn", evidence, _MIXED_RUNS)


def _remembered(log: Log, host: str) -> set[str]:
    return {name for each in log.attempts if host in each.before for name in each.before[host].earlier_burns}


def _doubts(log: Log, earlier: Sequence[Log]) -> Iterator[tuple[str, str]]:
    """Yield each host and requirement for which a burn that may have been the later one saw another value."""
    for other in earlier:
        for host in log.latest.keys() & other.latest.keys():
            is_by_clock = other.campaign.started > log.campaign.started
            if log.campaign.id in _remembered(other, host) or (
                is_by_clock and other.campaign.id not in _remembered(log, host)
            ):
                changes = _changes(other.latest[host].machine, log.latest[host].machine)
                yield from ((host, requirement_name(now.name)) for _, now in changes)


def _with_command(outcome: Outcome, log: Log) -> Outcome:
    if outcome.evidence == ALONE:
        report = f"linproof report EARLIER {shlex.quote(log.folder)}"
        return replace(outcome, command=f'With a burn of like nodes: {report}; or write skip = ["drift"] for its host')
    return replace(outcome, command=outcome.command.replace("linproof check, on the nodes", resume_command(log)))


def judge_configurations(log: Log, fleet: Sequence[Log]) -> Iterator[Found]:
    """Judge the nodes whose latest burn this is. `fleet` has all burns of the report, oldest first."""
    last_seen_in = {host: each for each in fleet for host in each.latest}
    policy, earlier = _policy(fleet), fleet[: fleet.index(log)]
    yield from _changed(log, earlier, policy)
    if not (own := {host for host, each in last_seen_in.items() if each is log}):
        return
    drift = judge_drift({host: _latest_machine(each, host) for host, each in last_seen_in.items()}, policy)
    doubts = set(_doubts(log, earlier))
    for host, outcome in (each for each in drift.outcomes if each[0] in own):
        if outcome.status == "met" and (host, outcome.name) in doubts:
            evidence = "Two burns saw different values, and it is not certain which ran last."
            command = "Name the burns oldest first, or burn the node again"
            outcome = replace(outcome, status="not-shown", evidence=evidence, command=command)
        yield Judged((host, None), _with_command(outcome, log))
    for hosts, finding in drift.findings:
        if here := tuple(host for host in hosts if host in own):
            subject = fold_hosts(here) if finding.subject == fold_hosts(hosts) else finding.subject
            yield AttributedFinding(
                replace(finding, subject=subject), here, None, requirement_name(finding.id.removeprefix("drift-"))
            )
