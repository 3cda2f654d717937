"""What the user asked for, checked but not yet held against any machine."""

import shlex
from collections.abc import Iterable

import msgspec

from linproof.backends.comm.base import Transport
from linproof.core.units import format_cpus
from linproof.hpl.dat.record import Dat
from linproof.hpl.problem import Problem
from linproof.launch.affinity import Affinity
from linproof.launch.launchers import launch_line
from linproof.launch.resources import DeviceChoice

DEFAULT_TIMEOUT_SECONDS = 600.0
# As many as MPS serves.
MOST_RANKS_A_GPU = 48
# The fewest moduli that keep the residual near that of FP64, and the bounds of --moduli.
DEFAULT_MODULI, LEAST_MODULI, MOST_MODULI = 14, 8, 16


class Hybrid(msgspec.Struct, frozen=True):
    """What the classic CUDA HPL's variables say. None leaves it to linproof."""

    cpu_share: float | None = None
    cpu_solve_share: float | None = None
    cores: int | None = None

    def threads_of(self, cores: int) -> int:
        """Of a rank's cores. One drives the GPU, unless the user counts it in."""
        return min(self.cores, cores) if self.cores else max(cores - 1, 1)

    def sharing(self, problem: Problem, share: float) -> Problem:
        """The CPU solves only for columns that it updates too."""
        of_solve = share if self.cpu_solve_share is None else min(self.cpu_solve_share, share)
        return msgspec.structs.replace(problem, cpu_share=share, cpu_solve_share=of_solve)


class Request(msgspec.Struct, frozen=True):
    dat_path: str | None = None
    dat: Dat | None = None
    n: int | None = None
    # The share of memory for the matrix; 1 means as much as fits.
    memory_share: float | None = None
    nb: int | None = None
    grid: tuple[int, int] | None = None
    ranks: int | None = None
    device: DeviceChoice = "auto"
    # 0 for FP64.
    moduli: int = 0
    hybrid: Hybrid | None = None
    gpu_memory: int | None = None
    ranks_per_gpu: int = 1
    transport: Transport | None = None
    affinity: Affinity = Affinity()
    hostfile: str | None = None
    here: bool = False
    timeout: float = DEFAULT_TIMEOUT_SECONDS
    # Each test is repeated until it has run this often, and the ranks have lived about this long.
    least_runs: int = 1
    least_seconds: float = 0.0
    # How it was asked, so that a corrected command differs only in what was wrong.
    program: tuple[str, ...] = ("linproof", "run")

    @property
    def grids(self) -> tuple[tuple[int, int], ...] | None:
        """The grids to run, unless the planner is to choose one."""
        if self.grid:
            return (self.grid,)
        return self.dat.grids if self.dat else None

    @property
    def ranks_needed(self) -> int | None:
        return max(p * q for p, q in self.grids) if self.grids else None


def run_arguments(request: Request) -> list[str]:
    """The arguments of `linproof run` that make this request."""
    affinity, share = request.affinity, request.memory_share

    def per_rank(entries: Iterable[object] | None) -> str | None:
        return None if entries is None else ":".join(map(str, entries))

    options = {
        "--size": request.n if share is None else "max" if share == 1 else f"{100 * share:g}%",
        "--nb": request.nb,
        "--grid": request.grid and "{}x{}".format(*request.grid),
        "--ranks": request.ranks,
        "--device": None if request.device == "auto" else request.device,
        "--math": "emulated" if request.moduli else None,
        "--moduli": None if request.moduli in (0, DEFAULT_MODULI) else request.moduli,
        "--gpu-memory": request.gpu_memory and f"{request.gpu_memory / 1e9:.12g}GB",
        "--ranks-per-gpu": None if request.ranks_per_gpu == 1 else request.ranks_per_gpu,
        "--transport": request.transport,
        "--gpu-affinity": per_rank(affinity.gpus),
        "--cpu-affinity": per_rank(affinity.cpus and map(format_cpus, affinity.cpus)),
        "--mem-affinity": per_rank(affinity.numas),
        "--ucx-affinity": per_rank(affinity.nics),
        "--hostfile": request.hostfile,
        "--timeout": None if request.timeout == DEFAULT_TIMEOUT_SECONDS else f"{request.timeout:g}",
    }
    path = request.dat_path
    arguments = [f"./{path}" if path.startswith("-") else path] if path else []
    arguments += [word for flag, value in options.items() if value is not None for word in (flag, str(value))]
    return [*arguments, *(flag for flag, is_set in (("--hybrid", request.hybrid), ("--here", request.here)) if is_set)]


def run_command(request: Request) -> str:
    return shlex.join([*request.program, *run_arguments(request)])


def run_line(launcher: str | None, ranks: int, nodes: int, request: Request) -> str:
    return launch_line(launcher, ranks, nodes, run_command(request))
