"""`nvidia-healthmon`: `check`, with the flags and the INI file of NVIDIA's withdrawn tool."""

import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Annotated

import typer

from linproof.api import checking
from linproof.api.site_policy import site_policy
from linproof.cli import health_text
from linproof.cli.outputs import Outputs
from linproof.cli.streams import put, say
from linproof.cli.text import table
from linproof.machine.naming import split_names
from linproof.policy.healthmon_file import Link, load_healthmon_file
from linproof.policy.site import names_model
from linproof.records.finding import Finding, failures
from linproof.rules.health.links import RESEAT
from linproof.rules.health.views import Fault, GpuView, Unknown

# LBNL NHC gives all its checks 30 s together, and this one ends within 20.
_PATIENCE_SECONDS, _ALL_SECONDS = 12, 17


def _exact_link(links: dict[str, Link], view: GpuView) -> Iterator[Fault]:
    names = sorted((name for name in links if names_model(name, view.gpu)), key=len)
    if not names or links[names[-1]] == (None, None):
        raise Unknown("The INI file does not say.")
    for wanted, what in zip(links[names[-1]], ("generation", "width"), strict=True):
        if wanted is not None and (most := view.need(f"pcie_max_{what}")) != wanted:
            evidence = f"Its PCIe link's greatest {what} is {most}, and the INI file expects {wanted:g}."
            yield Fault(f"pcie-{what}", "fail", evidence, RESEAT if most < wanted else "Correct the INI file.")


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
    request = checking.CheckRequest(
        site=file.policy if file else site_policy(None),
        level="quick" if extended else "passive",
        gpus=None if gpu is None else split_names(gpu),
        timeout=_PATIENCE_SECONDS,
        end=end,
        more_rules={"pcie-link": partial(_exact_link, file.links)} if file else {},
    )
    if list_devices:
        machine = checking.view_of(request).machine
        rows = [(each.index, each.name, each.serial, each.pci_address, each.uuid) for each in machine.gpus]
        put(sys.stdout, table(("GPU", "model", "serial", "PCI", "UUID"), rows, None))
        raise typer.Exit(int(bool(machine.stuck or any(each.error for each in machine.gpus))))
    health = checking.check(request)
    text = health_text.report(health, verbose=verbose)
    outputs.give(text, log_file=lambda: text)
    raise typer.Exit(int(bool(failures(health.findings))))
