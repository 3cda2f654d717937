"""What the solver asks of a CPU or a GPU."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

# A view of device memory. CuPy's arrays slice, reshape and transpose as NumPy's do.
Array: TypeAlias = NDArray[Any]
HostArray: TypeAlias = NDArray[Any]

# Pairwise coprime, and the largest whose residues fit in a byte. With more, an operand would not fit in 64 bits.
MODULI = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197, 193)


class IntegerKernels(Protocol):
    """The steps of an emulated product. `lines` are the rows of A, or the columns of B."""

    def exponents(self, to: Array, lines: Array, most: float) -> None:
        """The largest e with 2^e ||line|| <= most. It is 0 for a line of zeros, and NaN for one that is not finite."""

    def residues(self, to: Array, lines: Array, exponents: Array) -> None:
        """to[m, i] = round(2^exponents[i] lines[i]) mod MODULI[m], in a byte that `multiply` takes. The rest is 0."""

    def multiply(self, to: Array, a: Array, b: Array, sums: Array) -> None:
        """to[m] = a[m] b[m]^T mod MODULI[m], from 0 up. `sums` is scratch for one product in 32 bits."""

    def subtract_rebuilt(
        self, c: Array, products: Array, weights: Array, unit: float, of_rows: Array, of_columns: Array
    ) -> None:
        """C -= unit * sum(products[m] (weights[2m] + weights[2m + 1] / 2^20)) / 2^(of_rows + of_columns).

        The sum is taken modulo 2^64, about zero.
        """


class Kernels(Protocol):
    """Dense operations, queued in order on one stream. Matrices may be row-major or column-major views."""

    @property
    def integers(self) -> IntegerKernels: ...

    def generate(self, a: Array, states: Array, multipliers: Array, increments: Array) -> None:
        """a[i, j] = 0.5 - (multipliers[j] * states[i] + increments[j] mod 2^64) / 2^64."""

    def fill(self, vector: Array, value: float) -> None: ...

    def absolute(self, a: Array) -> None:
        """a = |a|."""

    def copy(self, to: Array, a: Array) -> None: ...

    def transfer(self, to: Array, a: Array) -> None:
        """A copy of row-major rows between mapped memory and the device's own, which leaves its cores free."""

    def gather_rows(self, to: Array, a: Array, rows: Array) -> None:
        """to[i] = a[rows[i]]."""

    def scatter_rows(self, to: Array, rows: Array, a: Array) -> None:
        """to[rows[i]] = a[i], except where rows[i] is negative."""

    def subtract_product(self, c: Array, a: Array, b: Array) -> None:
        """C -= A B."""

    def multiply_vector(self, y: Array, a: Array, x: Array, *, add: bool = False) -> None:
        """y = A x, or y += A x."""

    def solve_lower(self, lower: Array, b: Array) -> None:
        """B = L^-1 B, for the unit lower triangle L."""

    def solve_upper(self, upper: Array, x: Array) -> None:
        """x = U^-1 x, for the upper triangle U."""

    def factor(self, a: Array, pivots: Array, first: int) -> None:
        """P A = L U in place, for a tall column-major A whose rows are numbered from `first`.

        Row `first + j` was swapped with row `pivots[j]`.
        """

    def trace_swaps(self, pivots: Array, first: int, sources: Array, targets: Array) -> None:
        """The net effect of those swaps, in which each row moves once.

        Row `sources[j]` ends at `first + j`. Row `first + j` ends at `targets[j]`, or that is -1 if it
        stays among the pivot rows.
        """


Job: TypeAlias = Any


class Device(Protocol):
    """Memory and lanes of work: `kernels` runs in the foreground, and forked jobs beside it."""

    # Whether lanes really run at the same time.
    concurrent: bool

    @property
    def kernels(self) -> Kernels: ...

    def allocate(self, words: int) -> Array:
        """A vector of doubles, freed with its last view."""

    def allocate_mapped(self, words: int) -> tuple[Array, HostArray]:
        """One vector of doubles in host memory: as the device's kernels address it, and as the CPU does."""

    def prepare_lanes(self, count: int) -> None:
        """So many, with the foreground."""

    def prepare_factor(self, rows: int, columns: int) -> None:
        """Set aside what `Kernels.factor` needs for panels up to this size."""

    def upload(self, to: Array, host: HostArray) -> None: ...

    def download(self, vector: Array, to: HostArray | None = None) -> HostArray:
        """Waits for the foreground alone."""

    def fork(self, work: Callable[[Kernels], None], lane: int) -> Job:
        """Queue work after the lane's earlier jobs, and after all foreground work so far."""

    def fork_on_cpu(self, work: Callable[[Kernels], None]) -> Job:
        """The same in a lane of the host's cores, whose kernels take host arrays."""

    def join(self, job: Job) -> None:
        """Foreground work from here on comes after this job."""

    def help(self) -> bool:
        """Lend the waiting host to one background job. False if there is none for it to do."""

    def pace(self) -> None:
        """Keep the host from running more than one call of this ahead of the device."""

    def synchronize(self) -> None: ...

    def numerics(self, *, with_cpu: bool = False) -> str:
        """Everything about this device, and the cores that help it, that may change the bits of a result."""
