"""`linproof check`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated

from linproof import api
from linproof.cli import unattended
from linproof.cli.parameters import command
from linproof.cli.streams import say, say_findings
from linproof.cli.text import finding_text, table
from linproof.core.errors import LinproofError, UsageError, bad_usage
from linproof.core.options import Option
from linproof.core.overwriting import STDOUT
from linproof.core.text import count_of, name_subjects, printable
from linproof.core.units import format_cpus
from linproof.health.draining import drain_reason
from linproof.health.options import FOR_PROGRAMS, CheckOptions
from linproof.health.rules.judge import SWITCHED_OFF
from linproof.health.verdicts import Health, Verdict
from linproof.policy.requirement import TABLE_HEADING, Requirement, table_row

VERBOSE = Option("Also list the checks that passed, and why others were not made.", short_flag="-v")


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


def health_text(health: Health, *, verbose: bool) -> str:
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


class CheckCommandOptions(CheckOptions, frozen=True, kw_only=True):
    """With those that only say how the answer is printed."""

    verbose: Annotated[bool, VERBOSE] = False
    nagios: Annotated[
        bool, Option("Answer as a Nagios plugin.", group=FOR_PROGRAMS, excludes=("prolog", "load_sensor"))
    ] = False
    load_sensor: Annotated[
        bool,
        Option(
            "Serve Grid Engine as a load sensor.",
            group=FOR_PROGRAMS,
            excludes=("prolog", "acknowledge", "drain", "json"),
        ),
    ] = False

    @property
    def is_unattended(self) -> bool:
        return self.drain or self.prolog or self.nagios or self.load_sensor


@command(CheckCommandOptions)
def check(options: CheckCommandOptions) -> int:
    """Check the health of this node's GPUs."""
    if options.json == STDOUT and (options.nagios or options.prolog):
        flag = "--nagios" if options.nagios else "--prolog"
        raise bad_usage(flag, "It cannot be used with --json -.", "Give one of them.")
    if options.load_sensor:
        unattended.serve_grid_engine(lambda: api.check.with_options(options, say_findings).found)
        return 0

    answer = api.check.with_options(options, say_findings)
    health = answer.found
    if options.prolog and not health.verdicts:
        return 0
    status = int(health.verdict != "passed")
    if health.verdict != "failed" and any(each.id == "bad-usage" for each in health.notes):
        status = UsageError.exit_status
    if options.nagios:
        status, text = unattended.nagios_answer(health, summary(health))
    elif options.prolog:
        say(*health.findings)
        reason = drain_reason(health)
        status, text = int(reason is not None), f"{reason}\n" if reason else ""
    else:
        text = health_text(health, verbose=options.verbose)
    try:
        answer.give(text)
    except LinproofError as error:
        # Their status is about the GPUs alone: a full disk must neither hide a fault nor look like one.
        if not (options.nagios or options.prolog):
            raise
        say(*error.findings)
    return status


def requirements_text(requirements: Sequence[Requirement]) -> str:
    """The table, and below it why something was not shown and what would show it."""
    gaps: dict[tuple[str, str], dict[str, None]] = {}
    subjects: dict[tuple[str, str], dict[str, None]] = {}
    for row in requirements:
        if row.status == "not-shown":
            gaps.setdefault(why := (row.evidence, row.command or ""), {})[row.name] = None
            subjects.setdefault(why, {}).update(dict.fromkeys(row.subjects))
    lines = [
        line
        for (reason, command), names in gaps.items()
        for line in (
            f"not shown: {', '.join(names)}: {name_subjects(list(subjects[reason, command]))}: {reason}",
            f"  to show it: {command}",
        )
    ]
    notes = "".join(f"{printable(line)}\n" for line in lines)
    return table(TABLE_HEADING, list(map(table_row, requirements)), None) + (f"\n{notes}" if notes else "")
