"""HPL-MxP as a load of a burn. The GPUs and their agents are simulated, and the CPU is real."""

import csv
import shutil
from pathlib import Path

import pytest
from burns import burning, failures, stored_runs
from fleets import LU_SHARE, MIXED_RATE, RATE, Fleet, named, unmet
from msgspec.structs import replace
from simulated_agents import Servers, simulating
from support import ON_CPU, TESTS, finding

import linproof
from linproof.burnin.loads import Load
from linproof.burnin.report.comparable import figures_of
from linproof.burnin.report.learning import learn
from linproof.burnin.report.report import Report, read_report
from linproof.cli.report import report_text
from linproof.hpl.result import Result
from linproof.policy.site import Floor, GpuPolicy, Learned, Policy
from linproof.workloads.linpack import measurement_of


def burnt(fleet, change=lambda made, seconds: made, **options):
    with simulating(fleet, change):
        return linproof.burn(**{"out": "out", "hosts": ",".join(fleet.hosts), "duration": 120, **options})


def server_with(gpus, **options):
    fleet = Servers(1, between_runs=0.005, between_boards=0.002, **options)
    fleet.boards = {host: boards[:gpus] for host, boards in fleet.boards.items()}
    return fleet


def on_gpu(fleet, number, change):
    """Return a fault that shows only in one GPU's HPL-MxP."""
    key = fleet.units[number][1]
    return lambda made, _: (
        replace(made, **change(made)) if (made.test, made.gpus) == ("linpack-mixed", (key,)) else made
    )


@pytest.mark.parametrize(
    ("passed", "iterations", "wrong"),
    [
        (True, 5, None),
        (True, 11, "factors so far off that it passed only after 11 steps of refinement"),
        (False, 7, "a scaled residual of 3 after 7 steps of refinement"),
    ],
)
def test_a_solve_is_wrong_by_its_residual_or_its_steps(passed, iterations, wrong):
    result = Result(4096, 256, 1, 1, 1.0, 40.0, 3.0, passed, mixed_precision=True, iterations=iterations, lu_gflops=50)
    made = measurement_of(result, "a GPU")
    assert (made.test, made.wrong, made.iterations, made.lu_gflops) == ("linpack-mixed", wrong, iterations, 50)


def test_a_default_burn_gives_its_figures_beside_those_of_fp64():
    lines = []
    document = burnt(server_with(1), csv="units.csv", progress=lambda each: lines.append(each.detail))
    [unit], [load] = document.units, (each for each in document.campaigns[0].loads if each.load.is_mixed)
    assert (document.verdict, unit.load, unit.rate) == ("passed", Load.GPU, pytest.approx(RATE, rel=0.02))
    assert {"gpu-mixed-solves", "gpu-mixed-speed"} < {each.name for each in document.requirements}
    assert (load.median, load.iterations) == (pytest.approx(MIXED_RATE, rel=0.02), 3)
    assert (load.lu_median, load.n > unit.n) == (pytest.approx(load.median / LU_SHARE), True)
    assert {(each["iterations"], each["lu_share"]) for each in stored_runs(load="gpu-mixed")} == {(3, LU_SHARE)}
    assert any(" in HPL-MxP (LU " in each and "3 steps)" in each for each in lines)

    [row] = csv.DictReader(Path("units.csv").read_text().splitlines())
    figures = [float(row[f"{name}_gflops"]) for name in ("linpack", "hpl_mxp", "hpl_mxp_lu")]
    assert (figures, row["hpl_mxp_iterations"]) == (pytest.approx([unit.rate, load.median, load.lu_median], 0.01), "3")
    report = read_report(["out"], None)
    [line] = (each for each in report_text(report).splitlines() if each.startswith("HPL-MxP on each GPU"))
    assert line.split()[-3:] == [f"{load.lu_median / 1e3:.2f}", "TFLOP/s", "3"]
    compared = figures_of(report.burns[0], Load.GPU, Load.GPU_MIXED)
    assert {each.kind.title for each in compared} == {"linpack", "linpack HPL-MxP"}


@pytest.mark.parametrize(
    ("change", "kind", "requirement"),
    [
        (lambda made: {"digest": "f" * 64}, "silent-corruption", "gpu-mixed-solves"),
        (lambda made: {"wrong": "factors that are far off"}, "silent-corruption", "gpu-mixed-solves"),
        (lambda made: {"value": 0.85 * made.value}, "slow-unit", "gpu-mixed-speed"),
    ],
)
def test_a_gpu_that_fails_only_in_hpl_mxp_is_named(change, kind, requirement):
    fleet = server_with(3)
    report = burnt(fleet, on_gpu(fleet, 1, change), duration=60, workloads="linpack,linpack-mixed")
    [failure] = (each for each in report.findings if each.severity == "fail")
    assert (failure.id, failure.uuid, "HPL-MxP on each GPU" in failure.evidence) == (kind, fleet.units[1][1], True)
    assert [each.name for each in report.requirements if each.status != "met"] == [requirement]


def test_a_gpu_that_is_wrong_in_both_precisions_fails_both_requirements_in_one_finding():
    fleet = Fleet(4).with_benchmarks()
    loads, bad = (Load.GPU, Load.GPU_MIXED), fleet.units[2]
    fleet.fault(lambda run: run.load in loads and run.gpu == bad[1], lambda run, number: {"digest": "f" * 64})
    report = fleet.report(3, joint_rounds=1)
    assert named(report) == [("silent-corruption", *bad)]
    assert {("gpu-solves", "failed"), ("gpu-mixed-solves", "failed")} <= set(unmet(report))


def test_a_gpu_with_no_run_of_it_does_not_pass():
    fleet = Fleet(2).with_benchmarks()
    fleet.fault(lambda run: run.load is Load.GPU_MIXED, lambda run, number: {"load": Load.SWING})
    assert unmet(fleet.report(3, joint_rounds=1)) == [("gpu-mixed-solves", "not-shown")]


def test_it_neither_meets_a_floor_of_fp64_nor_teaches_one():
    log = Fleet(2).with_benchmarks().burn(3, joint_rounds=1)
    limits = learn(Report([log]))
    assert max(each.median_gflops for each in limits if isinstance(each, Learned)) < 2 * RATE
    assert not any("mixed" in each.test for each in limits if not isinstance(each, Learned))
    log.campaign = replace(log.campaign, policy=Policy(gpu=GpuPolicy(linpack_gflops=Floor(fail=2 * RATE))))
    assert unmet(Report([log])) == [("gpu-linpack", "failed")]


def test_a_short_burn_of_it_alone_is_long_enough_to_be_judged_and_keeps_its_own_n():
    hardware, floor = "1 x NVIDIA H100 80GB HBM3", "linpack_gflops = { fail = 1 }"
    Path("site.toml").write_text(f'[[learned]]\nhardware = "{hardware}"\nn = 98000\n{floor}\n')
    report = burnt(server_with(2), duration=1, workloads="linpack-mixed", policy="site.toml")
    [load] = report.campaigns[0].loads
    assert (load.runs >= 6, load.n != 98_000, [each.rate for each in report.units]) == (True, True, [None, None])
    assert {each.status for each in report.requirements if each.name.startswith("gpu-mixed")} == {"met"}


def test_a_campaign_of_the_first_release_neither_runs_it_nor_lacks_it():
    shutil.copytree(TESTS / "stored/campaign-format-1", "out")
    report = burnt(server_with(1, hosts=("vm",)), resume=True, duration=30)
    assert not any("mixed" in each.name for each in report.requirements)
    assert not any(each.load.is_mixed for each in report.campaigns[0].loads)


@pytest.mark.slow
def test_on_cpus_it_runs_when_named_and_the_digest_shows_what_refinement_hides():
    """One entry of the second solve's stored matrix is a little off, as after a flipped bit."""
    Path("sitecustomize.py").write_text("""import sys
if sys.orig_argv[-2:-1] == ["linproof.hpl"]:
    from linproof.hpl import runner

    def solve(system, *arguments, real=runner.solve, solves=[]):
        solves.append(system)
        if len(solves) == 2:
            system.a[:, :][3, 5] += 2**-10
        return real(system, *arguments)

    runner.solve = solve
""")
    with burning(*ON_CPU, "--duration=0.1s", "--workloads=linpack-mixed", env={"PYTHONPATH": str(Path.cwd())}) as burn:
        report = burn.report(1)
    assert [each.split()[0] for each in failures(report)] == ["silent-corruption"]
    assert "HPL-MxP on the CPUs" in (evidence := finding(report, "silent-corruption")["evidence"])
    assert "still passed the residual check" in evidence
    solves = stored_runs()
    assert {(each["load"], "mixed" in each["numerics"], each["iterations"] <= 5) for each in solves} == {
        ("cpu-mixed", True, True)
    }
