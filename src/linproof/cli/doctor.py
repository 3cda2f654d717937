"""`linproof doctor`."""

import os
from typing import Annotated

import typer
from msgspec.structs import asdict

from linproof.cli import options
from linproof.cli.inputs import files_or_stdin
from linproof.cli.outputs import Outputs, json_text
from linproof.core.logs import read_blocks, shown_name
from linproof.core.text import printable
from linproof.doctor.diagnosis import Diagnosis
from linproof.doctor.examination import Examination, examine
from linproof.doctor.papers import Papers
from linproof.doctor.signs import Quote

_HEADINGS = {"fail": "Cause", "warn": "Advice", "info": "Can be ignored"}

Files = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FILE...", help="One job's logs, scripts and HPL.dat. With none, or `-`: stdin.", show_default=False
    ),
]


def doctor(files: Files = None, *, json: options.Json = None) -> None:
    """Explain a failed or slow HPL or multi-GPU job from its log, job script and HPL.dat. Nothing in them is run."""
    paths = files_or_stdin(files, "doctor")
    outputs = Outputs(*paths, json=json)
    papers = Papers()
    for path in paths:
        papers.add(shown_name(path), read_blocks(path))
    examination = examine(papers, os.environ.items())
    text = "\n".join((*_opening(examination), *map(_paragraph, examination.diagnoses)))
    outputs.give(text, json=lambda: _document(papers, examination))
    raise typer.Exit(int(any(each.severity == "fail" for each in examination.diagnoses)))


def _document(papers: Papers, examination: Examination) -> str:
    findings = [
        asdict(each.finding) | {"proved": not each.is_guess, "lines": list(map(_fields, each.quotes))}
        for each in examination.diagnoses
    ]
    read = [{"file": name, "holds": kinds} for name, kinds in papers.kinds.items()]
    return json_text(findings=findings, files=read, collect=examination.next_steps)


def _fields(quote: Quote) -> dict[str, object]:
    return {"file": quote.file, "line": quote.line, "text": quote.text}


def _opening(examination: Examination) -> list[str]:
    if examination.passed:
        return ["No fault found: the run came to its end.\n"]
    steps = "".join(f"  - {step}\n" for step in examination.next_steps)
    error = f" The first error is:\n{printable(_shown(examination.unexplained))}\n" if examination.unexplained else " "
    return [f"No known fault found.{error}To learn more, give the doctor this as well:\n{steps}"] if steps else []


def _shown(quote: Quote) -> str:
    return f"    {quote.file}:{quote.line}: {quote.text.expandtabs(1)}"


def _paragraph(diagnosis: Diagnosis) -> str:
    heading = "Likely cause" if diagnosis.is_guess else _HEADINGS[diagnosis.severity]
    lines = [f"{heading} ({diagnosis.id}): {diagnosis.why}"]
    shown = diagnosis.quotes[: 1 if diagnosis.severity == "info" else None]
    lines += map(_shown, shown)
    return "".join(f"{printable(line)}\n" for line in (*lines, f"  fix: {diagnosis.fix}"))
