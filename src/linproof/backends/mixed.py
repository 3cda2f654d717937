"""The dense operations of a mixed-precision solve, on an FP32 matrix."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from linproof.backends.device import Array


class Entries(NamedTuple):
    """A matrix that is not stored. It has the entries of `Kernels.generate`, except for one in each row."""

    states: Array
    # The column of each row's other entry, or -1 if it has none, and that entry's value.
    diagonal_columns: Array
    diagonal: Array
    multipliers: Array
    increments: Array


class MixedKernels(ABC):
    """Matrices in FP32 are row-major, and vectors are in FP64."""

    # `invert_leaf` takes a matrix up to this order.
    leaf: int

    @abstractmethod
    def generate(self, a: Array, entries: Entries) -> None:
        """Store the entries, rounded to FP32."""

    @abstractmethod
    def multiply_generated(self, y: Array, magnitudes: Array, entries: Entries, x: Array) -> None:
        """Compute y = A x, and the sum of each row's absolute values, all in FP64."""

    @abstractmethod
    def gemv(self, y: Array, a: Array, x: Array, *, add: bool = False) -> None:
        """Compute y = A x, or y += A x."""

    @abstractmethod
    def round(self, to: Array, a: Array, scale: float) -> None:
        """Set to = scale A, in the precision of the operands. `to` may be row-major or column-major."""

    @abstractmethod
    def gemm(self, c: Array, a: Array, b: Array, alpha: float, beta: float) -> None:
        """Compute C = alpha A B + beta C, with sums in FP32. A is row-major, and B may be column-major."""

    @abstractmethod
    def invert_leaf(self, a: Array) -> None:
        """Invert a small matrix in place, by Gauss-Jordan elimination without pivoting."""

    def invert(self, a: Array, scratch: Array) -> None:
        """Invert a matrix in place, by halves and without pivoting. `scratch` is at least as large."""
        if len(a) <= self.leaf:
            self.invert_leaf(a)
            return
        half = -(-len(a) // (2 * self.leaf)) * self.leaf
        first, second = slice(half), slice(half, len(a))
        a11, a12, a21, a22 = a[first, first], a[first, second], a[second, first], a[second, second]
        w, v = scratch[second, first], scratch[first, second]
        self.invert(a11, scratch)
        self.gemm(w, a21, a11, 1.0, 0.0)  # W = A21 A11^-1
        self.gemm(a22, w, a12, -1.0, 1.0)  # S = A22 - W A12
        self.invert(a22, scratch)
        self.gemm(v, a11, a12, 1.0, 0.0)  # V = A11^-1 A12
        self.gemm(a21, a22, w, -1.0, 0.0)  # -S^-1 W
        self.gemm(a12, v, a22, -1.0, 0.0)  # -V S^-1
        self.gemm(a11, v, a21, -1.0, 1.0)  # A11^-1 + V S^-1 W
