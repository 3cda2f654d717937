"""`linproof check`."""

import os
from typing import Annotated, get_args

import typer

from linproof.cli import health_text, node_options, options, unattended
from linproof.cli.outputs import Outputs, json_text
from linproof.cli.streams import say
from linproof.core.errors import LinproofError, UsageError
from linproof.hardware import naming
from linproof.health import check as checking
from linproof.health.draining import drain as drain_node
from linproof.health.draining import drain_reason
from linproof.health.site_policy import policy_for_guarding, site_policy
from linproof.health.verdicts import Health, Level
from linproof.hpl.options import choice


def _switch(flag: str, text: str) -> object:
    return typer.Option(flag, help=text, rich_help_panel="For schedulers and monitors")


def check(
    level: Annotated[
        str, typer.Option(metavar="passive|quick|extended", help="Above passive, idle GPUs are put to work.")
    ] = "passive",
    machine: node_options.MachineFile = None,
    kernel_log: Annotated[str | None, typer.Option(metavar="FILE", help="A saved dmesg, syslog or journal.")] = None,
    policy: node_options.PolicyFile = None,
    gpus: node_options.Gpus = None,
    timeout: node_options.Timeout = None,
    acknowledge: Annotated[bool, typer.Option("--acknowledge", help="Declare past errors repaired.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="List what passed, and why not the rest.")] = False,
    drain: Annotated[bool, _switch("--drain", "Drain the node in Slurm on a hardware fault.")] = False,
    prolog: Annotated[bool, _switch("--prolog", "Judge the job's GPUs; fail only on a hardware fault.")] = False,
    nagios: Annotated[bool, _switch("--nagios", "Answer as a Nagios plugin.")] = False,
    load_sensor: Annotated[bool, _switch("--load-sensor", "Serve Grid Engine as a load sensor.")] = False,
    json: options.Json = None,
) -> None:
    """Check the health of this node's GPUs."""
    node_options.refuse_together(
        {"--nagios": nagios, "--prolog": prolog, "--load-sensor": load_sensor, "--json -": json == "-"}
    )
    node_options.refuse_together({"--acknowledge": acknowledge, "--machine": machine})
    node_options.refuse_together(
        {"--load-sensor": load_sensor, "--acknowledge, --drain or --json": acknowledge or drain or json}
    )
    # A saved file may be of any node, and it is this one that would be drained.
    node_options.refuse_together({"--drain": drain, "--machine or --kernel-log": (machine, kernel_log) != (None, None)})
    outputs = Outputs(machine, kernel_log, policy, json=json)
    names = naming.split_names(gpus) if gpus is not None else naming.names_of_job(os.environ) if prolog else None
    is_unattended = drain or prolog or nagios or load_sensor
    site, mistakes = policy_for_guarding(policy) if is_unattended else (site_policy(policy), ())
    say(*mistakes)
    request = checking.CheckRequest(
        level=choice("--level", level, get_args(Level)),
        timeout=node_options.duration("--timeout", timeout),
        site=site,
        policy_mistakes=mistakes,
        machine=machine,
        kernel_log=kernel_log,
        gpus=names,
        between_jobs=prolog,
        acknowledge=acknowledge,
    )
    if load_sensor:
        return unattended.serve_grid_engine(lambda: checking.check(request))
    if names == ():
        return None

    health = checking.check(request)
    reason, status = drain_reason(health), int(health.verdict != "passed")
    if mistakes and health.verdict != "failed":
        status = UsageError.exit_status
    if nagios:
        status, text = unattended.nagios_answer(health)
    elif prolog:
        say(*health.findings)
        status, text = int(reason is not None), f"{reason}\n" if reason else ""
    else:
        text = health_text.report(health, verbose=verbose)
    if drain and reason:
        try:
            say(drain_node(reason))
        except LinproofError as error:
            say(*error.findings)
    try:
        outputs.give(text, json=lambda: _document(health))
    except LinproofError as error:
        # Their status tells of the GPUs alone: a full disk must neither hide a fault nor pass for one.
        if not (nagios or prolog):
            raise
        say(*error.findings)
    raise typer.Exit(status)


def _document(health: Health) -> str:
    return json_text(
        verdict=health.verdict,
        requirements=health.requirements,
        level=health.level,
        findings=health.findings,
        skipped=health_text.skipped_entries(health.verdicts),
        passed=[{"check": each.check, "subject": each.subject} for each in health.verdicts if each.passed],
        measurements=health.measurements,
        machine=health.machine,
    )
