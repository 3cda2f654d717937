"""The results in other programs' reports, and in linproof's own."""

import os

from linproof.hpl.report_reader import read_report
from linproof.hpl.result import Result


def read_results(path: str | os.PathLike[str]) -> list[Result]:
    """The results in the report of any HPL, in order, whatever their verdicts.

    Raises UsageError if the file cannot be read, is not text, or is past a limit.
    """
    return [each.result for each in read_report(os.fspath(path))]
