"""Refinement to FP64's accuracy: flexible GMRES, with the FP32 factors as its preconditioner on the right.

The hosts hold the vectors, distributed as the matrix's columns. They call no BLAS, whose sums depend on the CPU.
"""

from collections.abc import Callable, Iterator

import numpy as np

from linproof.backends.device import Array, HostArray
from linproof.hpl.problem import MOST_ITERATIONS
from linproof.hpl.solver.check import scaled_residual
from linproof.hpl.solver.substitution import add_up_rows, substitute
from linproof.hpl.solver.system import System

# The check adds the terms of the residual in another order, so refinement goes a little below its threshold.
_MARGIN = 0.9


class Operators:
    """The operations of GMRES on this rank's parts of vectors. All ranks make the same calls."""

    def __init__(self, system: System) -> None:
        assert system.mixed
        self._system, self._matrix, self.b = system, system.mixed, system.mixed.b
        self._system_norms: HostArray | None = None

    def precondition(self, vector: HostArray) -> HostArray:
        """Return U^-1 L^-1 times the vector."""
        system = self._system
        system.device.upload(system.x, vector)
        substitute(system, forward=True)
        substitute(system)
        return system.device.download(system.x)

    def multiply(self, vector: HostArray) -> HostArray:
        self._matrix.multiply(vector)
        return self._total(self._matrix.product)

    def _total(self, terms: Array) -> HostArray:
        add_up_rows(self._system, terms)
        return self._system.device.download(self._system.x)

    def _of_one_row(self, values: list[float]) -> HostArray:
        """Gather numbers from the first process row, whose parts make up whole vectors."""
        gathered = self._system.grid.comm.allgather(None if self._system.rows.me else values)
        return np.array([each for each in gathered if each is not None])

    def dots(self, basis: list[HostArray], vector: HostArray) -> HostArray:
        dots: HostArray = self._of_one_row([float((each * vector).sum()) for each in basis]).sum(axis=0)
        return dots

    def norm(self, vector: HostArray) -> float:
        return float(np.sqrt(self.dots([vector], vector)[0]))

    def _largest(self, *vectors: HostArray) -> HostArray:
        largest: HostArray = self._of_one_row([float(np.abs(each).max(initial=0.0)) for each in vectors]).max(axis=0)
        return largest

    def scaled_residual(self, x: HostArray, residual: HostArray) -> float:
        """This must follow a product with A, of which the terms of ||A|| are a by-product."""
        if self._system_norms is None:
            self._system_norms = self._largest(self._total(self._matrix.magnitudes), self.b)
        (a_inf, b_inf), (x_inf, r_inf) = self._system_norms, self._largest(x, residual)
        return scaled_residual(self._system.problem.n, r_inf, a_inf, x_inf, b_inf)


def _gmres(operators: Operators, x: HostArray, residual: HostArray) -> Iterator[tuple[HostArray, HostArray]]:
    """Yield x after each step, with the residual that it would have in exact arithmetic."""
    length = operators.norm(residual)
    basis = [toward := residual / length]
    directions, rotations = list[HostArray](), list[tuple[float, float]]()
    while True:
        z = operators.precondition(basis[-1])
        w = operators.multiply(z)
        # The next column of the Hessenberg matrix. One pass of Gram-Schmidt would leave w far from orthogonal.
        column = np.zeros(len(basis))
        for _ in range(2):
            column += (dots := operators.dots(basis, w))
            for dot, vector in zip(dots, basis, strict=True):
                w -= dot * vector
        below = operators.norm(w)
        basis.append(w / below if below else w)

        # Givens rotations make that matrix a triangle R. The directions are the columns of Z R^-1.
        for i, (cosine, sine) in enumerate(rotations):
            upper, lower = column[i : i + 2]
            column[i : i + 2] = cosine * upper + sine * lower, cosine * lower - sine * upper
            z -= column[i] * directions[i]
        diagonal = np.sqrt(column[-1] * column[-1] + below * below)
        cosine, sine = column[-1] / diagonal, below / diagonal
        rotations.append((cosine, sine))
        directions.append(z / diagonal)
        x = x + cosine * length * directions[-1]
        length, toward = -sine * length, cosine * basis[-1] - sine * toward
        yield x, length * toward


@np.errstate(all="ignore")
def refine(system: System, threshold: float, on_step: Callable[[], None]) -> int:
    """Iterate from x = 0 until the true residual passes. Leave x in `system.x`, and return the number of steps.

    It gives up after MOST_ITERATIONS steps, or at a NaN, and the check then fails.
    """
    operators, steps = Operators(system), 0
    x, residual = np.zeros_like(operators.b), operators.b

    def goes_on(x: HostArray, residual: HostArray) -> bool:
        return steps < MOST_ITERATIONS and operators.scaled_residual(x, residual) >= _MARGIN * threshold

    while system.problem.n and (steps == 0 or goes_on(x, residual)):
        for x, residual in _gmres(operators, x, residual):  # noqa: B020
            steps += 1
            on_step()
            if not goes_on(x, residual):
                break
        residual = operators.b - operators.multiply(x)
    system.device.upload(system.x, x)
    return steps
