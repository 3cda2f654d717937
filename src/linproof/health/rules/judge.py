"""Applying the rules to a node, and deciding which findings take it out of service."""

from collections.abc import Collection, Iterator, Mapping

from linproof.core.finding import Finding
from linproof.hardware.machine import Gpu
from linproof.health.results import CheckResult
from linproof.health.rules import configuration, heat, host, kernel_log, memory, nvlink, pcie, ports, presence, settings
from linproof.health.rules.views import Absent, Fault, GpuView, Measured, NodeView, NotAsked, Rule, Unknown, View
from linproof.policy.requirement import NOTHING, Outcome, Status
from linproof.workloads.registry import workloads_at

NODE_RULES = presence.RULES | kernel_log.RULES | host.RULES | ports.RULES | configuration.RULES
GPU_RULES = memory.RULES | pcie.RULES | nvlink.RULES | heat.RULES | settings.RULES
# The policy can also switch off these default requirements of a burn.
_BURN_CHECKS = ("sensors", "node-scaling", "link-bandwidth", "power-swing")
TESTS = tuple(each.name for each in workloads_at("extended"))
CHECKS = (*NODE_RULES, *GPU_RULES, *TESTS, *_BURN_CHECKS)
SWITCHED_OFF = "The policy switches it off."
# The node's checks that still apply when only some GPUs are chosen.
_CHECKS_FOR_CHOSEN_GPUS = ("driver", "kernel-log", "bars")
# These failures are faults of the hardware, or of a driver that serves no GPU. A setting never drains a node.
_DRAINING = frozenset(
    """bar-unassigned data-corrupted driver-library-mismatch driver-missing driver-stuck ecc-uncorrected
    fabric-unhealthy gpu-lost gpu-recovery-needed gpu-throttled gpu-too-hot gpus-missing memory-unrepairable
    nvlink-down nvlink-errors page-retirement-pending pages-retired pcie-errors pcie-generation pcie-width port-down
    port-slow repair-pending residual-failed row-remap-failed row-remap-pending sram-worn sxid-fatal xid-hardware
    gpu-init-failed gpu-power-missing host-memory-uncorrected machine-check nic-failed pcie-link-down port-lost
    """.split()  # noqa: SIM905
)
# These failures are differences in the set-up. A node that has them can still run jobs.
_SETUP_DIFFERENCES = frozenset(
    """accounting-mode clocks-set compute-mode driver-differs ecc-corrected-rate gpudirect-missing imex-down mig-mode
    nic-down nic-pcie-width nic-slow pcie-generation-low persistence-mode power-limit vbios-differs
    """.split()  # noqa: SIM905
)


def is_setup_difference(finding: Finding) -> bool:
    return finding.id in _SETUP_DIFFERENCES


def drains(finding: Finding) -> bool:
    """Return whether a finding is a reason to take the node out of service."""
    return finding.severity == "fail" and finding.id in _DRAINING


def _value_text(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return ", ".join(value) if isinstance(value, tuple) else f"{value:g}" if isinstance(value, float) else str(value)


def _policy_requirement(node: NodeView, view: GpuView | NodeView, keys: Mapping[str, str]) -> str:
    """Return the text of what the policy requires through these keys, or "" if it sets none of them."""
    values = {key: getattr(view.policy, key, getattr(node.policy, key, None)) for key in keys}
    return ", ".join(keys[key].format(_value_text(value)) for key, value in values.items() if value not in (None, ()))


def _evaluate(rule: Rule[View], view: View) -> tuple[list[Fault], list[Measured], Unknown | None]:
    """Run a rule. Return its faults, its measurements, and the reason why it stopped early, if it did."""
    faults, seen = list[Fault](), list[Measured]()
    try:
        for answer in rule.judge(view):
            faults.append(answer) if isinstance(answer, Fault) else seen.append(answer)
    except Unknown as reason:
        return faults, seen, reason
    return faults, seen, None


def apply_rule(node: NodeView, check: str, gpu: Gpu | None, rule: Rule[View], view: View) -> Iterator[CheckResult]:
    """Yield a result for each fault, or else one for the GPU or node. A rule that does not apply yields none."""
    if check in (node.policy.skip or ()):
        yield CheckResult(check, node.describe(gpu), gpu, skipped=SWITCHED_OFF)
        return
    faults, seen, unknown = _evaluate(rule, view)
    stated = _policy_requirement(node, view, rule.keys) if rule.keys else rule.stated(view)
    is_optional = isinstance(unknown, Absent) and not (stated or rule.is_essential(view))
    is_waived = is_optional or isinstance(unknown, NotAsked)
    if is_waived and not faults:
        return
    lowest = min(seen, key=lambda each: each.value or 0, default=Measured(NOTHING))
    required = stated or lowest.required or rule.required

    def outcome(subject: str, fault: Fault | None) -> Outcome | None:
        status: Status = "met"
        evidence, command = f"From {rule.source if node.is_live else 'the saved file'}.", ""
        if fault and fault.severity == "fail":
            status, evidence = "failed", fault.evidence
        elif required is None:
            return None
        elif (unknown and not is_waived) or not seen:
            status, evidence = "not-shown", str(unknown or "Nothing was measured.")
            command = (unknown and unknown.command) or ("linproof check" + ("" if node.is_live else ", on the node"))
        text = "a fault" if status == "failed" and not seen else lowest.text
        wanted = required or "no fault"
        return Outcome(check, subject, status, wanted, text, evidence, lowest.value, bool(stated), command)

    for fault in faults:
        board = fault.gpu or gpu
        name = (board.uuid or board.pci_address or str(board.index)) if board else ""
        fix = fault.fix.replace("{gpu}", name)
        finding = Finding(fault.id, fault.severity, node.describe(board), fault.evidence, fix)
        subject = finding.subject if fault.severity == "fail" else node.describe(gpu)
        yield CheckResult(check, finding.subject, board, finding, outcome=outcome(subject, fault), line=fault.line)
    if not faults or (unknown and not is_waived and all(fault.severity != "fail" for fault in faults)):
        subject, reason = node.describe(gpu), str(unknown) if unknown else None
        yield CheckResult(check, subject, gpu, skipped=reason, outcome=outcome(subject, None))


def judge(
    node: NodeView,
    chosen: Collection[Gpu] | None = None,
    node_rules: Mapping[str, Rule[NodeView]] = NODE_RULES,
    gpu_rules: Mapping[str, Rule[GpuView]] = GPU_RULES,
) -> Iterator[CheckResult]:
    """Yield the results of all rules. If GPUs are `chosen`, check only them and the driver."""
    for check, node_rule in node_rules.items():
        if chosen is None or check in _CHECKS_FOR_CHOSEN_GPUS:
            results = apply_rule(node, check, None, node_rule, node)
            yield from (each for each in results if chosen is None or _concerns(each, chosen))
    for gpu in node.machine.gpus if chosen is None else chosen:
        view = GpuView(node, gpu)
        # A lost or stuck GPU has no readings, and has already failed `driver`.
        for check, gpu_rule in () if gpu.error else gpu_rules.items():
            yield from apply_rule(node, check, gpu, gpu_rule, view)


def _concerns(result: CheckResult, chosen: Collection[Gpu]) -> bool:
    if result.gpu:
        return any(gpu.index == result.gpu.index for gpu in chosen)
    return result.finding is None or result.check == "driver"
