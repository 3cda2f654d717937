"""Applying the rules to a node, and which of their findings should take it out of service."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from linproof.core.finding import Finding
from linproof.hardware.machine import Gpu
from linproof.health.rules import heat, host, links, measured, memory, ports, presence, settings, xids
from linproof.health.rules.views import (
    Absent,
    Fault,
    GpuRule,
    GpuView,
    Measured,
    NodeRule,
    NodeView,
    NotAsked,
    Rule,
    Unknown,
    View,
)
from linproof.health.verdicts import Verdict
from linproof.policy.requirement import NOTHING, Outcome, Status
from linproof.workloads.measurement import Measurement
from linproof.workloads.registry import WORKLOADS

NODE_RULES = presence.RULES | xids.RULES | host.RULES | ports.RULES
GPU_RULES = memory.RULES | links.RULES | heat.RULES | settings.RULES
# The default requirements of a burn that the policy can switch off too.
_OF_A_BURN = ("sensors", "node-scaling", "link-bandwidth")
CHECKS = (*NODE_RULES, *GPU_RULES, *measured.TESTS, *_OF_A_BURN)
SWITCHED_OFF = "The policy switches it off."
# Those of the node that bear on a few chosen GPUs.
_OF_CHOSEN_GPUS = ("driver", "kernel-log", "bars")
# A failure with one of these ids is the hardware's, or that of a driver that serves no GPU. No setting is.
_DRAINING = frozenset(
    """bar-unassigned data-corrupted driver-library-mismatch driver-missing driver-stuck ecc-uncorrected
    fabric-unhealthy gpu-lost gpu-recovery-needed gpu-throttled gpu-too-hot gpus-missing memory-unrepairable
    nvlink-down nvlink-errors page-retirement-pending pages-retired pcie-errors pcie-generation pcie-width port-down
    port-slow repair-pending residual-failed row-remap-failed row-remap-pending sram-worn sxid-fatal xid-hardware
    """.split()  # noqa: SIM905
)
# A failure with one of these ids is a difference in the set-up, with which a node can still serve jobs.
_OF_THE_SET_UP = frozenset(
    """accounting-mode clocks-set compute-mode driver-differs ecc-corrected-rate gpudirect-missing mig-mode nic-down
    nic-pcie-width nic-slow pcie-generation-low persistence-mode power-limit vbios-differs
    """.split()  # noqa: SIM905
)


def is_of_the_set_up(finding: Finding) -> bool:
    return finding.id in _OF_THE_SET_UP


def drains(finding: Finding) -> bool:
    return finding.severity == "fail" and finding.id in _DRAINING


def _words(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return ", ".join(value) if isinstance(value, tuple) else f"{value:g}" if isinstance(value, float) else str(value)


def _stated(node: NodeView, view: GpuView | NodeView, keys: Mapping[str, str]) -> str:
    """What the policy requires by these keys, or "" if it has none of them."""
    values = {key: getattr(view.policy, key, getattr(node.policy, key, None)) for key in keys}
    return ", ".join(keys[key].format(_words(value)) for key, value in values.items() if value not in (None, ()))


def _answers(rule: Rule[View], view: View) -> tuple[list[Fault], list[Measured], Unknown | None]:
    """A rule may find something, and then lack a reading for the rest."""
    faults, seen = list[Fault](), list[Measured]()
    try:
        for answer in rule.judge(view):
            faults.append(answer) if isinstance(answer, Fault) else seen.append(answer)
    except Unknown as reason:
        return faults, seen, reason
    return faults, seen, None


def _finding(node: NodeView, fault: Fault, culprit: Gpu | None) -> Finding:
    name = (culprit.uuid or culprit.pci_address or str(culprit.index)) if culprit else ""
    return Finding(fault.id, fault.severity, node.describe(culprit), fault.evidence, fault.fix.replace("{gpu}", name))


def apply_rule(node: NodeView, check: str, gpu: Gpu | None, rule: Rule[View], view: View) -> Iterator[Verdict]:
    """Yield a verdict for each fault, or else one for the GPU or node. What is not asked of it gives none."""
    if check in (node.policy.skip or ()):
        yield Verdict(check, node.describe(gpu), gpu, skipped=SWITCHED_OFF)
        return
    (faults, seen, unknown), stated = _answers(rule, view), _stated(node, view, rule.keys) if rule.keys else ""
    is_waived = isinstance(unknown, NotAsked) or (
        isinstance(unknown, Absent) and not (stated or rule.is_essential(view))
    )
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
        return Outcome(
            check, subject, status, required or "no fault", text, evidence, lowest.value, bool(stated), command
        )

    for fault in faults:
        finding = _finding(node, fault, fault.gpu or gpu)
        subject = finding.subject if fault.severity == "fail" else node.describe(gpu)
        yield Verdict(check, finding.subject, fault.gpu or gpu, finding, outcome=outcome(subject, fault))
    if not faults or (unknown and not is_waived and all(fault.severity != "fail" for fault in faults)):
        subject = node.describe(gpu)
        yield Verdict(check, subject, gpu, skipped=str(unknown) if unknown else None, outcome=outcome(subject, None))


def judge_measurements(node: NodeView, measurements: Iterable[Measurement], command: str) -> Iterator[Verdict]:
    """`command` would make a measurement that was skipped."""
    views = {gpu.key: GpuView(node, gpu) for gpu in node.machine.gpus}
    for each in measurements:
        # A GPU that the test has knocked out may no longer say who it is.
        view = views.get(each.gpus[0]) or GpuView(node, Gpu(presence.NO_NUMBER, each.gpus[0]))
        # A collective does not show which of its GPUs is at fault.
        blamed = None if WORKLOADS[each.test].is_collective else view.gpu
        yield from apply_rule(node, each.test, blamed, measured.rule_for(each, view, command), view)


def judge(
    node: NodeView,
    chosen: Collection[Gpu] | None = None,
    node_rules: Mapping[str, NodeRule] = NODE_RULES,
    gpu_rules: Mapping[str, GpuRule] = GPU_RULES,
) -> Iterator[Verdict]:
    """With `chosen` GPUs, nothing is said of the others, nor of the rest of the node but its driver."""
    for check, node_rule in node_rules.items():
        if chosen is None or check in _OF_CHOSEN_GPUS:
            for verdict in apply_rule(node, check, None, node_rule, node):
                if chosen is None or _concerns(verdict, chosen):
                    yield verdict
    for gpu in node.machine.gpus if chosen is None else chosen:
        view = GpuView(node, gpu)
        # One that is out of order has failed `driver`, and has no readings.
        for check, gpu_rule in () if gpu.error else gpu_rules.items():
            yield from apply_rule(node, check, gpu, gpu_rule, view)


def _concerns(verdict: Verdict, chosen: Collection[Gpu]) -> bool:
    if verdict.gpu:
        return any(gpu.index == verdict.gpu.index for gpu in chosen)
    return verdict.finding is None or verdict.check == "driver"
