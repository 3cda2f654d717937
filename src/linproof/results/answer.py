"""The answer of `linproof results`: the results of any HPL, and the runs of nccl-tests, in some files."""

from collections.abc import Iterable

from linproof.core.files import Document
from linproof.core.finding import Finding
from linproof.core.logs import shown_name
from linproof.hpl.ranking import RankedResult, ranked
from linproof.hpl.report_reader import Reported, read_report
from linproof.results.collectives import CollectiveRun
from linproof.results.nccl_reader import NcclReader


class ResultsDocument(Document, frozen=True, kw_only=True):
    COMMANDS = "`linproof results`"
    OPTIONAL_KEYS = ("collectives",)

    results: tuple[RankedResult, ...]
    collectives: tuple[CollectiveRun, ...] = ()
    findings: tuple[Finding, ...]


def read_files(paths: Iterable[str]) -> ResultsDocument:
    """Read each file once, and mark the best valid result of HPL among them."""
    reports: list[Reported] = []
    collectives: list[CollectiveRun] = []
    findings = []
    for path in paths:
        name = shown_name(path)
        reader = NcclReader(name)
        results = read_report(path, reader.feed)
        runs = reader.runs()
        if not (results or runs):
            fix = "If the run failed, `linproof doctor` says why."
            findings.append(Finding("no-results", "warn", name, "It holds no result of HPL or nccl-tests.", fix))
        reports += results
        collectives += runs
    return ResultsDocument(results=ranked(reports), collectives=tuple(collectives), findings=tuple(findings))
