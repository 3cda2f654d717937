"""The solver against LAPACK and netlib, with ranks as threads and over real MPI."""

import random
import sys

import numpy as np
import pytest
from lapack_oracle import MODES, netlib_system, problems
from support import GOLDEN, TESTS, command, property_tests_over_mpi
from threads import on_threads

from linproof.backends.comm.base import ONE_BY_ONE
from linproof.backends.cpu.device import CpuDevice
from linproof.hpl.problem import NETLIB_SEED, Problem
from linproof.hpl.solver import generator
from linproof.hpl.solver.linpack import solve, warm_up
from linproof.hpl.solver.matrix import Axis
from linproof.hpl.solver.system import System


@pytest.mark.slow
@pytest.mark.parametrize("p", [1, 2, 3, 4])
@pytest.mark.parametrize("q", [1, 2, 3, 4])
@pytest.mark.usefixtures("one_core")
def test_every_grid_agrees_with_lapack_without_deadlock_whenever_the_background_runs(p, q):
    for problem in problems(p, q, count=5):
        assert len({on_threads(problem, eagerness) for eagerness in (0, 0.5, 1)}) == 1, problem


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("p", "q"), [(1, 1), (2, 2), (1, 3), (3, 2)])
@pytest.mark.usefixtures("one_core")
def test_emulated_and_hybrid_runs_agree_with_lapack(p, q, mode):
    for problem in problems(p, q, count=3, most_blocks=14 if "emulated" in mode else 30, mode=mode):
        assert len({on_threads(problem, eagerness) for eagerness in (0, 0.7)}) == 1, problem


@pytest.mark.slow
def test_real_mpi_agrees_with_lapack_with_spare_ranks():
    grids = ["1x1", "1x2", "2x1", "2x2", "1x5", "2x3", "3x2"]
    direct = property_tests_over_mpi(6, "cpu", "mpi", grids)
    assert len(direct) == 15 * len(grids)


@pytest.mark.slow
def test_threads_share_large_row_moves_without_changing_the_answer():
    solutions = []
    for threads in (1, 3):
        system = System(Problem(4200, 1024), CpuDevice(threads), ONE_BY_ONE)
        system.generate()
        solutions.append(solve(system).x)
    assert np.abs(solutions[0] - solutions[1]).max() < 1e-8 * np.abs(solutions[0]).max()


def test_a_warm_up_leaves_no_trace_in_the_solution():
    system, solutions = System(Problem(150, 16), CpuDevice(1), ONE_BY_ONE), []
    for _ in range(2):
        system.generate()
        solutions.append(solve(system).x.tobytes())
        warm_up(system)
    assert solutions[0] == solutions[1]


def test_a_corrupted_entry_or_a_nan_fails_the_check():
    done = command(sys.executable, TESTS / "helpers/corruption.py", "cpu")
    assert done.stdout.split() == ["PASSED", "FAILED", "FAILED", "FAILED"]


@pytest.mark.parametrize("n", [1, 2, 37, 130])
def test_the_matrix_is_netlibs_bit_for_bit(n):
    system = System(Problem(n, 8), CpuDevice(1), ONE_BY_ONE)
    system.generate()
    assert np.array_equal(system.a[:, :], netlib_system(n))


def test_the_golden_entries():
    states = generator.first_column_states(np.arange(5), NETLIB_SEED)
    assert states.tolist() == list(map(int, GOLDEN["first_entries"]["states"]))
    for case in GOLDEN["cases"]:
        system = System(Problem(case["N"], 64), CpuDevice(1), ONE_BY_ONE)
        system.generate()
        a = system.a[:, :]
        corners = (case[name] for name in ("A_last_row_first_col", "A_last_row_last_col", "b_first", "b_last"))
        assert (a[-1, 0], a[-1, -2], a[0, -1], a[-1, -1]) == tuple(corners)


def test_jumps_far_past_32_bits_match_the_closed_form():
    n, a = 3_452_544, 6364136223846793005
    [multiplier], [increment] = generator.column_jumps(np.array([n]), n)
    power = pow(a, n * n, (a - 1) << 64)
    assert (int(multiplier), int(increment)) == (power % 2**64, (power - 1) // (a - 1))


def test_local_indices_follow_the_block_cyclic_distribution():
    chance = random.Random(1)
    for _ in range(300):
        nb, procs, stop = chance.randint(1, 9), chance.randint(1, 5), chance.randint(0, 80)
        axis = Axis(nb, procs, chance.randrange(procs))
        mine = [index for index in range(stop) if index // nb % procs == axis.me]
        assert axis.before(stop) == len(mine)
        assert [index for run in axis.runs(stop) for index in run] == mine
