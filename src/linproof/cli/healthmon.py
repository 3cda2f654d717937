"""`nvidia-healthmon`: `check`, with the flags and the INI file of NVIDIA's withdrawn tool."""

import sys
import time
from functools import partial
from typing import Annotated

import typer

from linproof.cli import health_text
from linproof.cli.outputs import Outputs
from linproof.cli.streams import put, say
from linproof.cli.text import table
from linproof.core.finding import Finding, failures
from linproof.hardware.naming import split_names
from linproof.health import check
from linproof.health.rules.judge import is_of_the_set_up
from linproof.health.rules.links import exact_link
from linproof.health.rules.views import Rule
from linproof.health.site_policy import policy_for_guarding
from linproof.policy.healthmon_file import load_healthmon_file

# LBNL NHC gives all its checks 30 s together, and this one ends within 20.
_PATIENCE_SECONDS, _ALL_SECONDS = 12, 17


def healthmon(
    extended: Annotated[bool, typer.Option("--extended", "-e", help="Also test bandwidth and a solve.")] = False,
    quick: Annotated[bool, typer.Option("--quick", "-q", help="Open no CUDA context. The default.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="List what passed, and why not the rest.")] = False,
    config: Annotated[str | None, typer.Option("--config", "-c", metavar="FILE", help="The INI file.")] = None,
    gpu: Annotated[str | None, typer.Option("--id", "-i", metavar="GPU", help="Its number, UUID or serial.")] = None,
    log_file: Annotated[str | None, typer.Option("--log-file", "-l", metavar="FILE", help="Write here too.")] = None,
    list_devices: Annotated[bool, typer.Option("--list-devices", "-L", help="List the GPUs, and end.")] = False,
) -> None:
    """Check the health of this node's GPUs within 20 s. Without an INI file, the site's policy holds."""
    end = time.monotonic() + _ALL_SECONDS
    outputs = Outputs(config, log_file=log_file)
    file = None if config is None else load_healthmon_file(config)
    for key, fix in file.ignored if file else ():
        say(Finding("key-ignored", "warn", config or "", f"{key} has no effect.", fix))
    site, mistakes = (file.policy, ()) if file else policy_for_guarding(None)
    say(*mistakes)
    request = check.CheckRequest(
        site=site,
        policy_mistakes=mistakes,
        level="quick" if extended else "passive",
        gpus=None if gpu is None else split_names(gpu),
        timeout=_PATIENCE_SECONDS,
        end=end,
        more_rules={"pcie-link": Rule(partial(exact_link, file.links), "as in the INI file")} if file else {},
    )
    if list_devices:
        machine = check.view_of(request).machine
        rows = [(each.index, each.name, each.serial, each.pci_address, each.uuid) for each in machine.gpus]
        put(sys.stdout, table(("GPU", "model", "serial", "PCI", "UUID"), rows, None))
        raise typer.Exit(int(bool(machine.stuck or any(each.error for each in machine.gpus))))
    health = check.check(request)
    text = health_text.report(health, verbose=verbose)
    outputs.give(text, log_file=lambda: text)
    # NHC takes a node out of service on any other status, and neither a busy GPU nor a setting is a reason to.
    raise typer.Exit(int(not all(map(is_of_the_set_up, failures(health.findings)))))
