"""A health check from start to end, of this node or of a saved one."""

import dataclasses
import math
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from linproof.core.errors import LinproofError, bad_usage
from linproof.core.finding import Finding
from linproof.core.logs import read_blocks, shown_name, unpasted
from linproof.hardware import kernel_log, live, naming
from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.readings import KernelLog
from linproof.hardware.snapshot import Wanted
from linproof.health import passive
from linproof.health.draining import drain, drain_reason
from linproof.health.history import after_acknowledging
from linproof.health.options import CheckOptions
from linproof.health.rules import presence
from linproof.health.rules.judge import (
    GPU_RULES,
    NODE_RULES,
    SWITCHED_OFF,
    apply_rule,
    drains,
    judge,
    judge_measurements,
)
from linproof.health.rules.views import GpuRule, NodeView, Rule
from linproof.health.site_policy import policy_for_guarding, site_policy
from linproof.health.verdicts import Health, Verdict
from linproof.policy.requirement import Outcome
from linproof.policy.site import DEFAULT_TIMEOUT_SECONDS, Policy, names_model
from linproof.workloads.base import Level
from linproof.workloads.measurement import Measurement, OnProgress, Progress
from linproof.workloads.registry import workloads_at

_TITLE = "Health check"
_SAVE_THE_LOG = "sudo dmesg > FILE"


class CheckRequest(NamedTuple):
    """A check as `CheckOptions` or nvidia-healthmon ask for it, with its policy loaded."""

    site: Policy
    level: Level = "passive"
    machine: str | None = None
    kernel_log: str | None = None
    # Only these are judged; see `naming`.
    gpus: tuple[str, ...] | None = None
    # They are a job's, which is about to start or has just ended.
    between_jobs: bool = False
    acknowledge: bool = False
    timeout: float | None = None
    # The monotonic time after which no active test runs.
    end: float = math.inf
    more_rules: Mapping[str, GpuRule] = {}
    # What is wrong with the policy's file, of which `site` is then only the sound part.
    policy_mistakes: tuple[Finding, ...] = ()


def driver_timeout(site: Policy, given: float | None) -> float:
    return given or site.for_host(socket.gethostname()).timeout_seconds or DEFAULT_TIMEOUT_SECONDS


def view_of(request: CheckRequest, *, peers: bool = False) -> NodeView:
    if request.machine is not None:
        # Here, so that a live check starts without the readers of saved files.
        from linproof.hardware.saved import load_machine

        return NodeView(load_machine(request.machine), request.site)
    wanted = Wanted(driver_timeout(request.site, request.timeout), naming.numbers_in(request.gpus), peers=peers)
    return passive.look(request.site, wanted)


def chosen_gpus(node: NodeView, request: CheckRequest) -> list[Gpu] | None:
    if request.gpus is None:
        return None
    # Where the driver is at fault, that is the answer, and not that the name is wrong.
    if not (request.between_jobs or node.machine.stuck or (node.machine.driver_error and node.machine.pci_gpus)):
        naming.refuse_unmatched(node.machine, request.gpus)
    return naming.named_gpus(node.machine, request.gpus)


def _judged(request: CheckRequest, log: KernelLog | None) -> tuple[NodeView, list[Verdict]]:
    seen = view_of(request, peers=request.level != "passive")
    machine = seen.machine if log is None else replace(seen.machine, kernel_log=log)
    node = dataclasses.replace(seen, machine=machine, between_jobs=request.between_jobs)
    chosen = chosen_gpus(node, request)
    if request.acknowledge and node.history:
        repaired = passive.acknowledge(node, chosen)
        history = after_acknowledging(node.history, repaired)
        node, seen = (dataclasses.replace(each, repaired=repaired, history=history) for each in (node, seen))
    verdicts = list(judge(node, chosen, gpu_rules={**GPU_RULES, **request.more_rules}))
    driver_answers = node.is_live and not machine.stuck and not (machine.driver_error and machine.pci_gpus)
    if request.between_jobs and driver_answers and (absent := naming.unmatched(machine, request.gpus or ())):
        # With none of the job's GPUs to read, the driver would seem to have none.
        verdicts = verdicts if machine.gpus else []
        rule = Rule(partial(presence.granted_but_absent, absent), "the job's GPUs")
        verdicts += apply_rule(node, "gpu-count", None, rule, node)
    return node, verdicts + passive.remember(seen)


def saved_log(path: str) -> KernelLog | None:
    """None if the file is empty, as dmesg leaves it for a user who may not read the log."""
    first_line, is_a_log = "", False

    def lines() -> Iterator[str]:
        nonlocal first_line, is_a_log
        for text in (unpasted(block.text) for block in read_blocks(path)):
            first_line = first_line or text.strip().partition("\n")[0]
            is_a_log = is_a_log or kernel_log.has_kernel_line(text)
            yield from text.split("\n")

    log = kernel_log.tally(lines())
    if first_line and not is_a_log:
        # Here, so that a check starts without it.
        from linproof.core.credentials.masking import masked

        evidence = f"It holds no line of a kernel's log, and begins with {masked(first_line)[:80]!r}."
        raise bad_usage(shown_name(path), evidence, f"Save the log as root: {_SAVE_THE_LOG}")
    return log if is_a_log else None


def _not_shown(
    check: str, subject: str, required: str, reason: str, command: str, *, by_policy: bool = False
) -> Verdict:
    outcome = Outcome(check, subject, "not-shown", required, evidence=reason, by_policy=by_policy, command=command)
    return Verdict(check, subject, skipped=reason, outcome=outcome)


def _of_empty_log(path: str) -> Iterator[Verdict]:
    reason, command = "It is empty, and so shows nothing.", f"{_SAVE_THE_LOG}; linproof check --kernel-log FILE"
    yield _not_shown("kernel-log", path, NODE_RULES["kernel-log"].required or "", reason, command)
    yield Verdict("kernel-log", path, finding=Finding("kernel-log-empty", "info", path, reason, _SAVE_THE_LOG))


def _of_policy(request: CheckRequest, node: NodeView, gpus: Sequence[Gpu]) -> Iterator[Verdict]:
    """What the policy may have been meant to state, and does not."""
    for mistake in request.policy_mistakes[:1]:
        reason, command = f"{mistake.evidence} Only the rest of it was used.", f"{mistake.fix} Then: linproof check"
        yield _not_shown("policy", mistake.subject, "no mistake in it", reason, command, by_policy=True)
    # A site's policy may have tables for other nodes' models. So one is only in doubt if a GPU here has none.
    tables = request.site.model
    without = [gpu for gpu in gpus if gpu.name and not any(names_model(words, gpu) for words in tables)]
    if without and (unmatched := request.site.unmatched_models(gpus)):
        reason = f"No [model] table matches {without[0].name}, and no GPU here matches {', '.join(unmatched)}."
        command = f'Correct the name, or add an empty [model."{without[0].name}"]. Then: linproof check'
        yield _not_shown("model-tables", node.host, "a table for each GPU", reason, command, by_policy=True)


def _with_tests(
    request: CheckRequest,
    node: NodeView,
    gpus: Sequence[Gpu],
    verdicts: list[Verdict],
    log: KernelLog | None,
    progress: OnProgress,
) -> Health:
    from linproof.health.active import Limits, run_workloads

    workloads, off = workloads_at(request.level), node.policy.skip or ()
    faulty = {each.gpu.index for each in verdicts if each.gpu and each.finding and drains(each.finding)}
    limits = Limits(driver_timeout(request.site, request.timeout), request.end)
    machine = live.with_cuda_order(node.machine, limits.seconds) if request.end == math.inf else node.machine

    def on_stage(stage: str, new: Sequence[Measurement]) -> None:
        progress(Progress(_TITLE, stage, measurements=tuple(new)))

    wanted = [each for each in workloads if each.name not in off]
    measurements = run_workloads(machine, gpus, faulty, wanted, limits, on_stage)
    of_tests = [*judge_measurements(node, measurements, f"linproof check --level {request.level}")]
    of_tests += (Verdict(each.name, node.host, skipped=SWITCHED_OFF) for each in workloads if each.name in off)
    if request.level == "extended":
        # Errors that the load has brought out are in the counters and the log only now.
        node, after = _judged(request._replace(acknowledge=False), log)
        known = {(each.check, each.subject, each.finding.severity) for each in after if each.finding}
        earlier = [
            each for each in verdicts if each.finding and (each.check, each.subject, each.finding.severity) not in known
        ]
        replaced = {(each.check, each.subject) for each in earlier}
        verdicts = earlier + [each for each in after if not each.passed or (each.check, each.subject) not in replaced]
    return Health(request.level, node.machine, (*verdicts, *of_tests), tuple(measurements))


def check_node(request: CheckRequest, progress: OnProgress = lambda progress: None) -> Health:
    progress(Progress(_TITLE, "reading", findings=request.policy_mistakes))
    log = None if request.kernel_log is None else saved_log(request.kernel_log)
    node, verdicts = _judged(request, log)
    gpus = node.machine.gpus if request.gpus is None else naming.named_gpus(node.machine, request.gpus)
    of_files = list(_of_policy(request, node, gpus))
    if request.kernel_log is not None and log is None:
        of_files += _of_empty_log(shown_name(request.kernel_log))
    health = Health(request.level, node.machine, tuple(verdicts))
    if request.level != "passive" and gpus and node.is_live:
        health = _with_tests(request, node, gpus, verdicts, log, progress)
    elif request.level != "passive" and node.policy.gpus != 0:
        reason = "There is no GPU to test." if node.is_live else "A saved machine cannot be put to work."
        command = f"linproof check --level {request.level}, on a node with GPUs"
        of_files.append(_not_shown("active-tests", node.host, f"those of the level {request.level}", reason, command))
    return replace(health, verdicts=(*health.verdicts, *of_files), notes=request.policy_mistakes)


def check_as_asked(options: CheckOptions, progress: OnProgress) -> Health:
    """Load the policy, check the node, and drain it if that is asked for and needed."""
    site, mistakes = policy_for_guarding(options.policy) if options.is_unattended else (site_policy(options.policy), ())
    names = options.gpus or (naming.names_of_job(os.environ) if options.prolog else None)
    if names == ():
        # The job has no GPUs, so the driver is not even asked.
        progress(Progress(_TITLE, "reading", findings=mistakes))
        return Health(options.level, Machine(socket.gethostname()), (), notes=mistakes)
    request = CheckRequest(
        site,
        options.level,
        options.machine,
        options.kernel_log,
        names,
        between_jobs=options.prolog,
        acknowledge=options.acknowledge,
        timeout=options.timeout,
        policy_mistakes=mistakes,
    )
    health = check_node(request, progress)
    if options.drain and (reason := drain_reason(health)):
        try:
            notes: tuple[Finding, ...] = (drain(reason),)
        except LinproofError as error:
            notes = error.findings
        progress(Progress(_TITLE, "draining", findings=notes))
        return replace(health, notes=health.notes + notes)
    return health
