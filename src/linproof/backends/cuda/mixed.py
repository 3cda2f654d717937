"""The operations of a mixed-precision solve on a GPU: cuBLAS's products on the tensor cores, and kernels/mixed.cu."""

from collections.abc import Callable

from linproof.backends.cuda.kernel_launch import Loader, element_strides
from linproof.backends.device import Array
from linproof.backends.mixed import Entries, MixedKernels

# These must match kernels/mixed.cu.
_THREADS, _TILE, _STORED_ROWS, _GENERATED_ROWS, _LEAF, _LEAF_THREADS = 256, 64, 4, 8, 128, 512


class CudaMixedKernels(MixedKernels):
    leaf = _LEAF

    def __init__(self, load: Loader, multiply: Callable[[Array, Array, Array, float, float], None]) -> None:
        """`multiply` takes the arguments of `gemm`."""
        self._load, self._multiply = load, multiply

    def _on_tiles(self, name: str, shape: tuple[int, ...], *arguments: float | Array) -> None:
        rows, columns = shape
        grid = (-(-columns // _TILE) * -(-rows // _TILE),)
        self._load("mixed", name)(grid, (_THREADS,), rows, columns, *arguments)

    def generate(self, a: Array, entries: Entries) -> None:
        self._on_tiles("generate", a.shape, a, element_strides(a)[0], *entries)

    def multiply_generated(self, y: Array, magnitudes: Array, entries: Entries, x: Array) -> None:
        kernel = self._load("mixed", "multiply_generated")
        kernel((-(-len(y) // _GENERATED_ROWS),), (_THREADS,), len(y), len(x), y, magnitudes, *entries, x)

    def gemv(self, y: Array, a: Array, x: Array, *, add: bool = False) -> None:
        kernel = self._load("mixed", "multiply_stored")
        kernel((-(-len(y) // _STORED_ROWS),), (_THREADS,), *a.shape, y, a, element_strides(a)[0], x, int(add))

    def round(self, to: Array, a: Array, scale: float) -> None:
        self._on_tiles("round_to_half", a.shape, to, *element_strides(to), a, element_strides(a)[0], scale)

    def gemm(self, c: Array, a: Array, b: Array, alpha: float, beta: float) -> None:
        if c.size:
            self._multiply(c, a, b, alpha, beta)

    def invert_leaf(self, a: Array) -> None:
        self._load("mixed", "invert")((1,), (_LEAF_THREADS,), len(a), a, element_strides(a)[0])
