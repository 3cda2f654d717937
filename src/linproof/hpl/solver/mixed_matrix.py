"""The system of HPL-MxP: netlib's [A | b] with another diagonal. A is stored in FP32, and generated again in FP64."""

import math
from typing import NamedTuple

import numpy as np

from linproof.backends.comm.base import HostComm
from linproof.backends.device import Array, Device, HostArray
from linproof.backends.mixed import Entries
from linproof.hpl.problem import Problem
from linproof.hpl.solver import generator
from linproof.hpl.solver.matrix import carve

# The eigenvalues of the random part fill a disc of radius sqrt(N / 12). With a diagonal just outside it, no pivoting
# is needed, and yet GMRES converges only slowly without the LU.
_MILD = 1.1
# The diagonal of the inverse is kept this far below FP16's largest number, 2^16.
_MOST_SCALED_INVERSE = 2.0**12
# Multiples of this add up without rounding, and so to the same bits in any order.
_EXACT_UNIT = 2.0**-28


def typical_diagonal(problem: Problem) -> float:
    return _MILD * math.sqrt(problem.n / 12) if problem.options.matrix == "mild" else problem.n / 4 + 1


class Scales(NamedTuple):
    """The powers of two that keep operands within FP16's range. Entries of A21 and U12 are near 1 as they are.

    With a diagonal of d, L21's entries are near 1 / d. Those of A11^-1 are near 1 / d^2, and 1 / d on its diagonal.
    """

    lower: float
    inverse: float

    @classmethod
    def of(cls, problem: Problem) -> "Scales":
        lower = 2.0 ** math.floor(math.log2(max(typical_diagonal(problem), 1)))
        return cls(lower, lower * min(lower, _MOST_SCALED_INVERSE))


def _places(wanted: HostArray, among: HostArray) -> HostArray:
    """Return the place of each wanted index among these sorted ones, or -1."""
    return np.where(np.isin(wanted, among), np.searchsorted(among, wanted), -1)


class MixedMatrix:
    """One rank's rows and columns of A, as the few vectors from which kernels generate them."""

    def __init__(
        self, problem: Problem, device: Device, comm: HostComm, indices: tuple[HostArray, HostArray], memory: Array
    ) -> None:
        """`indices` are the rank's global rows and columns. All ranks of the grid call this."""
        self._device, self._memory, self._n, self._seed = device, memory, problem.n, problem.options.seed
        self._rows, self._columns = indices
        # The entries of b that match the rank's columns, which is how x is distributed.
        self.b = self.b_at(self._columns)
        self._diagonal = np.broadcast_to(typical_diagonal(problem), problem.n)
        if problem.options.matrix == "dominant":
            self._diagonal = self._dominant_diagonal(comm)
        self._load()

    def b_at(self, indices: HostArray) -> HostArray:
        states = generator.first_column_states(indices + self._n * self._n, self._seed)
        return 0.5 - states * 2.0**-64

    def _dominant_diagonal(self, comm: HostComm) -> HostArray:
        """Return 1 more than the sum of each row's other magnitudes. Communication: an allreduce of N words."""
        self._diagonal = np.zeros(self._n)
        self._load()
        self.multiply(self.b)
        sums = np.zeros(self._n)
        sums[self._rows] = np.rint(self._device.download(self.magnitudes) / _EXACT_UNIT) * _EXACT_UNIT
        comm.allreduce(sums)
        return sums + 1

    def _load(self, *, transposed: bool = False) -> None:
        """Upload the vectors of A or of its transpose. Jumps along the random stream commute, so both have one form."""
        rows, columns = (self._columns, self._rows) if transposed else (self._rows, self._columns)
        down, across = generator.jumps(self._rows + 1), generator.column_jumps(self._columns, self._n)
        first, second = (across, down) if transposed else (down, across)
        on_host = generator.states_after(self._seed, *first), _places(rows, columns), self._diagonal[rows], *second
        lengths = [len(rows), len(rows), len(columns), *map(len, on_host)]
        self.product, self.magnitudes, self._operand, *vectors = carve(self._memory, lengths)
        self._entries = Entries(*(to.view(host.dtype) for to, host in zip(vectors, on_host, strict=True)))
        for to, host in zip(self._entries, on_host, strict=True):
            self._device.upload(to, host)

    def store(self, a: Array) -> None:
        self._device.kernels.mixed.generate(a, self._entries)

    def multiply(self, x: HostArray) -> None:
        """Set `product` and `magnitudes` to this rank's terms of A x, and of the sums of |A|'s rows."""
        self._device.upload(self._operand, x)
        self._device.kernels.mixed.multiply_generated(self.product, self.magnitudes, self._entries, self._operand)

    def column_magnitudes(self) -> HostArray:
        """Return this rank's terms of the sums of |A|'s columns."""
        self._load(transposed=True)
        self.multiply(np.zeros(len(self._rows)))
        sums = self._device.download(self.magnitudes)
        self._load()
        return sums
