"""A health check from start to end, of this node or of a saved one."""

import dataclasses
import math
import socket
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from linproof.core.errors import LinproofError
from linproof.core.finding import Finding
from linproof.core.logs import shown_name
from linproof.hardware.kernel.records import KernelLog
from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.nvidia import visibility
from linproof.health import passive
from linproof.health.draining import drain, drain_reason
from linproof.health.history import after_acknowledging
from linproof.health.options import CheckOptions
from linproof.health.results import TITLE, CheckResult, Health
from linproof.health.rules import presence
from linproof.health.rules.judge import GPU_RULES, NODE_RULES, apply_rule, judge
from linproof.health.rules.views import GpuView, NodeView, Rule
from linproof.health.saved_logs import SAVE_THE_LOG, judge_logs, log_of, saved_log
from linproof.health.site_policy import lenient_policy, site_policy
from linproof.policy.requirement import Outcome
from linproof.policy.site import Policy, matches_model
from linproof.workloads.measurement import Measurement, OnProgress, Progress


def _not_shown(
    check: str, subject: str, required: str, reason: str, command: str, by_policy: bool = False
) -> CheckResult:
    outcome = Outcome(check, subject, "not-shown", required, evidence=reason, by_policy=by_policy, command=command)
    return CheckResult(check, subject, skipped=reason, outcome=outcome)


def policy_results(mistakes: Sequence[Finding]) -> Iterator[CheckResult]:
    """Yield a not-shown result if the policy has mistakes, and so was used only in part."""
    for mistake in mistakes[:1]:
        reason, command = f"{mistake.evidence} Only the rest of it was used.", f"{mistake.fix} Then: linproof check"
        yield _not_shown("policy", mistake.subject, "no mistake in it", reason, command, by_policy=True)


def _empty_log_results(path: str) -> Iterator[CheckResult]:
    reason, command = "It is empty, and so shows nothing.", f"{SAVE_THE_LOG}; linproof check --kernel-log FILE"
    yield _not_shown("kernel-log", path, NODE_RULES["kernel-log"].required or "", reason, command)
    yield CheckResult("kernel-log", path, finding=Finding("kernel-log-empty", "info", path, reason, SAVE_THE_LOG))


@dataclasses.dataclass(frozen=True)
class Check:
    """A check that is ready to run: its options, with the policy already loaded."""

    options: CheckOptions
    policy: Policy
    # The mistakes in the policy file. If there are any, `policy` holds only the valid part.
    mistakes: tuple[Finding, ...] = ()
    # The monotonic time after which no active test runs.
    end: float = math.inf
    more_rules: Mapping[str, Rule[GpuView]] = dataclasses.field(default_factory=dict)
    # The machine of the options' files, if they have been read already.
    saved: Machine | None = None
    # What to call the node, in place of its own host name.
    name: str | None = None

    def run(self, progress: OnProgress = lambda progress: None) -> Health:
        level, names, log_file = self.options.level, self.options.gpu_names(), self.options.kernel_log
        progress(Progress(TITLE, "reading", findings=self.mistakes))
        if names == ():
            # A job without GPUs must neither wait for the driver nor fail on another job's GPU.
            skipped = CheckResult("driver", host := socket.gethostname(), skipped="The job has no GPUs.")
            return Health(level, Machine(host), (skipped,), notes=self.mistakes)
        logs = () if log_file is None else saved_log(log_file)
        if log_file is not None and self.options.is_only_about_the_log:
            return self._judge_logs(logs, log_file)
        node, results = self._apply_rules(logs, acknowledge=self.options.acknowledge)
        names = passive.resolved(node, names)
        gpus = node.machine.gpus if names is None else visibility.named_gpus(node.machine, names)
        gaps = list(self._policy_gaps(node, gpus))
        if log_file is not None and not logs:
            gaps += _empty_log_results(shown_name(log_file))
        measurements, tested = list[Measurement](), list[CheckResult]()
        if level != "passive" and gpus and node.is_live:
            from linproof.health.active import run_level
            from linproof.workloads.running import Limits

            limits = Limits(passive.driver_timeout(self.policy, self.options.timeout), self.end)
            measurements, tested = run_level(level, node, gpus, results, limits, progress)
            if level == "extended":
                # The load may have caused new errors in the counters and the log.
                node, after = self._apply_rules(logs, acknowledge=False)
                results = _with_earlier_findings(results, after)
        elif level != "passive" and node.policy.gpus != 0:
            reason = "There is no GPU to test." if node.is_live else "Active tests cannot run on a saved machine."
            command = f"linproof check --level {level}, on a node with GPUs"
            gaps.append(_not_shown("active-tests", node.host, f"those of the level {level}", reason, command))
        return Health(level, node.machine, (*results, *tested, *gaps), tuple(measurements), self.mistakes)

    def _judge_logs(self, logs: Sequence[KernelLog], path: str) -> Health:
        """Judge a saved log by itself. The node that runs this is neither read nor named."""
        results = judge_logs(logs, self.policy) if logs else _empty_log_results(shown_name(path))
        machine = Machine(logs[0].host, kernel_log=logs[0]) if len(logs) == 1 else Machine()
        return Health(self.options.level, machine, tuple(results))

    def _apply_rules(self, logs: Sequence[KernelLog], *, acknowledge: bool) -> tuple[NodeView, list[CheckResult]]:
        """Read the node, apply the rules, and save the history."""
        options, names = self.options, self.options.gpu_names()
        if self.saved:
            seen = NodeView(self.saved, self.policy)
        else:
            peers = options.level != "passive"
            seen = passive.read_node(self.policy, options.machine, names, options.timeout, peers=peers)
        machine = seen.machine
        if logs:
            machine = replace(machine, kernel_log=log_of(machine.host, logs, options.kernel_log or ""))
        machine, notes = replace(machine, host=self.name or machine.host), []
        if options.prolog and (names := passive.resolved(seen, names)) is None:
            evidence, fix = f"{passive.UNKNOWN_BOARDS} The whole node was checked.", "Put AutoDetect=nvml in gres.conf."
            finding = Finding("job-gpus-unknown", "info", seen.host, evidence, fix)
            notes.append(CheckResult("driver", seen.host, finding=finding))
        # Where the whole node is checked, other jobs may be running on it.
        node = dataclasses.replace(seen, machine=machine, between_jobs=options.prolog and names is not None)
        chosen = passive.chosen_gpus(node, names)
        if acknowledge and node.history:
            repaired = passive.acknowledge(node, chosen)
            history = after_acknowledging(node.history, repaired)
            node, seen = (dataclasses.replace(each, repaired=repaired, history=history) for each in (node, seen))
        results = list(judge(node, chosen, gpu_rules={**GPU_RULES, **self.more_rules}))
        absent = visibility.unmatched(machine, names or ())
        if absent and options.prolog and node.is_live and not node.has_driver_failed:
            # With none of the job's GPUs to read, the driver would seem to have none.
            results = results if machine.gpus else []
            rule = Rule(partial(presence.granted_but_absent, absent), "the job's GPUs")
            results += apply_rule(node, "gpu-count", None, rule, node)
        return node, results + notes + passive.remember(seen)

    def _policy_gaps(self, node: NodeView, gpus: Sequence[Gpu]) -> Iterator[CheckResult]:
        """Yield a not-shown result for each part of the policy that could not be used."""
        yield from policy_results(self.mistakes)
        # A policy may have tables for other nodes' models. An unmatched one is suspect only if a GPU here has none.
        without = [
            gpu for gpu in gpus if gpu.name and not any(matches_model(words, gpu) for words in self.policy.model)
        ]
        if without and (unmatched := self.policy.unmatched_models(gpus)):
            reason = f"No [model] table matches {without[0].name}, and no GPU here matches {', '.join(unmatched)}."
            command = f'Correct the name, or add an empty [model."{without[0].name}"]. Then: linproof check'
            yield _not_shown("model-tables", node.host, "a table for each GPU", reason, command, by_policy=True)


def _with_earlier_findings(before: list[CheckResult], after: list[CheckResult]) -> list[CheckResult]:
    """Return the results from after the load, and the findings from before it that have since disappeared."""
    again = {(each.check, each.subject, each.finding.severity) for each in after if each.finding}
    gone = [each for each in before if each.finding and (each.check, each.subject, each.finding.severity) not in again]
    replaced = {(each.check, each.subject) for each in gone}
    return gone + [each for each in after if not each.passed or (each.check, each.subject) not in replaced]


def policy_of(options: CheckOptions) -> tuple[Policy, tuple[Finding, ...]]:
    """Return the policy and its mistakes. Unless the check is unattended, a mistake raises UsageError."""
    return lenient_policy(options.policy) if options.is_unattended else (site_policy(options.policy), ())


def run_check(
    options: CheckOptions, progress: OnProgress, saved: Machine | None = None, name: str | None = None
) -> Health:
    """Load the policy, check the node, and drain it if that is asked for and needed."""
    health = Check(options, *policy_of(options), saved=saved, name=name).run(progress)
    if not (options.drain and (reason := drain_reason(health))):
        return health
    try:
        notes: tuple[Finding, ...] = (drain(reason),)
    except LinproofError as error:
        notes = error.findings
    progress(Progress(TITLE, "draining", findings=notes))
    return replace(health, notes=health.notes + notes)
