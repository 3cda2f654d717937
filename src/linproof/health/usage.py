"""The processes that have used this node's GPUs, and what keeps the driver from knowing them."""

from collections.abc import Iterator

from linproof.core.files import Document
from linproof.core.finding import Finding
from linproof.hardware.machine import Machine, describe_gpu
from linproof.hardware.nvidia.accounting import Account, Process, read_accounts
from linproof.health import check
from linproof.policy.site import Policy

_SWITCH_ON = "As root: nvidia-smi -pm 1; nvidia-smi -am 1. Only processes that start after that are recorded."


class UsageDocument(Document, frozen=True, kw_only=True):
    COMMANDS = "`linproof usage`"

    processes: tuple[Process, ...]
    findings: tuple[Finding, ...]


def read_usage(gpus: tuple[str, ...] | None, since: float, timeout: float | None) -> UsageDocument:
    seconds = check.driver_timeout(Policy(), timeout)
    request = check.CheckRequest(Policy(), gpus=gpus, timeout=seconds)
    node = check.view_of(request)
    chosen = check.chosen_gpus(node, request)
    accounts = read_accounts(node.machine.gpus if chosen is None else chosen, seconds)
    processes = [each for account in accounts for each in account.processes if each.started >= since]
    processes.sort(key=lambda each: (each.started, each.gpu))
    return UsageDocument(findings=tuple(_findings(node.machine, accounts)), processes=tuple(processes))


def _findings(machine: Machine, accounts: list[Account]) -> Iterator[Finding]:
    """A failure only if no GPU has a record."""
    host, is_total = machine.host or "node", not any(account.enabled for account in accounts)
    if not accounts:
        evidence = (
            f"There is no GPU to account for: {machine.stuck or machine.driver_error or 'the driver shows none'}."
        )
        yield Finding("no-gpu", "fail", host, evidence, "`linproof check` says more.")
    for account in accounts:
        subject = describe_gpu(host, account.gpu)
        if account.enabled is None:
            evidence = f"Its accounting cannot be read: {account.reason}."
            yield Finding("accounting-unreadable", "fail" if is_total else "warn", subject, evidence)
        elif not account.enabled:
            yield Finding("accounting-off", "fail" if is_total else "warn", subject, "Accounting is off.", _SWITCH_ON)
        elif account.full:
            evidence = "The driver's buffer is full, so the oldest processes may be missing."
            yield Finding("accounting-full", "info", subject, evidence, "Save them after each job, in an epilog.")
