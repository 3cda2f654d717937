"""`linproof doctor`."""

from linproof import api
from linproof.cli.parameters import command, stdin_if_no_files
from linproof.cli.streams import print_new_findings
from linproof.core.text import printable
from linproof.doctor.diagnosis import Diagnosis
from linproof.doctor.examination import Examination
from linproof.doctor.options import DoctorOptions
from linproof.doctor.patterns import Quote

_HEADINGS = {"fail": "Cause", "warn": "Advice", "info": "Can be ignored"}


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
    lines += map(_shown, diagnosis.quotes[:1] if diagnosis.severity == "info" else diagnosis.quotes)
    return "".join(f"{printable(line)}\n" for line in (*lines, f"  fix: {diagnosis.fix}"))


@command(DoctorOptions, prepare=stdin_if_no_files)
def doctor(options: DoctorOptions) -> int:
    """Explain a failed or slow HPL or multi-GPU job from its log, job script and HPL.dat. Nothing in them is run."""
    answer = api.diagnose.with_options(options, print_new_findings)
    examination = answer.found.examination
    answer.write("\n".join((*_opening(examination), *map(_paragraph, examination.diagnoses))))
    return int(any(each.severity == "fail" for each in examination.diagnoses))
