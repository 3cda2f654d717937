"""A panel's getrf and trsm on Ampere and later. A panel is halved recursively, down to strips for one kernel."""

from linproof.backends.blas import leading_dimension
from linproof.backends.cuda.kernel_launch import Kernel, Loader, element_strides
from linproof.backends.device import Array, Kernels

# These must match kernels/panel.cu.
_THREADS, _STRIP, _MOST_BLOCKS, _REORDERED_COLUMNS = 256, 128, 160, 4
# The scratch holds two mailboxes of 16-byte packets, and the row moves.
SCRATCH_WORDS = 2 * _MOST_BLOCKS * 33 * 2 + _STRIP
# The rows and columns that a thread holds. The first that has room for the panel is the fastest.
_SHAPES = ((1, 32), (2, 32), (3, 32), (6, 16))
# These must match kernels/triangle.cu.
_SIDE, TRIANGLE_LEAF = 32, 256


def trsm_leaf(load: Loader, lower: Array, b: Array) -> None:
    """Compute B = L^-1 B, for a column-major L of at most TRIANGLE_LEAF rows."""
    rows, columns = b.shape
    grid, block = (-(-columns // _SIDE),), (-(-rows // _SIDE) * _SIDE,)
    load("triangle", "solve_lower")(grid, block, rows, columns, lower, leading_dimension(lower), b, *element_strides(b))


class PanelFactor:
    def __init__(self, load: Loader, kernels: Kernels, multiprocessors: int, zeros: Array) -> None:
        self._load, self._kernels = load, kernels
        self._moves, self._mailboxes = zeros[:_STRIP], zeros[_STRIP:]
        # All blocks must run at once.
        self._threads = _THREADS * min(multiprocessors, _MOST_BLOCKS)
        self.most_rows = self._threads * _SHAPES[-1][0]
        self._tag = 1

    def _kernel(self, shape: tuple[int, int], name: str = "factor_strip") -> Kernel:
        return self._load("panel", name, f"-DROWS={shape[0]}", f"-DWIDTH={shape[1]}", cooperative=name != "reorder")

    def prepare(self, rows: int) -> None:
        """Compile the kernels for panels up to this height."""
        for shape in _SHAPES:
            self._kernel(shape)
            if rows <= shape[0] * self._threads:
                return

    def getrf(self, a: Array, pivots: Array, first: int) -> None:
        self._factor(a, pivots, first, 0, a.shape[1])

    def _factor(self, a: Array, pivots: Array, first: int, left: int, right: int) -> None:
        if right - left <= _STRIP:
            self._factor_strip(a[left:], pivots, first, left, right)
            return
        middle = left + -(-(right - left) // (2 * _STRIP)) * _STRIP
        self._factor(a, pivots, first, left, middle)
        u12 = a[left:middle, middle:right]
        self._kernels.trsm(a[left:middle, left:middle], u12)  # U12 = L11^-1 A12
        self._kernels.gemm(a[middle:, middle:right], a[middle:, left:middle], u12)  # A22 -= L21 U12
        self._factor(a, pivots, first, middle, right)

    def _factor_strip(self, a: Array, pivots: Array, first: int, left: int, right: int) -> None:
        """Factor a strip. `a` is the whole panel from the strip's diagonal down, since the swaps cover all columns."""
        (rows, columns), stride = a.shape, a.strides[1] // a.itemsize
        shape = next(each for each in _SHAPES if rows <= each[0] * self._threads)
        strip = rows, right - left, a[:, left:], stride, pivots[left:], first + left
        blocks = -(-rows // (_THREADS * shape[0]))
        self._kernel(shape)((blocks,), (_THREADS,), *strip, self._moves, self._mailboxes, self._tag)
        self._tag += right - left
        reorder = self._kernel(_SHAPES[0], "reorder")
        reorder((-(-columns // _REORDERED_COLUMNS),), (2 * _STRIP,), columns, a, stride, self._moves)
