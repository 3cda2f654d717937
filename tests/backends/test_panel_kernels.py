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
from linproof.backends.cuda.panel import PanelFactor, trsm_leaf
from linproof.backends.cuda.strip import StripKernel

DEVICE = CpuDevice(1)


@pytest.fixture(scope="module")
def load(program, tmp_path_factory):
    return loader(program("g++"), tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="module")
def getrf(load):
    """With two multiprocessors, small panels reach the shapes for tall ones and the rows that stay in memory."""
    factor = PanelFactor(DEVICE.kernels, StripKernel(load, 2, np.zeros, distributed=False))
    factor.prepare(5000)
    return factor.getrf


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1), (33, 33), (260, 131), (1600, 37), (4500, 37)])
def test_the_panel_agrees_with_lapack(getrf, shape):
    assert_factors_as_lapack_does(DEVICE, getrf, *shape)


def test_pivots_stay_in_range_among_nans(getrf):
    assert_pivots_stay_in_range_among_nans(DEVICE, getrf)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1), (70, 45), (256, 3)])
def test_the_triangular_solve_agrees_with_lapack(load, shape):
    assert_solves_as_lapack_does(DEVICE, partial(trsm_leaf, load), *shape)
