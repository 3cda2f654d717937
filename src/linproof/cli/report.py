"""`linproof report`."""

import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from linproof import api
from linproof.burnin.analysis.coverage import HOURS
from linproof.burnin.analysis.outcomes import LOAD_OF
from linproof.burnin.log import grouped
from linproof.burnin.options import ReportOptions
from linproof.burnin.report import tables
from linproof.burnin.report.report import Report
from linproof.cli.check import requirements_text
from linproof.cli.parameters import command
from linproof.cli.streams import print_new_findings
from linproof.cli.text import finding_text, table
from linproof.cluster.records import AttributedFinding
from linproof.core.finding import Finding
from linproof.core.garbage import without_full_collections
from linproof.core.overwriting import STDOUT
from linproof.core.streams import put
from linproof.core.text import count_of, name_hosts, printable
from linproof.core.units import format_seconds, format_value
from linproof.launch.hosts import fold_hosts
from linproof.policy.requirement import Requirement
from linproof.policy.site import Learned, LearnedRate
from linproof.workloads.linpack import Linpack
from linproof.workloads.registry import WORKLOADS

_MOST_OF_A_KIND = 5
# Up to this many units are listed one by one.
_FEW_UNITS = 16
_LONGEST_LIST, _WIDTH = 200, 120


def _folded(findings: Sequence[AttributedFinding]) -> Iterator[Finding]:
    """Yield the findings, with one for all nodes of which the same is said."""

    def said(item: AttributedFinding) -> object:
        is_of_nodes = item.hosts and item.finding.subject == name_hosts(item.hosts)
        return replace(item.finding, subject="") if is_of_nodes else item

    for first, *others in grouped(findings, said).values():
        hosts = (host for each in (first, *others) for host in each.hosts)
        yield replace(first.finding, subject=fold_hosts(hosts, _LONGEST_LIST)) if others else first.finding


def _requirements(report: Report) -> str:
    """Return the requirements. Of those that a fleet meets, only the policy's floors and hours have rows."""
    if len(report.units) <= _FEW_UNITS:
        return requirements_text(report.requirements)
    rows, others = list[Requirement](), list[Requirement]()
    for row in report.requirements:
        is_a_figure = row.source == "policy" and (row.name in LOAD_OF or row.name == HOURS)
        (rows if row.status != "met" or is_a_figure else others).append(row)
    stated = ", ".join(dict.fromkeys(row.name for row in others if row.source == "policy"))
    words = f"{count_of(len(others), 'other requirement' if rows else 'requirement')} met, which --html and --json list"
    words += f". Those of the policy: {stated}." if stated else "."
    met = textwrap.fill(words, _WIDTH, break_on_hyphens=False) + "\n"
    return "\n".join(filter(None, (requirements_text(rows) if rows else "", met if others else "")))


def _loads(report: Report) -> list[str]:
    """Return each burn's table of loads. Several burns of a fleet get a row each."""
    if report.burns[1:] and len(report.units) > _FEW_UNITS:
        rows = [
            (each.log.folder, each.began, f"{len(each.log.campaign.hosts):,}", format_seconds(each.log.spent))
            for each in report.burns
        ]
        return [table(("burn", "began", "nodes", "load"), rows)]
    return [
        (f"{printable(burn.log.folder)}, {burn.began}:\n" if report.burns[1:] else "")
        + table(*tables.load_table(burn.loads))
        for burn in report.burns
        if burn.loads
    ]


def _findings(report: Report) -> str:
    seen, lines = Counter[tuple[str, str]](), []
    for finding in _folded(report.findings):
        seen[finding.id, finding.severity] += 1
        lines += [finding_text(finding)] if seen[finding.id, finding.severity] <= _MOST_OF_A_KIND else []
    more = [f"{count - _MOST_OF_A_KIND:,} more {kind}" for (kind, _), count in seen.items() if count > _MOST_OF_A_KIND]
    return "".join(lines) + (f"and {', '.join(more)}, which --json lists\n" if more else "")


@without_full_collections()
def report_text(report: Report) -> str:
    parts = [f"{report.headline}\n", _requirements(report)]
    if report.waived:
        parts.append(f"The policy switches off: {printable(', '.join(report.waived))}.\n")
    if report.to_pull:
        parts.append("Boards to pull:\n" + table(*tables.pull_table(report.to_pull)))
    if report.replacements:
        parts.append("Replaced boards:\n" + table(*tables.replacement_table(report.replacements)))
    parts.append(_findings(report))
    if len(report.units) <= _FEW_UNITS:
        parts.append(table(*tables.unit_table(report.units.values())))
    return "\n".join(filter(None, (*parts, *_loads(report))))


def _learned_row(limits: Learned | LearnedRate) -> tuple[object, ...]:
    if isinstance(limits, Learned):
        title, unit, degrees = f"linpack from N = {limits.n:,}", Linpack.unit, limits.warn_temperature
        rates = limits.median_gflops, limits.linpack_gflops.warn, limits.linpack_gflops.fail
    else:
        title, unit, degrees = f"{limits.test} {limits.variant}".rstrip(), WORKLOADS[limits.test].unit, None
        rates = limits.median, limits.floor.warn, limits.floor.fail
    return title, limits.hardware, *(rate and format_value(rate, unit) for rate in rates), degrees and f"{degrees:g} C"


def learned_text(path: str, limits: Sequence[tuple[Learned | LearnedRate, bool]]) -> str:
    rows = [
        (*_learned_row(each), "written" if changed else "kept, since it is tighter or the same")
        for each, changed in limits
    ]
    heading = ("test", "hardware", "median", "warn below", "fail below", "warn from", "limit")
    return f"\nLimits in {printable(path)}:\n" + table(heading, rows)


@command(ReportOptions)
def report(options: ReportOptions) -> int:
    """Give the verdict on one burn or several, and name the boards to pull."""
    answer = api.report.with_options(options, print_new_findings)
    try:
        answer.write(report_text(answer.found))
    finally:
        if options.learn and answer.found.learned:
            stream = sys.stderr if STDOUT in (options.json, options.html, options.csv) else sys.stdout
            put(stream, learned_text(options.learn, answer.found.learned))
    return int(answer.found.verdict != "passed")
