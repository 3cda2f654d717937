"""Each node's health: its checkups against the current policy, against its peers' and against its own earlier ones."""

import dataclasses
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from linproof.burnin.analysis.interruptions import STAYS_UP, has_restarted
from linproof.burnin.analysis.outcomes import Asked, Found, Judged, resume_command
from linproof.burnin.analysis.telemetry import SENSORS, XIDS
from linproof.burnin.log import AttemptLog, Log
from linproof.burnin.records import CLUSTER, Checkup, UnitName
from linproof.cluster.narrowing import COLLECTIVE_SPEED, HALVING_FINDINGS
from linproof.cluster.records import LONGEST_UNWATCHED_SECONDS, AttributedFinding, hosts_finding
from linproof.core.finding import Severity
from linproof.core.text import count_of
from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.nvidia.visibility import board_of
from linproof.health.drift import DRIFT
from linproof.health.history import Acknowledgement, History, after_seeing, samples_of
from linproof.health.results import CheckResult
from linproof.health.rules import settings
from linproof.health.rules.heat import COOLING, POWER
from linproof.health.rules.judge import GPU_RULES, NODE_RULES, apply_rule, judge
from linproof.health.rules.kernel_events import unquoted
from linproof.health.rules.measured import figures_with_floors, judge_measurements, requirement_key, unmeasured
from linproof.health.rules.ports import CABLE
from linproof.health.rules.views import GpuView, NodeView
from linproof.workloads.registry import WORKLOADS

HEALTH, GPU_COUNT, MODEL_TABLES = "health", "gpu-count", "model-tables"
_REQUIRED = "no failure before or after the load"
# The kernel's log was judged on the node, which alone knows what has been acknowledged.
_NODE_RULES = {name: rule for name, rule in NODE_RULES.items() if (rule.required or rule.keys) and name != "kernel-log"}
_GPU_RULES = {name: rule for name, rule in GPU_RULES.items() if rule.required or rule.keys}
# Earlier checkups are judged again only by these, since the node has already reported their other findings.
_SETTINGS_RULES = {name: rule for name, rule in GPU_RULES.items() if rule.keys}
# Their findings depend on the policy, so new findings replace the stored ones.
_BY_POLICY = {"rdma-like-ports", DRIFT, *_SETTINGS_RULES, *(name for name, rule in NODE_RULES.items() if rule.keys)}
_WHICH = re.compile(r"(?:Xid|[Pp]ort|adapter) (?:on )?(\S+)")
_SEVERITIES = ("info", "warn", "fail")
# Fewer errors on the wire during a burn are within what InfiniBand allows.
_MANY_PORT_ERRORS = 10


def requirement_of(item: AttributedFinding) -> str:
    """Return the name of the requirement that a stored finding breaks."""
    kind = item.finding.id
    if kind.startswith(("xid", "sxid")):
        return XIDS
    if kind in HALVING_FINDINGS:
        return COLLECTIVE_SPEED
    return {"node-lost": STAYS_UP, "gpu-throttled": SENSORS, "gpus-missing": GPU_COUNT}.get(kind, HEALTH)


def stored_findings(log: Log) -> Iterator[AttributedFinding]:
    for checkup in log.checkups:
        for item in checkup.findings:
            # That a board has left the bus may be known only from an earlier check on the node.
            is_judged_again = item.requirement in _BY_POLICY and not (item.requirement == GPU_COUNT and item.gpu)
            if not (is_judged_again or log.skips(checkup.host, item.requirement)):
                yield replace(item, requirement=requirement_of(item))
    yield from (replace(each, requirement=requirement_of(each)) for each in log.incidents)


def once_each(findings: Iterable[AttributedFinding]) -> list[AttributedFinding]:
    """Keep one finding of each kind for each GPU or node: the most severe, and of those the latest."""
    worst: dict[object, AttributedFinding] = {}
    for item in sorted(findings, key=lambda item: _SEVERITIES.index(item.finding.severity)):
        finding = item.finding
        detail = _WHICH.findall(finding.evidence)[:1] if finding.id.startswith(("xid", "sxid", "port", "nic")) else []
        if finding.id.startswith("host-memory"):
            detail = [unquoted(finding.evidence)]
        worst[item.hosts, item.gpu, finding.id, *detail] = item
    return list(worst.values())


def _view(log: Log, checkup: Checkup, before: Checkup) -> NodeView:
    """Return a checkup for judging. Errors from before the load were judged on the node, so only new ones count."""
    has_grown = checkup is not before and before.machine.system
    history = after_seeing(History(None), before.machine) if has_grown else None
    machine = replace(checkup.machine, host=checkup.host)
    known = Acknowledgement(None, samples=samples_of(before.machine))
    return NodeView(machine, log.campaign.policy, True, history, known)


def _locked_clocks(log: Log, node: NodeView) -> Iterator[CheckResult]:
    """Judge locked clocks by the trace, since an idle GPU does not show the clock that it is locked to."""
    for gpu in log.gpus_of(node.host):
        view = GpuView(node, gpu)
        clocks = [each for each in log.series((node.host, gpu.key), "clock_mhz")[1] if each > 0]
        if view.policy.clock_mhz and clocks:
            rule = dataclasses.replace(GPU_RULES["clocks"], judge=partial(settings.clock_under_load, max(clocks)))
            yield from apply_rule(node, "clocks", board_of(node.machine, gpu), rule, view)


def _floors(log: Log, node: NodeView, attempts: list[AttemptLog]) -> Iterator[CheckResult]:
    """Judge the policy's floors of the tests that are no load of the burn. One with no measurement is not shown."""
    loaded = {board_of(node.machine, gpu).key for gpu in log.gpus_of(node.host)}
    gpus = [gpu for gpu in node.machine.gpus if gpu.key in loaded] or node.machine.gpus
    stored = [each for attempt in attempts for each in attempt.before[node.host].measurements]
    stated, loads = figures_with_floors(node.host, node.site_policy, gpus), log.campaign.tests
    asked = [each for each in stated if each.test not in loads]
    keys = set(map(requirement_key, asked))
    own = [each for each in stored if requirement_key(each) in keys]
    # A skipped measurement counts only until a later attempt has made it.
    latest = {(each.test, each.gpus, each.detail): each for each in own}
    have_run = {each.test for each in own if not each.skipped and WORKLOADS[each.test].is_collective}
    kept = [each for each in own if not each.skipped]
    kept += (each for each in latest.values() if each.skipped and each.test not in have_run)
    kept += unmeasured(asked, own, "The burn has not measured it.")
    yield from judge_measurements(node, kept, resume_command(log))


def judge_host(log: Log, host: str) -> Iterator[Found]:
    attempts = [attempt for attempt in log.attempts if host in attempt.before]
    if not attempts:
        yield Asked(log, HEALTH, _REQUIRED).not_shown((host, None), "It was not checked before the load.")
        return
    views = [
        _view(log, checkup, attempt.before[host])
        for attempt in attempts
        for checkup in filter(None, (attempt.before[host], attempt.after.get(host)))
    ]
    earlier = [each for node in views[:-1] for each in judge(node, None, _NODE_RULES, _SETTINGS_RULES) if each.finding]
    under_load, last = list(_locked_clocks(log, views[-1])), judge(views[-1], None, _NODE_RULES, _GPU_RULES)
    shown = {each.subject for each in under_load}
    kept = (each for each in last if each.finding or each.check != "clocks" or each.subject not in shown)

    defaults: dict[UnitName, list[CheckResult]] = {(host, None): []}
    # A failure counts whenever it was seen. Only the last checkup can meet a requirement.
    for each in (*earlier, *kept, *under_load, *_floors(log, views[-1], attempts)):
        unit, outcome = (host, each.gpu.key if each.gpu else None), each.outcome
        has_own_row = bool(outcome and outcome.by_policy)
        if each.finding and each.finding.severity != "info":
            item = AttributedFinding(each.finding, unit[:1], unit[1])
            yield replace(item, requirement=each.check if has_own_row else requirement_of(item))
        if outcome and has_own_row:
            yield Judged(unit, replace(outcome, command=outcome.command and resume_command(log)))
        elif outcome:
            defaults.setdefault(unit, []).append(each)
    yield from (_by_default(log, unit, own) for unit, own in defaults.items())


def _by_default(log: Log, unit: UnitName, verdicts: list[CheckResult]) -> Judged:
    """Judge all default checks of a GPU or node as one requirement. A failure has a finding of its own."""
    asked = Asked(log, HEALTH, _REQUIRED)
    if not log.was_checked_after(unit[0]):
        return asked.not_shown(unit, "It was not checked after the load.")
    if gap := next((each.outcome for each in verdicts if each.outcome and each.outcome.status == "not-shown"), None):
        return asked.not_shown(unit, f"{gap.name}: {gap.evidence}")
    return asked.judged(unit, "met", "none", "From the health checks before and after the load.")


def model_tables(log: Log, models: Iterable[Gpu]) -> Iterator[Judged]:
    """Judge whether each model table of the policy matches a GPU. One that does not would be silently ignored."""
    asked, policy = Asked(log, MODEL_TABLES, "each matches a GPU", by_policy=True), log.campaign.policy
    if unmatched := policy.unmatched_models(models):
        reason = f"No GPU matches the policy's table for {', '.join(unmatched)}, so what that states is not judged."
        command = f"Correct or remove that table, and then: linproof report {shlex.quote(log.folder)} --policy FILE"
        yield asked.not_shown(CLUSTER, reason, command, f"{len(unmatched)} matching none")
    elif policy.model:
        yield asked.judged(CLUSTER, "met", "all match", "From the names of the GPUs.")


def _like_nodes(log: Log) -> Iterator[list[Checkup]]:
    """Group nodes by CPU and GPU model. A node with no GPU joins the largest group with its CPU model."""
    groups: dict[str | None, dict[str | None, list[Checkup]]] = {}
    for checkup in log.first.values():
        model = next((gpu.name for gpu in checkup.machine.gpus if gpu.name), None)
        groups.setdefault(checkup.machine.cpu_model, {}).setdefault(model, []).append(checkup)
    for by_model in groups.values():
        without, like = by_model.pop(None, []), sorted(by_model.values(), key=len, reverse=True) or [[]]
        yield like[0] + without
        yield from like[1:]


def boards_loaded(log: Log, host: str) -> int:
    """Return how many boards of a host had load. The MIG devices of one board count once."""
    return len({gpu.index for gpu in log.gpus_of(host)})


def _gpu_counts(log: Log, like: list[Checkup]) -> Iterator[Found]:
    """Judge the number of GPUs. If the policy gives it, `judge_host` counts those present, and this those loaded."""
    stated = {each.host: log.campaign.policy.for_host(each.host).gpus for each in like}
    # A few nodes that the policy gives another number are not compared with the rest.
    by_number = Counter(stated.values())
    usual = [each for each in like if stated[each.host] is None or 2 * by_number[stated[each.host]] >= len(like)]
    most = max((len(each.machine.gpus) for each in usual), default=0)
    most_loaded = max((boards_loaded(log, each.host) for each in usual), default=0)
    by_default = "as many as like nodes" if like[1:] else "as many as at the start"
    for each in (each for each in like if not log.skips(each.host, GPU_COUNT)):
        host, number, shown = each.host, stated[each.host], len(each.machine.gpus)
        asked = Asked(log, GPU_COUNT, by_default if number is None else f"{number}", number is not None)
        if (loaded := boards_loaded(log, host)) < (most_loaded if number is None else number):
            why = f"Only {count_of(loaded, 'GPU')} had load. A job, a container or CUDA_VISIBLE_DEVICES may hide some."
            command = f"With all GPUs visible: {resume_command(log)}"
            yield asked.not_shown((host, None), why, command, f"{loaded} loaded")
        elif number is None and most:
            yield asked.judged((host, None), "met", f"{shown}", "From NVML.", shown)
        if number is None and shown < most:
            evidence = f"It shows {count_of(shown, 'GPU')}, and like nodes show {most}."
            fix = f'Compare `linproof inventory` with another node. If this is intended, set gpus in [host."{host}"].'
            yield hosts_finding((host,), "gpus-missing", "fail", evidence, fix, GPU_COUNT)


def is_hidden(gpu: Gpu, machine: Machine) -> bool:
    """Return whether the GPU's slot still holds a board that is hidden from this job or container."""
    is_confined = machine.in_container or (machine.system and machine.system.gpus_denied)
    return bool(is_confined) and gpu.pci_address in set(machine.pci_gpus) - {each.pci_address for each in machine.gpus}


def _departures(log: Log) -> Iterator[tuple[UnitName, Gpu, Machine]]:
    """Yield each board that one checkup shows and a later one does not, with that later machine."""
    seen: dict[str, dict[str, Gpu]] = {}
    for checkup in log.checkups:
        known, now = seen.setdefault(checkup.host, {}), checkup.machine.gpus
        # A board that is out of order has failed already, and may not give its UUID.
        keys, out_of_order = {gpu.key for gpu in now}, {gpu.index for gpu in now if gpu.error}
        for key, gpu in known.items():
            if key not in keys and gpu.index not in out_of_order and not checkup.machine.stuck:
                yield (checkup.host, key), gpu, checkup.machine
        known |= {gpu.key: gpu for gpu in now if gpu.uuid}


def replaced_boards(log: Log) -> set[UnitName]:
    """Return the boards that were replaced by others between two attempts."""
    known = {host: {gpu.key for gpu in checkup.machine.gpus} for host, checkup in log.first.items()}
    return {
        unit
        for unit, gpu, machine in _departures(log)
        if machine is log.latest[unit[0]].machine
        and any(each.pci_address == gpu.pci_address and each.key not in known[unit[0]] for each in machine.gpus)
    }


def lacking_hardware(log: Log) -> Iterator[Found]:
    replaced = replaced_boards(log)
    for unit, gpu, machine in _departures(log):
        if unit not in replaced and not is_hidden(gpu, machine):
            evidence = "It was there earlier in the burn, and a later health check did not find it."
            fix = "Inspect the board's power and seating, and look for an Xid in the log of that boot."
            yield log.unit_finding(unit, "gpus-missing", "fail", evidence, fix, GPU_COUNT)
    for like in _like_nodes(log):
        if log.campaign.device != "cpu":
            yield from _gpu_counts(log, like)
        active = {each.host: {nic.name for nic in each.machine.nics if nic.active} for each in like}
        counts = Counter(name for names in active.values() for name in names)
        usual = {name for name, count in counts.items() if 2 * count >= len(like)}
        for host, names in active.items():
            if (lacking := sorted(usual - names)) and log.campaign.policy.for_host(host).rdma_ports is None:
                evidence = f"It has no active port on {', '.join(lacking)}, as like nodes have."
                # If it has as many active ports as they have, its adapters are only numbered differently.
                severity: Severity = "fail" if len(names) < len(usual) else "info"
                yield hosts_finding((host,), "port-down", severity, evidence, CABLE, HEALTH)


def _rises(log: Log) -> dict[tuple[str, str], Counter[str]]:
    """Return how far each GPU's and port's counters rose from an attempt's first checkup to the next of that boot."""
    before, rises = dict[str, Checkup](), dict[tuple[str, str], Counter[str]]()
    for checkup in log.checkups:
        if (first := before.pop(checkup.host, None)) and not has_restarted(first, checkup):
            earlier = samples_of(first.machine)
            for key, sample in samples_of(checkup.machine).items():
                known = earlier[key].counters if key in earlier else {}
                if moved := {name: n - known[name] for name, n in sample.counters.items() if n > known.get(name, n)}:
                    rises.setdefault((checkup.host, key), Counter()).update(moved)
        if checkup.when == "before":
            before[checkup.host] = checkup
    return rises


def moved_counters(log: Log) -> Iterator[Found]:
    """Judge the counters of ports, and throttling. A GPU's errors are only listed, since `judge_host` judges them."""
    for (host, key), rises in _rises(log).items():
        listed = ", ".join(f"{name.replace('_', ' ')} by {count:,}" for name, count in rises.items())
        if log.gpu((host, key)) is None:
            evidence = f"Under load the counters of port {key} rose: {listed}."
            are_many = rises.total() >= _MANY_PORT_ERRORS
            severity: Severity = "fail" if rises["times_down"] else "warn" if are_many else "info"
            yield hosts_finding((host,), "port-errors", severity, evidence, CABLE, HEALTH)
            continue
        yield log.unit_finding((host, key), "counters-rose", "info", f"Under load its counters rose: {listed}.")
        seconds = max(rises["hw_thermal_ns"], rises["power_brake_ns"]) / 1e9
        if seconds >= LONGEST_UNWATCHED_SECONDS and not log.skips(host, "clock-events"):
            evidence = f"By the driver's count, heat or the power brake held its clocks down for {seconds:,.0f} s."
            yield log.unit_finding((host, key), "gpu-throttled", "fail", evidence, f"{COOLING} {POWER}", SENSORS)
