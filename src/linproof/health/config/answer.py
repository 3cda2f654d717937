"""The work of `linproof config`: comparing a node with its policy, changing it, or writing a file for it."""

import os
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from linproof.core.errors import LinproofError
from linproof.core.files import Document
from linproof.core.finding import Finding
from linproof.core.options import JsonFile, Option, Options, choice
from linproof.hardware.machine import Gpu
from linproof.hardware.options import DriverTimeout, Gpus, MachineFiles
from linproof.health.config import applying, emitting
from linproof.health.config.applying import parse_name
from linproof.health.config.changes import Change, host_changes, out_of_range, setting_change, wanted_settings
from linproof.health.config.emitting import KINDS
from linproof.health.options import PolicyFile
from linproof.health.passive import chosen_gpus, read_node
from linproof.health.results import CheckResult, NotChecked, findings_of, not_checked
from linproof.health.rules import host, presence, settings
from linproof.health.rules.judge import is_setup_difference, judge
from linproof.health.rules.views import NodeView
from linproof.health.site_policy import site_policy
from linproof.policy.site import Policy
from linproof.policy.site_file import POLICY_VARIABLE


class ConfigOptions(Options, frozen=True, kw_only=True):
    policy: PolicyFile = None
    machine: MachineFiles = None
    gpus: Gpus = None
    apply: Annotated[
        bool, Option("Make the changes, and save the old values.", excludes=("restore", "emit", "machine"))
    ] = False
    restore: Annotated[bool, Option("Set the saved values again.", excludes=("emit", "machine"))] = False
    name: Annotated[
        str, Option("A name for the saved values, such as a job's number. Default: default.", "NAME", parse_name)
    ] = "default"
    emit: Annotated[
        str | None, choice(f"Write one of: {', '.join(KINDS)}.", KINDS, metavar="KIND", excludes=("json", "gpus"))
    ] = None
    timeout: DriverTimeout = None
    json: JsonFile = None


class ShownChange(msgspec.Struct, frozen=True):
    setting: str
    subject: str
    what: str
    needs: Literal["reboot", "bios"] | None
    lost_at_reboot: bool
    by_hand: bool
    # Lines for a root shell.
    commands: tuple[str, ...]


class ConfigDocument(Document, frozen=True, kw_only=True):
    COMMANDS = "`linproof config`"

    findings: tuple[Finding, ...]
    # The changes that are still needed, and those that were made.
    changes: tuple[ShownChange, ...]
    made: tuple[ShownChange, ...]
    skipped: tuple[NotChecked, ...]


def _shown(changes: Iterable[Change]) -> tuple[ShownChange, ...]:
    return tuple(
        ShownChange(each.setting, each.subject, each.what, each.needs, each.lost_at_reboot, each.by_hand, each.script)
        for each in changes
    )


def _as_advice(result: CheckResult) -> CheckResult:
    """Turn a differing setting into a warning. In a prolog, a failure of `config` would drain the node."""
    if result.finding and result.finding.severity == "fail" and is_setup_difference(result.finding):
        return replace(result, finding=replace(result.finding, severity="warn"), outcome=None)
    return result


def _compare(node: NodeView, chosen: Sequence[Gpu] | None) -> tuple[list[CheckResult], list[Change], list[Finding]]:
    """Return the results, the changes (none to the host if GPUs are `chosen`), and the values that a card refuses."""
    node_rules = {"driver": presence.RULES["driver"], **host.CONFIGURABLE}
    results = list(map(_as_advice, judge(node, chosen, node_rules, settings.CONFIGURABLE)))
    changes = list(host_changes(node, findings_of(results)) if chosen is None else ())
    refusals, locks = [], applying.locked_clocks(node)
    for gpu in node.machine.gpus if chosen is None else chosen:
        policy = node.site_policy.for_gpu(gpu)
        if refused := list(out_of_range(node.host, gpu, policy)):
            refusals += refused
        elif not gpu.error:
            wanted = wanted_settings(policy).items()
            changes += filter(None, (setting_change(node.host, gpu, key, value, locks) for key, value in wanted))
    return results, changes, refusals


def configure(options: ConfigOptions) -> tuple[ConfigDocument, Sequence[CheckResult]]:
    """Compare the node with its policy, and apply or restore settings if that is asked for."""
    # A broken policy file must not prevent a restore.
    policy = Policy() if options.restore else site_policy(options.policy)
    node = read_node(policy, options.machine, options.gpus, options.timeout)
    chosen = chosen_gpus(node, options.gpus)
    results, changes, refusals = ([], [], []) if options.restore else _compare(node, chosen)
    made, errors = list[Change](), list[Finding]()
    try:
        # `extend` keeps the changes that were made before an error.
        if options.restore:
            made.extend(applying.restore(node, options.name, None if chosen is None else {gpu.key for gpu in chosen}))
        elif options.apply and not refusals and not node.machine.stuck:
            made.extend(applying.apply(node, changes, options.name))
    except LinproofError as error:
        errors += error.findings
    if made and options.apply:
        node = read_node(policy, None, options.gpus, options.timeout)
        results, changes, refusals = _compare(node, chosen_gpus(node, options.gpus))
    # A blocked module stays loaded until the reboot, and its change would be listed again.
    done = {(change.setting, change.gpu) for change in made if change.needs}
    document = ConfigDocument(
        findings=(*errors, *refusals, *findings_of(results)),
        changes=_shown(change for change in changes if (change.setting, change.gpu) not in done),
        made=_shown(made),
        skipped=not_checked(results),
    )
    return document, results


def emitted(kind: str, options: ConfigOptions) -> tuple[str, list[Finding]]:
    """Return the text of a unit, hook or other file, and any warnings about it."""
    if kind == "policy":
        from linproof.health.config.starting_policy import starting_policy  # Slurm's hooks do not need it.

        text, warnings = starting_policy(read_node(Policy(), options.machine, None, options.timeout, peers=True))
        unread = Finding("policy-unread", "warn", "--policy", "It was not read: --emit policy describes only the node.")
        return text, [*warnings, unread] if options.policy else warnings
    policy = site_policy(options.policy)
    if kind not in emitting.NODE_KINDS:
        # Slurm and systemd will not set this variable, so the file gets its value.
        from_variable = os.environ.get(POLICY_VARIABLE, "")
        return emitting.recipe(kind, options.policy or (from_variable if os.path.isfile(from_variable) else None)), []
    node = read_node(policy, options.machine, None, options.timeout)
    if kind == "gres":
        return emitting.gres(node), []
    wanted = {gpu.index: policy.for_gpu(gpu) for gpu in node.machine.gpus}
    if refusals := [each for gpu in node.machine.gpus for each in out_of_range(node.host, gpu, wanted[gpu.index])]:
        raise LinproofError(*refusals)
    evidence = "Without persistence mode, the driver may forget these settings whenever a GPU is idle."
    warning = Finding("persistence-mode", "warn", node.host, evidence, "Write persistence = true under [gpu].")
    return emitting.settings_unit(node), [] if all(each.persistence for each in wanted.values()) else [warning]
