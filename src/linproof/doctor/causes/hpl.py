"""HPL's own input and verdict."""

import re
from collections.abc import Iterator

from linproof.doctor.diagnosis import Diagnosis, cause
from linproof.doctor.facts import Facts
from linproof.hpl.dat.layout import THRESHOLD, lines_of
from linproof.hpl.ranking import USUAL_THRESHOLD


def input_file(facts: Facts) -> Iterator[Diagnosis]:
    told = facts.seen("dat-error")
    for file in facts.files.dats:
        quotes, whys, fixes = [], [], []
        for fault in (file.faults[:-1] or file.faults)[:5]:
            line = int(match[1]) if (match := re.search(r", line (\d+)$", fault.subject)) else 1
            quotes.append(file.quote(line))
            whys.append(f"Line {line} of HPL.dat: {fault.evidence}")
            fixes.append(f"Line {line}: {fault.fix}")
        if quotes:
            yield cause("dat-malformed", " ".join(whys), " ".join(fixes), quotes, told)
    if absent := facts.seen("dat-missing"):
        fix = (
            "Change to the file's folder before the launch. In a container, mount that folder and give the path inside."
        )
        yield cause("dat-missing", "HPL does not find its input file.", fix, absent)
    elif told := told or (facts.seen("illegal-input") if not facts.seen("needs-processes") else []):
        fix = "Give the doctor the HPL.dat that this run read, and it names the line. Look for blank or shifted lines."
        yield cause("dat-malformed", "HPL refuses a value in its HPL.dat.", fix, told)


def wrong_answer(facts: Facts) -> Iterator[Diagnosis]:
    failed = [each for each in facts.reports if each.result.passed is False]
    if not (failed or facts.seen("residual-failed")):
        return
    residual = failed[0].result.residual if failed else None
    why = "The answer is wrong" + ("." if residual is None else f": the scaled residual is {residual:.3g}.")
    fix = (
        "Run each node and each GPU alone. If one part fails, or the residual changes from run to run, suspect that "
        "part's memory, cooling or clocks. If all fail alike, change the BLAS, the MPI or the compiler's options."
    )
    if failed and all(each.result.residual is not None and each.result.residual < USUAL_THRESHOLD for each in failed):
        why = f"The scaled residual of {residual:.3g} is sound, but above the threshold that HPL.dat sets."
        fix = f"Write {USUAL_THRESHOLD} on {lines_of(THRESHOLD)} of HPL.dat."
    yield cause("residual-failed", why, fix, facts.seen("residual-failed"))


RULES = (input_file, wrong_answer)
