"""`nvidia-healthmon`: `check`, with the flags and the INI file of NVIDIA's withdrawn tool."""

import re
import sys
import time
from functools import partial
from typing import Annotated, BinaryIO

from linproof.cli.check import VERBOSE, health_text
from linproof.cli.parameters import command
from linproof.cli.streams import print_findings
from linproof.cli.text import table
from linproof.core.finding import Finding, failures
from linproof.core.options import Option, Options, path
from linproof.core.outputs import Outputs
from linproof.core.overwriting import MOST_TEXT_BYTES, Kind, content_up_to
from linproof.core.streams import put
from linproof.hardware.machine import RESEAT
from linproof.hardware.options import parse_gpu_names
from linproof.health.check import Check
from linproof.health.options import CheckOptions
from linproof.health.passive import read_node
from linproof.health.rules.judge import is_setup_difference
from linproof.health.rules.views import Answers, Fault, GpuView, Measured, NotAsked, Rule, Unknown
from linproof.health.site_policy import lenient_policy
from linproof.policy.healthmon_file import Link, load_healthmon_file
from linproof.policy.site import matches_model

# LBNL NHC allows 30 s for all its checks together, so this one must end within 20 s.
_TIMEOUT_SECONDS, _TOTAL_SECONDS = 12, 17
_REQUIREMENTS_HEADING = re.compile(rb"(?m)^requirement +required +measured +status")
# A log of release 0.1.0 begins with a table of GPUs or a finding, and ends with its verdict.
_VERDICT = rb"(?:Failed|Passed|No GPU was checked): [^\n]*checks? passed, [0-9,]+ skipped[^\n]*\.\n"
_VERDICT_LINE = re.compile(rb"(?m)^" + _VERDICT)
_GPUS_OPENING = re.compile(rb"GPU +model +serial +PCI +health\n|(?:error|warning|note|passed|skipped): |" + _VERDICT)


def _is_health_log(file: BinaryIO) -> bool:
    """Return whether a file is the log of exactly one check. A file with several is the user's own record."""
    content = content_up_to(file, MOST_TEXT_BYTES)
    if heading := _REQUIREMENTS_HEADING.match(content):
        return not _REQUIREMENTS_HEADING.search(content, heading.end())
    verdict = _VERDICT_LINE.search(content)
    return bool(_GPUS_OPENING.match(content) and verdict and verdict.end() == len(content))


_HEALTH_LOG = Kind("the log of one `nvidia-healthmon` run", _is_health_log)


class HealthmonOptions(Options, frozen=True, kw_only=True):
    extended: Annotated[bool, Option("Also test bandwidth and a solve.", short_flag="-e")] = False
    quick: Annotated[bool, Option("Run nothing on the GPUs. This is the default.", short_flag="-q")] = False
    verbose: Annotated[bool, VERBOSE] = False
    config: Annotated[str | None, Option("The INI file.", "FILE", path, short_flag="-c")] = None
    id: Annotated[
        tuple[str, ...] | None,
        Option("Only this GPU, by number, UUID or serial.", "GPU", parse_gpu_names, short_flag="-i"),
    ] = None
    log_file: Annotated[str | None, Option("Also write the output to this file.", "FILE", path, short_flag="-l")] = None
    list_devices: Annotated[bool, Option("List the GPUs, and exit.", short_flag="-L")] = False


@command(HealthmonOptions)
def healthmon(options: HealthmonOptions) -> int:
    """Check the health of this node's GPUs within 20 s. Without an INI file, the site's policy applies."""
    end = time.monotonic() + _TOTAL_SECONDS
    config = options.config
    outputs = Outputs(config, log_file=(options.log_file, _HEALTH_LOG))
    file = None if config is None else load_healthmon_file(config)
    for key, fix in file.ignored if file else ():
        print_findings(Finding("key-ignored", "warn", config or "", f"{key} has no effect.", fix))
    policy, mistakes = (file.policy, ()) if file else lenient_policy(None)
    print_findings(*mistakes)
    if options.list_devices:
        machine = read_node(policy, None, options.id, _TIMEOUT_SECONDS).machine
        rows = [(each.index, each.name, each.serial, each.pci_address, each.uuid) for each in machine.gpus]
        put(sys.stdout, table(("GPU", "model", "serial", "PCI", "UUID"), rows, None))
        return int(bool(machine.stuck or any(each.error for each in machine.gpus)))
    asked = CheckOptions(level="quick" if options.extended else "passive", gpus=options.id, timeout=_TIMEOUT_SECONDS)
    rules = {"pcie-link": Rule(partial(exact_link, file.links), "as in the INI file")} if file else {}
    health = Check(asked, policy, mistakes, end, rules).run()
    text = health_text(health, verbose=options.verbose)
    outputs.write(text, log_file=lambda: text)
    # NHC takes a node out of service on any status but 0. A busy GPU or a setting must not cause that.
    return int(not all(map(is_setup_difference, failures(health.findings))))


def exact_link(links: dict[str, Link], view: GpuView) -> Answers:
    """Judge a GPU's PCIe link against the INI file, whose values must match exactly."""
    names = sorted((name for name in links if matches_model(name, view.gpu)), key=len)
    if not names or links[names[-1]] == (None, None):
        raise NotAsked("The INI file does not say.")
    for wanted, what in zip(links[names[-1]], ("generation", "width"), strict=True):
        if wanted is None:
            continue
        if (most := getattr(view.readings, f"pcie_max_{what}")) is None:
            raise Unknown(f"The driver does not give its PCIe link's {what}.")
        yield Measured(f"{what} {most}")
        if most != wanted:
            evidence = f"Its PCIe link's maximum {what} is {most}, and the INI file expects {wanted:g}."
            yield Fault(f"pcie-{what}", "fail", evidence, RESEAT if most < wanted else "Correct the INI file.")
