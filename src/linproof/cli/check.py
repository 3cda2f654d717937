"""`linproof check`."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated

from linproof import api
from linproof.cli import unattended
from linproof.cli.parameters import MORE_FILES, add_more_files, command
from linproof.cli.streams import print_findings, print_new_findings
from linproof.cli.text import finding_text, table
from linproof.core.errors import LinproofError, UsageError, bad_usage
from linproof.core.finding import Finding
from linproof.core.options import Option
from linproof.core.overwriting import STDOUT
from linproof.core.text import count_of, name_subjects, printable
from linproof.core.units import format_cpus, format_value
from linproof.hardware.machine import Gpu, known_number
from linproof.health.check import Check
from linproof.health.draining import drain_reason
from linproof.health.options import FOR_PROGRAMS, CheckOptions
from linproof.health.results import CheckResult, Health
from linproof.health.rules.judge import SWITCHED_OFF
from linproof.health.saved_gaps import lacks_only_unsaved_readings
from linproof.health.site_policy import lenient_policy
from linproof.launch.launchers import in_slurm_step, number
from linproof.policy.requirement import TABLE_HEADING, Requirement, table_row
from linproof.workloads.pcie_under_load import PcieUnderLoad
from linproof.workloads.registry import WORKLOADS

if TYPE_CHECKING:
    from linproof.health.fleet.judging import FleetHealth

_NO_FAILURE = "What was saved shows no failure, but is too little to prove the node healthy.\n"
VERBOSE = Option("Also list the checks that passed, and why others were not made.", short_flag="-v")


def _skipped_text(results: Iterable[CheckResult]) -> str:
    """Return one line for each reason why checks were skipped."""
    reasons: dict[str, dict[str, list[int]]] = {}
    for each in results:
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


def _is_same(one: Gpu, other: Gpu) -> bool:
    return one.index == other.index and (known_number(one) is not None or one.pci_address == other.pci_address)


def _gpu_table(health: Health) -> str:
    """Return each GPU's state. No GPU passes while a requirement of the node, such as its kernel log, is not shown."""
    node_outcomes = [each.outcome for each in health.results if each.outcome and not each.gpu]
    rows, is_node_shown = [], all(each.status != "not-shown" for each in node_outcomes)
    for gpu in health.machine.gpus:
        own = [each for each in health.results if each.gpu and _is_same(each.gpu, gpu)]
        severities = {each.finding.severity for each in own if each.finding}
        is_shown = is_node_shown and {each.outcome.status for each in own if each.outcome} == {"met"}
        state = "incomplete" if not is_shown else "warning" if "warn" in severities else "passed"
        state = "failed" if "fail" in severities else state
        rows += [(known_number(gpu), gpu.name, gpu.serial, gpu.pci_address, state)] if own else []
    return table(("GPU", "model", "serial", "PCI", "health"), rows, None) if rows else ""


def measured_text(value: float, unit: str) -> str:
    return f"{unit} {value:g}" if unit == PcieUnderLoad.unit else format_value(value, unit)


def _measurement_table(health: Health) -> str:
    """Return the measured values. Of a test from one GPU to each of its peers, only the slowest is listed."""
    numbers = {gpu.key: gpu.index for gpu in health.machine.gpus}
    measured = [(each, each.value) for each in health.measurements if each.value is not None]
    pairs = [(each, value) for each, value in measured if each.gpus[1:] and not WORKLOADS[each.test].is_collective]
    slowest = {(each.variant, each.gpus[0]): each for each, _ in sorted(pairs, key=lambda pair: -pair[1])}
    rows = []
    for each, value in measured:
        title, keys = f"{each.test} {each.detail}".strip(), each.gpus
        if (each, value) in pairs:
            if slowest[each.variant, keys[0]] is not each:
                continue
            title, keys = f"{title} (slowest)", keys[:1]
        rows.append(
            (title, format_cpus(numbers[key] for key in keys if key in numbers), measured_text(value, each.unit))
        )
    return table(("test", "GPU", "measured"), rows, None) if rows else ""


def counts_text(requirements: Sequence[Requirement], findings: Iterable[Finding]) -> str:
    """Return the counts, such as "16 of 18 requirements met, 2 not shown, 1 warning"."""
    statuses = Counter(each.status for each in requirements)
    parts = [f"{statuses['met']} of {count_of(statuses.total(), 'requirement')} met"]
    parts += (f"{statuses[each]} {each.replace('-', ' ')}" for each in ("failed", "not-shown") if statuses[each])
    warnings = sum(finding.severity == "warn" for finding in findings)
    return ", ".join([*parts, count_of(warnings, "warning")] if warnings else parts)


def health_text(health: Health, *, verbose: bool, shows_no_failure: bool = False) -> str:
    # The checks that the policy switches off are always listed, since they are missing from the table.
    shown = [each for each in health.results if not each.outcome and (verbose or each.skipped == SWITCHED_OFF)]
    passed = ", ".join(dict.fromkeys(each.check for each in health.results if each.passed))
    details = (f"passed: {passed}\n" if verbose and passed else "") + _skipped_text(shown)
    is_only_a_log = [each.name for each in health.requirements] == ["kernel-log"]
    is_empty = health.verdict == "passed" and not health.machine.gpus and not is_only_a_log
    verdict = "No GPU was checked" if is_empty else health.verdict.capitalize()
    host = f", on {printable(health.machine.host)}" if health.machine.host else ""
    parts = (
        requirements_text(health.requirements),
        _gpu_table(health),
        _measurement_table(health),
        "".join(map(finding_text, health.findings)),
        details,
        f"{verdict}: {counts_text(health.requirements, health.findings)}{host}.\n"
        + (_NO_FAILURE if shows_no_failure else ""),
    )
    return "\n".join(filter(None, parts))


class CheckCommandOptions(CheckOptions, frozen=True, kw_only=True):
    """The options of `linproof.check`, and those that only choose how the result is printed."""

    verbose: Annotated[bool, VERBOSE] = False
    nagios: Annotated[
        bool, Option("Answer as a Nagios plugin.", group=FOR_PROGRAMS, excludes=("prolog", "load_sensor"))
    ] = False
    load_sensor: Annotated[
        bool,
        Option(
            "Run as a Grid Engine load sensor.", group=FOR_PROGRAMS, excludes=("prolog", "acknowledge", "drain", "json")
        ),
    ] = False

    @property
    def is_unattended(self) -> bool:
        return self.drain or self.prolog or self.nagios or self.load_sensor


def _hint_of_job(options: CheckCommandOptions) -> str:
    """Return a line on the other nodes, if this checks only one node of a job's several."""
    nodes = number(os.environ, "SLURM_JOB_NUM_NODES") or 0
    if nodes < 2 or options.machine or options.kernel_log or options.drain or in_slurm_step(os.environ):
        return ""
    return f"Only this node was checked. For the job's {nodes:,} nodes: linproof check --job-nodes\n"


def _node_answer(health: Health, options: CheckCommandOptions) -> tuple[int, str]:
    if options.nagios:
        return unattended.nagios_answer(health, counts_text(health.requirements, health.findings))
    if options.prolog:
        print_findings(*health.findings)
        reason = drain_reason(health)
        return int(reason is not None), f"{reason}\n" if reason else ""
    outcomes = [each.outcome for each in health.results if each.outcome]
    shows_no_failure = bool(options.machine and health.machine.gpus) and lacks_only_unsaved_readings(outcomes)
    status = int(health.verdict != "passed" and not shows_no_failure)
    if health.verdict != "failed" and any(each.id == "bad-usage" for each in health.notes):
        status = UsageError.exit_status
    text = health_text(health, verbose=options.verbose, shows_no_failure=shows_no_failure)
    return status, text + _hint_of_job(options)


def _fleet_answer(fleet: "FleetHealth", options: CheckCommandOptions) -> tuple[int, str]:
    # A check of one node starts faster without it.
    from linproof.cli.fleet_text import fleet_text, states_text

    document = fleet.document
    text = fleet_text(document, verbose=options.verbose)
    if options.nagios:
        return unattended.nagios_fleet_answer(document, states_text(document.nodes), text)
    if fleet.interruption:
        return fleet.interruption.exit_status, text
    if fleet.shows_no_failure:
        return 0, text + "What was saved shows no failure, but is too little to prove the nodes healthy.\n"
    return int(document.verdict != "passed"), text


@command(CheckCommandOptions, [MORE_FILES], add_more_files)
def check(options: CheckCommandOptions) -> int:
    """Check the health of this node's GPUs, or of many nodes."""
    if options.json == STDOUT and (options.nagios or options.prolog):
        flag = "--nagios" if options.nagios else "--prolog"
        raise bad_usage(flag, "It cannot be used with --json -.", "Give one of them.")
    if options.load_sensor:
        sensor = Check(options, *lenient_policy(options.policy))
        print_findings(*sensor.mistakes)
        unattended.serve_grid_engine(sensor.run)
        return 0

    answer = api.check.with_options(options, print_new_findings)
    if options.gpu_names() == ():
        return 0
    found = answer.found
    status, text = _node_answer(found, options) if isinstance(found, Health) else _fleet_answer(found, options)
    try:
        answer.write(text)
    except LinproofError as error:
        # For Nagios and a prolog, a full disk must neither hide a GPU fault nor look like one.
        if not (options.nagios or options.prolog):
            raise
        print_findings(*error.findings)
    return status


def requirements_text(requirements: Sequence[Requirement]) -> str:
    """Return the table of requirements. For those that are not shown, add the reason and the command to show them."""
    gaps: dict[tuple[str, str], list[Requirement]] = {}
    for row in requirements:
        if row.status == "not-shown":
            gaps.setdefault((row.evidence, row.command or ""), []).append(row)
    notes = ""
    for (reason, fix), rows in gaps.items():
        names = ", ".join(dict.fromkeys(row.name for row in rows))
        subjects = name_subjects(list(dict.fromkeys(subject for row in rows for subject in row.subjects)))
        notes += printable(f"not shown: {names}: {subjects}: {reason}") + f"\n  to show it: {printable(fix)}\n"
    return table(TABLE_HEADING, list(map(table_row, requirements)), None) + (f"\n{notes}" if notes else "")
