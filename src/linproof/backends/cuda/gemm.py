"""The products of the `gemm` workload on the current GPU: cuBLAS multiplies, and our own kernels check."""

from typing import Any, NamedTuple

import numpy as np

from linproof.backends.checked_gemm import FORMATS, LARGEST_BATCH, SPAN
from linproof.backends.cuda.cublas_lt import Matmul
from linproof.backends.cuda.cupy_import import cupy
from linproof.backends.cuda.sources import loader_for
from linproof.backends.device import HostArray
from linproof.hardware.precision import Precision

_THREADS, _WARP, _BLOCKS_PER_MULTIPROCESSOR, _ROW_SLICES = 256, 32, 8, 32


class Shape(NamedTuple):
    order: int
    depth: int
    row_major: bool = True


# The faster a precision is, the deeper its product must be, so that reading C takes little of the time. The layouts
# are the fastest on Hopper, and cuBLAS has no other for FP8 and INT8.
_SHAPES: dict[Precision, Shape] = {
    "fp64": Shape(8192, 8192),
    "fp32": Shape(8192, 8192, row_major=False),
    "tf32": Shape(4096, 32768),
    "fp16": Shape(4096, 65536),
    "bf16": Shape(4096, 65536),
    "fp8": Shape(4096, 131072),
    "int8": Shape(4096, 131072),
}
# With few units for FP64, one product of the usual shape would take seconds.
_SLOW_FP64 = Shape(2048, 8192)


class CudaMultiplier:
    def __init__(self, precision: Precision) -> None:
        device, self.format = cupy.cuda.Device(), FORMATS[precision]
        is_slow = precision == "fp64" and device.attributes["SingleToDoublePrecisionPerfRatio"] > 4
        self.order, self.depth, self._row_major = _SLOW_FP64 if is_slow else _SHAPES[precision]
        self._matmul = Matmul(precision, self.order, self.depth, row_major=self._row_major)
        multiprocessors = device.attributes["MultiProcessorCount"]
        self.numerics = f"sm_{device.compute_capability}, {multiprocessors} SMs, cuBLAS {self._matmul.version()}"
        self._load, self._grid = loader_for(None), (_BLOCKS_PER_MULTIPROCESSOR * multiprocessors,)

        stored = (self.order, self.depth) if self._row_major else (self.depth, self.order)
        self._operands = [cupy.empty(stored, f"u{self.format.bytes}") for _ in range(2)]
        kind = np.float64 if precision == "fp64" else np.int32 if precision == "int8" else np.float32
        self.product = cupy.empty((self.order, self.order), kind)
        self._digests, self._queued = cupy.zeros(LARGEST_BATCH, np.uint64), 0
        self._vectors = [cupy.empty(length, np.float64) for length in (self.order, self.depth, self.order, self.order)]

    def _launch(self, name: str, grid: tuple[int, ...], *arguments: Any) -> None:
        self._load("gemm_check", name)(grid, (_THREADS,), *arguments)

    def generate(self, operand: int, seed: int, most: int | None) -> None:
        matrix = self._operands[operand]
        self._launch("generate", self._grid, matrix, matrix.size, *self.format[:3], seed, most or 0, SPAN)

    def multiply(self, swapped: bool) -> None:
        self._matmul.multiply(self.product, self._operands[swapped], self._operands[1 - swapped])

    def add_digest(self) -> None:
        self._launch("add_digest", self._grid, self.product, self.product.nbytes // 16, self._digests, self._queued)
        self._queued += 1

    def take_digests(self) -> list[int]:
        digests: list[int] = self._digests.tolist()[: self._queued]
        self._digests.data.memset_async(0, self._digests.nbytes)
        self._queued = 0
        return digests

    def _times(self, to: Any, matrix: Any, exponent_bits: int, x: Any, *, by_rows: bool, whole: bool = False) -> None:
        """Compute M x by the rows of a stored matrix, or else M^T x."""
        to.data.memset_async(0, to.nbytes)
        arguments = to, matrix, *matrix.shape, matrix.itemsize, exponent_bits, x
        if by_rows:
            self._launch("add_row_sums", (len(to) * _WARP // _THREADS,), *arguments, int(whole))
        else:
            self._launch("add_column_sums", (len(to) // _THREADS, _ROW_SLICES), *arguments)

    def residuals(self, swapped: bool, x: HostArray, *, whole: bool) -> HostArray:
        signs, inner, left, right = self._vectors
        bits = self.format.exponent_bits
        signs.set(x)
        self._times(inner, self._operands[1 - swapped], bits, signs, by_rows=not self._row_major)
        self._times(right, self._operands[swapped], bits, inner, by_rows=self._row_major)
        self._times(left, self.product, bits, signs, by_rows=True, whole=whole)
        residuals: HostArray = left.get() - right.get()
        return residuals
