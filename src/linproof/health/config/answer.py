"""The answer of `linproof config`: comparing a node with its policy, changing it, or writing a file for it."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Annotated, Literal

import msgspec
from msgspec.structs import asdict

from linproof.core.errors import LinproofError
from linproof.core.files import Document
from linproof.core.finding import Finding
from linproof.core.options import JsonFile, Option, Options, choice
from linproof.hardware.options import DriverTimeout, Gpus, MachineFile
from linproof.health.check import CheckRequest, chosen_gpus, view_of
from linproof.health.config import applying, emitting
from linproof.health.config.changes import Change
from linproof.health.config.comparing import Comparison, compare
from linproof.health.config.gpu_settings import out_of_range
from linproof.health.options import PolicyFile
from linproof.health.site_policy import site_policy
from linproof.health.verdicts import NotChecked, Verdict, not_checked
from linproof.policy.site import Policy
from linproof.policy.site_file import POLICY_VARIABLE


def _restore_point(flag: str, name: str) -> str:
    applying.point_file(name)
    return name


class ConfigOptions(Options, frozen=True, kw_only=True):
    policy: PolicyFile = None
    machine: MachineFile = None
    gpus: Gpus = None
    apply: Annotated[
        bool, Option("Make the changes, and save the old values.", excludes=("restore", "emit", "machine"))
    ] = False
    restore: Annotated[bool, Option("Set the saved values again.", excludes=("emit", "machine"))] = False
    name: Annotated[
        str, Option("A name for the saved values, such as a job's number. Default: default.", "NAME", _restore_point)
    ] = "default"
    emit: Annotated[
        str | None,
        choice(
            f"Write one of: {', '.join(emitting.KINDS)}.", emitting.KINDS, metavar="KIND", excludes=("json", "gpus")
        ),
    ] = None
    timeout: DriverTimeout = None
    json: JsonFile = None

    def request(self) -> CheckRequest:
        # A policy that has since been broken must not keep the old values from being restored.
        site = Policy() if self.restore else site_policy(self.policy)
        return CheckRequest(site, machine=self.machine, gpus=self.gpus, timeout=self.timeout)


class ShownChange(msgspec.Struct, frozen=True):
    setting: str
    subject: str
    what: str
    needs: Literal["reboot", "bios"] | None
    lost_at_reboot: bool
    by_hand: bool
    # For root's shell.
    commands: tuple[str, ...]


class ConfigDocument(Document, frozen=True, kw_only=True):
    COMMANDS = "`linproof config`"

    findings: tuple[Finding, ...]
    # Those that are left to make, and those that were made.
    changes: tuple[ShownChange, ...]
    made: tuple[ShownChange, ...]
    skipped: tuple[NotChecked, ...]


def _shown(changes: Iterable[Change]) -> tuple[ShownChange, ...]:
    return tuple(msgspec.convert(asdict(each) | {"commands": each.script}, ShownChange) for each in changes)


def configure(options: ConfigOptions) -> tuple[ConfigDocument, Sequence[Verdict]]:
    """Compare the node with its policy, and apply or restore settings if that is asked for."""
    request = options.request()
    node = view_of(request)
    chosen = chosen_gpus(node, request)
    comparison, made, errors = compare(node, chosen), list[Change](), list[Finding]()
    if options.restore or (options.apply and not comparison.refusals and not node.machine.stuck):
        only = None if chosen is None else {gpu.key for gpu in chosen}
        changing = (
            partial(applying.restore, node, options.name, only)
            if options.restore
            else partial(applying.apply, node, comparison.changes, options.name)
        )
        try:
            for change in changing():
                made.append(change)
        except LinproofError as error:
            errors += error.findings
        if options.restore:
            comparison = Comparison([], [], [])
        elif made:
            node = view_of(request)
            comparison = compare(node, chosen_gpus(node, request))
    # A blocked module stays loaded until the reboot, and its change would be listed again.
    done = {(change.setting, change.gpu) for change in made if change.needs}
    document = ConfigDocument(
        findings=(*errors, *comparison.findings),
        changes=_shown(change for change in comparison.changes if (change.setting, change.gpu) not in done),
        made=_shown(made),
        skipped=not_checked(comparison.verdicts),
    )
    return document, comparison.verdicts


def emitted(kind: str, options: ConfigOptions) -> tuple[str, list[Finding]]:
    """Return the text of a unit, hook or other file, and any warnings about it."""
    request = options.request()
    if kind not in emitting.OF_THE_NODE:
        # Slurm and systemd will not have the variable.
        of_variable = os.environ.get(POLICY_VARIABLE, "")
        return emitting.recipe(kind, options.policy or (of_variable if os.path.isfile(of_variable) else None)), []
    node = view_of(request)
    if kind == "gres":
        return emitting.gres(node), []
    wanted = {gpu.index: node.site.for_gpu(gpu) for gpu in node.machine.gpus}
    if refusals := [each for gpu in node.machine.gpus for each in out_of_range(node.host, gpu, wanted[gpu.index])]:
        raise LinproofError(*refusals)
    evidence = "Without persistence mode, the driver may forget these settings whenever a GPU is idle."
    warning = Finding("persistence-mode", "warn", node.host, evidence, "Write persistence = true under [gpu].")
    return emitting.settings_unit(node), [] if all(each.persistence for each in wanted.values()) else [warning]
