"""HPL's residual check, against a matrix generated afresh where the factors were."""

import numpy as np

from linproof.backends.device import HostArray
from linproof.hpl.result import EPSILON, Norms
from linproof.hpl.solver.system import System


def verify(system: System, x: HostArray) -> tuple[float, Norms]:
    """The scaled residual ||Ax - b|| / (eps (||A|| ||x|| + ||b||) N), and its norms. NaNs carry through."""
    n, kernels, device = system.problem.n, system.kernels, system.device
    height, width = system.a.shape
    of_a = system.columns.before(n)
    rows, columns = system.global_rows, system.global_columns

    def product(first: int, stop: int, vector: HostArray, *, transposed: bool = False) -> HostArray:
        """The global product, to which this rank adds that of its local columns [first, stop)."""
        total = np.zeros(n)
        for side in system.a.sides(first, stop):
            matrix = system.a[:, side].T if transposed else system.a[:, side]
            operand, result = system.vectors(*reversed(matrix.shape))
            device.upload(operand, vector if transposed else vector[side])
            kernels.multiply_vector(result, matrix, operand)
            total[columns[side] if transposed else rows] += device.download(result)
        system.grid.team.allreduce(total)
        return total

    def largest(vector: HostArray) -> float:
        return float(np.abs(vector).max(initial=0.0))

    system.generate()
    residual = product(0, width, np.append(x, -1.0)[columns])
    for side in system.a.sides(0, width):
        kernels.absolute(system.a[:, side])
    norms = Norms(
        a_inf=largest(product(0, of_a, np.ones(width))),
        a_1=largest(product(0, of_a, np.ones(height), transposed=True)),
        x_inf=largest(x),
        x_1=float(np.abs(x).sum()),
        b_inf=largest(product(of_a, width, np.ones(width))),
        r_inf=largest(residual),
    )
    if n == 0:
        return 0.0, norms
    return norms.r_inf / (EPSILON * (norms.a_inf * norms.x_inf + norms.b_inf) * n), norms
