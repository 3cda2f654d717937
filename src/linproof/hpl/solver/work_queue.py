"""The products of one of the device's queues, in the run's math mode, and the scratch memory that they take."""

from collections.abc import Iterator

from linproof.backends.device import Array, Device, Kernels, Product
from linproof.hpl.problem import Problem
from linproof.hpl.solver.emulation import Emulation
from linproof.hpl.solver.matrix import cuts, row_major
from linproof.hpl.solver.mixed_matrix import Scales
from linproof.hpl.solver.workspace import LEAST_EMULATED, QueueLayout


class WorkQueue:
    """One queue's scratch: a tile for the host's columns, and room for an emulated product."""

    def __init__(self, problem: Problem, device: Device, layout: QueueLayout, scratch: Array) -> None:
        self.staged_rows, self.staging = layout.staged_rows, scratch[: layout.staging]
        self._scales = Scales.of(problem) if problem.options.is_mixed else None
        self._emulation = Emulation(device, layout.tiling, scratch[layout.staging :]) if layout.tiling else None
        self._emulated_depth = layout.tiling.depth if layout.tiling else 0

    def gemm(self, kernels: Kernels, c: Array, a: Array, b: Array) -> None:
        """Compute C -= A B. In a mixed solve A and B are rounded, and A has the scale of L21."""
        if self._scales:
            kernels.mixed.gemm(c, a, b, -1 / self._scales.lower, 1.0)
        elif self._emulation:
            self._emulation.gemm(kernels.integers, c, a, b)
        else:
            kernels.gemm(c, a, b)

    def inner_gemm(self, kernels: Kernels) -> Product | None:
        """Return the product for panels and triangular solves, or None if all their products are plain dgemm."""

        def gemm(c: Array, a: Array, b: Array) -> None:
            if min(*c.shape, len(b)) >= LEAST_EMULATED:
                self.gemm(kernels, c, a, b)
            else:
                kernels.gemm(c, a, b)

        return gemm if self._emulated_depth > LEAST_EMULATED else None

    def staged(self, kernels: Kernels, on_host: Array) -> Iterator[tuple[slice, Array]]:
        """Copy a block column from the host to the device, a tile at a time. Yield each tile's rows and its copy."""
        for rows in cuts(len(on_host), self.staged_rows):
            tile = row_major(self.staging, *on_host[rows].shape)
            kernels.transfer(tile, on_host[rows])
            yield rows, tile
