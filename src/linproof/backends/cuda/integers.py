"""The steps of an emulated product on a GPU: cuBLAS's INT8 product, and kernels that any GPU can run."""

from collections.abc import Callable

from linproof.backends.cuda.kernel_launch import MAX_GRID_ROWS, Loader, strides_of
from linproof.backends.device import Array

# As in kernels/emulation.cu.
_THREADS, _LINES, _RUN = 256, 32, 16
_ROWS_A_THREAD = 4


class CudaIntegerKernels:
    # cuBLAS multiplies only signed bytes.
    least_residue = -128

    def __init__(self, load: Loader, multiply_bytes: Callable[[Array, Array, Array], None]) -> None:
        self._load, self._multiply_bytes = load, multiply_bytes

    def _launch(self, name: str, across: int, down: int, *arguments: float | Array) -> None:
        self._load("emulation", name)((across, min(down, MAX_GRID_ROWS)), (_THREADS,), *arguments)

    def exponents(self, to: Array, lines: Array, most: float) -> None:
        self._launch("exponents", -(-len(lines) // _LINES), 1, *lines.shape, to, lines, *strides_of(lines), most)

    def residues(self, to: Array, lines: Array, exponents: Array) -> None:
        grid = -(-to.shape[1] // _LINES), -(-to.shape[2] // (_RUN * _THREADS // _LINES))
        shapes = *lines.shape, *to.shape
        self._launch("residues", *grid, *shapes, to, lines, *strides_of(lines), exponents, self.least_residue)

    def multiply(self, to: Array, a: Array, b: Array, sums: Array) -> None:
        fours = sums.size // 4
        for m in range(len(to)):
            self._multiply_bytes(sums, a[m], b[m])
            self._launch("reduce", -(-fours // _THREADS), 1, fours, to[m], sums, m)

    def subtract_rebuilt(
        self, c: Array, products: Array, weights: Array, unit: float, of_rows: Array, of_columns: Array
    ) -> None:
        rows, columns = c.shape
        arguments: list[float | Array] = [rows, columns, len(products), c, strides_of(c)[0], products]
        arguments += [*(stride // 4 for stride in products.strides[:2]), weights, unit, of_rows, of_columns]
        self._launch("subtract_rebuilt", -(-columns // (4 * _THREADS)), -(-rows // _ROWS_A_THREAD), *arguments)
