"""The options of `linproof burn` and `linproof report`."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Self

from linproof.burnin.loads import CHOICES
from linproof.core.errors import bad_usage
from linproof.core.options import JsonFile, Option, Options, bad_value, names_from, path, paths, seconds
from linproof.health.options import PolicyFile
from linproof.launch.options import DEVICE, Here, Hostfile, Hosts
from linproof.launch.resources import DeviceChoice

_LONGEST_SECONDS = 90 * 86400
_time, _time_or_zero = seconds(_LONGEST_SECONDS), seconds(_LONGEST_SECONDS, allow_zero=True)
_LONGEST_WORDS = 200
_SIGNING = "To sign"
# A burn stores these options, and a report that is not given one takes the latest burn's.
TO_SIGN = ("site", "order", "vendor")


def _words(flag: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise bad_value(flag, value, "text", "Pass a string.")
    if len(text := str(value).strip()) > _LONGEST_WORDS:
        raise bad_usage(flag, f"It has over {_LONGEST_WORDS} characters, the limit.", "Shorten it.")
    return text


HtmlFile = Annotated[str | None, Option("Also write the report as a web page.", "FILE", path)]
CsvFile = Annotated[
    str | None, Option("Also write the units as CSV. `-` is stdout, in place of the text.", "FILE", path)
]
Site = Annotated[
    str | None, Option("The site that accepts, for the page and the JSON.", "TEXT", _words, group=_SIGNING)
]
Order = Annotated[str | None, Option("The number of the order or contract.", "TEXT", _words, group=_SIGNING)]
Vendor = Annotated[str | None, Option("The vendor that delivers.", "TEXT", _words, group=_SIGNING)]


def _command(flag: str, value: object) -> tuple[str, ...]:
    words = [value] if isinstance(value, str) or not isinstance(value, Iterable) else value
    return paths(flag, [str(word) if isinstance(word, int | float) else word for word in words])


class BurnOptions(Options, frozen=True, kw_only=True):
    """On a resume, an option that is not given keeps the value that it had."""

    command: Annotated[
        tuple[str, ...],
        Option(
            "Repeat this command on each node, in place of the usual loads.", "[-- COMMAND]", _command, is_argument=True
        ),
    ] = ()
    out: Annotated[str, Option("The folder for the results.", "DIR", path)]
    duration: Annotated[
        float | None, Option("Total time under load: 30s, 8h. Default: the policy's hours, or 1h.", "TIME", _time)
    ] = None
    workloads: Annotated[
        tuple[str, ...] | None,
        Option(
            f"Any of {', '.join(CHOICES)}. Default: all, but linpack-mixed (HPL-MxP) only on GPUs.",
            "LIST",
            names_from(CHOICES, "a workload"),
            ",".join,
        ),
    ] = None
    resume: Annotated[bool, Option("Continue the burn that DIR holds.")] = False
    stagger: Annotated[float, Option("Spread the start of the first load over this time.", "TIME", _time_or_zero)] = 0.0
    timeout: Annotated[
        float, Option("A node or load that is silent for this long has hung. Default: 2m.", "TIME", _time)
    ] = 120.0
    policy: PolicyFile = None
    html: HtmlFile = None
    json: JsonFile = None
    csv: CsvFile = None
    site: Site = None
    order: Order = None
    vendor: Vendor = None
    device: Annotated[DeviceChoice | None, DEVICE] = None
    hosts: Hosts = None
    hostfile: Hostfile = None
    here: Here = False

    def completed(self, given: Mapping[str, object]) -> Self:
        if self.command and self.workloads:
            raise bad_usage("--workloads", "A command replaces all workloads.", "Give one or the other.")
        return self


class ReportOptions(Options, frozen=True, kw_only=True):
    folders: Annotated[
        tuple[str, ...],
        Option("The folders that `burn --out` wrote, the oldest first.", "DIR...", paths, is_argument=True),
    ]
    html: HtmlFile = None
    learn: Annotated[
        str | None, Option("Add limits that are learned from the passing runs to this policy.", "POLICY", path)
    ] = None
    policy: Annotated[str | None, Option("Judge by this policy. Default: each burn's own.", "FILE", path)] = None
    json: JsonFile = None
    csv: CsvFile = None
    site: Site = None
    order: Order = None
    vendor: Vendor = None
