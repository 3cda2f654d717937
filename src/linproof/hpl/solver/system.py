"""One rank's share of [A | b], and the buffers that solving it takes."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from linproof.backends.comm.base import Grid
from linproof.backends.device import Array, Device, HostArray
from linproof.hpl.problem import Problem
from linproof.hpl.solver import generator
from linproof.hpl.solver.cyclic import Axis
from linproof.hpl.solver.lanes import Lane
from linproof.hpl.solver.matrix import SplitMatrix, carve, row_major
from linproof.hpl.solver.workspace import STRIP, buffers, host_buffers, lane_layouts, share_of


def _global_indices(axis: Axis, stop: int) -> HostArray:
    return np.fromiter(chain.from_iterable(axis.runs(stop)), np.int64)


class HostSide(NamedTuple):
    """A hybrid run's buffers in host memory, by name: as the device addresses them, and as the CPU does."""

    mapped: dict[str, Array]
    own: dict[str, HostArray]


class System:
    """`a` is the local part of [A | b], with b as global column N.

    It is row-major, so that a row exchange moves contiguous memory and the update is the NT form of dgemm.
    """

    def __init__(self, problem: Problem, device: Device, grid: Grid) -> None:
        self.problem, self.device, self.grid = problem, device, grid
        self.kernels = device.kernels
        row, column = problem.position(grid.team.rank)
        self.rows = Axis(problem.nb, problem.p, row)
        self.columns = Axis(problem.nb, problem.q, column)
        self.global_rows = _global_indices(self.rows, problem.n)
        self.global_columns = _global_indices(self.columns, problem.n + 1)

        sizes, host_sizes = buffers(problem, row, column), host_buffers(problem, row, column)
        height, width, on_host = share = share_of(problem, row, column)
        self.memory = dict(zip(sizes._fields, carve(device.allocate(sum(sizes)), sizes), strict=True))
        views = device.allocate_mapped(sum(host_sizes)) if on_host else (self.memory["x"],) * 2
        self.host = HostSide(*(dict(zip(host_sizes._fields, carve(view, host_sizes), strict=True)) for view in views))
        self.a = SplitMatrix(
            row_major(self.host.mapped["matrix"], height, on_host) if on_host else None,
            row_major(self.memory["matrix"], height, width - on_host),
        )
        self.u = row_major(self.memory["u"], problem.width, width)
        self.x = self.memory["x"][:width]
        layouts = lane_layouts(problem, share)
        scratches = carve(self.memory["lanes"], [layout.words for layout in layouts])
        self.lanes = [Lane(device, *each) for each in zip(layouts, scratches, strict=True)]
        device.prepare_lanes(len(self.lanes))
        if problem.n:
            device.prepare_factor(problem.n, problem.width if problem.p == 1 else min(problem.width, STRIP))

    def vectors(self, *lengths: int) -> list[Array]:
        """Scratch: up to two vectors as long as the local rows, and two as long as the local columns."""
        return carve(self.memory["vectors"], lengths)

    def generate(self) -> None:
        states = generator.first_column_states(self.global_rows)
        on_host = (states, *generator.column_jumps(self.global_columns, self.problem.n))
        on_device = [vector.view(np.uint64) for vector in self.vectors(*map(len, on_host))]
        for to, host in zip(on_device, on_host, strict=True):
            self.device.upload(to, host)
        states, multipliers, increments = on_device
        for columns in self.a.sides(0, self.a.shape[1]):
            self.kernels.generate(self.a[:, columns], states, multipliers[columns], increments[columns])
