"""The norms of the residual check."""

import numpy as np

from linproof.backends.device import HostArray
from linproof.hpl.result import EPSILON, Norms
from linproof.hpl.solver.mixed_matrix import MixedMatrix
from linproof.hpl.solver.system import System


def scaled_residual(n: int, r_inf: float, a_inf: float, x_inf: float, b_inf: float) -> float:
    """Return ||Ax - b|| / (eps (||A|| ||x|| + ||b||) N)."""
    return float(r_inf / (EPSILON * (a_inf * x_inf + b_inf) * n)) if n else 0.0


def measure_norms(system: System, x: HostArray) -> Norms:
    """Measure against A generated again in FP64. NaNs carry through. Communication: four allreduces of N words."""
    terms = _generated_terms(system, system.mixed, x) if system.mixed else _stored_terms(system, x)
    largest = []
    for indices, values in terms:
        total = np.zeros(system.problem.n)
        total[indices] = values
        system.grid.comm.allreduce(total)
        largest.append(float(np.abs(total).max(initial=0.0)))
    r_inf, a_inf, a_1, b_inf = largest
    return Norms(a_inf, a_1, float(np.abs(x).max(initial=0.0)), float(np.abs(x).sum()), b_inf, r_inf)


# This rank's terms of Ax - b, of the sums of |A|'s rows and columns, and of b. Each follows its global indices.
_Terms = list[tuple[HostArray, HostArray]]


def _stored_terms(system: System, x: HostArray) -> _Terms:
    """Generate [A | b] over its factors."""
    kernels, device, a = system.kernels, system.device, system.a
    (height, width), a_columns = a.shape, system.columns.before(system.problem.n)
    rows, columns = system.global_rows, system.global_columns

    def gemv(matrix: HostArray, vector: HostArray) -> HostArray:
        operand, result = system.vectors(*reversed(matrix.shape))
        device.upload(operand, vector)
        kernels.gemv(result, matrix, operand)
        return device.download(result)

    def product(first: int, stop: int, vector: HostArray) -> HostArray:
        return sum((gemv(a[:, side], vector[side]) for side in a.sides(first, stop)), np.zeros(height))

    system.generate()
    residual = product(0, width, np.append(x, -1.0)[columns])
    for side in a.sides(0, width):
        kernels.absolute(a[:, side])
    column_sums = np.concatenate([gemv(a[:, side].T, np.ones(height)) for side in a.sides(0, a_columns)])
    row_sums, b = product(0, a_columns, np.ones(width)), product(a_columns, width, np.ones(width))
    return [(rows, residual), (rows, row_sums), (columns[:a_columns], column_sums), (rows, b)]


def _generated_terms(system: System, matrix: MixedMatrix, x: HostArray) -> _Terms:
    rows, columns = system.global_rows, system.global_columns
    # One rank of each process row takes b.
    b = matrix.b_at(rows) * (system.columns.me == 0)
    matrix.multiply(x[columns])
    product, row_sums = map(system.device.download, (matrix.product, matrix.magnitudes))
    return [(rows, product - b), (rows, row_sums), (columns, matrix.column_magnitudes()), (rows, b)]
