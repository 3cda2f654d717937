"""Each node's health: what was found during the burn, and its stored checkups under the policy as it now is."""

import dataclasses
import re
import shlex
from collections.abc import Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from linproof.burnin.analysis.coverage import was_checked_after
from linproof.burnin.analysis.interruptions import STAYS_UP
from linproof.burnin.analysis.outcomes import Asked, Found, Judged, resume_command
from linproof.burnin.analysis.telemetry import SENSORS, XIDS
from linproof.burnin.log import AttemptLog, Log
from linproof.burnin.records import CLUSTER, Checkup, UnitName
from linproof.cluster.records import AttributedFinding
from linproof.hardware.machine import Gpu
from linproof.hardware.nvidia.visibility import board_of
from linproof.health.history import Acknowledgement, History, after_seeing, samples_of
from linproof.health.rules import settings
from linproof.health.rules.judge import GPU_RULES, NODE_RULES, apply_rule, judge, judge_measurements
from linproof.health.rules.measured import workloads_with_floors
from linproof.health.rules.views import GpuView, NodeView
from linproof.health.verdicts import Verdict
from linproof.workloads.measurement import Measurement

HEALTH, GPU_COUNT, MODEL_TABLES = "health", "gpu-count", "model-tables"
_ASKED = Asked(HEALTH, "no failure before or after the load")
# The kernel's log was judged on the node, which alone knows what has been acknowledged.
_NODE_RULES = {name: rule for name, rule in NODE_RULES.items() if (rule.required or rule.keys) and name != "kernel-log"}
_GPU_RULES = {name: rule for name, rule in GPU_RULES.items() if rule.required or rule.keys}
# For all but a node's last checkup, since what else those show was found on the node.
_OF_SETTINGS = {name: rule for name, rule in GPU_RULES.items() if rule.keys}
# Their findings depend on the policy, so the stored ones give way to new ones.
_BY_POLICY = {"rdma-like-ports", *_OF_SETTINGS, *(name for name, rule in NODE_RULES.items() if rule.keys)}
_WHICH = re.compile(r"(?:Xid|[Pp]ort|adapter) (?:on )?(\S+)")
_SEVERITIES = ("info", "warn", "fail")


def requirement_of(blame: AttributedFinding) -> str:
    """Of a stored blame."""
    kind = blame.finding.id
    if kind.startswith(("xid", "sxid")):
        return XIDS
    return {"node-lost": STAYS_UP, "gpu-throttled": SENSORS, "gpus-missing": GPU_COUNT}.get(kind, HEALTH)


def stored_blames(log: Log) -> Iterator[AttributedFinding]:
    for checkup in log.checkups:
        skipped = log.campaign.policy.for_host(checkup.host).skip or ()
        for blame in checkup.blames:
            # That a board has left the bus may be known only from an earlier check on the node.
            is_judged_again = blame.requirement in _BY_POLICY and not (blame.requirement == GPU_COUNT and blame.gpu)
            if not (is_judged_again or blame.requirement in skipped):
                yield replace(blame, requirement=requirement_of(blame))
    yield from (replace(each.blame, requirement=requirement_of(each.blame)) for each in log.incidents)


def once_each(blames: Iterable[AttributedFinding]) -> list[AttributedFinding]:
    """Each kind of fault once for a GPU or node: at its worst, and then as it was last seen."""
    worst: dict[object, AttributedFinding] = {}
    for blame in sorted(blames, key=lambda blame: _SEVERITIES.index(blame.finding.severity)):
        finding = blame.finding
        detail = _WHICH.findall(finding.evidence)[:1] if finding.id.startswith(("xid", "sxid", "port", "nic")) else ()
        worst[blame.hosts, blame.gpu, finding.id, *detail] = blame
    return list(worst.values())


def _view(log: Log, checkup: Checkup, before: Checkup) -> NodeView:
    """Errors from before the load were judged on the node. Here only their growth counts."""
    has_grown = checkup is not before and before.machine.system
    history = after_seeing(History(None), before.machine) if has_grown else None
    machine = replace(checkup.machine, host=checkup.host)
    return NodeView(
        machine, log.campaign.policy, True, history, Acknowledgement(None, samples=samples_of(before.machine))
    )


def _locked_clocks(log: Log, node: NodeView) -> Iterator[Verdict]:
    """An idle GPU does not show to what its clock is locked, and one under load does."""
    for gpu in log.gpus_of(node.host):
        view = GpuView(node, gpu)
        clocks = [each for each in log.series((node.host, gpu.key), "clock_mhz")[1] if each > 0]
        if view.policy.clock_mhz and clocks:
            rule = dataclasses.replace(GPU_RULES["clocks"], judge=partial(settings.clock_under_load, max(clocks)))
            yield from apply_rule(node, "clocks", board_of(node.machine, gpu), rule, view)


def _floors(log: Log, node: NodeView, attempts: list[AttemptLog]) -> Iterator[Verdict]:
    """Each floor of the policy against every measurement that was made, or else against the want of one."""
    loaded = {board_of(node.machine, gpu).key for gpu in log.gpus_of(node.host)}
    gpus = [gpu for gpu in node.machine.gpus if gpu.key in loaded] or node.machine.gpus
    stored = [each for attempt in attempts for each in attempt.before[node.host].measurements]
    for gpu in gpus:
        for workload in workloads_with_floors(GpuView(node, gpu)):
            test, is_collective = workload.name, workload.is_collective
            own = [each for each in stored if each.test == test and (each.gpus[0] == gpu.key or is_collective)]
            # One that was skipped counts only until a later sitting has made it.
            latest = {(each.gpus, each.detail): each for each in own}
            has_run = any(not each.skipped for each in own) and is_collective
            own = [each for each in own if not each.skipped or (latest[each.gpus, each.detail] is each and not has_run)]
            own = own or [Measurement(test, (gpu.key,), skipped="The burn has not measured it.")]
            yield from judge_measurements(node, own, resume_command(log))


def _of_host(log: Log, host: str) -> Iterator[Found]:
    attempts = [attempt for attempt in log.attempts if host in attempt.before]
    views = [
        _view(log, checkup, attempt.before[host])
        for attempt in attempts
        for checkup in filter(None, (attempt.before[host], attempt.after.get(host)))
    ]
    verdicts = [
        list(judge(node, None, _NODE_RULES, _GPU_RULES if node is views[-1] else _OF_SETTINGS)) for node in views
    ]
    if under_load := [*_locked_clocks(log, views[-1])]:
        shown = {each.subject for each in under_load}
        verdicts[-1] = [
            each for each in verdicts[-1] if each.finding or each.check != "clocks" or each.subject not in shown
        ]
    verdicts[-1] += (*under_load, *_floors(log, views[-1], attempts))

    defaults: dict[UnitName, list[Verdict]] = {(host, None): []}
    # A failure counts whenever it was seen. That a requirement is met goes by the last checkup.
    for each in (each for found in verdicts for each in found if each.finding or found is verdicts[-1]):
        unit, outcome = (host, each.gpu.key if each.gpu else None), each.outcome
        has_own_row = bool(outcome and outcome.by_policy)
        if each.finding and each.finding.severity != "info":
            blame = AttributedFinding(each.finding, unit[:1], unit[1])
            yield replace(blame, requirement=each.check if has_own_row else requirement_of(blame))
        if outcome and has_own_row:
            yield Judged(unit, replace(outcome, command=outcome.command and resume_command(log)))
        elif outcome:
            defaults.setdefault(unit, []).append(each)
    yield from (_by_default(log, unit, own) for unit, own in defaults.items())


def _by_default(log: Log, unit: UnitName, verdicts: list[Verdict]) -> Judged:
    """All the default checks of a GPU or node, as one requirement. A failure comes with a blame of its own."""
    if not was_checked_after(log, unit[0]):
        return _ASKED.not_shown(log, unit, "It was not checked after the load.", resume_command(log))
    if gap := next((each.outcome for each in verdicts if each.outcome and each.outcome.status == "not-shown"), None):
        return _ASKED.not_shown(log, unit, f"{gap.name}: {gap.evidence}", resume_command(log))
    return _ASKED.judged(log, unit, "met", "none", "From the health checks before and after the load.")


def health(log: Log) -> Iterator[Found]:
    for host in log.campaign.hosts:
        if any(host in attempt.before for attempt in log.attempts):
            yield from _of_host(log, host)
        else:
            yield _ASKED.not_shown(log, (host, None), "It was not checked before the load.", resume_command(log))


def model_tables(log: Log, models: Iterable[Gpu]) -> Iterator[Judged]:
    """A table that matches none of the fleet's `models` would leave what it states unjudged."""
    asked, policy = Asked(MODEL_TABLES, "each matches a GPU", by_policy=True), log.campaign.policy
    if unmatched := policy.unmatched_models(models):
        reason = f"No GPU matches the policy's table for {', '.join(unmatched)}, so what that states is not judged."
        command = f"Correct or remove that table, and then: linproof report {shlex.quote(log.folder)} --policy FILE"
        yield asked.not_shown(log, CLUSTER, reason, command, f"{len(unmatched)} matching none")
    elif policy.model:
        yield asked.judged(log, CLUSTER, "met", "all match", "From the names of the GPUs.")
