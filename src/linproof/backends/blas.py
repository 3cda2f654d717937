"""BLAS calls on array views. CBLAS and cuBLAS take the same arguments in the same order."""

from abc import ABC, abstractmethod
from enum import Enum
from typing import TypeAlias

from linproof.backends.device import Array, Product
from linproof.backends.memory import WORD


class Option(Enum):
    """A BLAS flag, with its value in CBLAS and in cuBLAS."""

    PLAIN = (111, 0)
    TRANSPOSED = (112, 1)
    UPPER = (121, 1)
    LOWER = (122, 0)
    NON_UNIT = (131, 0)
    UNIT = (132, 1)
    LEFT = (141, 0)
    RIGHT = (142, 1)

    def __init__(self, in_cblas: int, in_cublas: int) -> None:
        self.in_cblas, self.in_cublas = in_cblas, in_cublas


Argument: TypeAlias = Option | int | float | Array


def is_column_major(a: Array) -> bool:
    return bool(a.strides[0] == WORD and a.strides[1] >= a.shape[0] * WORD)


def leading_dimension(a: Array) -> int:
    if is_column_major(a):
        return int(a.strides[1] // WORD)
    return int(max(a.strides[0] // WORD, a.shape[1]))


def _operation(a: Array) -> Option:
    """Return the transpose flag. BLAS is column-major, so it sees a row-major matrix as its transpose."""
    return Option.PLAIN if is_column_major(a) else Option.TRANSPOSED


def _triangle(a: Array, *, lower: bool) -> Option:
    return Option.LOWER if lower == is_column_major(a) else Option.UPPER


def row_major_product(
    c: Array, a: Array, b: Array
) -> tuple[tuple[Option, Option, int, int, int], tuple[Array, int], tuple[Array, int], tuple[Array, int]]:
    """Return GEMM's flags and sizes, and each matrix with its leading dimension, for a row-major C of any precision.

    BLAS is column-major, so it computes B^T A^T. A must be row-major, and B may be column-major.
    """

    def by_rows(matrix: Array) -> tuple[Array, int]:
        return matrix, int(max(matrix.strides[0] // matrix.itemsize, matrix.shape[1]))

    is_transposed = b.strides[1] != b.itemsize
    shape = Option.TRANSPOSED if is_transposed else Option.PLAIN, Option.PLAIN, c.shape[1], len(c), len(b)
    return shape, by_rows(b.T if is_transposed else b), by_rows(a), by_rows(c)


class BlasKernels(ABC):
    # Larger triangles are split in two: dtrsm is far slower than dgemm, so dgemm gets most of the work.
    triangle_leaf: int

    @abstractmethod
    def blas(self, routine: str, *arguments: Argument) -> None: ...

    @abstractmethod
    def fill(self, vector: Array, value: float) -> None: ...

    def gemm(self, c: Array, a: Array, b: Array) -> None:
        if c.size == 0 or a.size == 0:
            return
        if not is_column_major(c):
            c, a, b = c.T, b.T, a.T
        lda, ldb, ldc = map(leading_dimension, (a, b, c))
        m, n, k = *c.shape, a.shape[1]
        self.blas("gemm", _operation(a), _operation(b), m, n, k, -1.0, a, lda, b, ldb, 1.0, c, ldc)

    def gemv(self, y: Array, a: Array, x: Array, *, add: bool = False) -> None:
        if a.size == 0:  # BLAS would leave y as it was.
            self.fill(y[: 0 if add else None], 0.0)
            return
        m, n = a.shape if is_column_major(a) else a.T.shape
        self.blas("gemv", _operation(a), m, n, 1.0, a, leading_dimension(a), x, 1, float(add), y, 1)

    def trsm(self, lower: Array, b: Array, gemm: Product | None = None) -> None:
        if b.size == 0:
            return
        if len(b) > self.triangle_leaf:
            half = -(-len(b) // (2 * self.triangle_leaf)) * self.triangle_leaf
            self.trsm(lower[:half, :half], b[:half], gemm)
            (gemm or self.gemm)(b[half:], lower[half:, :half], b[:half])
            self.trsm(lower[half:, half:], b[half:], gemm)
        else:
            self._trsm_leaf(lower, b)

    def _trsm_leaf(self, lower: Array, b: Array) -> None:
        if is_column_major(b):
            side, triangle = Option.LEFT, _triangle(lower, lower=True)
        else:
            lower, b = lower.T, b.T
            side, triangle = Option.RIGHT, _triangle(lower, lower=False)
        lda, ldb = leading_dimension(lower), leading_dimension(b)
        self.blas("trsm", side, triangle, _operation(lower), Option.UNIT, *b.shape, 1.0, lower, lda, b, ldb)

    def trsv(self, upper: Array, x: Array) -> None:
        triangle, lda = _triangle(upper, lower=False), leading_dimension(upper)
        self.blas("trsv", triangle, _operation(upper), Option.NON_UNIT, len(x), upper, lda, x, 1)
