"""The CPU's part of a hybrid update: the last of the host's block columns, which stay there longest."""

import time
from collections.abc import Callable
from functools import partial

from linproof.backends.device import Job, Kernels
from linproof.hpl.problem import worthwhile_cpu_share
from linproof.hpl.solver.matrix import column_major, row_major
from linproof.hpl.solver.panel import Panel
from linproof.hpl.solver.system import System
from linproof.hpl.solver.workspace import STREAMING

_TIMINGS = 3


class CpuShare:
    def __init__(self, system: System) -> None:
        self._system = system
        self._sent: Panel | None = None

    def _is_within(self, share: float, panel: Panel, columns: slice) -> bool:
        """A share is of all my trailing columns, in whole blocks."""
        system, nb = self._system, self._system.problem.nb
        blocks = round(share * (system.a.shape[1] - system.columns.before(panel.stop)) / nb)
        return bool(system.a.border - blocks * nb <= columns.start < system.a.border)

    def takes(self, panel: Panel, columns: slice) -> bool:
        return self._is_within(self._system.problem.cpu_share, panel, columns)

    def start(self, panel: Panel, columns: slice) -> Job:
        system, kernels = self._system, self._system.kernels
        if self._sent is not panel:
            self._sent = panel
            kernels.transfer(panel.stack_in(system.host.mapped).T, panel.stack_in(system.memory).T)
        solves = self._is_within(system.problem.cpu_solve_share, panel, columns)
        if not solves:
            kernels.solve_lower(panel.top, system.u[: panel.width, columns])
        u12 = row_major(system.host.mapped["u"], panel.width, system.a.border)[:, columns]
        kernels.transfer(u12, system.u[: panel.width, columns])
        return system.device.fork_on_cpu(partial(self._update, panel, columns, solves))

    def _update(self, panel: Panel, columns: slice, solves: bool, kernels: Kernels) -> None:
        own, border = self._system.host.own, self._system.a.border
        a = row_major(own["matrix"], self._system.a.shape[0], border)[:, columns]
        u12, stack = row_major(own["u"], panel.width, border)[:, columns], panel.stack_in(own)
        if solves:
            kernels.solve_lower(stack[: panel.width], u12)  # U12 = L11^-1 A12
        if panel.is_root:
            kernels.copy(a[panel.active][: panel.width], u12)
        kernels.subtract_product(a[panel.trailing], stack[panel.width :], u12)  # A22 -= L21 U12


def _measured_share(system: System) -> float:
    """Both update a tile of zeros, on which a GPU draws less power and so looks its best."""
    device, lane, width = system.device, system.lanes[STREAMING[0]], system.problem.width
    rows, own = lane.staged_rows, system.host.own
    on_device = lane.staging, system.memory["even_panel"], system.memory["u"]
    on_cpu = own["matrix"][: len(lane.staging)], own["even_panel"], own["u"]
    for on_either in zip(on_device, on_cpu, strict=True):
        system.kernels.fill(on_either[0], 0.0)
        on_either[1].fill(0.0)

    def seconds(fork: Callable[[], Job]) -> float:
        device.synchronize()
        start = time.perf_counter()
        device.join(fork())
        device.synchronize()
        return time.perf_counter() - start

    theirs, ours = (
        (row_major(c, rows, width), column_major(a, rows, width), row_major(b, width, width))
        for c, a, b in (on_device, on_cpu)
    )
    forks = (
        partial(device.fork, lambda kernels: lane.subtract_product(kernels, *theirs), STREAMING[0]),
        partial(device.fork_on_cpu, lambda kernels: kernels.subtract_product(*ours)),
    )
    gpu_rate, cpu_rate = (1 / min(seconds(fork) for _ in range(_TIMINGS)) for fork in forks)
    return worthwhile_cpu_share(cpu_rate, gpu_rate)


def measure_cpu_share(system: System) -> float:
    """That of the rank whose CPU can take least. All ranks call it, and it spoils the matrix."""
    system.grid.team.barrier()
    mine = _measured_share(system) if system.a.border and system.a.shape[0] else None
    return min((share for share in system.grid.team.allgather(mine) if share is not None), default=0.0)
