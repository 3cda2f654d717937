"""A tuning as text. Nothing in it has the form of HPL's report, so that no reader takes an estimate for a result."""

from linproof.cli.text import table
from linproof.core.text import count_of, printable
from linproof.core.units import format_rate, format_seconds
from linproof.hpl.plan.record import Plan
from linproof.hpl.tune.answer import TuneDocument
from linproof.hpl.tune.record import Candidate

_HEADING = ("NB", "grid", "order", "transport", "N", "estimated rate", "vs default", "timed", "spread", "note")
_METHODS = {"windows": "in windows", "whole": "whole", None: ""}
_NOTES = {"not-tried": "not tried", "does-not-fit": "does not fit in memory", "refused": "would be refused"}


def headline(plan: Plan, budget: float) -> str:
    where = f"{count_of(len(plan.placements), 'rank')} on {count_of(plan.nodes, 'node')}"
    what = " HPL-MxP" if plan.solver.is_mixed else ""
    return f"Tuning{what} for at most {format_seconds(budget)} on {printable(plan.hardware)}: {where}.\n"


def _gain(candidate: Candidate, default: Candidate) -> float | None:
    rate, usual = candidate.estimated_gflops, default.estimated_gflops
    return rate / usual - 1 if rate and usual and candidate != default else None


def _row(candidate: Candidate, default: Candidate, best: Candidate) -> tuple[object, ...]:
    setting, gain, trials = candidate.setting, _gain(candidate, default), len(candidate.estimated_seconds)
    marks = [word for word, marked in (("best", best), ("default", default)) if marked == candidate]
    return (
        setting.nb,
        f"{setting.p}x{setting.q}",
        setting.pmap if setting.has_rank_order else None,
        setting.transport if setting.p * setting.q > 1 else None,
        candidate.n,
        candidate.estimated_gflops and format_rate(candidate.estimated_gflops),
        None if gain is None else f"{gain:+.1%}",
        f"{_METHODS[candidate.method]}, {count_of(trials, 'time')}" if trials else None,
        None if candidate.spread is None else f"{candidate.spread:.1%}",
        _NOTES.get(candidate.status, ", ".join(marks)),
    )


def _conclusion(document: TuneDocument, default: Candidate, best: Candidate) -> str:
    if document.noise is None:
        why = "It is the default, and the only candidate that was timed."
    elif gain := _gain(best, default):
        why = f"It is estimated to be {gain:.1%} faster than the default, and the noise is {document.noise:.1%}."
    else:
        why = f"It is the default: no other was faster by more than the noise, which is {document.noise:.1%}."
    return f"{'Best' if document.complete else 'Best so far'}: {best.setting.label}. {why}"


def tuning_text(document: TuneDocument) -> str:
    if not (document.best and document.default_setting and document.command):
        return ""
    by_setting = {each.setting: each for each in document.candidates}
    default, best = by_setting[document.default_setting], by_setting[document.best]
    how = "Save the output as HPL.dat, and run" if document.emitted else "For a checked result, run"
    of = " of HPL-MxP, not of FP64," if document.math == "mixed" else ""
    lines = (
        f"These rates are estimates{of} from shortened or unchecked solves. They are not Linpack results.",
        "",
        table(_HEADING, [_row(each, default, best) for each in document.candidates]),
        _conclusion(document, default, best),
        f"{how}:",
        f"  {printable(document.command)}",
    )
    return "".join(f"{line}\n" for line in lines)
