"""Emulated and hybrid runs on a real GPU. One is enough: ranks share it."""

import pytest
from lapack_oracle import MODES
from support import assert_netlib_norms, document, property_tests_over_mpi, write_dat

pytestmark = pytest.mark.gpu
SPLIT = {"CUDA_DGEMM_SPLIT": "0.8", "CUDA_DTRSM_SPLIT": "0.9"}


def test_every_mode_agrees_with_lapack():
    grids = [f"{grid} {mode}" for grid in ("1x1", "2x2") for mode in MODES]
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
    plain, emulated = (
        document("run", "--size=32768", f"--math={math}", "--here")["results"][0] for math in ("fp64", "emulated")
    )
    assert emulated["residual"] < 4 * plain["residual"]
