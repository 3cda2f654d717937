"""An FP64 product from exact 8-bit ones: Ozaki scheme II (arXiv 2504.08009).

Each row of A and column of B is scaled and rounded, to integers of a norm just below sqrt(M/2), where M is the
product of the moduli. Their product X then lies within M/2, and so is fixed by its residues:
X/M = sum(C[i] * inverse[i] / moduli[i]) mod 1, where C[i] is the product of the operands' residues. That sum is
taken in fixed point with 84 bits, in which overflow does the reduction, so it needs next to no FP64.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from linproof.backends.device import MODULI, Array, Device, HostArray, IntegerKernels
from linproof.hpl.solver.matrix import aligned, carve, cuts
from linproof.hpl.solver.workspace import Tiling

# This leaves room for the rounding of the entries, and of the norm itself.
_MARGIN = 0.999


def _weights(moduli: tuple[int, ...]) -> HostArray:
    """Return 2^84 inverse / modulus for each modulus, as a head of 64 bits and a tail of 20."""
    whole, pairs = math.prod(moduli), list[int]()
    for modulus in moduli:
        weight = ((pow(whole // modulus, -1, modulus) << 84) + modulus // 2) // modulus
        pairs += divmod(weight, 1 << 20)
    return np.array(pairs, np.uint64).view(np.int64)


def _stack(memory: Array, *shape: int) -> Array:
    return memory[: math.prod(shape)].reshape(shape)


class Emulation:
    def __init__(self, device: Device, tiling: Tiling, scratch: Array) -> None:
        weights, self._a_exponents, self._b_exponents, a, b, products, sums = carve(scratch, tiling.sizes)
        self._tiling, self._whole = tiling, float(math.prod(MODULI[: tiling.moduli]))
        self._a, self._b = a.view(np.int8), b.view(np.int8)
        self._products, self._sums = products.view(np.uint8), sums.view(np.int32)
        self._weights = weights[: 2 * tiling.moduli].view(np.int64)
        device.upload(self._weights, _weights(MODULI[: tiling.moduli]))

    def gemm(self, kernels: IntegerKernels, c: Array, a: Array, b: Array) -> None:
        """Compute C -= A B. A row or column with a NaN or an infinity gives NaNs."""
        if c.strides[1] != c.itemsize:
            c, a, b = c.T, b.T, a.T
        for depth in cuts(a.shape[1], self._tiling.depth) if c.size else ():
            a_exponents = self._exponents(kernels, self._a_exponents, a[:, depth])
            # If A is a single tile, its residues serve all strips.
            a_tile = lru_cache(1)(partial(self._a_tile, kernels, a[:, depth], a_exponents))
            for strip in cuts(c.shape[1], self._tiling.strip_columns):
                self._on_strip(kernels, c[:, strip], a_tile, a_exponents, b[depth, strip].T)

    def _a_tile(self, kernels: IntegerKernels, a: Array, exponents: Array, first: int, stop: int) -> Array:
        return self._residues(kernels, self._a, a[first:stop], exponents[first:stop])

    def _on_strip(
        self, kernels: IntegerKernels, c: Array, a_tile: Callable[[int, int], Array], a_exponents: Array, columns: Array
    ) -> None:
        b_exponents = self._exponents(kernels, self._b_exponents, columns)
        b_residues = self._residues(kernels, self._b, columns, b_exponents)
        for rows in cuts(len(c), self._tiling.tile_rows):
            a_residues = a_tile(rows.start, rows.stop)
            for tile in cuts(c.shape[1], self._tiling.tile_columns):
                b_tile = b_residues[:, tile.start : aligned(tile.stop)]
                products = _stack(self._products, self._tiling.moduli, a_residues.shape[1], b_tile.shape[1])
                kernels.multiply(products, a_residues, b_tile, _stack(self._sums, *products.shape[1:]))
                exponents = a_exponents[rows], b_exponents[tile]
                kernels.subtract_rebuilt(c[rows, tile], products, self._weights, self._whole * 2.0**-64, *exponents)

    def _exponents(self, kernels: IntegerKernels, memory: Array, lines: Array) -> Array:
        kernels.exponents(memory[: len(lines)], lines, _MARGIN * math.sqrt(self._whole / 2))
        return memory[: len(lines)]

    def _residues(self, kernels: IntegerKernels, memory: Array, lines: Array, exponents: Array) -> Array:
        residues = _stack(memory, self._tiling.moduli, *map(aligned, lines.shape))
        kernels.residues(residues, lines, exponents)
        return residues
