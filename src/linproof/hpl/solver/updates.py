"""The trailing update of one chunk of columns, on the device or, in a hybrid run, on the CPU."""

import time
from collections.abc import Callable
from functools import partial

from linproof.backends.device import Job, Kernels
from linproof.hpl.problem import worthwhile_cpu_share
from linproof.hpl.solver.matrix import column_major, row_major
from linproof.hpl.solver.panel import Panel
from linproof.hpl.solver.system import System
from linproof.hpl.solver.work_queue import WorkQueue
from linproof.hpl.solver.workspace import STREAMING

_TIMINGS = 3


def update(system: System, panel: Panel, columns: slice, queue: WorkQueue, kernels: Kernels) -> None:
    u12, a22 = system.u[: panel.width, columns], system.a[panel.trailing, columns]
    if not (system.shares_solve or system.mixed):
        with system.tracer.span("solve", panel.block):
            kernels.trsm(panel.top, u12, queue.inner_gemm(kernels))  # U12 = L11^-1 A12
    is_on_host = system.a.is_on_host(columns)
    with system.tracer.span("update", panel.block, 2.0 * a22.size * panel.width):
        # A mixed solve's U12 is A12, which the matrix has already.
        if panel.is_root and not system.mixed:
            (kernels.transfer if is_on_host else kernels.copy)(system.a[panel.active, columns][: panel.width], u12)
        if not is_on_host:
            queue.gemm(kernels, a22, panel.below, u12)  # A22 -= L21 U12
            return
        for rows, tile in queue.staged(kernels, a22):
            queue.gemm(kernels, tile, panel.below[rows], u12)
            kernels.transfer(a22[rows], tile)


class CpuUpdates:
    """The CPU's share of the updates in a hybrid run."""

    def __init__(self, system: System) -> None:
        self._system = system
        self._panel_on_host: Panel | None = None

    def takes(self, panel: Panel, columns: slice) -> bool:
        return self._in_cpu_share(self._system.problem.cpu_share, panel, columns)

    def _in_cpu_share(self, share: float, panel: Panel, columns: slice) -> bool:
        """The CPU takes `share` of the local trailing columns: the host's last blocks, which stay there longest."""
        system, nb = self._system, self._system.problem.nb
        blocks = round(share * (system.a.shape[1] - system.columns.before(panel.stop)) / nb)
        return bool(system.a.border - blocks * nb <= columns.start < system.a.border)

    def start(self, panel: Panel, columns: slice) -> Job:
        system, kernels = self._system, self._system.kernels
        if self._panel_on_host is not panel:
            self._panel_on_host = panel
            kernels.transfer(panel.stack_in(system.host.mapped).T, panel.stack_in(system.memory).T)
        solves = not system.shares_solve and self._in_cpu_share(system.problem.cpu_solve_share, panel, columns)
        if not (system.shares_solve or solves):
            kernels.trsm(panel.top, system.u[: panel.width, columns])
        u12 = row_major(system.host.mapped["u"], panel.width, system.a.border)[:, columns]
        kernels.transfer(u12, system.u[: panel.width, columns])
        return system.device.fork_on_cpu(partial(self._update_on_cpu, panel, columns, solves))

    def _update_on_cpu(self, panel: Panel, columns: slice, solves: bool, kernels: Kernels) -> None:
        host, border = self._system.host.on_cpu, self._system.a.border
        a = row_major(host["matrix"], self._system.a.shape[0], border)[:, columns]
        u12, stack = row_major(host["u"], panel.width, border)[:, columns], panel.stack_in(host)
        if solves:
            kernels.trsm(stack[: panel.width], u12)  # U12 = L11^-1 A12
        if panel.is_root:
            kernels.copy(a[panel.active][: panel.width], u12)
        kernels.gemm(a[panel.trailing], stack[panel.width :], u12)  # A22 -= L21 U12


def _measured_share(system: System) -> float:
    """Time one tile on the GPU and on the CPU. It holds zeros, on which a GPU draws less power and is fastest."""
    device, queue, width = system.device, system.queues[STREAMING[0]], system.problem.width
    rows, host = queue.staged_rows, system.host.on_cpu
    on_device = queue.staging, system.memory["even_panel"], system.memory["u"]
    on_cpu = host["matrix"][: len(queue.staging)], host["even_panel"], host["u"]
    for device_buffer, cpu_buffer in zip(on_device, on_cpu, strict=True):
        system.kernels.fill(device_buffer, 0.0)
        cpu_buffer.fill(0.0)

    def seconds(fork: Callable[[], Job]) -> float:
        device.synchronize()
        start = time.perf_counter()
        device.join(fork())
        device.synchronize()
        return time.perf_counter() - start

    device_operands, cpu_operands = (
        (row_major(c, rows, width), column_major(a, rows, width), row_major(b, width, width))
        for c, a, b in (on_device, on_cpu)
    )
    forks = (
        partial(device.fork, lambda kernels: queue.gemm(kernels, *device_operands), STREAMING[0]),
        partial(device.fork_on_cpu, lambda kernels: kernels.gemm(*cpu_operands)),
    )
    gpu_rate, cpu_rate = (1 / min(seconds(fork) for _ in range(_TIMINGS)) for fork in forks)
    return worthwhile_cpu_share(cpu_rate, gpu_rate)


def measure_cpu_share(system: System) -> float:
    """Return the smallest CPU share of any rank. It overwrites the matrix, and takes a barrier and an allgather."""
    system.grid.comm.barrier()
    local = _measured_share(system) if system.a.border and system.a.shape[0] else None
    return min((share for share in system.grid.comm.allgather(local) if share is not None), default=0.0)
