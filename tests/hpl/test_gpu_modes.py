"""Emulated, hybrid and mixed runs on a real GPU. One is enough: ranks share it."""

import pytest
from lapack_oracle import MODES
from support import BIN, assert_netlib_norms, document, property_tests_over_mpi, sanitized, write_dat

pytestmark = pytest.mark.gpu
SPLIT = {"CUDA_DGEMM_SPLIT": "0.8", "CUDA_DTRSM_SPLIT": "0.9"}


def test_every_mode_agrees_with_lapack():
    grids = [f"{grid} {mode}" for grid in ("1x1", "2x2") for mode in (*MODES, "mixed half")]
    assert len(property_tests_over_mpi(4, "gpu", "mpi", grids)) == 11 * len(grids)


@pytest.mark.slow
@pytest.mark.parametrize("grid", [(1, 1), (2, 2)])
@pytest.mark.parametrize("options", [("--math=emulated",), ("--hybrid",), ("--hybrid", "--math=emulated")])
def test_every_mode_gives_netlibs_norms_and_repeats_bit_for_bit(options, grid):
    dat = write_dat([1000, 1000, 9001, 9001], [96], [grid])
    results = document("run", dat, *options, "--ranks-per-gpu=4", "--here", env=SPLIT, timeout=300)["results"]
    assert_netlib_norms(results[0])
    assert [each["digest"] for each in results[::2]] == [each["digest"] for each in results[1::2]]


def test_a_matrix_larger_than_the_memory_that_it_may_use_passes():
    [result] = document("run", "--size=32768", "--gpu-memory=8GB", "--hybrid", "--here", timeout=300)["results"]
    assert (result["passed"], result["host_columns"] > 0) == (True, True)


@pytest.mark.slow
def test_the_emulated_residual_is_within_four_times_fp64s():
    """At this NB, products within the panels and the triangular solves are emulated too."""
    plain, emulated = (
        document("run", "--size=32768", "--nb=8192", f"--math={math}", "--here")["results"][0]
        for math in ("fp64", "emulated")
    )
    assert emulated["residual"] < 4 * plain["residual"]


@pytest.mark.parametrize("matrix", ["mild", "dominant"])
def test_hpl_mxp_passes_in_a_few_steps_and_repeats_bit_for_bit(matrix):
    dat = write_dat([1001, 1001, 20_011, 20_011], [300, 1024])
    results = document("run", dat, "--math=mixed", f"--matrix={matrix}", "--here")["results"]
    assert all(each["passed"] and each["iterations"] <= 5 and each["lu_gflops"] > each["gflops"] for each in results)
    assert (len(results), len({each["digest"] for each in results})) == (8, 4)
    assert {(each["peak_gflops"], "FP16" in each["numerics"]) for each in results} == {(None, True)}


@pytest.mark.slow
def test_compute_sanitizer_finds_nothing_in_xhpl_mxp():
    assert "PASSED" in sanitized(BIN / "xhpl_mxp", "--n=701", "--nb=300", "--nprow=1", "--npcol=1", "--here")
