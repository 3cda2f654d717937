"""The steps of an emulated product in NumPy. They are far slower than dgemm, and serve as a reference."""

import numpy as np

from linproof.backends.device import MODULI, ROOTS, Array

# Up to this depth single precision adds the products of residues exactly.
_EXACT_DEPTH = 1024


def _split(exponents: Array) -> tuple[Array, Array]:
    """Return 2^(exponents/4) as a factor from 1 to 2, and a whole exponent."""
    whole, quarters = np.divmod(np.nan_to_num(exponents).astype(np.int32), len(ROOTS))
    return np.take(ROOTS, quarters), whole


class CpuIntegerKernels:
    def exponents(self, to: Array, lines: Array, most: float) -> None:
        largest = np.abs(lines).max(axis=1)
        is_usual, shifts = np.isfinite(largest) & (largest > 0), np.frexp(largest)[1]
        norms = np.linalg.norm(np.ldexp(lines[is_usual], -shifts[is_usual, None]), axis=1)
        to[:] = np.where(largest == 0, 0.0, np.nan)
        halves, above = np.frexp(most / norms)
        to[is_usual] = 4 * (above - 1 - shifts[is_usual]) + np.searchsorted(ROOTS[1:], 2 * halves, side="right")

    def residues(self, to: Array, lines: Array, exponents: Array) -> None:
        finite = np.where(np.isnan(exponents)[:, None], 0.0, lines)
        integers = np.zeros(to.shape[1:], np.int64)
        factors, whole = _split(exponents[:, None])
        integers[: len(lines), : lines.shape[1]] = np.rint(np.ldexp(finite, whole) * factors)
        for residues, modulus in zip(to, MODULI, strict=False):
            residues[:] = integers - (integers + 128) // modulus * modulus

    def multiply(self, to: Array, a: Array, b: Array, sums: Array) -> None:
        for product, modulus, *operands in zip(to, MODULI, a, b, strict=False):
            sums[:] = 0
            for first in range(0, a.shape[2], _EXACT_DEPTH):
                left, right = (each[:, first : first + _EXACT_DEPTH].astype(np.float32) for each in operands)
                sums += (left @ right.T).astype(np.int32)
            product[:] = sums - sums // modulus * modulus

    def subtract_rebuilt(
        self, c: Array, products: Array, weights: Array, unit: float, row_exponents: Array, column_exponents: Array
    ) -> None:
        head, tail = np.einsum("mw,mij->wij", weights.reshape(-1, 2), products[:, : len(c), : c.shape[1]])
        fraction = (head + (tail >> 20)) + (tail & 0xFFFFF) * 2.0**-20
        exponents = row_exponents[:, None] + column_exponents
        factors, whole = _split(-exponents)
        with np.errstate(over="ignore", invalid="ignore"):
            c -= np.where(np.isnan(exponents), np.nan, np.ldexp(fraction * (unit * factors), whole))
