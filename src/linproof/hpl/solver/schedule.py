"""The queue of each part of a step, and what it waits for.

Every rank issues its work in an order that would also be right if each call blocked. So no queue waits for work that
is issued later, and it does not matter how the device maps queues to its hardware.
"""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import pairwise

from linproof.backends.device import Job
from linproof.hpl.solver.panel import Panel
from linproof.hpl.solver.system import System
from linproof.hpl.solver.updates import CpuUpdates, update
from linproof.hpl.solver.workspace import BACKGROUND, FOREGROUND, PANEL, STREAMING, chunk_width


class Schedule:
    """Chunks of columns keep their borders from step to step. Each block column in host memory is one chunk."""

    def __init__(self, system: System) -> None:
        problem, border, width = system.problem, system.a.border, system.a.shape[1]
        self._system, self._device, self._on_cpu = system, system.device, CpuUpdates(system)
        # A single CPU rank has no waits to overlap, and dgemm is fastest in one piece.
        overlaps = system.device.concurrent or problem.ranks > 1
        self.looks_ahead = problem.look_ahead and overlaps
        step = chunk_width(problem, width) if overlaps else problem.n + 1
        self._borders = [*range(0, border, problem.nb), *range(border, width, step)]
        self._updates: dict[int, Job] = {}
        # The inversion's many small kernels would each wait for the FP16 update, and all other ranks for them. So the
        # owner of the next panel puts off its updates until that is factored.
        self._panel_first = self.looks_ahead and problem.options.is_mixed
        self._put_off: list[tuple[Panel, slice]] = []
        # The last job of each queue that uses this step's panel buffer, and the same for the two steps before.
        self._users: dict[int, Job] = {}
        self._last_users = [{FOREGROUND: self._device.mark()}] * 2
        self._last_broadcast = self._factored = self._device.mark()

    def _chunk_of(self, columns: slice) -> int:
        return bisect_right(self._borders, columns.start)

    def chunks(self, first: int, stop: int) -> list[slice]:
        """Return the local part of the global columns [first, stop), cut at the borders of chunks."""
        local = self._system.columns.local(first, stop)
        inner = (border for border in self._borders[self._chunk_of(local) :] if border < local.stop)
        return [slice(*ends) for ends in pairwise((local.start, *inner, local.stop)) if ends[0] < ends[1]]

    @contextmanager
    def factoring(self, panel: Panel) -> Iterator[None]:
        """Run the block once the panel's buffer is free. The look-ahead update is earlier in the same queue."""
        system, device = self._system, self._device
        # A kernel of NCCL's must not wait beside the panel's kernel. The other routes take no multiprocessors.
        in_flight = [self._last_broadcast] if system.grid.row_comm.route == "nccl" else []
        with device.on_queue(system.panel_queue, [*self._last_users[0].values(), *in_flight]):
            with system.tracer.span("panel", panel.block):
                yield
            self._factored = device.mark()
        self._start_put_off_updates()

    def broadcast(self, panel: Panel) -> None:
        """Send the panel along the process row. The foreground waits until it is here, but not for the other ranks."""
        system, device = self._system, self._device
        is_owner, arrived = system.columns.owns(panel.block), None
        if system.problem.q > 1:
            with device.on_queue(
                system.broadcast_queue, [self._factored] if is_owner else self._last_users[0].values()
            ):
                with system.tracer.span("broadcast", panel.block):
                    arrived = system.grid.row_comm.bcast(panel.message, system.columns.owner(panel.block))
                self._last_broadcast = device.mark()
            self._users[system.broadcast_queue] = self._last_broadcast
        device.join(self._factored if is_owner else arrived or self._last_broadcast)

    def swapping(self, panel: Panel, columns: slice) -> AbstractContextManager[None]:
        """Run the block in the foreground, once the last update of these columns is done."""
        if (job := self._updates.pop(self._chunk_of(columns), None)) is not None:
            self._device.join(job)
        return self._system.tracer.span("swap", panel.block)

    def update_ahead(self, panel: Panel, columns: slice) -> None:
        """Update the columns of the next panel, in that panel's queue."""
        system, device = self._system, self._device
        with device.on_queue(system.panel_queue, [device.mark()]):
            update(system, panel, columns, system.queues[PANEL], device.kernels)
            self._users[system.panel_queue] = device.mark()

    def update_behind(self, panel: Panel, columns: slice) -> None:
        if self._panel_first and self._system.columns.owns(panel.block + 1):
            self._put_off.append((panel, columns))
        else:
            self._start_update(panel, columns, self._users)

    def _start_put_off_updates(self) -> None:
        if self._put_off:
            self._device.join(self._factored)
        while self._put_off:
            self._start_update(*self._put_off.pop(0), self._last_users[1])

    def _start_update(self, panel: Panel, columns: slice, users: dict[int, Job]) -> None:
        system, chunk = self._system, self._chunk_of(columns)
        if self._on_cpu.takes(panel, columns):
            job = self._on_cpu.start(panel, columns)
        else:
            queue = STREAMING[chunk % len(STREAMING)] if system.a.is_on_host(columns) else BACKGROUND
            job = users[queue] = self._device.fork(partial(update, system, panel, columns, system.queues[queue]), queue)
        self._updates[chunk] = job

    def end_step(self) -> None:
        device = self._device
        if not self.looks_ahead:
            self._join_updates()
        self._users[FOREGROUND] = device.mark()
        previous = self._last_users[1] if self.looks_ahead else self._last_users[1] | self._users
        self._last_users, self._users = [previous, self._users], {}
        device.limit_run_ahead()

    def _join_updates(self) -> None:
        while self._updates:
            self._device.join(self._updates.popitem()[1])

    def finish(self) -> None:
        """Make the foreground wait for all the work."""
        self._start_put_off_updates()
        self._join_updates()
        for job in (job for users in self._last_users for job in users.values()):
            self._device.join(job)
