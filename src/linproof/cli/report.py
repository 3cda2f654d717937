"""`linproof report`."""

import sys
from collections import Counter
from collections.abc import Sequence

from linproof import api
from linproof.burnin.options import ReportOptions
from linproof.burnin.report import tables
from linproof.burnin.report.report import Report
from linproof.cli.check import requirements_text
from linproof.cli.parameters import command
from linproof.cli.streams import print_new_findings
from linproof.cli.text import finding_text, table
from linproof.core.overwriting import STDOUT
from linproof.core.streams import put
from linproof.core.text import printable
from linproof.core.units import format_value
from linproof.policy.site import Learned, LearnedRate
from linproof.workloads.linpack import Linpack
from linproof.workloads.registry import WORKLOADS

_MOST_OF_A_KIND = 5
# Up to this many units are listed one by one.
_FEW_UNITS = 16


def _findings(report: Report) -> str:
    seen, lines = Counter[tuple[str, str]](), []
    for finding in (each.finding for each in report.findings):
        seen[finding.id, finding.severity] += 1
        lines += [finding_text(finding)] if seen[finding.id, finding.severity] <= _MOST_OF_A_KIND else []
    more = [f"{count - _MOST_OF_A_KIND:,} more {kind}" for (kind, _), count in seen.items() if count > _MOST_OF_A_KIND]
    return "".join(lines) + (f"and {', '.join(more)}, which --json lists\n" if more else "")


def report_text(report: Report) -> str:
    parts = [f"{report.headline}\n", requirements_text(report.requirements)]
    if report.waived:
        parts.append(f"The policy switches off: {printable(', '.join(report.waived))}.\n")
    if report.to_pull:
        parts.append("Boards to pull:\n" + table(*tables.pull_table(report.to_pull)))
    if report.replacements:
        parts.append("Replaced boards:\n" + table(*tables.replacement_table(report.replacements)))
    parts.append(_findings(report))
    if len(report.units) <= _FEW_UNITS:
        parts.append(table(*tables.unit_table(report.units.values())))
    for burn in report.burns:
        title = f"{printable(burn.log.folder)}, {burn.began}:\n" if len(report.burns) > 1 else ""
        parts += [title + table(*tables.load_table(burn.loads))] if burn.loads else []
    return "\n".join(filter(None, parts))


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
