"""The results in the JSON of `run`, `bench` and `results`."""

import re
from collections.abc import Iterator
from itertools import chain, repeat

import msgspec
from msgspec.structs import asdict, replace

from linproof.core.finding import Finding, failures
from linproof.hpl.report_reader import Reported
from linproof.hpl.result import Result
from linproof.results.documents import Found, Parsed

_ORDER = re.compile(r'"n":')
_COMPARE = "`linproof compare BEFORE AFTER` compares two such files."
_IN_ITS_PLACE = {
    "burn": f"`linproof report FOLDER` shows a burn. {_COMPARE}",
    "check": f"`linproof check --machine FILE` shows it. {_COMPARE}",
    "inventory": f"`linproof inventory --machine FILE` shows it. {_COMPARE}",
    "tune": "Run the `command` in it with --json, and give that file.",
}


class BenchFigure(msgspec.Struct, frozen=True):
    """One figure of `linproof bench`. A collective has one, for its largest size."""

    file: str
    workload: str
    # The precision of a GEMM, or the direction of a copy.
    variant: str | None
    subject: str
    value: float
    unit: str
    correct: bool
    bytes: int | None
    ranks: int | None
    # Those of the GPU's board, during the run.
    watts: float | None
    gflops_per_watt: float | None
    clock_mhz: float | None


class _Conditions(msgspec.Struct, frozen=True):
    watts: float | None = None
    clock_mhz: float | None = None


class _Measured(msgspec.Struct, frozen=True):
    workload: str
    subject: str
    value: float
    unit: str
    correct: bool
    precision: str | None = None
    variant: str | None = None
    bytes: int | None = None
    ranks: int | None = None
    conditions: _Conditions | None = None


class _Bench(msgspec.Struct, frozen=True):
    measurements: tuple[_Measured, ...]


class StoredResult(Result, frozen=True):
    """A result in a file. `Result` itself takes any value for these fields."""

    nb: int | None
    p: int | None
    q: int | None
    seconds: float | None


class _Run(msgspec.Struct, frozen=True):
    results: tuple[StoredResult, ...]
    complete: bool = True
    findings: tuple[Finding, ...] = ()


def with_watts(result: Result) -> Result:
    """Add the mean power to a result of a release that stored only the energy."""
    if result.watts is None and result.energy_joules and result.seconds:
        return replace(result, watts=result.energy_joules / result.seconds)
    return result


def _lines_of_results(found: Found) -> Iterator[int]:
    line, counted = found.line, 0
    for match in _ORDER.finditer(found.text, max(found.text.find('"results":'), 0)):
        line, counted = line + found.text.count("\n", counted, match.start()), match.start()
        yield line


def _bench_figures(document: Parsed) -> Iterator[BenchFigure]:
    by_size = sorted(document.convert(_Bench).measurements, key=lambda each: each.bytes or 0)
    alike: dict[object, list[_Measured]] = {}
    for each in by_size:
        alike.setdefault((each.workload, each.precision, each.variant, each.subject, each.ranks), []).append(each)
    for sizes in alike.values():
        last, state = sizes[-1], sizes[-1].conditions or _Conditions()
        per_watt = last.value / state.watts if state.watts and last.unit == "GFLOP/s" else None
        figure = last.workload, last.precision or last.variant, last.subject, last.value, last.unit
        correct = all(each.correct for each in sizes)
        yield BenchFigure(
            document.file, *figure, correct, last.bytes, last.ranks, state.watts, per_watt, state.clock_mhz
        )


def contents_of(found: Found) -> Iterator[Reported | BenchFigure | Finding]:
    """Yield a document's results, or a finding that says why it has none. Raises UsageError if it is damaged."""
    document = found.parsed()
    if document.command == "bench":
        yield from _bench_figures(document)
    elif document.command in ("run", "results"):
        run = document.convert(_Run)
        for result, line in zip(run.results, chain(_lines_of_results(found), repeat(found.line)), strict=False):
            yield Reported(with_watts(Result(**asdict(result))), found.file, line)
        if not run.complete:
            causes = "".join(f" {each.evidence}" for each in failures(run.findings)[:1])
            yield Finding("run-incomplete", "warn", found.file, f"Not all tests of this run were done.{causes}")
    elif document.command:
        evidence = f"It is the JSON of `linproof {document.command}`, which `results` does not list."
        fix = _IN_ITS_PLACE.get(document.command, "Give the JSON of `linproof run` or `bench`.")
        yield Finding("no-results", "warn", found.file, evidence, fix)
