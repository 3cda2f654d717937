"""Running one test on one rank: allocate, generate, solve, check and record."""

import hashlib
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, get_args

from msgspec.structs import replace

from linproof.backends.backend import Backend
from linproof.backends.comm.base import Grid, Transport
from linproof.core.version import __version__
from linproof.hardware.live import sysroot
from linproof.hardware.machine import Gpu
from linproof.hardware.node_meter import NodeMeter, NodePower
from linproof.hardware.nvidia.data_sheets import data_sheet_gflops
from linproof.hardware.nvidia.meter import Meter
from linproof.hardware.nvidia.visibility import board_of
from linproof.hpl.events import Stage
from linproof.hpl.plan.record import Plan
from linproof.hpl.problem import Problem
from linproof.hpl.result import GpuUsage, Result
from linproof.hpl.solver.linpack import solve, verify, warm_up
from linproof.hpl.solver.system import System
from linproof.hpl.solver.tracing import RecordingTracer
from linproof.hpl.solver.updates import measure_cpu_share
from linproof.hpl.timeline import Span
from linproof.launch.resources import RankResources

# The energy counter moves about ten times a second, so a shorter solve cannot be measured with it.
_SHORTEST_METERED_SECONDS = 1.0


class _RankReport(NamedTuple):
    numerics: str
    routes: set[str]
    gpu: GpuUsage | None
    node_power: NodePower | None
    position: tuple[int, int]
    row_route: str | None
    column_route: str | None
    pivot_route: str


class ProblemRunner:
    """Runs a plan's tests on one rank, and remembers its warm-ups and measured CPU shares."""

    def __init__(self, plan: Plan, backend: Backend, here: RankResources, gpu: Gpu | None) -> None:
        self._plan, self._backend, self._here, self._gpu = plan, backend, here, gpu
        # Whether solves are traced, and this rank's timeline of the last one.
        self.traces, self.timeline = False, list[Span]()
        self._warmed: set[tuple[object, ...]] = set()
        self._forecasts = {each.shape: each for each in plan.forecasts}
        # A share is measured once for each shape, so that repeated tests give the same bits.
        self._cpu_shares: dict[tuple[int, int, int, int], float] = {}

    def system_for(self, test: Problem, grid: Grid) -> System:
        """Allocate the system, in the plan's math mode and with its share of the host."""
        hybrid, planned = self._plan.hybrid, self._forecasts.get(test.shape)
        problem = replace(test, options=self._plan.solver, distributed_panel=grid.pivot_comm is not None)
        problem = replace(problem, half_operands=self._plan.device == "gpu")
        if not (hybrid and planned):
            return System(problem, self._backend.device, grid)
        problem = hybrid.sharing(replace(problem, host_blocks=planned.host_blocks), planned.cpu_share)
        system = System(problem, self._backend.device, grid)
        if planned.cpu_share and hybrid.cpu_share is None:
            if test.shape not in self._cpu_shares:
                self._cpu_shares[test.shape] = measure_cpu_share(system)
            system.problem = hybrid.sharing(problem, self._cpu_shares[test.shape])
        return system

    def run(self, test: Problem, grid: Grid, threshold: float, on_progress: Callable[[Stage, float], None]) -> Result:
        """Run a test on all ranks of the grid. `on_progress` gets each stage, and the fraction of the solve done."""
        on_progress("starting", 0.0)
        system = self.system_for(test, grid)
        problem = system.problem
        if self._backend.needs_warm_up and (problem.shape, problem.look_ahead) not in self._warmed:
            self._warmed.add((problem.shape, problem.look_ahead))
            warm_up(system, lambda: on_progress("warming up", 0.0))
        on_progress("generating", 0.0)
        if self.traces:
            system.tracer = RecordingTracer(system.device)
        system.generate()
        system.device.synchronize()
        grid.comm.barrier()

        with (
            NodeMeter(sysroot() if grid.comm.rank == self._here.node else None) as node_meter,
            Meter(board_of(self._here.machine, self._gpu).uuid if self._gpu else None) as meter,
        ):
            meter.wait_until_ready()
            # Power is averaged from the recorded start, so that must not precede the wait for another rank's driver.
            grid.comm.barrier()
            node_meter.begin()
            started = time.time()
            x, seconds, refinement = solve(system, lambda done: on_progress("solving", done), threshold)
        usage, node_power = self._usage(meter, seconds), node_meter.power(self._here.host, seconds)
        self.timeline = system.tracer.spans()

        on_progress("checking", 1.0)
        residual, norms = verify(system, x) if threshold > 0 else (None, None)
        numerics = system.device.numerics(with_cpu=bool(problem.cpu_share))
        routes = grid.row_comm.route, grid.column_comm.route, grid.pivot_comm.route if grid.pivot_comm else "gathered"
        position = problem.position(grid.comm.rank)
        own = _RankReport(numerics, self._backend.routes(), usage, node_power, position, *routes)
        reports = grid.comm.allgather(own)
        row_routes = tuple(each.row_route for each in reports if each.position[1] == 0 and each.row_route)
        columns = [(each.column_route, each) for each in reports if each.position[0] == 0]
        column_routes = tuple(route for route, _ in columns if route)
        # Ranks that share a GPU have all read the same counter.
        gpus = tuple({(gpu.host, gpu.uuid, gpu.index): gpu for each in reports if (gpu := each.gpu)}.values())
        energy = _total([gpu.energy_joules for gpu in gpus]) if all(each.gpu for each in reports) else None
        devices = "; ".join(sorted({report.numerics for report in reports}))
        timed = None if problem.options.is_mixed else self._plan.timed_gflops
        return Result(
            *problem.shape,
            seconds=seconds,
            gflops=problem.flops / seconds / 1e9,
            residual=residual,
            passed=None if residual is None else residual < threshold,
            variant=problem.variant,
            started=started,
            device=self._plan.device,
            math=problem.options.math,
            transport=max(row_routes + column_routes, key=get_args(Transport).index, default=None),
            nccl_routes=tuple(sorted(set().union(*(report.routes for report in reports)))),
            mpi_library=grid.comm.library(),
            norms=norms,
            digest=hashlib.sha256(x.tobytes()).hexdigest(),
            numerics=f"linproof {__version__}, {problem.describe_numerics()}; {devices}",
            gpus=gpus,
            peak_gflops=_total([gpu.peak_gflops for gpu in gpus]),
            timed_gflops=timed and timed * len(gpus),
            energy_joules=energy,
            gflops_per_watt=problem.flops / 1e9 / energy if energy else None,
            moduli=problem.options.moduli if problem.options.is_emulated else None,
            host_columns=problem.host_blocks * problem.nb if self._plan.hybrid else None,
            cpu_share=problem.cpu_share if self._plan.hybrid else None,
            row_routes=row_routes,
            column_routes=column_routes,
            pivot_routes=tuple(each.pivot_route for route, each in columns if route),
            watts=energy and energy / seconds,
            mixed_precision=problem.options.is_mixed,
            matrix=problem.options.matrix if problem.options.is_mixed else None,
            iterations=refinement and refinement.iterations,
            lu_gflops=refinement and problem.flops / refinement.lu_seconds / 1e9,
            node_power=tuple(each.node_power for each in reports if each.node_power),
        )

    def _usage(self, meter: Meter, seconds: float) -> GpuUsage | None:
        if (gpu := self._gpu) is None:
            return None
        # The energy of a MIG device's board is also that of its other devices.
        joules = meter.joules if seconds >= _SHORTEST_METERED_SECONDS and not gpu.is_mig_device else None
        return GpuUsage(
            self._here.host,
            gpu.name,
            gpu.uuid,
            gpu.serial,
            # The peak is that of FP64.
            None if self._plan.solver.is_mixed else data_sheet_gflops(gpu),
            joules,
            gpu.index,
            gpu.pci_address,
            self._here.machine.driver_version,
            max_clock_mhz=gpu.max_clock_mhz,
            **meter.limits._asdict(),
            # The driver's own figure for the power lags by a second.
            **meter.overall()._replace(watts=joules and joules / seconds)._asdict(),
        )


def _total(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known and len(known) == len(values) else None
