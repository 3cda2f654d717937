"""One linear system, and how it is distributed over the ranks."""

import math
from typing import Annotated, Literal, TypeAlias

import msgspec

from linproof.core.options import Option, Options, choice, whole_number

Math: TypeAlias = Literal["fp64", "emulated", "mixed"]
Matrix: TypeAlias = Literal["mild", "dominant"]
# The fewest moduli that keep the residual near that of FP64.
DEFAULT_MODULI = 14
NETLIB_SEED = 100
# By the rules of HPL-MxP, a run that needs more steps of refinement is not valid.
MOST_ITERATIONS = 50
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
        Math,
        choice(
            "The arithmetic. `emulated` builds FP64 from INT8, and `mixed` is HPL-MxP. Neither gives a TOP500 figure.",
            Math,
            PROBLEM,
        ),
    ] = "fp64"
    matrix: Annotated[
        Matrix,
        choice("The matrix of HPL-MxP. `dominant` passes even with no LU, so it is only for tests.", Matrix, PROBLEM),
    ] = "mild"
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

    @property
    def is_mixed(self) -> bool:
        return self.math == "mixed"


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
    # In a mixed run: whether L and U are rounded to FP16 for the update, as on GPUs. CPUs keep them in FP32.
    half_operands: bool = False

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
    def entry_bytes(self) -> int:
        """The size of one entry of the stored matrix."""
        return 4 if self.options.is_mixed else 8

    @property
    def operand_bytes(self) -> int:
        """The size of one entry of L and U, as they are sent and multiplied."""
        return 2 if self.options.is_mixed and self.half_operands else self.entry_bytes

    @property
    def stored_columns(self) -> int:
        """The columns of the stored matrix. It holds b too, except in a mixed run."""
        return self.n if self.options.is_mixed else self.n + 1

    @property
    def flops(self) -> float:
        """HPL's operation count, which does not depend on what the solver really does."""
        return 2 / 3 * self.n**3 + 3 / 2 * self.n**2

    def span(self, block: int) -> tuple[int, int]:
        """Return the global indices [first, stop) of a block. The range is empty past the last block."""
        return min(block * self.nb, self.n), min((block + 1) * self.nb, self.n)

    def describe_numerics(self) -> str:
        """Describe all in the problem that may change the bits of its result."""
        options = self.options
        parts = [f"N {self.n}", f"NB {self.nb}", f"{self.p}x{self.q}", f"depth {int(self.look_ahead)}"]
        if options.is_mixed:
            parts.append(f"mixed with FP{8 * self.operand_bytes} products, {options.matrix} matrix")
        else:
            parts.append(f"emulated with {options.moduli} moduli" if options.is_emulated else options.math)
            parts += ["distributed panel" if self.distributed_panel else "gathered panel"] * (self.p > 1)
        if self.host_blocks:
            parts.append(f"{self.host_blocks} blocks on the host")
        if self.cpu_share:
            parts.append(f"CPU shares {self.cpu_share:g} and {self.cpu_solve_share:g}")
        if options.seed != NETLIB_SEED:
            parts.append(f"seed {options.seed}")
        return ", ".join(parts)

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
