"""A GPU's dense operations: cuBLAS, our own kernels and, before Ampere, cuSOLVER for the panel."""

from functools import cached_property
from itertools import pairwise, product
from typing import Any

import numpy as np

from linproof.backends.blas import Argument, BlasKernels, is_column_major, leading_dimension
from linproof.backends.cuda.cublas_lt import MixedGemm, TallDgemm
from linproof.backends.cuda.cupy_import import cupy
from linproof.backends.cuda.integers import HOPPER, CudaIntegerKernels, HopperIntegerKernels
from linproof.backends.cuda.kernel_launch import MAX_GRID_ROWS, element_strides
from linproof.backends.cuda.libraries import Cublas, Cusolver, address
from linproof.backends.cuda.mixed import CudaMixedKernels
from linproof.backends.cuda.panel import TRIANGLE_LEAF, PanelFactor, trsm_leaf
from linproof.backends.cuda.sources import loader_for
from linproof.backends.cuda.strip import StripKernel
from linproof.backends.device import Array, Product
from linproof.backends.memory import ALIGNMENT, WORD

# These must match kernels/matrix.cu.
_THREADS, _PER_THREAD, _TILE = 256, 4, 32
# For an update that is not much taller than wide, cuBLAS picks a kernel that is a tenth slower at the power limit.
_UPDATE_COLUMNS = 4096
# The same for each multiprocessor of a shared GPU.
_CACHED_COLUMNS = 32
# An update this large, for each multiprocessor, keeps a GPU full with the tiles of a tall one.
_LARGE_ENTRIES, _LEAST_DEPTH = 1 << 16, 256
AMPERE = 80


def allocate(words: int) -> Array:
    # Bypass CuPy's pool, which would keep one test's memory from the next test.
    memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(words * WORD), 0)
    vector: Array = cupy.ndarray(words, np.float64, memory)
    return vector


def _strided(a: Array) -> tuple[Array | int, ...]:
    return a, *element_strides(a)


def _is_aligned(a: Array) -> bool:
    return not any(each % ALIGNMENT for each in (*a.shape, leading_dimension(a), address(a) // WORD))


def _tiles(length: int, most: int) -> list[slice]:
    """Cut a length into tiles. An unaligned end is a tile of its own, since it gets a slower kernel."""
    even = length - length % ALIGNMENT
    return [slice(*ends) for ends in pairwise([*range(0, even, max(most, 1)), even, length]) if ends[0] < ends[1]]


class CudaKernels(BlasKernels):
    triangle_leaf = TRIANGLE_LEAF

    def __init__(self, stream: Any, multiprocessors: int) -> None:
        self.stream, self.cublas, self.load = stream, Cublas(stream), loader_for(stream)
        self._capability, self._multiprocessors = int(cupy.cuda.Device().compute_capability), multiprocessors
        share = multiprocessors if multiprocessors < cupy.cuda.Device().attributes["MultiProcessorCount"] else 0
        if share:
            self.cublas.plan_for(share)
        self._tall_dgemm = TallDgemm(stream, self.cublas.workspace)
        self.integers = (
            HopperIntegerKernels(self.load, self.cublas.multiply_bytes, self._multiprocessors)
            if self._capability == HOPPER
            else CudaIntegerKernels(self.load, self.cublas.multiply_bytes)
        )
        self.mixed = CudaMixedKernels(self.load, MixedGemm(stream, self.cublas.workspace, share).gemm)
        self._panel: PanelFactor | None = None

    @cached_property
    def cusolver(self) -> Cusolver:
        return Cusolver(self.stream)

    def blas(self, routine: str, *arguments: Argument) -> None:
        self.cublas.blas(routine, *arguments)

    def gemm(self, c: Array, a: Array, b: Array) -> None:
        height, width = c.shape
        # B should stay in this rank's share of the L2 cache, but a call must also have enough tiles.
        needed = 4 * _LARGE_ENTRIES * self._multiprocessors // max(height, 1)
        most = min(-(-max(_CACHED_COLUMNS * self._multiprocessors, needed) // 512) * 512, _UPDATE_COLUMNS)
        if width <= most and height % ALIGNMENT == width % ALIGNMENT == 0:
            self._gemm_tile(c, a, b)
            return
        for rows, columns in product(_tiles(height, height), _tiles(width, most)):
            self._gemm_tile(c[rows, columns], a[rows], b[:, columns])

    def _gemm_tile(self, c: Array, a: Array, b: Array) -> None:
        is_large = c.size >= _LARGE_ENTRIES * self._multiprocessors and len(b) >= _LEAST_DEPTH
        is_update = is_large and is_column_major(a) and not (is_column_major(b) or is_column_major(c))
        if is_update and all(map(_is_aligned, (c, a, b))):
            self._tall_dgemm.gemm(c, a, b)
        else:
            super().gemm(c, a, b)

    def _trsm_leaf(self, lower: Array, b: Array) -> None:
        if self._capability >= AMPERE and is_column_major(lower):
            trsm_leaf(self.load, lower, b)
        else:
            super()._trsm_leaf(lower, b)

    def _on_elements(self, name: str, shape: tuple[int, ...], *arguments: float | Array) -> None:
        rows, columns = shape
        grid = -(-columns // (_THREADS * _PER_THREAD)), min(rows, MAX_GRID_ROWS)
        self.load("matrix", name)(grid, (_THREADS,), rows, columns, *arguments)

    def _on_pivots(self, name: str, pivots: Array, *arguments: int | Array) -> None:
        self.load("pivots", name)((-(-len(pivots) // _THREADS),), (_THREADS,), len(pivots), pivots, *arguments)

    def generate(self, a: Array, states: Array, multipliers: Array, increments: Array) -> None:
        self._on_elements("generate", a.shape, a, a.strides[0] // WORD, states, multipliers, increments)

    def fill(self, vector: Array, value: float) -> None:
        self._on_elements("fill", (1, len(vector)), vector, value)

    def absolute(self, a: Array) -> None:
        self._on_elements("absolute", a.shape, a, a.strides[0] // WORD)

    def copy(self, to: Array, a: Array) -> None:
        if is_column_major(a):
            to, a = to.T, a.T
        if not is_column_major(to) or min(a.shape) <= 1:
            self._on_elements("move_rows", a.shape, *_strided(to), 0, *_strided(a), 0)
            return
        rows, columns = a.shape
        grid, block = (-(-columns // _TILE), min(-(-rows // _TILE), MAX_GRID_ROWS)), (_TILE, _THREADS // _TILE)
        transpose = self.load("matrix", "transpose")
        transpose(grid, block, rows, columns, to, leading_dimension(to), a, leading_dimension(a))

    def transfer(self, to: Array, a: Array) -> None:
        if a.size:
            row_bytes, runtime = WORD * a.shape[1], cupy.cuda.runtime
            views = address(to), max(to.strides[0], row_bytes), address(a), max(a.strides[0], row_bytes)
            runtime.memcpy2DAsync(*views, row_bytes, len(a), runtime.memcpyDefault, self.stream.ptr)

    def _move_rows(
        self, shape: tuple[int, ...], to: Array, targets: Array | int, a: Array, sources: Array | int
    ) -> None:
        if is_column_major(to) and is_column_major(a):
            operands = to, leading_dimension(to), targets, a, leading_dimension(a), sources
            self._on_elements("move_columns", shape[::-1], *operands)
        else:
            self._on_elements("move_rows", shape, *_strided(to), targets, *_strided(a), sources)

    def gather_rows(self, to: Array, a: Array, rows: Array) -> None:
        self._move_rows(to.shape, to, 0, a, rows)

    def scatter_rows(self, to: Array, rows: Array, a: Array) -> None:
        self._move_rows(a.shape, to, rows, a, 0)

    def _zeros(self, words: int) -> Array:
        memory = allocate(words)
        self.fill(memory, 0.0)
        return memory

    def prepare_getrf(self, rows: int, columns: int) -> None:
        if self._capability < AMPERE:
            self.cusolver.reserve(rows, columns)
            return
        if self._panel is None:
            strips = StripKernel(self.load, self._multiprocessors, self._zeros, distributed=False)
            self._panel = PanelFactor(self, strips)
        self._panel.prepare(rows)

    def getrf(self, a: Array, pivots: Array, first: int, gemm: Product | None = None) -> None:
        if self._panel:
            self._panel.getrf(a, pivots, first, gemm)
        else:
            self.cusolver.getrf(a, pivots)
            self._on_pivots("renumber_pivots", pivots, len(a), first)

    def trace_swaps(self, pivots: Array, first: int, sources: Array, targets: Array) -> None:
        self._on_pivots("trace_swaps", pivots, first, sources, targets)
