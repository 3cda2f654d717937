"""The GPU's panel and triangle kernels, run on the host."""

from functools import partial

import numpy as np
import pytest
from cuda_on_host import loader
from panel_checks import (
    assert_factors_as_lapack_does,
    assert_pivots_stay_in_range_among_nans,
    assert_solves_as_lapack_does,
)

from linproof.backends.cpu.device import CpuDevice
from linproof.backends.cuda.panel import SCRATCH_WORDS, PanelFactor, solve_leaf

DEVICE = CpuDevice(1)


@pytest.fixture(scope="module")
def load(program, tmp_path_factory):
    return loader(program("g++"), tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="module")
def factor(load):
    """On two multiprocessors, so that small panels take the kernel's first shape and its last."""
    return PanelFactor(load, DEVICE.kernels, 2, np.zeros(SCRATCH_WORDS)).factor


@pytest.mark.parametrize("shape", [(1, 1), (33, 33), (260, 131), (1600, 37)])
def test_the_panel_is_lapacks(factor, shape):
    assert_factors_as_lapack_does(DEVICE, factor, *shape)


def test_pivots_stay_in_range_among_nans(factor):
    assert_pivots_stay_in_range_among_nans(DEVICE, factor)


@pytest.mark.parametrize("shape", [(1, 1), (70, 45), (256, 3)])
def test_the_triangular_solve_is_lapacks(load, shape):
    assert_solves_as_lapack_does(DEVICE, partial(solve_leaf, load), *shape)
