"""`linproof results`."""

from collections.abc import Iterator, Sequence
from typing import Annotated, BinaryIO

from linproof.cli.parameters import command, stdin_if_no_files
from linproof.cli.streams import print_findings
from linproof.cli.text import csv_text, table
from linproof.core.logs import log_files
from linproof.core.options import JsonFile, Option, Options, path
from linproof.core.outputs import Outputs
from linproof.core.overwriting import MOST_DATA_BYTES, Kind, content_up_to, first_bytes, json_kind
from linproof.core.text import printable
from linproof.core.units import format_bytes, format_rate
from linproof.hpl.ranking import RankedResult
from linproof.hpl.result import shape
from linproof.results.answer import ResultsDocument, read_files
from linproof.results.collectives import CollectiveRun, CollectiveTiming


def _row(result: RankedResult) -> tuple[object, ...]:
    rate = result.gflops_with_refinement or result.gflops
    return (
        f"{result.file}:{result.line}",
        result.variant,
        result.n,
        result.nb,
        result.p and f"{result.p}x{result.q}",
        None if result.seconds is None else f"{result.seconds:.2f}",
        f"{rate:,.1f}" if rate >= 100 else f"{rate:.4g}",
        None if result.residual is None else f"{result.residual:.3g}",
        result.verdict + (" (best)" if result.best else ""),
    )


def _hpl_text(results: Sequence[RankedResult]) -> str:
    heading = ("where", "T/V", "N", "NB", "grid", "seconds", "GFLOP/s", "residual", "verdict")
    closing = "No valid run: only an FP64 result that passed its residual check counts."
    if best := next((each for each in results if each.best), None):
        where = f"{printable(best.file)}, line {best.line}"
        closing = f"Best valid run: {format_rate(best.gflops)} ({shape(best)}), in {where}."
    return table(heading, list(map(_row, results)), most_rows=None) + f"\n{closing}\n"


def _collective_row(run: CollectiveRun) -> tuple[object, ...]:
    return (
        f"{run.file}:{run.line}",
        run.collective,
        f"{run.ranks} in {run.groups} groups" if (run.groups or 1) > 1 else run.ranks,
        run.nodes,
        len(run.rows),
        None if run.largest_bytes is None else format_bytes(run.largest_bytes),
        None if run.busbw is None else f"{run.busbw:,.2f}",
        run.verdict,
    )


def _collectives_text(runs: Sequence[CollectiveRun]) -> str:
    heading = ("where", "collective", "ranks", "nodes", "rows", "largest size", "bus GB/s", "verdict")
    closing = "The bus bandwidth is that of the largest size, not nccl-tests's average over all sizes."
    return table(heading, list(map(_collective_row, runs)), most_rows=None) + f"\n{closing}\n"


def _text(found: ResultsDocument) -> str:
    tables = [_hpl_text(found.results)] if found.results else []
    return "\n".join(tables + ([_collectives_text(found.collectives)] if found.collectives else []))


RESULTS_COLUMNS = (
    *("file", "line", "variant", "n", "nb", "p", "q", "seconds", "gflops", "residual", "passed"),
    *("mixed_precision", "gflops_with_refinement", "verdict", "best"),
)
_RUN_COLUMNS = ("collective", "ranks", "nodes", "groups", "largest_bytes", "busbw", "average_busbw")
_ROW_COLUMNS = ("bytes", "count", "type", "redop", "root")
_HALF_COLUMNS = {
    f"{half}_{figure}": (half, figure)
    for half in ("out_of_place", "in_place")
    for figure in CollectiveTiming.__struct_fields__
}
_ALL_COLUMNS = (*RESULTS_COLUMNS, *_RUN_COLUMNS, *_ROW_COLUMNS, *_HALF_COLUMNS)


def _records(found: ResultsDocument) -> Iterator[dict[str, object]]:
    """Yield each result of HPL, and each row of nccl-tests with its run. A run without rows still gets a record."""
    for result in found.results:
        yield {name: getattr(result, name) for name in RESULTS_COLUMNS}
    for run in found.collectives:
        of_run = {name: getattr(run, name) for name in ("file", "line", "verdict", *_RUN_COLUMNS)}
        for row in run.rows:
            halves = {name: getattr(getattr(row, half), figure, None) for name, (half, figure) in _HALF_COLUMNS.items()}
            yield of_run | {name: getattr(row, name) for name in _ROW_COLUMNS} | halves
        if not run.rows:
            yield of_run


def _csv(found: ResultsDocument) -> str:
    columns = _ALL_COLUMNS if found.collectives else RESULTS_COLUMNS
    return csv_text(columns, ([record.get(name) for name in columns] for record in _records(found)))


def _is_results_csv(file: BinaryIO) -> bool:
    """Recognize the CSV of one call. A file with several appended tables is the user's own record."""
    headings = tuple(f"{','.join(columns)}\n".encode() for columns in (RESULTS_COLUMNS, _ALL_COLUMNS))
    if not first_bytes(file).startswith(headings):
        return False
    return sum(map(content_up_to(file, MOST_DATA_BYTES).count, headings)) == 1


class ResultsOptions(Options, frozen=True, kw_only=True):
    files: Annotated[
        tuple[str, ...],
        Option("Output of any HPL or of nccl-tests. With none, or `-`: stdin.", "FILE...", log_files, is_argument=True),
    ]
    csv: Annotated[
        str | None, Option("Also write CSV to this file. `-` is stdout, in place of the text.", "FILE", path)
    ] = None
    json: JsonFile = None


@command(ResultsOptions, prepare=stdin_if_no_files)
def results(options: ResultsOptions) -> int:
    """List the results in the output of any HPL or of nccl-tests, and mark HPL's best valid run."""
    csv = options.csv, Kind("the CSV of `linproof results`", _is_results_csv)
    outputs = Outputs(*options.files, json=(options.json, json_kind(ResultsDocument)), csv=csv)
    found = read_files(options.files)
    print_findings(*found.findings)
    outputs.write(_text(found), json=found.to_json, csv=lambda: _csv(found))
    return 0
