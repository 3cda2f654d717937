"""Running the rules on each run, and ordering the diagnoses: root causes, then advice, then what can be ignored."""

from collections.abc import Iterable
from typing import NamedTuple

from linproof.doctor.causes.order import MODULES, root_causes, without_consequences
from linproof.doctor.diagnosis import Diagnosis
from linproof.doctor.error_hints import error_hints
from linproof.doctor.error_lines import first_error
from linproof.doctor.facts import Facts
from linproof.doctor.harmless import harmless
from linproof.doctor.job_files import JobFiles
from linproof.doctor.masking import Masking
from linproof.doctor.patterns import Quote
from linproof.doctor.runs import OtherRuns, Run, split_into_runs
from linproof.hpl.ranking import best_of

# Of each outcome, this many runs are examined.
_MOST_RUNS = 10


class Examination(NamedTuple):
    diagnoses: list[Diagnosis]
    # What to collect next, if the job did not pass and no cause was found.
    next_steps: list[str]
    passed: bool
    # It is None if the job passed, or if no line reports an error.
    first_error: Quote | None
    # The runs of those logs that hold several.
    runs: list[Run]


class _RunReport(NamedTuple):
    diagnoses: list[Diagnosis]
    passed: bool
    first_error: Quote | None


def examine(files: JobFiles, environment: Iterable[tuple[str, str]] = ()) -> Examination:
    """Diagnose a job. Credentials from the files and from `environment` are masked in the result."""
    facts, masking = Facts(files), Masking(files, environment)
    runs = split_into_runs(facts)
    any_passed = any(run.outcome == "passed" for run in runs)
    reports = [
        _examine_run(Facts(files.without(run.file, OtherRuns(run, runs))), any_passed and run.outcome != "failed")
        for run in _chosen(runs, files)
    ] or [_examine_run(facts, is_cleared=False)]

    first_of_id: dict[str, Diagnosis] = {}
    for severity in ("fail", "warn", "info"):
        for each in (each for report in reports for each in report.diagnoses if each.severity == severity):
            first_of_id.setdefault(each.id, each)
    diagnoses = [masking.diagnosis(each) for each in first_of_id.values()]
    passed, has_cause = all(each.passed for each in reports), any(each.severity == "fail" for each in diagnoses)
    error = next((masking.quote(each.first_error) for each in reports if each.first_error), None)
    return Examination(diagnoses, [] if passed or has_cause else _next_steps(facts), passed, error, runs)


def _chosen(runs: list[Run], files: JobFiles) -> list[Run]:
    """Return the runs to examine: the first of each outcome, the failed ones leading, and the fastest."""
    outcomes = ("failed", "unknown", "passed")
    first = [run for outcome in outcomes for run in [each for each in runs if each.outcome == outcome][:_MOST_RUNS]]
    best = best_of(files.reports)
    return first + [
        run for run in runs if best and run.file == best.file and best.line in run.lines and run not in first
    ]


def _examine_run(facts: Facts, is_cleared: bool) -> _RunReport:
    """Diagnose one run. `is_cleared` is true if it shows no failure, and a run beside it has passed."""
    found = [each for module in MODULES for rule in module.RULES for each in rule(facts)]
    if facts.finished or is_cleared:
        found = [each for each in found if not each.is_guess]
    causes = root_causes([each for each in found if each.severity == "fail"])
    warnings = without_consequences([each for each in found if each.severity == "warn"], causes)
    notes = list(harmless(facts, {each.id for each in causes}))
    passed = (facts.finished or is_cleared) and not causes
    ignored = [quote for each in notes for quote in each.quotes]
    has_failed = bool(facts.died or (causes and not facts.finished))
    proofs = [quote for each in causes for quote in each.quotes]
    error = None if passed else first_error(facts.files.errors, ignored, proofs, has_failed=has_failed)
    return _RunReport([*causes, *warnings, *notes], passed, error)


def _next_steps(facts: Facts) -> list[str]:
    empty = [f"{name} again: it is empty." for name, kinds in facts.files.kinds.items() if not kinds]
    if not facts.has_log:
        return empty or ["If the job fails all the same, its whole output, stdout and stderr."]
    is_other_program = facts.seen("python-traceback", "gpus-of-a-rank") and not (facts.runs_hpl or facts.seen("banner"))
    steps = {
        "The job script, or the command that started the job.": not facts.scripts,
        "The HPL.dat, if this is HPL.": not (facts.files.dats or is_other_program or facts.has_no_dat),
        "From inside the job: nvidia-smi; free -g; ulimit -l; which mpirun; ldd PROGRAM": True,
        "The whole output, stdout and stderr, of a run with NCCL_DEBUG=INFO and UCX_LOG_LEVEL=info.": True,
        "From each node: dmesg | grep -iE 'xid|oom'": True,
    }
    return empty + error_hints(facts) + [step for step, wanted in steps.items() if wanted]
