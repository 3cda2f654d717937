"""The answer of `linproof results`: the results of any HPL, of nccl-tests and of linproof's JSON, in some files."""

from collections.abc import Iterable
from typing import TypeAlias

from msgspec.structs import replace

from linproof.core.errors import UsageError
from linproof.core.files import Document
from linproof.core.finding import Finding
from linproof.core.logs import Block, shown_name
from linproof.hpl.ranking import RankedResult, ranked
from linproof.hpl.report_reader import Reported, read_report
from linproof.results.collectives import CollectiveRun
from linproof.results.documents import DocumentReader
from linproof.results.nccl_reader import NcclReader
from linproof.results.own_json import BenchFigure, contents_of

Content: TypeAlias = Reported | CollectiveRun | BenchFigure | Finding


class ResultsDocument(Document, frozen=True, kw_only=True):
    COMMANDS = "`linproof results`"
    OPTIONAL_KEYS = ("collectives", "measurements")

    results: tuple[RankedResult, ...]
    collectives: tuple[CollectiveRun, ...] = ()
    measurements: tuple[BenchFigure, ...] = ()
    findings: tuple[Finding, ...]


def read_file(path: str) -> list[Content]:
    """Return all that a file holds. Damaged JSON is an error, or a warning if the file has other results."""
    name = shown_name(path)
    nccl, json = NcclReader(name), DocumentReader(name)

    def feed(block: Block) -> None:
        nccl.feed(block)
        json.feed(block)

    found: list[Content] = [*read_report(path, feed), *nccl.runs()]
    errors = []
    for document in json.documents():
        try:
            found += contents_of(document)
        except UsageError as error:
            errors.append(error)
    if errors and not found:
        raise errors[0]
    found += (replace(each, id="json-damaged", severity="warn") for error in errors for each in error.findings)
    fix = "If the run failed, `linproof doctor` says why."
    return found or [Finding("no-results", "warn", name, "It holds no result of HPL or nccl-tests.", fix)]


def read_files(paths: Iterable[str]) -> ResultsDocument:
    """Read each file once, and mark the best valid result of HPL among them."""
    found = [each for path in paths for each in read_file(path)]
    return ResultsDocument(
        results=ranked([each for each in found if isinstance(each, Reported)]),
        collectives=tuple(each for each in found if isinstance(each, CollectiveRun)),
        measurements=tuple(each for each in found if isinstance(each, BenchFigure)),
        findings=tuple(each for each in found if isinstance(each, Finding)),
    )
