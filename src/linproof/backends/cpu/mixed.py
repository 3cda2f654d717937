"""The operations of a mixed-precision solve on the CPU, where all products are in FP32."""

import numpy as np

from linproof.backends.blas import Option, row_major_product
from linproof.backends.cpu import openblas
from linproof.backends.cpu.rows import COPIED_ROWS, RowThreads, generated
from linproof.backends.device import Array
from linproof.backends.mixed import Entries, MixedKernels


def _band(entries: Entries, rows: slice) -> Array:
    band = generated(entries.states[rows], entries.multipliers, entries.increments)
    places = np.flatnonzero(entries.diagonal_columns[rows] >= 0)
    band[places, entries.diagonal_columns[rows][places]] = entries.diagonal[rows][places]
    return band


class CpuMixedKernels(MixedKernels):
    """A NaN or an infinity needs no warning here, since it fails the check."""

    leaf = 32

    def __init__(self, threads: RowThreads) -> None:
        self._threads = threads

    def generate(self, a: Array, entries: Entries) -> None:
        self._threads.in_bands(a.shape, lambda rows: np.copyto(a[rows], _band(entries, rows)))

    def multiply_generated(self, y: Array, magnitudes: Array, entries: Entries, x: Array) -> None:
        def multiply(rows: slice) -> None:
            band = _band(entries, rows)
            np.einsum("ij,j->i", band, x, out=y[rows])
            np.abs(band, out=band).sum(axis=1, out=magnitudes[rows])

        self._threads.in_bands((len(y), len(x)), multiply)

    @np.errstate(all="ignore")
    def gemv(self, y: Array, a: Array, x: Array, *, add: bool = False) -> None:
        product = np.zeros(len(y), np.float32)
        if a.size:
            operands = a, a.strides[0] // a.itemsize, x.astype(np.float32), 1
            openblas.call("cblas_sgemv", Option.TRANSPOSED, *a.T.shape, 1.0, *operands, 0.0, product, 1, single=True)
        y[:] = y + product if add else product

    def round(self, to: Array, a: Array, scale: float) -> None:
        def round_rows(rows: slice) -> None:
            with np.errstate(all="ignore"):
                to[rows] = a[rows] * np.float32(scale)

        self._threads.in_bands(a.shape, round_rows, COPIED_ROWS)

    def gemm(self, c: Array, a: Array, b: Array, alpha: float, beta: float) -> None:
        if c.size:
            a, b = a.astype(np.float32, copy=False), b.astype(np.float32, copy=False)
            shape, left, right, result = row_major_product(c, a, b)
            openblas.call("cblas_sgemm", *shape, alpha, *left, *right, beta, *result, single=True)

    @np.errstate(all="ignore")
    def invert_leaf(self, a: Array) -> None:
        for k in range(len(a)):
            column = a[:, k].copy()
            a[:, k], a[k, k] = 0, 1
            row = a[k] / column[k]
            a -= np.outer(column, row)
            a[k] = row
