"""What the user asked for, checked but not yet held against any machine."""

from typing import Literal, TypeAlias

import msgspec

from linproof.records.dat import Dat
from linproof.records.problem import Problem

DeviceChoice: TypeAlias = Literal["auto", "cpu", "gpu"]
Transport: TypeAlias = Literal["nccl", "mpi"]

DEFAULT_TIMEOUT_SECONDS = 600.0
MOST_NODES = 16384
# As many as MPS serves.
MOST_RANKS_A_GPU = 48
# The fewest moduli that keep the residual near that of FP64, and the bounds of --moduli.
DEFAULT_MODULI, LEAST_MODULI, MOST_MODULI = 14, 8, 16


class Affinity(msgspec.Struct, frozen=True):
    """A binding given by hand, as to NVIDIA's hpl.sh: one entry for each rank of a node."""

    gpus: tuple[int, ...] | None = None
    cpus: tuple[tuple[int, ...], ...] | None = None
    numas: tuple[int, ...] | None = None
    nics: tuple[str, ...] | None = None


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
