"""The products of the `gemm` workload on the CPUs, through NumPy's BLAS."""

import os
import platform
import zlib

import numpy as np

from linproof.backends.checked_gemm import FORMATS, SPAN
from linproof.backends.device import HostArray
from linproof.hardware.precision import Precision

_LEAST_ORDER, _LARGEST_ORDER, _DEPTH = 512, 4096, 2048


class CpuMultiplier:
    def __init__(self, precision: Precision) -> None:
        threads = len(os.sched_getaffinity(0))
        self.format, self.depth = FORMATS[precision], _DEPTH
        # Four times the threads get twice the order, so that a product takes about the same time.
        self.order = min(_LEAST_ORDER << (threads.bit_length() - 1) // 2, _LARGEST_ORDER)
        chosen = " ".join(os.environ.get(f"{name}_NUM_THREADS", "") for name in ("OPENBLAS", "OMP")).strip()
        self.numerics = f"{platform.machine()}, {threads} CPUs, {chosen or 'all'} threads, NumPy {np.__version__}"
        kind = np.float64 if precision == "fp64" else np.float32
        self._operands = np.empty((2, self.order, self.depth), kind)
        self.product = np.empty((self.order, self.order), kind)
        self._digests: list[int] = []

    def generate(self, operand: int, seed: int, most: int | None) -> None:
        random, shape = np.random.default_rng(seed), (self.order, self.depth)
        values = random.integers(-most, most, shape, endpoint=True) if most else random.uniform(-SPAN, SPAN, shape)
        self._operands[operand] = values

    def multiply(self, swapped: bool) -> None:
        np.matmul(self._operands[int(swapped)], self._operands[1 - swapped].T, out=self.product)

    def add_digest(self) -> None:
        self._digests.append(zlib.crc32(self.product.data))

    def take_digests(self) -> list[int]:
        digests, self._digests = self._digests, []
        return digests

    def residuals(self, swapped: bool, x: HostArray, *, whole: bool) -> HostArray:
        # einsum has loops of its own, and does not call BLAS.
        y = np.einsum("jk,j->k", self._operands[1 - swapped], x)
        with np.errstate(invalid="ignore"):
            left = np.einsum("ij,j->i", self.product, x) - np.einsum("ik,k->i", self._operands[int(swapped)], y)
            return np.where((self.product != np.rint(self.product)).any(axis=1) & whole, np.nan, left)
