"""What each output says of an HPL-MxP result. The results are made up, so that they can be those of GPUs."""

import csv
import io
import re
from pathlib import Path

import pytest
from diagnosing import diagnose, ids
from msgspec.structs import replace
from support import in_process, shared

import linproof
from linproof.cli import run_text
from linproof.cli.progress import ProgressDisplay
from linproof.hpl import mxp_report, report
from linproof.hpl.dat.record import Dat
from linproof.hpl.events import Advanced, RunDocument
from linproof.hpl.notices import result_findings
from linproof.hpl.plan.record import Plan
from linproof.hpl.problem import Problem, SolverOptions
from linproof.hpl.ranking import verdict
from linproof.hpl.rate import judge_rate
from linproof.hpl.result import GpuUsage, Norms, Result
from linproof.launch.binding import Placement
from linproof.policy.site import Policy

H100, MIXED = "NVIDIA H100 80GB HBM3", SolverOptions(math="mixed")
DAT = Dat((120_000,), (4096,), ((2, 1),))
RANKS = tuple(Placement(rank, "a", 0) for rank in range(2))
PLAN = Plan("gpu", f"2 x {H100}", (), RANKS, dat=DAT, solver=MIXED)
GPUS = tuple(GpuUsage("a", H100, f"GPU-{index}", None, 67e3, None, index) for index in range(2))
FP64 = Result(
    *(120_000, 4096, 2, 1, 12.8, 9e4, 0.004, True, "WR10R2R1", 1.7e9, "gpu", "fp64"),
    norms=Norms(3e4, 3e4, 0.02, 500.0, 0.5, 1e-11),
    gpus=GPUS,
    peak_gflops=134e3,
)
MILD = replace(
    FP64, seconds=1.28, gflops=9e5, math="mixed", mixed_precision=True, matrix="mild", iterations=3, lu_gflops=9.6e5
)
DOMINANT = replace(MILD, matrix="dominant", gflops=9.3e5, iterations=2)
FAILED = replace(MILD, residual=6e7, passed=False, iterations=50)
ONLY_FOR_TESTS = "only for tests and for comparing with older results"


def solver_of(result):
    return SolverOptions(math=result.math, matrix=result.matrix or "mild")


def netlib_text(result):
    return report.preamble(DAT, "1.0", "GPUs", solver_of(result)) + report.result_block(result, first=True)


def mxp_text(result):
    return mxp_report.preamble(DAT, "1.0", "GPUs", solver_of(result), 1) + mxp_report.result_block(result, 16, 1, 1)


def json_text(result):
    return RunDocument(complete=True, results=(result,), ranks=RANKS, findings=(), rate_verdict=None).to_json()


def saved(text, name="run.out"):
    Path(name).write_text(text)
    return name


def compared(capfd, before, after):
    names = saved(json_text(before), "before.json"), saved(json_text(after), "after.json")
    in_process("compare", *names)
    return linproof.compare(*names), capfd.readouterr().out


@pytest.mark.parametrize("text", [netlib_text, mxp_text, json_text])
@pytest.mark.parametrize("result", [MILD, DOMINANT, FAILED], ids=["mild", "dominant", "failed"])
def test_every_layout_reads_back_as_hpl_mxp(text, result):
    [read] = linproof.read_results(saved(text(result)))
    names = "n nb p q seconds gflops residual passed math mixed_precision matrix iterations lu_gflops"
    assert [getattr(read, name) for name in names.split()] == [getattr(result, name) for name in names.split()]


@pytest.mark.parametrize("text", [netlib_text, mxp_text])
def test_a_report_says_what_it_is_in_its_heading_and_under_each_result(text):
    assert (text(MILD).count("not FP64"), text(MILD).count(ONLY_FOR_TESTS)) == (2, 0)
    assert text(DOMINANT).count(ONLY_FOR_TESTS) == 2
    assert "partial pivoting" not in text(MILD) and "NVIDIA" not in text(MILD)


@pytest.mark.parametrize("text", [netlib_text, mxp_text])
def test_interleaved_and_prefixed_reports_keep_their_own_modes(text):
    whole = text(DOMINANT) + netlib_text(FP64) + text(MILD)
    read = linproof.read_results(saved(re.sub(r"(?m)^", " 0: ", whole)))
    assert [(verdict(each), each.iterations) for each in read] == [
        ("mixed-precision", 2),
        ("passed", None),
        ("mixed-precision", 3),
    ]


def test_a_row_that_grep_took_out_is_still_not_fp64():
    excerpt = "".join(re.findall(r".*(?:WR|PASSED).*\n", netlib_text(MILD) + netlib_text(FP64)))
    assert list(map(verdict, linproof.read_results(saved(excerpt)))) == ["mixed-precision", "passed"]


def test_the_result_lines_have_the_layout_of_nvidias():
    def layouts(text):
        block = re.sub(r"\x1b\[[\d;]*m", "", text).split("HPL MxP Result")[1].splitlines()
        figures = [re.sub(r" -{6} .*", "", line) for line in block if "=" in line]
        return [re.sub(r"\d", "0", re.sub(r" +\d+(?=,|\.\d\d$)", " 0", line)).replace("E+", "E-") for line in figures]

    theirs = layouts(shared("samples/hpl-out/nvidia-mxp-25.9.txt").read_text())
    assert len(theirs) == 10 and layouts(mxp_text(MILD))[:10] == theirs


def test_the_first_rate_is_the_whole_solve_and_the_next_line_has_the_lus():
    rates = re.findall(r"\s(LU )?GFLOPS = (\S+), per GPU =\s+(\S+) .*\n(?= +LU| +MATRIX)", mxp_text(MILD))
    assert rates == [("", "9.0000e+05", "450000.00"), ("LU ", "9.6000e+05", "480000.00")]
    assert re.findall(r"(LU|Iterative Solver) seconds: AVG = (\S+),", mxp_text(MILD)) == [
        ("LU", "1.20"),
        ("Iterative Solver", "0.08"),
    ]


def test_the_lus_rate_is_read_from_nvidias_report_too():
    [read] = linproof.read_results(shared("samples/hpl-out/nvidia-mxp-25.9.txt"))
    assert (read.gflops, read.lu_gflops, read.matrix) == (1153.3, 1939.0, None)


def test_the_summary_has_both_rates_and_the_steps_but_nothing_of_fp64s_peak():
    summary = run_text.summary(PLAN, [MILD], 0)
    assert re.findall(r"[\d.]+ .FLOP/s", summary) == ["900.00 TFLOP/s", "960.00 TFLOP/s"]
    assert "3 steps of refinement" in summary and "not FP64" in summary and "%" not in summary
    assert "%" in run_text.summary(replace(PLAN, solver=SolverOptions()), [FP64], 0)
    assert run_text.summary(PLAN, [FAILED], 0).startswith("Failed: 1 of 1 test of HPL-MxP")


def test_progress_names_the_benchmark(capsys):
    ProgressDisplay().show(Advanced(Problem(120_000, 4096, options=MIXED), "starting"))
    assert capsys.readouterr().err == "HPL-MxP, N = 120,000, NB = 4096, 1x1: starting\n"


def test_progress_tells_refinement_from_the_lu(monkeypatch):
    display, states = ProgressDisplay(), []
    monkeypatch.setattr(display, "show_state", lambda title, done, state, *_, **__: states.append(state))
    for done in (0.5, 1.0):
        display.show(Advanced(Problem(120_000, 4096, options=MIXED), "solving", done, 4.0))
    assert states == ["50% done, about 4 s left", "100% done, refining"]


def test_no_floor_of_fp64_judges_it():
    plan = replace(PLAN, hardware=f"1 x {H100}", placements=RANKS[:1])
    fp64, mixed = (replace(each, n=90_000, p=1, gpus=GPUS[:1]) for each in (FP64, MILD))
    assert [judge_rate(Policy(), plan, each).id for each in (fp64, mixed)] == ["rate-good", "rate-unknown"]


def test_a_failure_after_the_last_step_says_so():
    [failure] = result_findings(FAILED, 16)
    assert (failure.id, failure.severity) == ("residual-failed", "fail") and "GPU alone" in failure.fix
    assert "6e+07 after 50 steps of refinement (the most that HPL-MxP allows)" in failure.evidence
    assert "the most" not in result_findings(replace(FAILED, iterations=1), 16)[0].evidence
    assert "N of 1000 or more" in result_findings(replace(FAILED, n=20), 16)[0].fix
    [cause] = diagnose(saved(mxp_text(FAILED)))
    assert cause.id == "residual-failed" and "after 50 steps" in cause.why


@pytest.mark.parametrize(("n", "steps", "warns"), [(1000, 11, True), (1000, 10, False), (999, 50, False)])
def test_many_steps_get_a_warning_from_the_run_and_from_the_doctor(n, steps, warns):
    result, expected = replace(MILD, n=n, iterations=steps), ["refinement-slow"] * warns
    assert ids(result_findings(result, 16), "warn") == expected
    assert [each.id for each in diagnose(saved(netlib_text(result)))] == expected


def test_over_fifty_steps_are_invalid():
    assert [verdict(replace(MILD, iterations=steps)) for steps in (50, 51)] == ["mixed-precision", "invalid"]


def test_results_ranks_fp64_and_each_matrix_apart(capfd):
    texts = netlib_text(FP64), mxp_text(MILD), json_text(DOMINANT), mxp_text(replace(FAILED, gflops=1e7))
    names = [saved(text, f"file{at}") for at, text in enumerate(texts)]
    for _ in range(2):
        assert in_process("results", *names, "--csv", "all.csv") == (0, "")
    text = capfd.readouterr().out
    assert re.findall(r"Best (.*): ([\d.]+) TFLOP/s", text)[:3] == [
        ("valid run in FP64", "90.00"),
        ("run of HPL-MxP on the mild matrix", "900.00"),
        ("run of HPL-MxP on the dominant matrix", "930.00"),
    ]
    assert re.search(r"900,000.0 .* mixed-precision +960,000.0 +3 +mild", text) and ONLY_FOR_TESTS in text
    rows = csv.DictReader(io.StringIO(Path("all.csv").read_text()))
    assert [(row["best"].lower(), row["iterations"], row["matrix"]) for row in rows] == [
        ("true", "", ""),
        ("false", "3", "mild"),
        ("false", "2", "dominant"),
        ("false", "50", "mild"),
    ]


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (FP64, MILD, "math fp64 against mixed"),
        (MILD, FP64, "math mixed against fp64"),
        (MILD, DOMINANT, "matrix mild against dominant"),
    ],
)
def test_compare_never_pairs_other_math_or_another_matrix(capfd, before, after, reason):
    found, text = compared(capfd, before, after)
    assert (found.verdict, found.figures) == ("not-comparable", ())
    assert reason in text and "not FP64" in text and (ONLY_FOR_TESTS in text) == (after is DOMINANT)


def test_compare_gives_both_rates_and_the_steps(capfd):
    found, text = compared(capfd, MILD, replace(MILD, gflops=7e5, iterations=14, started=1.8e9))
    assert [(each.variant, each.after, each.slower, each.iterations) for each in found.figures] == [
        ("HPL-MxP", 7e5, 1, (3, 14)),
        ("HPL-MxP LU", 9.6e5, 0, None),
    ]
    assert found.verdict == "worse" and "3 -> 14" in text and "New (refinement-slow)" in text
    assert compared(capfd, MILD, replace(MILD, started=1.8e9))[0].verdict == "unchanged"
