"""A health check from start to end, of this node or of a saved one."""

import dataclasses
import math
import os
import socket
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from linproof.formats.log_text import read_blocks, unpasted
from linproof.machine import kernel_log, live, naming
from linproof.machine.saved import load_machine
from linproof.machine.snapshot import Wanted
from linproof.policy.site import DEFAULT_TIMEOUT_SECONDS, Policy
from linproof.probes import passive
from linproof.records.finding import Finding
from linproof.records.health import Health, Level, Measurement, Verdict
from linproof.records.history import after_acknowledging
from linproof.records.kernel_log import KernelLog
from linproof.records.machine import Gpu
from linproof.rules.health import presence
from linproof.rules.health.judge import GPU_RULES, apply_rule, drains, judge
from linproof.rules.health.measured import LEVELS, judge_measurement
from linproof.rules.health.views import GpuRule, GpuView, NodeView


class CheckRequest(NamedTuple):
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


def patience(site: Policy, given: float | None) -> float:
    return given or site.for_host(socket.gethostname()).timeout_seconds or DEFAULT_TIMEOUT_SECONDS


def view_of(request: CheckRequest, *, peers: bool = False) -> NodeView:
    if request.machine is not None:
        return NodeView(load_machine(request.machine), request.site)
    wanted = Wanted(patience(request.site, request.timeout), naming.numbers_in(request.gpus), peers=peers)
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
        verdicts += apply_rule(node, "gpu-count", None, partial(presence.granted_but_absent, node, absent))
    return node, verdicts + passive.remember(seen)


def saved_log(path: str) -> KernelLog:
    return kernel_log.tally(line for block in read_blocks(path) for line in unpasted(block.text).split("\n"))


def check(request: CheckRequest) -> Health:
    log = None if request.kernel_log is None else saved_log(request.kernel_log)
    node, verdicts = _judged(request, log)
    if request.kernel_log and os.path.isfile(request.kernel_log) and not os.path.getsize(request.kernel_log):
        fix = "If that is not meant, save it again as root: dmesg > FILE"
        empty = Finding("kernel-log-empty", "info", request.kernel_log, "It is empty, and so shows no Xid.", fix)
        verdicts.append(Verdict("kernel-log", request.kernel_log, finding=empty))
    tests = LEVELS[request.level]
    gpus = node.machine.gpus if request.gpus is None else naming.named_gpus(node.machine, request.gpus)
    if not (tests and gpus and node.is_live):
        reason = "There is no GPU to test." if node.is_live else "A saved machine cannot be put to work."
        verdicts += (Verdict(test, node.host, skipped=reason) for test in tests)
        return Health(request.level, node.machine, tuple(verdicts))

    from linproof.probes.active import Limits, run_tests

    off = [test for test in tests if test in (node.policy.skip or ())]
    faulty = {each.gpu.index for each in verdicts if each.gpu and each.finding and drains(each.finding)}
    limits = Limits(patience(request.site, request.timeout), request.end)
    machine = live.with_cuda_order(node.machine, limits.seconds) if request.end == math.inf else node.machine
    measurements = run_tests(machine, gpus, faulty, [test for test in tests if test not in off], limits)
    of_tests = [*_judge_measurements(node, measurements)]
    of_tests += (Verdict(test, node.host, skipped="The policy switches it off.") for test in off)
    if request.level == "extended":
        # Errors that the load has brought out are in the counters and the log only now.
        node, after = _judged(request._replace(acknowledge=False), log)
        known = {(each.check, each.subject) for each in after if each.finding}
        earlier = [each for each in verdicts if each.finding and (each.check, each.subject) not in known]
        replaced = {(each.check, each.subject) for each in earlier}
        verdicts = earlier + [each for each in after if (each.check, each.subject) not in replaced]
    return Health(request.level, node.machine, (*verdicts, *of_tests), tuple(measurements))


def _judge_measurements(node: NodeView, measurements: list[Measurement]) -> Iterator[Verdict]:
    views = {gpu.key: GpuView(node, gpu) for gpu in node.machine.gpus}
    for each in measurements:
        view, other = views[each.gpus[0]], views[each.gpus[1]] if len(each.gpus) == 2 else None
        # A collective does not show which of its GPUs is at fault.
        blamed = None if each.test == "all-reduce" or view.gpu.error else view.gpu
        yield from apply_rule(node, each.test, blamed, partial(judge_measurement, each, view, other))
