"""The steps of an emulated product on a GPU: with cuBLAS's INT8 product on any, and with our own kernel on Hopper."""

import ctypes
from collections.abc import Callable
from ctypes import c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from linproof.backends.cuda.kernel_launch import MAX_GRID_ROWS, Loader, element_strides
from linproof.backends.device import Array, HostArray

# These must match kernels/emulation.cu.
_THREADS, _LINES, _RUN = 256, 32, 16
_ROWS_PER_THREAD = 4


class CudaIntegerKernels:
    # cuBLAS multiplies only signed bytes.
    least_residue = -128

    def __init__(self, load: Loader, multiply_bytes: Callable[[Array, Array, Array], None]) -> None:
        self._load, self._multiply_bytes = load, multiply_bytes

    def _launch(self, name: str, across: int, down: int, *arguments: float | Array) -> None:
        self._load("emulation", name)((across, min(down, MAX_GRID_ROWS)), (_THREADS,), *arguments)

    def exponents(self, to: Array, lines: Array, most: float) -> None:
        self._launch("exponents", -(-len(lines) // _LINES), 1, *lines.shape, to, lines, *element_strides(lines), most)

    def residues(self, to: Array, lines: Array, exponents: Array) -> None:
        grid = -(-to.shape[1] // _LINES), -(-to.shape[2] // (_RUN * _THREADS // _LINES))
        shapes = *lines.shape, *to.shape
        self._launch("residues", *grid, *shapes, to, lines, *element_strides(lines), exponents, self.least_residue)

    def multiply(self, to: Array, a: Array, b: Array, sums: Array) -> None:
        fours = sums.size // 4
        for m in range(len(to)):
            self._multiply_bytes(sums, a[m], b[m])
            self._launch("reduce", -(-fours // _THREADS), 1, fours, to[m], sums, m)

    def subtract_rebuilt(
        self, c: Array, products: Array, weights: Array, unit: float, row_exponents: Array, column_exponents: Array
    ) -> None:
        rows, columns = c.shape
        arguments: list[float | Array] = [rows, columns, len(products), c, element_strides(c)[0], products]
        arguments += [*(stride // 4 for stride in products.strides[:2]), weights, unit, row_exponents, column_exponents]
        self._launch("subtract_rebuilt", -(-columns // (4 * _THREADS)), -(-rows // _ROWS_PER_THREAD), *arguments)


HOPPER = 90
# These must match kernels/hopper_product.cu.
_PAIR_OF_TILES, _BOX, _HOPPER_THREADS, _SHARED_BYTES = 256, 128, 288, 231_488
# A cluster exits after this many tiles, so that the foreground's kernels can run.
_TURNS = 16
_TENSOR_MAP = np.dtype([("opaque", np.uint8, 128)])
_UINT8, _NO_INTERLEAVE, _SWIZZLE_128B, _PROMOTE_128B, _ZERO_FILL = 0, 0, 3, 2, 0


class HopperIntegerKernels(CudaIntegerKernels):
    # Unsigned bytes draw less power, which makes the product 5% faster.
    least_residue = 0

    def __init__(
        self, load: Loader, multiply_bytes: Callable[[Array, Array, Array], None], multiprocessors: int
    ) -> None:
        super().__init__(load, multiply_bytes)
        self._clusters = multiprocessors // 2
        self._encode = ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled

    def _tensor_map(self, residues: Any) -> HostArray:
        room = np.empty(2 * _TENSOR_MAP.itemsize, np.uint8)
        tensor_map = room[-room.ctypes.data % _TENSOR_MAP.itemsize :][: _TENSOR_MAP.itemsize]
        layout = (c_uint64 * 3)(*residues.shape[::-1]), (c_uint64 * 2)(*residues.strides[1::-1])
        box = (c_uint32 * 3)(_BOX, _BOX, 1), (c_uint32 * 3)(1, 1, 1)
        manner = _NO_INTERLEAVE, _SWIZZLE_128B, _PROMOTE_128B, _ZERO_FILL
        to = c_void_p(tensor_map.ctypes.data)
        if status := self._encode(to, _UINT8, 3, c_void_p(residues.data.ptr), *layout, *box, *manner):
            raise RuntimeError(f"cuTensorMapEncodeTiled failed with error {status}")
        return tensor_map.view(_TENSOR_MAP)

    def multiply(self, to: Array, a: Array, b: Array, sums: Array) -> None:
        moduli, rows, columns = to.shape
        pairs = moduli * -(-rows // _PAIR_OF_TILES) * -(-columns // _PAIR_OF_TILES)
        grid = (2 * self._clusters * -(-pairs // (self._clusters * _TURNS)),)
        kernel = self._load("hopper_product", "multiply", shared_bytes=_SHARED_BYTES)
        operands = map(self._tensor_map, (a, b))
        kernel(grid, (_HOPPER_THREADS,), *operands, *to.shape, a.shape[2], to, self._clusters, _TURNS)
