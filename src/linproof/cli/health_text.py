"""A health check as text."""

from collections import Counter
from collections.abc import Iterable, Sequence

from linproof.cli.requirements_text import requirements_text
from linproof.cli.text import finding_text, table
from linproof.core.text import count_of, printable
from linproof.core.units import format_cpus
from linproof.health.rules.judge import SWITCHED_OFF
from linproof.health.verdicts import Health, Verdict


def skipped_entries(verdicts: Iterable[Verdict]) -> list[dict[str, str]]:
    return [{"check": each.check, "subject": each.subject, "reason": each.skipped} for each in verdicts if each.skipped]


def skipped_text(verdicts: Iterable[Verdict]) -> str:
    """One line for each reason."""
    reasons: dict[str, dict[str, list[int]]] = {}
    for each in verdicts:
        if each.skipped:
            gpus = reasons.setdefault(each.skipped, {}).setdefault(each.check, [])
            gpus += [each.gpu.index] if each.gpu and each.gpu.index not in gpus else []
    lines = []
    for reason, checks in reasons.items():
        by_gpus: dict[str, list[str]] = {}
        for check, gpus in checks.items():
            by_gpus.setdefault(f" (GPU {format_cpus(gpus)})" if gpus else "", []).append(check)
        named = "; ".join(", ".join(names) + where for where, names in by_gpus.items())
        lines.append(f"skipped: {named}: {printable(reason)}\n")
    return "".join(lines)


def counts(verdicts: Sequence[Verdict]) -> str:
    found = Counter[str](each.finding.severity for each in verdicts if each.finding)
    passed, skipped = sum(each.passed for each in verdicts), sum(bool(each.skipped) for each in verdicts)
    parts = [count_of(found[kind], noun) for kind, noun in (("fail", "failure"), ("warn", "warning")) if found[kind]]
    return ", ".join([*parts, f"{count_of(passed, 'check')} passed", f"{skipped:,} skipped"])


def _gpu_table(health: Health) -> str:
    """No GPU passes while a requirement of the node, such as its kernel's log, is not shown."""
    of_node = [each.outcome for each in health.verdicts if each.outcome and not each.gpu]
    rows, is_node_shown = [], all(each.status != "not-shown" for each in of_node)
    for gpu in health.machine.gpus:
        own = [each for each in health.verdicts if each.gpu and each.gpu.index == gpu.index]
        severities = {each.finding.severity for each in own if each.finding}
        is_shown = is_node_shown and {each.outcome.status for each in own if each.outcome} == {"met"}
        state = "incomplete" if not is_shown else "warning" if "warn" in severities else "passed"
        state = "failed" if "fail" in severities else state
        rows += [(gpu.index, gpu.name, gpu.serial, gpu.pci_address, state)] if own else []
    return table(("GPU", "model", "serial", "PCI", "health"), rows, None) if rows else ""


def _measurement_table(health: Health) -> str:
    number = {gpu.key: gpu.index for gpu in health.machine.gpus}
    measured = [each for each in health.measurements if each.value is not None]
    # Of the copies from one GPU to its peers, the slowest.
    peers = sorted((each for each in measured if each.test == "peer-bandwidth"), key=lambda each: -(each.value or 0))
    slowest = {each.gpus[0]: each for each in peers}
    rows = [
        (
            f"{each.test} {each.detail}".strip() + (" (slowest)" if each in peers else ""),
            format_cpus(number[key] for key in (each.gpus[:1] if each in peers else each.gpus) if key in number),
            f"generation {each.value:g}" if each.unit == "generation" else f"{each.value:,.1f} {each.unit}",
        )
        for each in measured
        if each not in peers or slowest[each.gpus[0]] is each
    ]
    return table(("test", "GPU", "measured"), rows, None) if rows else ""


def summary(health: Health) -> str:
    """Such as "16 of 18 requirements met, 2 not shown, 1 warning"."""
    statuses = Counter(each.status for each in health.requirements)
    parts = [f"{statuses['met']} of {count_of(statuses.total(), 'requirement')} met"]
    parts += (f"{statuses[each]} {each.replace('-', ' ')}" for each in ("failed", "not-shown") if statuses[each])
    warnings = sum(finding.severity == "warn" for finding in health.findings)
    return ", ".join([*parts, count_of(warnings, "warning")] if warnings else parts)


def report(health: Health, *, verbose: bool) -> str:
    # Whoever signs for the table must see what the policy has taken out of it.
    shown = [each for each in health.verdicts if not each.outcome and (verbose or each.skipped == SWITCHED_OFF)]
    passed = ", ".join(dict.fromkeys(each.check for each in health.verdicts if each.passed))
    details = (f"passed: {passed}\n" if verbose and passed else "") + skipped_text(shown)
    is_empty = health.verdict == "passed" and not health.machine.gpus
    verdict = "No GPU was checked" if is_empty else health.verdict.capitalize()
    host = f", on {printable(health.machine.host)}" if health.machine.host else ""
    parts = (
        requirements_text(health.requirements),
        _gpu_table(health),
        _measurement_table(health),
        "".join(map(finding_text, health.findings)),
        details,
        f"{verdict}: {summary(health)}{host}.\n",
    )
    return "\n".join(filter(None, parts))
