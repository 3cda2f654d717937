"""The integer products of an emulation on Hopper, which reduces them in the same kernel."""

import ctypes
from collections.abc import Callable
from ctypes import c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from linproof.backends.cuda.integers import CudaIntegerKernels
from linproof.backends.cuda.kernel_launch import Loader
from linproof.backends.device import Array, HostArray

HOPPER = 90
# As in kernels/hopper_product.cu.
_PAIR_OF_TILES, _BOX, _THREADS, _SHARED_BYTES = 256, 128, 288, 231_488
# A cluster leaves after so many tiles, which lets the foreground's kernels in.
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
        kernel(grid, (_THREADS,), *map(self._tensor_map, (a, b)), *to.shape, a.shape[2], to, self._clusters, _TURNS)
