"""The CPU: its dense operations in FP64, and its queue of background jobs."""

import os
import platform
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise

# OpenBLAS reads this as it loads. Its idle threads then spin for 2^20 cycles only, and leave the cores to ours.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")

import numpy as np

from linproof.backends.blas import Argument, BlasKernels, is_column_major, leading_dimension
from linproof.backends.cpu import openblas
from linproof.backends.cpu.integers import CpuIntegerKernels
from linproof.backends.cpu.mixed import CpuMixedKernels
from linproof.backends.cpu.rows import COPIED_ROWS, RowThreads, generated
from linproof.backends.device import Array, HostArray, Job, Kernels, Product
from linproof.backends.memory import ALIGNMENT, WORD


def _runs(rows: Array) -> Iterator[tuple[slice, slice]]:
    """Yield each run of consecutive rows in a list, after its place in the list. Negative rows are left out."""
    starts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (rows == 0))
    for (start, stop), row in zip(pairwise([*starts.tolist(), len(rows)]), rows[starts].tolist(), strict=True):
        if row >= 0:
            yield slice(start, stop), slice(row, row + stop - start)


class CpuKernels(BlasKernels):
    triangle_leaf = 32

    def __init__(self, threads: int) -> None:
        openblas.use_threads(threads)
        self.threads, self._rows = threads, RowThreads(threads)
        self.integers, self.mixed = CpuIntegerKernels(), CpuMixedKernels(self._rows)

    def blas(self, routine: str, *arguments: Argument) -> None:
        openblas.call(f"cblas_d{routine}", *arguments)

    def generate(self, a: Array, states: Array, multipliers: Array, increments: Array) -> None:
        self._rows.in_bands(a.shape, lambda rows: np.copyto(a[rows], generated(states[rows], multipliers, increments)))

    def fill(self, vector: Array, value: float) -> None:
        vector[:] = value

    def absolute(self, a: Array) -> None:
        np.abs(a, out=a)

    def copy(self, to: Array, a: Array) -> None:
        self._rows.in_bands(a.shape, lambda rows: np.copyto(to[rows], a[rows]), COPIED_ROWS)

    def transfer(self, to: Array, a: Array) -> None:
        self.copy(to, a)

    # These two copy row by row, since fancy indexing would make a temporary copy of everything.
    def gather_rows(self, to: Array, a: Array, rows: Array) -> None:
        if is_column_major(a):
            for places, run in _runs(rows):
                to[places] = a[run]
            return
        sources = rows.tolist()

        def gather(part: range) -> None:
            for i in part:
                to[i] = a[sources[i]]

        self._rows.share(to.shape, gather)

    def scatter_rows(self, to: Array, rows: Array, a: Array) -> None:
        if is_column_major(to):
            for places, run in _runs(rows):
                to[run] = a[places]
            return
        targets = rows.tolist()

        def scatter(part: range) -> None:
            for i in part:
                if targets[i] >= 0:
                    to[targets[i]] = a[i]

        self._rows.share(a.shape, scatter)

    def prepare_getrf(self, rows: int, columns: int) -> None:
        """Do nothing: OpenBLAS factors in place."""

    def getrf(self, a: Array, pivots: Array, first: int, gemm: Product | None = None) -> None:
        # A zero pivot needs no report of its own: it makes x non-finite, which fails the check.
        # This is LAPACK's recursive form. On a tall panel, OpenBLAS's own dgetrf gains nothing from threads.
        openblas.call("LAPACKE_dgetrf2_work", *a.shape, a, leading_dimension(a), pivots)
        pivots += first - 1

    def trace_swaps(self, pivots: Array, first: int, sources: Array, targets: Array) -> None:
        stop = first + len(pivots)
        origin: dict[int, int] = {}
        for row, pivot in enumerate(pivots.tolist(), first):
            origin[row], origin[pivot] = origin.get(pivot, pivot), origin.get(row, row)
        destination = {was: now for now, was in origin.items() if now >= stop}
        sources[:] = [origin[row] for row in range(first, stop)]
        targets[:] = [destination.get(row, -1) for row in range(first, stop)]


class CpuDevice:
    """A device whose background jobs run only when they are needed, or while the rank waits for a message.

    The foreground so has priority, as on a GPU, and no second thread competes for the cores.
    """

    concurrent = False
    queue = 0

    def __init__(self, threads: int) -> None:
        self.kernels = CpuKernels(threads)
        self._queue: deque[Callable[[Kernels], None]] = deque()
        self._jobs_done = 0

    def allocate(self, words: int) -> Array:
        memory = np.empty(words + ALIGNMENT)
        start = -memory.ctypes.data // WORD % ALIGNMENT
        # Touch the pages now, so that no page fault falls in the timed region.
        memory[::512] = 0.0
        return memory[start : start + words]

    def allocate_mapped(self, words: int) -> tuple[Array, HostArray]:
        memory = self.allocate(words)
        return memory, memory

    def prepare_queues(self, priorities: Iterable[int]) -> None:
        """Do nothing: forked jobs share one queue, and all other work is done at once."""

    @contextmanager
    def on_queue(self, queue: int, after: Iterable[Job] = ()) -> Iterator[None]:
        for job in after:
            self.join(job)
        yield

    def mark(self) -> Job:
        return 0

    def upload(self, to: Array, host: HostArray) -> None:
        to[:] = host

    def download(self, vector: Array, to: HostArray | None = None) -> HostArray:
        if to is None:
            return vector.copy()
        to[:] = vector
        return to

    def fork(self, work: Callable[[Kernels], None], queue: int) -> Job:
        return self.fork_on_cpu(work)

    def fork_on_cpu(self, work: Callable[[Kernels], None]) -> Job:
        self._queue.append(work)
        return self._jobs_done + len(self._queue)

    def join(self, job: Job) -> None:
        while self._jobs_done < job:
            self.run_one_job()

    def run_one_job(self) -> bool:
        if not self._queue:
            return False
        self._queue.popleft()(self.kernels)
        self._jobs_done += 1
        return True

    def limit_run_ahead(self) -> None:
        """Do nothing: the host is the device."""

    def synchronize(self) -> None:
        self.join(self._jobs_done + len(self._queue))

    def timestamp(self) -> float:
        return time.perf_counter()

    def seconds_between(self, first: float, second: float) -> float:
        return second - first

    def numerics(self, *, with_cpu: bool = False) -> str:
        return f"{platform.machine()}, {self.kernels.threads} threads, {openblas.configuration()}"
