"""`linproof results`."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Annotated

from msgspec.structs import asdict

from linproof.cli.parameters import command, stdin_if_no_files
from linproof.cli.streams import print_findings
from linproof.cli.text import table
from linproof.core.logs import log_files
from linproof.core.options import JsonFile, Option, Options, path
from linproof.core.outputs import Outputs
from linproof.core.overwriting import json_kind
from linproof.core.spreadsheets import csv_kind, csv_text
from linproof.core.text import printable
from linproof.core.units import format_bytes, format_rate, format_size, format_value
from linproof.hpl.notices import mixed_notice
from linproof.hpl.ranking import RankedResult
from linproof.hpl.result import shape
from linproof.results.answer import ResultsDocument, read_files
from linproof.results.collectives import CollectiveRun, CollectiveTiming
from linproof.results.own_json import BenchFigure

_STATE_HEADING = ("watts", "GFLOP/s per watt", "MHz")
_MIXED_HEADING = ("LU GFLOP/s", "steps", "matrix")
_WHOSE_POWER = "The watts are those of the GPU boards, not of the whole system. A run under a second has none.\n"


def _rate(gflops: float) -> str:
    return f"{gflops:,.1f}" if gflops >= 100 else f"{gflops:.4g}"


def _row(result: RankedResult) -> tuple[object, ...]:
    return (
        f"{result.file}:{result.line}",
        result.variant,
        result.n,
        result.nb,
        result.p and f"{result.p}x{result.q}",
        None if result.seconds is None else f"{result.seconds:.2f}",
        _rate(result.gflops_with_refinement or result.gflops),
        None if result.residual is None else f"{result.residual:.3g}",
        result.verdict + (" (best)" if result.best else ""),
    )


def _state(result: RankedResult) -> dict[str, float | str | None]:
    """Return the power and the settings of a result's GPUs. Of their limits and clocks, the lowest counts."""

    def lowest(name: str) -> float | None:
        values = [getattr(gpu, name) for gpu in result.gpus]
        return None if None in values else min(values, default=None)

    drivers = ", ".join(sorted({gpu.driver_version for gpu in result.gpus if gpu.driver_version}))
    return {
        "watts": result.watts,
        "gflops_per_watt": result.gflops_per_watt,
        "clock_mhz": lowest("clock_mhz"),
        "power_limit_watts": lowest("power_limit_watts"),
        "driver_version": drivers or None,
    }


def _state_cells(*values: float | str | None) -> list[str | None]:
    return [each if each is None or isinstance(each, str) else _number(each) for each in values]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _best_run(result: RankedResult) -> str:
    return f"{format_rate(result.gflops)} ({shape(result)}), in {printable(result.file)}, line {result.line}."


def _mixed_lines(results: Sequence[RankedResult]) -> Iterator[str]:
    """Name the best run of HPL-MxP on each matrix. Other programs name none, so their runs are not ranked."""
    for matrix in sorted({each.matrix for each in results if each.mixed_precision and each.matrix}, reverse=True):
        valid = [each for each in results if each.matrix == matrix and each.verdict == "mixed-precision"]
        if best := max(valid, key=lambda each: each.gflops, default=None):
            yield f"Best run of HPL-MxP on the {printable(matrix)} matrix: {_best_run(best)}"
        yield f"{'  ' if best else ''}{printable(mixed_notice(matrix))}"


def _hpl_text(results: Sequence[RankedResult]) -> str:
    heading: tuple[str, ...] = ("where", "T/V", "N", "NB", "grid", "seconds", "GFLOP/s", "residual", "verdict")
    rows = list(map(_row, results))
    if any(map(_has_refinement, results)):
        heading += _MIXED_HEADING
        cells = ((each.lu_gflops and _rate(each.lu_gflops), each.iterations, each.matrix) for each in results)
        rows = [row + more for row, more in zip(rows, cells, strict=True)]
    if any(map(_has_state, results)):
        heading += (*_STATE_HEADING, "limit W", "driver")
        rows = [(*row, *_state_cells(*_state(each).values())) for row, each in zip(rows, results, strict=True)]
    closing = ["No valid run: only an FP64 result that passed its residual check counts."]
    mixed = list(_mixed_lines(results))
    if best := next((each for each in results if each.best), None):
        closing = [f"Best valid run{' in FP64' if mixed else ''}: {_best_run(best)}"]
    elif mixed:
        closing = ["No valid run in FP64."]
    return table(heading, rows, most_rows=None) + "".join(f"\n{line}" for line in (*closing, *mixed)) + "\n"


def _has_refinement(result: RankedResult) -> bool:
    return any(getattr(result, name) is not None for name in _MIXED_COLUMNS)


def _has_state(result: RankedResult) -> bool:
    return bool(result.gpus or result.watts)


def _bench_row(each: BenchFigure) -> tuple[object, ...]:
    what = " ".join(filter(None, (each.workload, each.variant, format_size(each.bytes) if each.bytes else None)))
    figure = each.file, what, each.subject.partition(" (")[0] + each.subject.partition(")")[2]
    result = format_value(each.value, each.unit), "right" if each.correct else "wrong"
    return *figure, *result, *_state_cells(each.watts, each.gflops_per_watt, each.clock_mhz)


def _bench_text(figures: Sequence[BenchFigure]) -> str:
    heading = ("where", "workload", "on", "rate", "data", *_STATE_HEADING)
    return table(heading, list(map(_bench_row, figures)), most_rows=None)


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
    tables += [_collectives_text(found.collectives)] if found.collectives else []
    tables += [_bench_text(found.measurements)] if found.measurements else []
    return "\n".join(tables + ([_WHOSE_POWER] if _has_power(found) else []))


def _has_power(found: ResultsDocument) -> bool:
    return bool(found.measurements) or any(map(_has_state, found.results))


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
_STATE_COLUMNS = ("watts", "gflops_per_watt", "clock_mhz", "power_limit_watts", "driver_version")
_MIXED_COLUMNS = ("lu_gflops", "iterations", "matrix")


def _columns(has_collectives: bool, has_power: bool, has_bench: bool, has_refinement: bool) -> tuple[str, ...]:
    columns = [*RESULTS_COLUMNS]
    columns += (*_RUN_COLUMNS, *_ROW_COLUMNS, *_HALF_COLUMNS) if has_collectives else ()
    columns += _STATE_COLUMNS if has_power else ()
    columns += BenchFigure.__struct_fields__ if has_bench else ()
    columns += _MIXED_COLUMNS if has_refinement else ()
    return tuple(dict.fromkeys(columns))


def _records(found: ResultsDocument) -> Iterator[dict[str, object]]:
    """Yield each result, and each row of nccl-tests with its run. A run without rows still gets a record."""
    for result in found.results:
        yield {name: getattr(result, name) for name in (*RESULTS_COLUMNS, *_MIXED_COLUMNS)} | _state(result)
    yield from map(asdict, found.measurements)
    for run in found.collectives:
        of_run = {name: getattr(run, name) for name in ("file", "line", "verdict", *_RUN_COLUMNS)}
        for row in run.rows:
            halves = {name: getattr(getattr(row, half), figure, None) for name, (half, figure) in _HALF_COLUMNS.items()}
            yield of_run | {name: getattr(row, name) for name in _ROW_COLUMNS} | halves
        if not run.rows:
            yield of_run


def _csv(found: ResultsDocument) -> str:
    has_refinement = any(map(_has_refinement, found.results))
    columns = _columns(bool(found.collectives), _has_power(found), bool(found.measurements), has_refinement)
    return csv_text(columns, ([record.get(name) for name in columns] for record in _records(found)))


_CSV = csv_kind("the CSV of `linproof results`", *(_columns(*has) for has in product((False, True), repeat=4)))


class ResultsOptions(Options, frozen=True, kw_only=True):
    files: Annotated[
        tuple[str, ...],
        Option(
            "Output of any HPL or of nccl-tests, or JSON of `run` or `bench`. With none, or `-`: stdin.",
            "FILE...",
            log_files,
            is_argument=True,
        ),
    ]
    csv: Annotated[
        str | None, Option("Also write CSV to this file. `-` is stdout, in place of the text.", "FILE", path)
    ] = None
    json: JsonFile = None


@command(ResultsOptions, prepare=stdin_if_no_files)
def results(options: ResultsOptions) -> int:
    """List the results of any HPL, of nccl-tests, or in linproof's JSON, and mark HPL's best valid run."""
    csv = options.csv, _CSV
    outputs = Outputs(*options.files, json=(options.json, json_kind(ResultsDocument)), csv=csv)
    found = read_files(options.files)
    print_findings(*found.findings)
    outputs.write(_text(found), json=found.to_json, csv=lambda: _csv(found))
    return 0
