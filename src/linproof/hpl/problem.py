"""One linear system, and how it is cut up and dealt to the ranks."""

import math
from typing import Annotated, Literal, TypeAlias

import msgspec

from linproof.core.options import Option, Options, choice, whole_number

Math: TypeAlias = Literal["fp64", "emulated"]
# The fewest moduli that keep the residual near that of FP64.
DEFAULT_MODULI = 14
# The heading in the help.
PROBLEM = "Problem"
# Of a balanced share, since the GPU must never wait for the CPU. Coarse steps let a measurement repeat itself.
_CAUTION, _STEPS = 0.85, 32


def worthwhile_cpu_share(cpu_rate: float, gpu_rate: float) -> float:
    return math.floor(_STEPS * _CAUTION * cpu_rate / (cpu_rate + gpu_rate)) / _STEPS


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
    # The first so many block columns lie in host memory. That of b never does.
    host_blocks: int = 0
    # Of the update and of the triangular solve, as far as the host's columns reach. The second is within the first.
    cpu_share: float = 0.0
    cpu_solve_share: float = 0.0

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.n, self.nb, self.p, self.q

    @property
    def ranks(self) -> int:
        return self.p * self.q

    @property
    def blocks(self) -> int:
        return -(-self.n // self.nb)

    @property
    def width(self) -> int:
        """Columns of the widest panel: NB may exceed N."""
        return min(self.nb, self.n)

    @property
    def flops(self) -> float:
        """HPL's operation count, whatever the solver really does."""
        return 2 / 3 * self.n**3 + 3 / 2 * self.n**2

    def span(self, block: int) -> tuple[int, int]:
        """The global indices [first, stop) of a block; empty past the last one."""
        return min(block * self.nb, self.n), min((block + 1) * self.nb, self.n)

    def position(self, rank: int) -> tuple[int, int]:
        """A rank's process row and column."""
        if self.column_major:
            return rank % self.p, rank // self.p
        return rank // self.q, rank % self.q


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
