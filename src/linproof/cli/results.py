"""`linproof results`."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer
from msgspec.structs import asdict

from linproof.cli import options
from linproof.cli.csv_text import csv_text
from linproof.cli.inputs import files_or_stdin
from linproof.cli.output_kinds import RESULTS_COLUMNS
from linproof.cli.outputs import Outputs, json_text
from linproof.cli.streams import say
from linproof.cli.text import shape, table
from linproof.core.finding import Finding
from linproof.core.logs import shown_name
from linproof.core.text import printable
from linproof.core.units import format_rate
from linproof.hpl.report_reader import Reported, best_of, read_report, verdict

Files = Annotated[
    list[str] | None,
    typer.Argument(metavar="FILE...", help="Reports or logs of any HPL. With none, or `-`: stdin.", show_default=False),
]
Csv = Annotated[
    str | None,
    typer.Option("--csv", metavar="FILE", help="Write CSV too; `-` is stdout, in place of the text."),
]


def results(files: Files = None, *, csv: Csv = None, json: options.Json = None) -> None:
    """Tabulate the results in any HPL's output, and mark the best valid run."""
    paths = files_or_stdin(files, "results")
    outputs = Outputs(*paths, json=json, csv=csv)

    by_file = {shown_name(path): read_report(path) for path in paths}
    reports = [each for found in by_file.values() for each in found]
    best = best_of(reports)
    findings = [
        Finding("no-results", "warn", name, "It holds no HPL result.", "If the run failed, `linproof doctor` says why.")
        for name, found in by_file.items()
        if not found
    ]

    say(*findings)
    records = [_record(each, best) for each in reports]
    outputs.give(
        _table(reports, best) + "\n" + _closing(best) if reports else "",
        json=lambda: json_text(results=records, findings=findings),
        csv=lambda: csv_text(RESULTS_COLUMNS, ([record[key] for key in RESULTS_COLUMNS] for record in records)),
    )


def _record(report: Reported, best: Reported | None) -> dict[str, Any]:
    added = {"file": report.file, "line": report.line, "verdict": verdict(report.result), "best": report is best}
    return asdict(report.result) | added


def _table(reports: Sequence[Reported], best: Reported | None) -> str:
    def row(report: Reported) -> tuple[object, ...]:
        result = report.result
        rate = result.gflops_with_refinement or result.gflops
        return (
            f"{report.file}:{report.line}",
            result.variant,
            result.n,
            result.nb,
            f"{result.p}x{result.q}",
            None if result.seconds is None else f"{result.seconds:.2f}",
            f"{rate:,.1f}" if rate >= 100 else f"{rate:.4g}",
            None if result.residual is None else f"{result.residual:.3g}",
            verdict(result) + (" (best)" if report is best else ""),
        )

    heading = ("where", "T/V", "N", "NB", "grid", "seconds", "GFLOP/s", "residual", "verdict")
    return table(heading, list(map(row, reports)), most_rows=None)


def _closing(best: Reported | None) -> str:
    if best is None:
        return "No valid run: only an FP64 result that passed its residual check counts.\n"
    where = f"{printable(best.file)}, line {best.line}"
    return f"Best valid run: {format_rate(best.result.gflops)} ({shape(best.result)}), in {where}.\n"
