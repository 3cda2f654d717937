"""The result of `linproof doctor`, and its JSON document."""

import os
from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import asdict

from linproof.core.files import Document
from linproof.core.finding import Finding
from linproof.core.logs import read_blocks, shown_name
from linproof.doctor.examination import Examination, examine
from linproof.doctor.job_files import JobFiles


class QuotedLine(msgspec.Struct, frozen=True):
    file: str
    line: int
    text: str


class DoctorFinding(Finding, frozen=True, kw_only=True):
    """A finding of the doctor, with the lines that show it."""

    # False for a cause that is only likely.
    proved: bool
    lines: tuple[QuotedLine, ...]


class FileRead(msgspec.Struct, frozen=True):
    file: str
    holds: tuple[Literal["log", "script", "dat"], ...]


class DoctorDocument(Document, frozen=True, kw_only=True):
    COMMANDS = "`linproof doctor`"

    findings: tuple[DoctorFinding, ...]
    files: tuple[FileRead, ...]
    # What to give the doctor next, if it has found no cause.
    collect: tuple[str, ...]


class Diagnosed(NamedTuple):
    examination: Examination
    files: tuple[FileRead, ...]

    def document(self) -> DoctorDocument:
        findings = tuple(
            DoctorFinding(
                **asdict(each.finding),
                proved=not each.is_guess,
                lines=tuple(QuotedLine(quote.file, quote.line, quote.text) for quote in each.quotes),
            )
            for each in self.examination.diagnoses
        )
        return DoctorDocument(findings=findings, files=self.files, collect=tuple(self.examination.next_steps))


def diagnose_files(paths: Iterable[str]) -> Diagnosed:
    files = JobFiles()
    for path in paths:
        files.add(shown_name(path), read_blocks(path))
    read = tuple(FileRead(name, tuple(kinds)) for name, kinds in files.kinds.items())
    return Diagnosed(examine(files, os.environ.items()), read)
