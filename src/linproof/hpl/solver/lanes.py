"""What one queue of work needs for itself: a tile for the host's columns, and an emulated product's scratch."""

from collections.abc import Iterator

from linproof.backends.device import Array, Device, Kernels
from linproof.hpl.solver.emulation import Emulation
from linproof.hpl.solver.matrix import cuts, row_major
from linproof.hpl.solver.workspace import LaneLayout


class Lane:
    def __init__(self, device: Device, layout: LaneLayout, scratch: Array) -> None:
        self.staged_rows, self.staging = layout.staged_rows, scratch[: layout.staging]
        self._emulation = Emulation(device, layout.tiling, scratch[layout.staging :]) if layout.tiling else None

    def subtract_product(self, kernels: Kernels, c: Array, a: Array, b: Array) -> None:
        """C -= A B, in the run's arithmetic."""
        if self._emulation:
            self._emulation.subtract_product(kernels.integers, c, a, b)
        else:
            kernels.subtract_product(c, a, b)

    def staged(self, kernels: Kernels, on_host: Array) -> Iterator[tuple[slice, Array]]:
        """One block column's rows, a tile at a time, with their copy on the device."""
        for rows in cuts(len(on_host), self.staged_rows):
            tile = row_major(self.staging, *on_host[rows].shape)
            kernels.transfer(tile, on_host[rows])
            yield rows, tile
