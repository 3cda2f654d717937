"""The solver in mixed precision: against LAPACK, on the GPU's kernels, and with faults that the check must show."""

import numpy as np
import pytest
from cuda_on_host import loader
from lapack_oracle import mixed_system, problems
from mixed_checks import assert_generates_and_multiplies, assert_inverts, assert_rounds_to_nearest
from support import assert_routes_give_the_same_bits, property_tests_over_mpi
from threads import on_threads

from linproof.backends.comm.base import ONE_BY_ONE
from linproof.backends.cpu.device import CpuDevice
from linproof.backends.cuda.mixed import CudaMixedKernels
from linproof.hpl.problem import MOST_ITERATIONS, Problem, SolverOptions
from linproof.hpl.solver import linpack, schedule
from linproof.hpl.solver.linpack import solve, verify, warm_up
from linproof.hpl.solver.mixed_matrix import Scales, typical_diagonal
from linproof.hpl.solver.system import System


def mixed(n, nb, matrix="mild", half=False):
    return Problem(n, nb, options=SolverOptions(math="mixed", matrix=matrix), half_operands=half)


def solved(problem, threshold=16.0):
    """Return the bits of x, the scaled residual and the steps."""
    system = System(problem, CpuDevice(1), ONE_BY_ONE)
    system.generate()
    x, _, refinement = solve(system, threshold=threshold)
    return x.tobytes(), verify(system, x)[0], refinement.iterations


@pytest.mark.parametrize(("p", "q"), [(1, 1), (1, 3), (2, 1), (2, 2), (3, 2), (2, 4)])
@pytest.mark.usefixtures("one_core")
def test_every_grid_agrees_with_lapack_without_deadlock_whenever_the_background_runs(p, q):
    for problem in problems(p, q, count=4, most_blocks=12, mode="mixed half" if (p + q) % 2 else "mixed"):
        assert len({on_threads(problem, eagerness) for eagerness in (0, 0.7)}) == 1, problem


@pytest.mark.slow
def test_real_mpi_agrees_with_lapack():
    assert len(property_tests_over_mpi(4, "cpu", "mpi", ["2x2 mixed", "1x3 mixed"])) == 30


@pytest.mark.slow
def test_peer_access_and_staged_messages_give_the_same_bits_on_a_stand_in(tmp_path):
    assert_routes_give_the_same_bits(4, "host-gpu", ["peer", "mpi"], ["2x2 mixed half"], tmp_path)


@pytest.mark.parametrize("half", [False, True])
def test_every_small_size_passes_although_its_diagonal_is_small(half):
    for n in range(1, 41):
        assert solved(mixed(n, 1 + n % 7, half=half))[1] < 16, n


def test_the_cpus_kernels_agree_with_numpy():
    device = CpuDevice(1)
    assert_generates_and_multiplies(device, device.kernels.mixed)
    assert_rounds_to_nearest(device, device.kernels.mixed)
    assert_inverts(device, device.kernels.mixed, (1, 32, 33, 200), 1e-5)


@pytest.mark.slow
def test_the_gpus_kernels_agree_with_numpy_when_run_on_the_host(program, tmp_path):
    """OpenBLAS stands in for cuBLAS."""
    device = CpuDevice(1)
    kernels = CudaMixedKernels(loader(program("g++"), tmp_path), device.kernels.mixed.gemm)
    assert_generates_and_multiplies(device, kernels)
    assert_rounds_to_nearest(device, kernels)
    assert_inverts(device, kernels, (1, 150), 1e-5)


@pytest.mark.parametrize(("matrix", "passes"), [("mild", False), ("dominant", True)])
def test_without_the_update_only_the_dominant_matrix_passes(monkeypatch, matrix, passes):
    monkeypatch.setattr(schedule, "update", lambda *arguments: None)
    _, residual, steps = solved(mixed(1000, 64, matrix))
    assert (residual < 16, steps < MOST_ITERATIONS) == (passes, passes)
    assert steps <= MOST_ITERATIONS


@pytest.mark.parametrize("place", [(400, 30), (30, 400), (130, 140)], ids=["L", "U", "diagonal block"])
@pytest.mark.parametrize("bit", [10, 22, 26, 30])
def test_a_damaged_factor_fails_or_changes_the_bits(monkeypatch, place, bit):
    healthy, refine = solved(mixed(500, 64)), linpack.refine

    def damage_and_refine(system, *arguments):
        system.a[:, :].view(np.uint32)[place] ^= 1 << bit
        return refine(system, *arguments)

    assert solved(mixed(500, 64)) == healthy
    monkeypatch.setattr(linpack, "refine", damage_and_refine)
    bits, residual, _ = solved(mixed(500, 64))
    assert not residual < 16 or bits != healthy[0]


def test_a_nan_in_the_factors_fails_at_the_first_step():
    system = System(mixed(200, 32), CpuDevice(1), ONE_BY_ONE)
    system.generate()
    system.a[:, :][100, 7] = np.nan
    x, _, refinement = solve(system)
    assert (np.isnan(verify(system, x)[0]), refinement.iterations) == (True, 1)


def test_a_lower_threshold_takes_more_steps_and_a_higher_one_never_fewer():
    usual, lax, unchecked, strict = (solved(mixed(500, 64, half=True), each) for each in (16.0, 1e9, -1.0, 0.01))
    assert usual == lax == unchecked
    assert (strict[1] < 0.01, strict[2] > usual[2]) == (True, True)


def test_a_warm_up_and_a_check_leave_no_trace_in_the_solution():
    system, solutions = System(mixed(150, 16, "dominant"), CpuDevice(1), ONE_BY_ONE), []
    for _ in range(2):
        system.generate()
        solutions.append(solve(system).x)
        verify(system, solutions[-1])
        warm_up(system)
    assert np.array_equal(*solutions)


@pytest.mark.parametrize("matrix", ["mild", "dominant"])
@pytest.mark.parametrize("n", [1000, 139_264, 30_000_000])
def test_operands_keep_fp16s_accuracy_up_to_30_million(n, matrix):
    """Round the first panel of such a matrix, of which a corner is enough: only the diagonal depends on N."""
    problem, corner = mixed(n, 4096, matrix), mixed_system(256, "mild")[0]
    np.fill_diagonal(corner, typical_diagonal(problem))
    scales, inverse = Scales.of(problem), np.linalg.inv(corner[:128, :128])
    # The last steps of the mild matrix have entries 2.4 times as large as the first.
    for growth in (1, 8):
        for operand in (inverse * scales.inverse, corner[128:, :128] @ inverse * scales.lower):
            errors = np.abs((growth * operand).astype("f2") - growth * operand)
            assert np.isfinite(errors).all()
            assert np.median(errors) < 2.0**-11 * np.median(np.abs(growth * operand))
