"""`--math emulated`: the product against exact arithmetic, and what a run says of itself."""

import math
from itertools import combinations

import numpy as np
import pytest
from cuda_on_host import loader
from exact_products import assert_products_are_right, emulated, operands
from support import ON_CPU, XHPL, assert_netlib_norms, command, document, finding, linproof, write_dat
from threads import on_threads

from linproof.backends.cpu.device import CpuDevice
from linproof.backends.cuda.integers import CudaIntegerKernels
from linproof.backends.device import MODULI
from linproof.hpl.problem import Problem, SolverOptions
from linproof.hpl.solver import work_queue

EMULATED = ("--math", "emulated", *ON_CPU)


def test_the_moduli_are_coprime_and_their_operands_fit_in_64_bits():
    assert all(math.gcd(*pair) == 1 for pair in combinations(MODULI, 2))
    assert (len(MODULI), math.isqrt(math.prod(MODULI) // 2) < 2**63) == (SolverOptions.parse(moduli=16).moduli, True)


def test_the_product_agrees_with_exact_arithmetic():
    assert_products_are_right(CpuDevice(1))


@pytest.mark.slow
def test_the_gpu_kernels_agree_with_exact_arithmetic_when_run_on_the_host(program, tmp_path):
    """NumPy stands in for cuBLAS's integer product."""
    device = CpuDevice(1)
    kernels = CudaIntegerKernels(loader(program("g++"), tmp_path), lambda to, a, b: np.matmul(a, b.T, to, dtype="i4"))
    assert_products_are_right(device, kernels)
    problem = np.ones((40, 50)), *operands(3, 40, 50, 150)
    assert np.array_equal(emulated(device, *problem, kernels=kernels), emulated(device, *problem))


@pytest.mark.parametrize(("p", "q"), [(1, 1), (2, 1)])
def test_large_products_within_panels_and_triangular_solves_are_emulated_too(monkeypatch, p, q):
    problem = Problem(700, 320, p, q, options=SolverOptions(math="emulated"))
    only_the_update = on_threads(problem, 0)
    monkeypatch.setattr(work_queue, "LEAST_EMULATED", 60)
    assert on_threads(problem, 0) == on_threads(problem, 0.7) != only_the_update


@pytest.mark.slow
@pytest.mark.parametrize("grid", ["1x1", "2x2"])
def test_emulation_gives_netlibs_norms_the_same_bits_twice_and_a_residual_near_fp64s(grid):
    dat = write_dat([257, 257], [32], [tuple(map(int, grid.split("x")))])
    first, second = document("run", dat, *EMULATED)["results"]
    plain = document("run", dat, "--size=257", *ON_CPU)["results"][0]
    assert_netlib_norms(first)
    assert (first["math"], first["moduli"], plain["math"], plain["moduli"]) == ("emulated", 14, "fp64", None)
    assert (first["digest"] == second["digest"] != plain["digest"], first["numerics"] != plain["numerics"]) == (
        True,
        True,
    )
    assert first["residual"] < 4 * plain["residual"]


@pytest.mark.slow
def test_every_output_says_that_emulation_gives_no_top500_figure():
    write_dat([100], [16])
    done = command(XHPL, *EMULATED)
    assert (done.stdout.count("not a TOP500 figure"), done.stderr.count("not a TOP500 figure")) == (2, 2)
    assert "in FP64" not in done.stdout
    excerpt = done.stdout[done.stdout.index("WR1") :]
    read = document("results", input=done.stdout + excerpt + command(XHPL, *ON_CPU).stdout)["results"]
    assert [(each["verdict"], each["best"]) for each in read] == [("emulated", False)] * 2 + [("passed", True)]
    for name in ("run", "plan"):
        assert "not a TOP500 figure" in finding(document(name, "HPL.dat", *EMULATED), "emulated")["evidence"]
    script = linproof("plan", "HPL.dat", *EMULATED, "--moduli=13", "--emit=sbatch").stdout
    assert "--math emulated --moduli 13" in script


def test_too_few_moduli_fail_the_check_and_the_fix_names_the_moduli():
    run = document("run", "--size=300", "--moduli=8", *EMULATED, status=1)
    assert "too few" in finding(run, "residual-failed")["fix"]


@pytest.mark.parametrize(
    ("options", "words"),
    [(("--moduli=14",), "Add --math emulated"), (("--math=emulated", "--moduli=17"), "from 8 to 16")],
)
def test_bad_moduli_are_refused(options, words):
    done = linproof("run", *options)
    assert (done.returncode, words in done.stderr) == (2, True)
