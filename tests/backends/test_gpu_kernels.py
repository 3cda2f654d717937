"""Single kernels on a real GPU. They run in a process of their own, so that this one leaves the GPU idle."""

import sys

import numpy as np
import pytest
from exact_products import assert_products_are_right, emulated, operands
from mixed_checks import assert_generates_and_multiplies, assert_inverts, assert_rounds_to_nearest
from panel_checks import (
    assert_factors_as_lapack_does,
    assert_pivots_stay_in_range_among_nans,
    assert_solves_as_lapack_does,
)
from support import TESTS, command

from linproof.backends.comm.base import ONE_BY_ONE
from linproof.backends.cpu.device import CpuDevice
from linproof.backends.cuda.integers import CudaIntegerKernels
from linproof.hpl.problem import Problem
from linproof.hpl.solver.system import System
from linproof.hpl.solver.updates import measure_cpu_share
from linproof.hpl.solver.workspace import tiling

pytestmark = pytest.mark.gpu


def panels(device):
    """Cover every shape of the kernel on an H100, and one panel so tall that some rows stay in memory."""
    device.kernels.prepare_getrf(300_000, 700)
    for shape in ((1, 1), (33, 33), (5000, 700), (40_000, 150), (90_000, 140), (190_000, 70), (300_000, 40)):
        assert_factors_as_lapack_does(device, device.kernels.getrf, *shape)
    assert_pivots_stay_in_range_among_nans(device, device.kernels.getrf)


def triangles(device):
    for shape in ((1, 1), (70, 45), (256, 3), (1000, 333)):
        assert_solves_as_lapack_does(device, device.kernels.trsm, *shape)


def emulation(device):
    """This GPU's own kernels and the portable ones are exact, and give the CPU's bits on many whole tiles."""
    from linproof.backends.cuda.sources import loader_for

    problem = np.ones((1100, 1300)), *operands(5, 1100, 1300, 700)
    tiles = tiling(14, 1100, 1300, 700)
    expected = emulated(CpuDevice(1), *problem, tiles=tiles)
    portable = CudaIntegerKernels(loader_for(device.stream), device.kernels.cublas.multiply_bytes)
    for kernels in (device.kernels.integers, portable):
        assert_products_are_right(device, kernels)
        assert np.array_equal(emulated(device, *problem, kernels=kernels, tiles=tiles), expected)


def mixed(device):
    assert_generates_and_multiplies(device, device.kernels.mixed)
    assert_rounds_to_nearest(device, device.kernels.mixed)
    # A larger matrix is split, and its products are in TF32.
    assert_inverts(device, device.kernels.mixed, (1, 77, 128), 1e-5)
    assert_inverts(device, device.kernels.mixed, (150, 1000), 3e-3)


def cpu_share(device):
    """One core is far slower than a GPU, so it gets a small share."""
    assert measure_cpu_share(System(Problem(4096, 512, host_blocks=4, cpu_share=0.5), device, ONE_BY_ONE)) < 0.25


@pytest.mark.parametrize("check", [panels, triangles, emulation, mixed, cpu_share])
def test_kernels(check):
    done = command(sys.executable, __file__, check.__name__, env={"PYTHONPATH": str(TESTS / "helpers")})
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    from linproof.backends.cuda.device import CudaDevice

    globals()[sys.argv[1]](CudaDevice())
