"""A panel's getrf and trsm on Ampere and later. A panel is halved recursively, down to strips for one kernel."""

from linproof.backends.blas import leading_dimension
from linproof.backends.cuda.kernel_launch import Loader, element_strides
from linproof.backends.cuda.strip import StripKernel
from linproof.backends.device import Array, Kernels, Product
from linproof.backends.memory import STRIP

# This must match kernels/panel.cu.
_REORDERED_COLUMNS = 4
# These must match kernels/triangle.cu.
_SIDE, TRIANGLE_LEAF = 32, 256


def trsm_leaf(load: Loader, lower: Array, b: Array) -> None:
    """Compute B = L^-1 B, for a column-major L of at most TRIANGLE_LEAF rows."""
    rows, columns = b.shape
    grid, block = (-(-columns // _SIDE),), (-(-rows // _SIDE) * _SIDE,)
    load("triangle", "solve_lower")(grid, block, rows, columns, lower, leading_dimension(lower), b, *element_strides(b))


class PanelFactor:
    """getrf for a panel that is all on one GPU."""

    def __init__(self, kernels: Kernels, strips: StripKernel) -> None:
        self._kernels, self._strips = kernels, strips
        self._reorder = strips.kernel(strips.shape_for(1), "reorder")
        self.prepare = strips.prepare

    def getrf(self, a: Array, pivots: Array, first: int, gemm: Product | None = None) -> None:
        self._factor(a, pivots, first, gemm, 0, a.shape[1])

    def _factor(self, a: Array, pivots: Array, first: int, gemm: Product | None, left: int, right: int) -> None:
        if right - left <= STRIP:
            self._factor_strip(a[left:], pivots, first, left, right)
            return
        middle = left + -(-(right - left) // (2 * STRIP)) * STRIP
        self._factor(a, pivots, first, gemm, left, middle)
        u12 = a[left:middle, middle:right]
        self._kernels.trsm(a[left:middle, left:middle], u12, gemm)  # U12 = L11^-1 A12
        (gemm or self._kernels.gemm)(a[middle:, middle:right], a[middle:, left:middle], u12)  # A22 -= L21 U12
        self._factor(a, pivots, first, gemm, middle, right)

    def _factor_strip(self, a: Array, pivots: Array, first: int, left: int, right: int) -> None:
        """Factor a strip. `a` is the whole panel from the strip's diagonal down, since the swaps cover all columns."""
        (rows, columns), strips = a.shape, self._strips
        strips.factor(strips.shape_for(rows), a[:, left:right], pivots[left:], first + left)
        grid = (-(-columns // _REORDERED_COLUMNS),)
        self._reorder(grid, (2 * STRIP,), columns, a, a.strides[1] // a.itemsize, strips.moves)
