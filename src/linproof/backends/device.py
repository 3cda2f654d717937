"""The interface that the solver needs from a CPU or a GPU."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from linproof.backends.mixed import MixedKernels

# A view of device memory. CuPy's arrays slice, reshape and transpose as NumPy's do.
Array: TypeAlias = NDArray[Any]
HostArray: TypeAlias = NDArray[Any]

# Pairwise coprime, and the largest whose residues fit in a byte. With more, an operand would not fit in 64 bits.
MODULI = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197, 193)
# Lines are scaled in steps of 2^(1/4). Whole powers of two would waste half a bit of each operand.
ROOTS = 1.0, 1.189207115002721, 1.4142135623730951, 1.681792830507429


class IntegerKernels(Protocol):
    """The steps of an emulated product. `lines` are the rows of A, or the columns of B."""

    def exponents(self, to: Array, lines: Array, most: float) -> None:
        """Write each line's largest e with 2^(e/4) ||line|| <= most: 0 for zeros, and NaN if it is not finite."""

    def residues(self, to: Array, lines: Array, exponents: Array) -> None:
        """Set to[m, i] = round(2^(exponents[i]/4) lines[i]) mod MODULI[m], as bytes. Padding becomes 0."""

    def multiply(self, to: Array, a: Array, b: Array, sums: Array) -> None:
        """Set to[m] = a[m] b[m]^T mod MODULI[m], never negative. `sums` is scratch for one 32-bit product."""

    def subtract_rebuilt(
        self, c: Array, products: Array, weights: Array, unit: float, row_exponents: Array, column_exponents: Array
    ) -> None:
        """Rebuild the product from its residues, and subtract it. The sum is a signed one, modulo 2^64.

        C -= unit * sum(products[m] (weights[2m] + weights[2m + 1] / 2^20)) / 2^((row_exponent + column_exponent)/4)
        """


# Computes C -= A B, in the place of `Kernels.gemm` within a larger operation.
Product: TypeAlias = Callable[[Array, Array, Array], None]


class Kernels(Protocol):
    """Dense operations, queued in order on one stream. Matrices may be row-major or column-major views."""

    @property
    def integers(self) -> IntegerKernels: ...

    @property
    def mixed(self) -> MixedKernels: ...

    def generate(self, a: Array, states: Array, multipliers: Array, increments: Array) -> None:
        """Set a[i, j] = 0.5 - (multipliers[j] * states[i] + increments[j] mod 2^64) / 2^64."""

    def fill(self, vector: Array, value: float) -> None: ...

    def absolute(self, a: Array) -> None:
        """Replace each entry with its absolute value."""

    def copy(self, to: Array, a: Array) -> None: ...

    def transfer(self, to: Array, a: Array) -> None:
        """Copy a row-major matrix between mapped host memory and the device, without using the device's cores."""

    def gather_rows(self, to: Array, a: Array, rows: Array) -> None:
        """Set to[i] = a[rows[i]]."""

    def scatter_rows(self, to: Array, rows: Array, a: Array) -> None:
        """Set to[rows[i]] = a[i], except where rows[i] is negative."""

    def gemm(self, c: Array, a: Array, b: Array) -> None:
        """Compute C -= A B: dgemm with alpha = -1 and beta = 1."""

    def gemv(self, y: Array, a: Array, x: Array, *, add: bool = False) -> None:
        """Compute y = A x, or y += A x: dgemv with alpha = 1, and beta = 0 or 1."""

    def trsm(self, lower: Array, b: Array, gemm: Product | None = None) -> None:
        """Compute B = L^-1 B: dtrsm from the left, with alpha = 1 and a unit lower triangle."""

    def trsv(self, upper: Array, x: Array) -> None:
        """Compute x = U^-1 x: dtrsv with a non-unit upper triangle."""

    def prepare_getrf(self, rows: int, columns: int) -> None:
        """Allocate and compile what `getrf` needs for panels up to this size."""

    def getrf(self, a: Array, pivots: Array, first: int, gemm: Product | None = None) -> None:
        """Factor P A = L U in place: dgetrf for a tall column-major A whose rows are numbered from `first`.

        Row `first + j` was swapped with row `pivots[j]`. A library that factors A by itself ignores `gemm`.
        """

    def trace_swaps(self, pivots: Array, first: int, sources: Array, targets: Array) -> None:
        """Turn getrf's sequence of swaps into moves, so that each row moves only once.

        Row `sources[j]` ends at `first + j`. Row `first + j` ends at `targets[j]`, which is -1 for a pivot row.
        """


Job: TypeAlias = Any
Timestamp: TypeAlias = Any


class Device(Protocol):
    """Memory and work queues. `kernels`, copies and messages go to the current queue, which is at first queue 0."""

    # Whether the queues really run at the same time.
    concurrent: bool

    @property
    def queue(self) -> int:
        """The current queue."""

    @property
    def kernels(self) -> Kernels: ...

    def allocate(self, words: int) -> Array:
        """Allocate a vector of doubles. It is freed with its last view."""

    def allocate_mapped(self, words: int) -> tuple[Array, HostArray]:
        """Allocate a vector of doubles in host memory. Return the device's view of it, and the CPU's."""

    def prepare_queues(self, priorities: Iterable[int]) -> None:
        """Make sure that there is a work queue for each of these priorities. A higher one runs first."""

    def on_queue(self, queue: int, after: Iterable[Job] = ()) -> AbstractContextManager[None]:
        """Make this the current queue within the block. Its work waits for the jobs in `after`, and for no others."""

    def mark(self) -> Job:
        """Return a job that ends with the work that is now in the current queue."""

    def upload(self, to: Array, host: HostArray) -> None: ...

    def download(self, vector: Array, to: HostArray | None = None) -> HostArray:
        """Copy a vector to the host. This waits for the current queue only."""

    def fork(self, work: Callable[[Kernels], None], queue: int) -> Job:
        """Queue a job. It runs after the earlier jobs of its queue, and after those of the current queue."""

    def fork_on_cpu(self, work: Callable[[Kernels], None]) -> Job:
        """Like `fork`, but run the job on the host's cores, with kernels that take host arrays."""

    def join(self, job: Job) -> None:
        """Make all later work of the current queue wait for this job."""

    def run_one_job(self) -> bool:
        """Run one background job on the calling thread. Return False if there is none that it can run."""

    def limit_run_ahead(self) -> None:
        """Wait for the current queue's work of a few calls ago, so that the host stays only a few steps ahead."""

    def synchronize(self) -> None: ...

    def timestamp(self) -> Timestamp:
        """Note the time at which the current queue gets to this point."""

    def seconds_between(self, first: Timestamp, second: Timestamp) -> float:
        """Return the time between two points that the device has passed."""

    def numerics(self, *, with_cpu: bool = False) -> str:
        """Describe all that may change the bits of a result: this device and, if `with_cpu`, the cores beside it."""
