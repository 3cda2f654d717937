"""Seeded problems, and a comparison of our solution with LAPACK's."""

import random
from functools import cache
from types import FunctionType

import numpy as np
import scipy.linalg
from msgspec.structs import replace

from linproof.hpl.problem import Problem, SolverOptions
from linproof.hpl.solver.factor import factor_panel
from linproof.hpl.solver.linpack import collect_solution, solve, verify
from linproof.hpl.solver.lu import eliminate
from linproof.hpl.solver.panel import Panel
from linproof.hpl.solver.substitution import substitute
from linproof.hpl.solver.swaps import row_exchange


@cache
def netlib_system(n):
    """Return [A | b] from the generator's definition, one step at a time."""
    state, stream = 100, []
    for _ in range(n * (n + 1)):
        state = (6364136223846793005 * state + 1) % 2**64
        stream.append(0.5 - float(state) * 2.0**-64)
    return np.array(stream).reshape(n + 1, n).T


def mixed_system(n, matrix):
    """Return A and b of HPL-MxP, from their definition."""
    a, b = netlib_system(n)[:, :n].copy(), netlib_system(n)[:, n]
    np.fill_diagonal(a, 0)
    np.fill_diagonal(a, 1.1 * (n / 12) ** 0.5 if matrix == "mild" else np.abs(a).sum(axis=1) + 1)
    return a, b


MODES = ("emulated", "hybrid", "hybrid with cpu", "emulated hybrid with cpu")


def problems(p, q, count, most_blocks=24, mode=""):
    """Return the edge cases, one panel of several strips, and then `count` random problems."""
    chance = random.Random(f"{p}x{q}")
    shapes = [(0, 4), (1, 1), (1, 8), (5, 64), (12, 4), (13, 4), (640, 300)]
    for _ in range(count):
        nb = chance.choice([1, 2, 3, 7, 16, 33])
        shapes.append((chance.randint(2, min(nb * most_blocks, 200)), nb))
    plain = [Problem(n, nb, p, q, look_ahead=chance.random() < 0.75, column_major=(p + q) % 2 == 1) for n, nb in shapes]

    def in_mode(problem):
        if "mixed" in mode:
            options = SolverOptions(math="mixed", matrix=chance.choice(["mild", "mild", "dominant"]))
            return replace(problem, options=options, half_operands="half" in mode)
        blocks, share = problem.n // problem.nb, chance.choice([0.2, 0.5, 1.0]) * ("cpu" in mode)
        on_host = chance.randint(min(blocks, 1), blocks) * ("hybrid" in mode)
        shares = {"cpu_share": share, "cpu_solve_share": share * chance.choice([0, 0.5, 1])}
        options = SolverOptions(math="emulated" if "emulated" in mode else "fp64")
        return replace(problem, options=options, host_blocks=on_host, **shares)

    return list(map(in_mode, plain))


def assert_agrees_with_lapack(system):
    """Solve, compare the pivots and x with LAPACK, and return x. All ranks of the grid call it."""
    n = system.problem.n
    system.generate()
    if system.mixed:
        return assert_refines_to_lapacks_solution(system)
    found = system.device.allocate(n)

    def recording(system, panel):
        # The pivots are copied in the queue, since reading them at each step would hide a missing wait. That is done
        # within the step, since a later panel may overwrite them once it has ended.
        system.kernels.copy(found[None, panel.first : panel.stop], panel.pivots.view(np.float64)[None])
        return row_exchange(system, panel)

    # Ranks may be threads, so each patches a copy of the function.
    patched = FunctionType(eliminate.__code__, eliminate.__globals__ | {"row_exchange": recording})
    list(patched(system, range(system.problem.blocks)))
    pivots = system.device.download(found).view(np.int64).tolist()
    substitute(system)
    x = collect_solution(system)
    residual, _ = verify(system, x)

    assert residual < 16, system.problem
    assert len(x) == len(pivots) == n
    if n and system.grid.comm.rank == system.problem.ranks - 1:
        whole = netlib_system(n)
        factors = scipy.linalg.lu_factor(whole[:, :n])
        assert pivots == factors[1].tolist(), system.problem
        expected = scipy.linalg.lu_solve(factors, whole[:, n])
        assert np.abs(x - expected).max() <= 1e-8 * np.abs(expected).max(), system.problem
    return x


def assert_refines_to_lapacks_solution(system):
    problem = system.problem
    x, _, refinement = solve(system)
    residual, norms = verify(system, x)
    assert residual < 16, problem
    # More steps would mean that GMRES makes up for wrong factors.
    assert refinement.iterations <= (7 if problem.half_operands else 3), (problem, refinement)
    if problem.n and system.grid.comm.rank == problem.ranks - 1:
        a, b = mixed_system(problem.n, problem.options.matrix)
        expected = scipy.linalg.solve(a, b)
        assert np.abs(x - expected).max() <= 1e-8 * np.abs(expected).max(), problem
        measured = norms.a_inf, norms.a_1, norms.b_inf
        assert np.allclose(measured, [np.linalg.norm(a, np.inf), np.linalg.norm(a, 1), np.abs(b).max()], 1e-8, 0)
    return x


def assert_first_panel_agrees_with_lapack(system):
    """Factor a panel whose first pivot is a tie between process rows, and return its diagonal block."""
    (n, nb, p, _), device = system.problem.shape, system.device
    whole = np.random.default_rng(n).uniform(-1, 1, (n, nb))
    # The first of these rows must win, although the root has the second.
    whole[[nb + 3, p * nb + 1], 0] = -2, 2
    panel, own = Panel(system, 0), device.allocate(len(system.global_rows) * nb).reshape(-1, nb)
    device.upload(own, whole[system.global_rows])
    system.kernels.copy(system.a[:, :nb], own)
    with device.on_queue(system.panel_queue, [device.mark()]):
        factor_panel(system, panel)
    device.synchronize()
    top = device.allocate(nb * nb).reshape(nb, nb)
    system.kernels.copy(top, panel.top)
    system.kernels.copy(own, panel.local)

    factors, pivots = scipy.linalg.lu_factor(whole)
    assert device.download(panel.pivots).tolist() == pivots.tolist()
    assert np.abs(device.download(top) - factors[:nb]).max() < 1e-10
    assert np.abs(device.download(own) - factors[system.global_rows]).max() < 1e-10
    return device.download(top)
