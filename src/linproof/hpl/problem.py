"""One linear system, and how it is distributed over the ranks."""

import math
from typing import Annotated, Literal, TypeAlias

import msgspec

from linproof.core.options import Option, Options, choice, whole_number

Math: TypeAlias = Literal["fp64", "emulated"]
# The fewest moduli that keep the residual near that of FP64.
DEFAULT_MODULI = 14
NETLIB_SEED = 100
# The heading in the help.
PROBLEM = "Problem"
# The CPU gets less than a balanced share, since the GPU must never wait for it. Coarse steps make that repeatable.
_SAFETY_FACTOR, _STEPS = 0.85, 32


def worthwhile_cpu_share(cpu_rate: float, gpu_rate: float) -> float:
    """Return the fraction of the update to give to the CPU."""
    return math.floor(_STEPS * _SAFETY_FACTOR * cpu_rate / (cpu_rate + gpu_rate)) / _STEPS


class SolverOptions(Options, frozen=True, kw_only=True):
    """The options that the solver itself reads, as `problem.options`."""

    math: Annotated[
        Math, choice("The arithmetic. `emulated` builds FP64 from INT8, and gives no TOP500 figure.", Math, PROBLEM)
    ] = "fp64"
    moduli: Annotated[
        int,
        Option(
            f"The accuracy of emulation: fewer moduli are faster and less exact. Default: {DEFAULT_MODULI}.",
            "8..16",
            whole_number(8, 16),
            group=PROBLEM,
        ),
    ] = DEFAULT_MODULI
    # The matrix is netlib's, except in the later rounds of a burn.
    seed: int = NETLIB_SEED

    @property
    def is_emulated(self) -> bool:
        return self.math == "emulated"


class Problem(msgspec.Struct, frozen=True):
    n: int
    nb: int
    p: int = 1
    q: int = 1
    look_ahead: bool = True
    column_major: bool = False
    # HPL's T/V code.
    variant: str = ""
    options: SolverOptions = SolverOptions()
    # This many leading block columns are in host memory. The block of b never is.
    host_blocks: int = 0
    # The CPU's fractions of the update and of trsm, within the host's columns. The second is at most the first.
    cpu_share: float = 0.0
    cpu_solve_share: float = 0.0
    # If P > 1: whether each rank factors its own rows of a panel. Otherwise one rank gathers each strip.
    distributed_panel: bool = False

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.n, self.nb, self.p, self.q

    @property
    def label(self) -> str:
        return f"N = {self.n:,}, NB = {self.nb}, {self.p}x{self.q}"

    @property
    def ranks(self) -> int:
        return self.p * self.q

    @property
    def blocks(self) -> int:
        return -(-self.n // self.nb)

    @property
    def width(self) -> int:
        """The number of columns in the widest panel. NB may exceed N."""
        return min(self.nb, self.n)

    @property
    def flops(self) -> float:
        """HPL's operation count, which does not depend on what the solver really does."""
        return 2 / 3 * self.n**3 + 3 / 2 * self.n**2

    def span(self, block: int) -> tuple[int, int]:
        """Return the global indices [first, stop) of a block. The range is empty past the last block."""
        return min(block * self.nb, self.n), min((block + 1) * self.nb, self.n)

    def position(self, rank: int) -> tuple[int, int]:
        """Return a rank's process row and column."""
        if self.column_major:
            return rank % self.p, rank // self.p
        return rank // self.q, rank % self.q


class Hybrid(msgspec.Struct, frozen=True):
    """The settings from the classic CUDA HPL's environment variables. linproof chooses those that are None."""

    cpu_share: float | None = None
    cpu_solve_share: float | None = None
    cores: int | None = None

    def thread_count(self, cores: int) -> int:
        """Return how many of a rank's cores compute. By default one is kept to drive the GPU."""
        return min(self.cores, cores) if self.cores else max(cores - 1, 1)

    def sharing(self, problem: Problem, share: float) -> Problem:
        """Return the problem with this CPU share. The CPU does trsm only for columns that it also updates."""
        solve_share = share if self.cpu_solve_share is None else min(self.cpu_solve_share, share)
        return msgspec.structs.replace(problem, cpu_share=share, cpu_solve_share=solve_share)
