"""One rank's part of [A | b], and the buffers that solving it takes."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from linproof.backends.comm.base import ColumnWork, DeviceComm, Grid
from linproof.backends.device import Array, Device, HostArray, Kernels
from linproof.hpl.problem import Problem
from linproof.hpl.solver import generator
from linproof.hpl.solver.matrix import Axis, SplitMatrix, carve, row_major
from linproof.hpl.solver.mixed_matrix import MixedMatrix
from linproof.hpl.solver.tracing import Tracer
from linproof.hpl.solver.work_queue import WorkQueue
from linproof.hpl.solver.workspace import (
    BROADCAST,
    FOREGROUND,
    GATHERED_STRIP,
    PANEL,
    PRIORITIES,
    HostBuffers,
    OwnBuffers,
    SharedBuffers,
    host_buffers,
    local_part,
    own_buffers,
    queue_layouts,
    shared_buffers,
)


class HostSide(NamedTuple):
    """A hybrid run's buffers in host memory, by name: as the device addresses them, and as the CPU does."""

    mapped: dict[str, Array]
    on_cpu: dict[str, HostArray]


def _global_indices(axis: Axis, stop: int) -> HostArray:
    return np.fromiter(chain.from_iterable(axis.runs(stop)), np.int64)


def _named(memory: Array, sizes: SharedBuffers | OwnBuffers | HostBuffers) -> dict[str, Array]:
    return dict(zip(sizes._fields, carve(memory, sizes), strict=True))


class System:
    """A linear system on one rank. `a` is the local part of [A | b], with b as global column N.

    It is row-major, so that a row exchange moves contiguous memory and the update is the NT form of dgemm.
    In a mixed solve it is in FP32 and lacks b, and `mixed` generates A and b in FP64.
    """

    def __init__(self, problem: Problem, device: Device, grid: Grid) -> None:
        self.problem, self.device, self.grid = problem, device, grid
        self.tracer = Tracer()
        row, column = problem.position(grid.comm.rank)
        self.rows = Axis(problem.nb, problem.p, row)
        self.columns = Axis(problem.nb, problem.q, column)
        self.global_rows = _global_indices(self.rows, problem.n)
        self.global_columns = _global_indices(self.columns, problem.stored_columns)

        shared, own = shared_buffers(problem), own_buffers(problem, row, column)
        host_sizes = host_buffers(problem, row, column)
        height, width, on_host = part = local_part(problem, row, column)
        self.memory = _named((grid.allocate_shared or device.allocate)(sum(shared)), shared)
        self.memory |= _named(device.allocate(sum(own)), own)
        views = device.allocate_mapped(sum(host_sizes)) if on_host else (self.memory["x"],) * 2
        self.host = HostSide(*(_named(view, host_sizes) for view in views))
        self.a = SplitMatrix(
            row_major(self.host.mapped["matrix"], height, on_host) if on_host else None,
            row_major(self.memory["matrix"], height, width - on_host, problem.entry_bytes),
        )
        self.x = self.memory["x"][:width]
        layouts = queue_layouts(problem, part)
        scratches = carve(self.memory["queues"], [layout.words for layout in layouts])
        self.queues = [WorkQueue(problem, device, *each) for each in zip(layouts, scratches, strict=True)]
        device.prepare_queues(PRIORITIES[: len(self.queues)])
        # The host waits for a message over MPI, so another queue would only add waits between queues.
        self.broadcast_queue = BROADCAST if grid.row_comm.route in ("peer", "nccl") else FOREGROUND
        # A column that has only one channel must send the messages of panels and of row swaps in one order.
        has_own_queue = grid.panel_channel if problem.p > 1 else self.broadcast_queue == BROADCAST
        self.panel_queue = PANEL if has_own_queue else FOREGROUND
        # GPUs that gather panels may take turns or stage their messages. A second exchange would cost them more.
        self.shares_solve = problem.p > 1 and (problem.distributed_panel or not device.concurrent)
        self.mixed: MixedMatrix | None = None
        self.row_numbers: dict[int, Array] = {}
        if problem.options.is_mixed:
            indices = self.global_rows, self.global_columns
            self.mixed = MixedMatrix(problem, device, grid.comm, indices, self.memory["vectors"])
            self.u = row_major(self.memory["rounded_u"], width, problem.width, problem.operand_bytes).T
        else:
            self.u = row_major(self.memory["u"], problem.width, width)
            self.row_numbers = self._upload_row_numbers()
            if problem.n:
                with device.on_queue(self.panel_queue):
                    self._prepare_getrf()

    @property
    def kernels(self) -> Kernels:
        """The kernels of the device's current queue."""
        return self.device.kernels

    @property
    def panel_comm(self) -> DeviceComm:
        """The process column's channel for the messages of a panel."""
        return self.grid.panel_channel[0] if self.grid.panel_channel else self.grid.column_comm

    @property
    def _gathers_strips(self) -> bool:
        return self.problem.p > 1 and not self.problem.distributed_panel

    def _upload_row_numbers(self) -> dict[int, Array]:
        """Return the global numbers of this process row's rows, or of every one's if strips are gathered."""
        processes = range(self.problem.p) if self._gathers_strips else [self.rows.me]
        numbers = [_global_indices(self.rows.seen_by(process), self.problem.n) for process in processes]
        on_device = carve(self.memory["row_numbers"].view(np.int64), list(map(len, numbers)))
        for to, host in zip(on_device, numbers, strict=True):
            self.device.upload(to, host)
        return dict(zip(processes, on_device, strict=True))

    def _prepare_getrf(self) -> None:
        problem = self.problem
        if problem.p == 1:
            self.kernels.prepare_getrf(problem.n, problem.width)
        elif self._gathers_strips:
            self.kernels.prepare_getrf(problem.n, min(problem.width, GATHERED_STRIP))
        else:
            assert self.grid.pivot_comm
            self.grid.pivot_comm.prepare_getrf(ColumnWork(self.rows.seen_by(0).before(problem.n), self.a.shape[1]))

    def vectors(self, *lengths: int) -> list[Array]:
        """Return scratch vectors: up to two as long as the local rows, and two as long as the local columns."""
        return carve(self.memory["vectors"], lengths)

    def generate(self) -> None:
        if self.mixed:
            self.mixed.store(self.a[:, :])
            return
        states = generator.first_column_states(self.global_rows, self.problem.options.seed)
        on_host = (states, *generator.column_jumps(self.global_columns, self.problem.n))
        on_device = [vector.view(np.uint64) for vector in self.vectors(*map(len, on_host))]
        for to, host in zip(on_device, on_host, strict=True):
            self.device.upload(to, host)
        states, multipliers, increments = on_device
        for columns in self.a.sides(0, self.a.shape[1]):
            self.kernels.generate(self.a[:, columns], states, multipliers[columns], increments[columns])
