"""The CPU: OpenBLAS called in place on NumPy views."""

import ctypes
import os
import platform
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# OpenBLAS reads this as it loads. Its idle threads then spin for 2^20 cycles only, and leave the cores to ours.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")

import numpy as np
import scipy_openblas64

from linproof.backends.blas import Argument, BlasKernels, Option, leading_dimension_of
from linproof.backends.cpu.integers import CpuIntegerKernels
from linproof.backends.device import Array, HostArray, Job, Kernels
from linproof.backends.memory import ALIGNMENT, WORD

_OPENBLAS = ctypes.CDLL(str(Path(scipy_openblas64.get_lib_dir(), scipy_openblas64.get_library(True))))
_COLUMN_MAJOR = 102
_CACHED_WORDS = 1 << 15
_BAND_ROWS = 256
# Smaller work is over before a sleeping thread has woken.
_WORDS_A_THREAD = 1 << 18


def _to_c(argument: Argument) -> object:
    if isinstance(argument, Option):
        return argument.in_cblas
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    return ctypes.c_void_p(argument.ctypes.data)


class CpuKernels(BlasKernels):
    triangle_leaf = 32

    def __init__(self, threads: int) -> None:
        _OPENBLAS.scipy_openblas_set_num_threads64_(threads)
        self.threads, self.integers = threads, CpuIntegerKernels()
        self._pool = ThreadPoolExecutor(threads)

    def _share_rows(self, a: Array, work: Callable[[range], None]) -> None:
        """Split the rows of `a` among the threads: NumPy lets go of the GIL inside long rows."""
        parts = min(self.threads, a.size // _WORDS_A_THREAD)
        if parts <= 1:
            work(range(len(a)))
            return
        shares = [range(len(a) * part // parts, len(a) * (part + 1) // parts) for part in range(parts)]
        list(self._pool.map(work, shares))

    def blas(self, routine: str, *arguments: Argument) -> None:
        getattr(_OPENBLAS, f"scipy_cblas_d{routine}64_")(_COLUMN_MAJOR, *map(_to_c, arguments))

    def generate(self, a: Array, states: Array, multipliers: Array, increments: Array) -> None:
        height = max(1, _CACHED_WORDS // max(1, a.shape[1]))

        def generate_rows(share: range) -> None:
            for first in share[::height]:
                rows = slice(first, min(first + height, share.stop))
                stream = np.multiply.outer(states[rows], multipliers)
                stream += increments
                np.subtract(0.5, stream * 2.0**-64, out=a[rows])

        self._share_rows(a, generate_rows)

    def fill(self, vector: Array, value: float) -> None:
        vector[:] = value

    def absolute(self, a: Array) -> None:
        np.abs(a, out=a)

    def copy(self, to: Array, a: Array) -> None:
        def copy_rows(share: range) -> None:
            # In bands that stay in the cache, since one side may be column-major.
            for first in share[::_BAND_ROWS]:
                rows = slice(first, min(first + _BAND_ROWS, share.stop))
                to[rows] = a[rows]

        self._share_rows(a, copy_rows)

    def transfer(self, to: Array, a: Array) -> None:
        self.copy(to, a)

    # Row by row, since fancy indexing would pass everything through a temporary copy.
    def gather_rows(self, to: Array, a: Array, rows: Array) -> None:
        sources = rows.tolist()

        def gather(share: range) -> None:
            for i in share:
                to[i] = a[sources[i]]

        self._share_rows(to, gather)

    def scatter_rows(self, to: Array, rows: Array, a: Array) -> None:
        targets = rows.tolist()

        def scatter(share: range) -> None:
            for i in share:
                if targets[i] >= 0:
                    to[targets[i]] = a[i]

        self._share_rows(a, scatter)

    def factor(self, a: Array, pivots: Array, first: int) -> None:
        # A zero pivot needs no report of its own: it makes x non-finite, which fails the check.
        arguments: tuple[Argument, ...] = (*a.shape, a, leading_dimension_of(a), pivots)
        # LAPACK's recursive form: on a tall panel OpenBLAS's own dgetrf gains nothing from threads.
        _OPENBLAS.scipy_LAPACKE_dgetrf2_work64_(_COLUMN_MAJOR, *map(_to_c, arguments))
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
    """Background jobs run only when they are needed, or when the host would otherwise wait for a message.

    That gives the foreground the priority that it has on a GPU, with no second thread to fight for cores.
    """

    concurrent = False

    def __init__(self, threads: int) -> None:
        self.kernels = CpuKernels(threads)
        self._queue: deque[Callable[[Kernels], None]] = deque()
        self._jobs_done = 0

    def allocate(self, words: int) -> Array:
        memory = np.empty(words + ALIGNMENT)
        start = -memory.ctypes.data // WORD % ALIGNMENT
        # Fault the pages in now, not under the clock.
        memory[::512] = 0.0
        return memory[start : start + words]

    def allocate_mapped(self, words: int) -> tuple[Array, HostArray]:
        memory = self.allocate(words)
        return memory, memory

    def prepare_lanes(self, count: int) -> None:
        """One queue serves them all."""

    def prepare_factor(self, rows: int, columns: int) -> None:
        """OpenBLAS factors in place."""

    def upload(self, to: Array, host: HostArray) -> None:
        to[:] = host

    def download(self, vector: Array, to: HostArray | None = None) -> HostArray:
        if to is None:
            return vector.copy()
        to[:] = vector
        return to

    def fork(self, work: Callable[[Kernels], None], lane: int) -> Job:
        return self.fork_on_cpu(work)

    def fork_on_cpu(self, work: Callable[[Kernels], None]) -> Job:
        self._queue.append(work)
        return self._jobs_done + len(self._queue)

    def join(self, job: Job) -> None:
        while self._jobs_done < job:
            self.help()

    def help(self) -> bool:
        if not self._queue:
            return False
        self._queue.popleft()(self.kernels)
        self._jobs_done += 1
        return True

    def pace(self) -> None:
        """The host is the device."""

    def synchronize(self) -> None:
        self.join(self._jobs_done + len(self._queue))

    def numerics(self, *, with_cpu: bool = False) -> str:
        library = " ".join(scipy_openblas64.get_openblas_config().split())
        return f"{platform.machine()}, {self.kernels.threads} threads, {library}"
