"""`linproof config`."""

import os
from collections.abc import Iterable
from typing import Annotated

import typer
from msgspec.structs import asdict

from linproof.cli import health_text, node_options, options
from linproof.cli.outputs import Outputs, json_text
from linproof.cli.streams import say
from linproof.cli.text import finding_text
from linproof.core.errors import LinproofError
from linproof.core.finding import Finding, failures
from linproof.core.text import printable
from linproof.hardware import naming
from linproof.health import check
from linproof.health.config import applying, emitting
from linproof.health.config.changes import Change
from linproof.health.config.comparing import Comparison, compare
from linproof.health.config.gpu_settings import out_of_range
from linproof.health.rules.settings import CONFIG
from linproof.health.site_policy import site_policy
from linproof.hpl.options import choice
from linproof.policy.site import Policy
from linproof.policy.site_file import POLICY_VARIABLE

_NEEDS = {"reboot": "needs a reboot", "bios": "in the BIOS", None: ""}


def config(
    policy: node_options.PolicyFile = None,
    machine: node_options.MachineFile = None,
    gpus: node_options.Gpus = None,
    apply: Annotated[bool, typer.Option("--apply", help="Make the changes, and save the old values.")] = False,
    restore: Annotated[bool, typer.Option("--restore", help="Bring the saved values back.")] = False,
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="Of the saved values, such as a job's number.")
    ] = "default",
    emit: Annotated[str | None, typer.Option(metavar="KIND", help=f"Write: {', '.join(emitting.KINDS)}.")] = None,
    timeout: node_options.Timeout = None,
    json: options.Json = None,
) -> None:
    """Compare this node's set-up with the policy, and print the changes. Only --apply and --restore make any."""
    node_options.refuse_together({"--apply": apply, "--restore": restore, "--emit": emit})
    node_options.refuse_together({"--machine": machine, "--apply or --restore": apply or restore})
    node_options.refuse_together({"--emit": emit, "--json or --gpus": json or gpus})
    choice("--emit", emit, emitting.KINDS)
    applying.point_file(name)
    outputs = Outputs(machine, policy, json=json)
    request = check.CheckRequest(
        # A policy that has since been spoilt must not keep the old values from coming back.
        site=Policy() if restore else site_policy(policy),
        machine=machine,
        gpus=None if gpus is None else naming.split_names(gpus),
        timeout=node_options.duration("--timeout", timeout),
    )
    if emit:
        return outputs.give(os.fsencode(_emitted(emit, request, policy)))

    node = check.view_of(request)
    chosen = check.chosen_gpus(node, request)
    comparison, made, errors = compare(node, chosen), list[Change](), list[Finding]()
    if restore or (apply and not comparison.refusals and not node.machine.stuck):
        only = None if chosen is None else {gpu.key for gpu in chosen}
        try:
            for change in (
                applying.restore(node, name, only) if restore else applying.apply(node, comparison.changes, name)
            ):
                made.append(change)
        except LinproofError as error:
            errors += error.findings
        if restore:
            comparison = Comparison([], [], [])
        elif made:
            node = check.view_of(request)
            comparison = compare(node, check.chosen_gpus(node, request))
    findings = errors + comparison.findings
    # A blocked module stays loaded until the reboot, and its change would be listed again.
    done = {(change.setting, change.gpu) for change in made if change.needs}
    left = [change for change in comparison.changes if (change.setting, change.gpu) not in done]

    last = _last_word(made, left, comparison, restore=restore, failed=bool(failures(findings)))
    skipped = health_text.skipped_entries(comparison.verdicts)
    outputs.give(
        _text(made, findings, left) + last,
        json=lambda: json_text(findings=findings, changes=_entries(left), made=_entries(made), skipped=skipped),
    )
    raise typer.Exit(int(bool(failures(findings))))


def _emitted(kind: str, request: check.CheckRequest, policy: str | None) -> str:
    if kind not in emitting.OF_THE_NODE:
        # Slurm and systemd will not have the variable.
        of_variable = os.environ.get(POLICY_VARIABLE, "")
        return emitting.recipe(kind, policy or (of_variable if os.path.isfile(of_variable) else None))
    node = check.view_of(request)
    if kind == "gres":
        return emitting.gres(node)
    wanted = {gpu.index: node.site.for_gpu(gpu) for gpu in node.machine.gpus}
    if refusals := [each for gpu in node.machine.gpus for each in out_of_range(node.host, gpu, wanted[gpu.index])]:
        raise LinproofError(*refusals)
    if not all(each.persistence for each in wanted.values()):
        evidence = "Without persistence mode, the driver may forget these settings whenever a GPU is idle."
        say(Finding("persistence-mode", "warn", node.host, evidence, "Write persistence = true under [gpu]."))
    return emitting.settings_unit(node)


def _entries(changes: Iterable[Change]) -> list[dict[str, object]]:
    keys = ("setting", "subject", "what", "needs", "lost_at_reboot", "by_hand")
    return [{key: asdict(change)[key] for key in keys} | {"commands": change.script} for change in changes]


def _heading(change: Change) -> str:
    marks = (_NEEDS[change.needs], "lost at reboot" * change.lost_at_reboot, "by hand" * change.by_hand)
    return printable(f"{change.subject}: {change.what}" + "".join(f" [{mark}]" for mark in marks if mark))


def _text(made: list[Change], findings: list[Finding], left: list[Change]) -> str:
    parts = (
        "".join(f"changed: {_heading(change)}\n" for change in made),
        "".join(finding_text(each).replace(f"  fix: {CONFIG}\n", "").replace(f" {CONFIG}", "") for each in findings),
        "".join(f"{line}\n" for change in left for line in (f"# {_heading(change)}", *map(printable, change.script))),
    )
    return "".join(f"{part}\n" for part in parts if part)


def _last_word(made: list[Change], left: list[Change], comparison: Comparison, *, restore: bool, failed: bool) -> str:
    if restore:
        return "Not all was restored.\n" if failed else "Restored.\n" if made else "There is nothing to restore.\n"
    lines = [f"Changes made: {len(made)}. Left to make: {len(left)}. {health_text.counts(comparison.verdicts)}."]
    if any(not change.by_hand for change in left):
        lines.append("As root, --apply makes those that are not marked [by hand].")
    if any(change.lost_at_reboot and not change.by_hand for change in made + left):
        lines.append("`linproof config --emit settings-unit` keeps those that are lost at reboot.")
    return "".join(f"{line}\n" for line in lines)
