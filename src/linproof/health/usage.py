"""The processes that have used this node's GPUs, from the driver's accounting."""

from collections.abc import Iterator

from linproof.core.files import Document
from linproof.core.finding import Finding, Severity
from linproof.hardware.nvidia.accounting import Account, Process, read_accounts
from linproof.health.passive import chosen_gpus, driver_timeout, read_node
from linproof.health.rules.views import NodeView
from linproof.policy.site import Policy

_SWITCH_ON = "As root: nvidia-smi -pm 1; nvidia-smi -am 1. Only processes that start after that are recorded."


class UsageDocument(Document, frozen=True, kw_only=True):
    COMMANDS = "`linproof usage`"

    processes: tuple[Process, ...]
    findings: tuple[Finding, ...]


def read_usage(gpus: tuple[str, ...] | None, since: float, timeout: float | None) -> UsageDocument:
    node = read_node(Policy(), None, gpus, timeout)
    chosen = chosen_gpus(node, gpus)
    accounts = read_accounts(node.machine.gpus if chosen is None else chosen, driver_timeout(Policy(), timeout))
    processes = [each for account in accounts for each in account.processes if each.started >= since]
    processes.sort(key=lambda each: (each.started, each.gpu))
    return UsageDocument(findings=tuple(_findings(node, accounts)), processes=tuple(processes))


def _findings(node: NodeView, accounts: list[Account]) -> Iterator[Finding]:
    """Yield the problems with accounting. They are failures only if no GPU has it switched on."""
    severity: Severity = "warn" if any(account.enabled for account in accounts) else "fail"
    if not accounts:
        cause = node.machine.stuck or node.machine.driver_error or "the driver shows none"
        evidence = f"There is no GPU to account for: {cause}."
        yield Finding("no-gpu", "fail", node.host, evidence, "`linproof check` says more.")
    for account in accounts:
        subject = node.describe(account.gpu)
        if account.enabled is None:
            evidence = f"Its accounting cannot be read: {account.reason}."
            yield Finding("accounting-unreadable", severity, subject, evidence)
        elif not account.enabled:
            yield Finding("accounting-off", severity, subject, "Accounting is off.", _SWITCH_ON)
        elif account.full:
            evidence = "The driver's buffer is full, so the oldest processes may be missing."
            yield Finding("accounting-full", "info", subject, evidence, "Save them after each job, in an epilog.")
