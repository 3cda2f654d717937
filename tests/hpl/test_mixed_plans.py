"""`plan` and `tune` for HPL-MxP, on machines that exist only as records."""

import re
import shlex
from pathlib import Path

import pytest
from machines import H100_BYTES, H100_FREE, found, planned, resources, server, with_gpu
from msgspec.structs import replace
from support import ON_CPU, document, linproof, strict_json

import linproof as library
from linproof.core import files
from linproof.hardware.readings import GemmRates, Readings
from linproof.hpl.dat.record import Dat, check_dat
from linproof.hpl.options import RunOptions, TuneOptions
from linproof.hpl.plan.planner import make_plan, plan_for_nodes
from linproof.hpl.problem import Problem, SolverOptions
from linproof.hpl.solver.workspace import fullest_rank_bytes
from linproof.hpl.tune.space import Space
from linproof.launch.scripts import SCRIPTS

FLAGS = "--math mixed --matrix dominant"


def mixed(machine, nodes=1, **options):
    return planned(machine, nodes, math="mixed", **options)


def ids(plan):
    return {each.id for each in plan.findings}


@pytest.fixture
def gpu_node():
    Path("node.json").write_text(files.document(machine=server(2)))
    return "node.json"


def test_one_h100_is_filled_in_fp32_and_its_rate_is_below_that_of_its_update():
    plan = mixed(server(1), size="max")
    [test] = plan.forecasts
    assert (test.nb, 4 * test.n**2 >= 0.88 * H100_BYTES, test.rank_bytes < H100_FREE) == (4096, True, True)
    assert test.gflops / test.efficiency == pytest.approx(621_000, rel=0.002)
    assert 0.75 < test.efficiency < 0.95
    assert (ids(plan), "HPL-MxP on the mild" in plan.findings[0].evidence) == ({"mixed-precision"}, True)


@pytest.mark.parametrize("gpus", [0, 4])
def test_the_memory_is_that_of_the_problem_that_the_ranks_solve(gpus):
    [test] = mixed(server(gpus), size=40_000, nb=512, grid="2x2").forecasts
    problem = Problem(*test.shape, options=SolverOptions(math="mixed"), distributed_panel=bool(gpus))
    right, wrong = (fullest_rank_bytes(replace(problem, half_operands=half)) for half in (gpus > 0, gpus == 0))
    assert test.rank_bytes == right != wrong


def test_a_share_of_memory_and_the_default_time():
    [half], [default] = mixed(server(4), size="50%").forecasts, mixed(server(0)).forecasts
    assert 0.47 < 4 * half.n**2 / (4 * H100_BYTES) <= 0.5
    assert 45 < default.seconds <= 60
    assert default.gflops == pytest.approx(2 * planned(server(0), size=default.n).forecasts[0].gflops, rel=0.1)


def test_too_large_an_n_gets_one_that_fits_and_no_advice_that_would_be_refused():
    fix = found(mixed(server(1), size=150_000), "gpu-out-of-memory").fix
    largest = int(re.fullmatch(r"The largest N that fits is (\d+)\.", fix)[1])
    assert (mixed(server(1), size=largest).failed, planned(server(1), size=largest).failed) == (False, True)


@pytest.mark.parametrize("n", [3000, 16_384, 40_000])
def test_a_small_matrix_still_has_enough_blocks_to_be_an_lu(n):
    assert n // mixed(server(1), size=n).forecasts[0].nb >= 8


def test_other_gpus_follow_their_fp16_peak_and_none_is_told_to_emulate():
    names = ("NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB", "NVIDIA H20", "NVIDIA GB300")
    plans = [mixed(with_gpu(server(1), 0, name=name), size=120_000, nb=4096) for name in names]
    updates = [each.forecasts[0].gflops / each.forecasts[0].efficiency for each in plans]
    assert [each / updates[0] for each in updates] == pytest.approx([1, 312 / 989, 296 / 1979, 2500 / 989])
    assert not any("emulation-faster" in ids(each) for each in plans)


def test_a_gpu_whose_fp16_rate_is_not_known_gets_no_predicted_time():
    plan = mixed(with_gpu(server(1), 0, name="Tesla P100-SXM2-16GB"))
    assert (plan.refused, plan.forecasts[0].seconds, "speed-unknown" in ids(plan)) == (False, None, True)


def test_a_timed_gpu_is_not_measured_against_its_dgemm():
    node = resources(with_gpu(server(1), 0, name="NVIDIA X1", readings=Readings(gemm_rates=GemmRates(500, 142))))
    plan = plan_for_nodes(RunOptions.parse(math="mixed"), [node])
    assert (plan.timed_gflops, "INT8" in found(plan, "speed-timed").evidence) == (None, True)
    assert 50_000 < plan.forecasts[0].gflops < 66_700


@pytest.mark.parametrize(("nb", "words"), [(4100, "no multiple of 8"), (301, "no multiple of 8"), (288, "slower at N")])
def test_a_costly_nb_is_named_once(nb, words):
    warning = found(mixed(server(1), size=120_000, nb=nb), "nb-costly")
    assert (words in warning.evidence, warning.fix) == (True, "Add --nb 4096.")
    assert "nb-costly" not in ids(mixed(server(0), size=20_000, nb=nb))


def test_a_poor_plan_is_compared_with_the_fp16_product():
    warning = found(mixed(server(), size=60_000), "low-predicted-efficiency")
    assert ("FP16 GEMM" in warning.evidence, "tune --math mixed" in warning.fix) == (True, True)
    assert "low-predicted-efficiency" not in ids(mixed(server(), size="max"))


@pytest.mark.slow
def test_a_cluster_is_filled():
    [one], [test] = mixed(server(1), size="max").forecasts, mixed(server(), 64, size="max").forecasts
    assert (4 * test.n**2 / 512 >= 0.8 * H100_BYTES, 0.7 < test.gflops / 512 / one.gflops < 1.1) == (True, True)


def test_the_file_of_rochpl_mxp_is_noted_only_where_the_solve_is_in_fp64():
    dat = Dat((100,), (16,), ((1, 1),), dialect="rochpl-mxp")
    notes = [
        [each.fix for each in check_dat(dat, "x", is_mixed=is_mixed) if each.id == "dat-dialect"]
        for is_mixed in (False, True)
    ]
    assert notes == [["For HPL-MxP, add --math mixed."], []]


@pytest.mark.parametrize("kind", SCRIPTS)
def test_every_script_has_the_flags(kind, gpu_node):
    assert f" run {FLAGS} " in library.plan(machine=gpu_node, math="mixed", matrix="dominant", emit=kind).emitted


def test_an_emitted_dat_names_the_flags_that_it_cannot_hold(gpu_node):
    given = {"machine": gpu_node, "math": "mixed", "matrix": "dominant"}
    plan = library.plan(emit="dat", **given)
    Path("HPL.dat").write_text(plan.emitted)
    assert (plan.math, plan.matrix) == ("mixed", "dominant")
    assert found(plan, "dat-needs-flags").fix == f"Run it as: linproof run HPL.dat {FLAGS}"
    assert plan.emitted.splitlines()[1] == f"Written by linproof for HPL-MxP: run it with {FLAGS}"
    assert library.plan("HPL.dat", **given).tests == plan.tests
    usual = library.plan(machine=gpu_node, emit="dat")
    assert (usual.matrix, "dat-needs-flags" in ids(usual)) == (None, False)


@pytest.mark.parametrize(("size", "nbs"), [("max", {1024, 2048, 3072, 6144, 8192}), (40_000, {1024, 2048, 3072})])
def test_tuning_tries_deep_updates_but_keeps_enough_blocks(size, nbs):
    options, ranks = TuneOptions.parse(math="mixed", size=size), [resources(server(1))]
    space = Space(options, ranks, make_plan(options, ranks))
    assert (space.default.nb, {each.nb for each in space.neighbours(space.default)}) == (4096, nbs)


@pytest.mark.slow
def test_a_tunings_command_and_dat_run_hpl_mxp():
    words = "tune", *FLAGS.split(), "--size=200", "--nb=16,32", "--ranks=1", *ON_CPU
    done = linproof(*words, "--emit=dat", "--json=tune.json")
    tuning = strict_json(Path("tune.json").read_text())
    Path("HPL.dat").write_text(done.stdout)
    assert (tuning["math"], tuning["matrix"], "estimates of HPL-MxP" in done.stderr) == ("mixed", "dominant", True)
    assert FLAGS in done.stdout
    [result] = document(*shlex.split(tuning["command"])[1:])["results"]
    assert (result["math"], result["matrix"], result["nb"]) == ("mixed", "dominant", tuning["best"]["nb"])
