"""An NVIDIA GPU: cuBLAS, our own kernels, and cuSOLVER for the panels that our kernels cannot factor."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import pairwise, product
from typing import Any

import numpy as np

from linproof.backends.blas import Argument, BlasKernels, is_column_major, leading_dimension
from linproof.backends.cuda.cupy_import import cupy
from linproof.backends.cuda.integers import HOPPER, CudaIntegerKernels, HopperIntegerKernels
from linproof.backends.cuda.kernel_launch import MAX_GRID_ROWS, element_strides
from linproof.backends.cuda.libraries import Cublas, Cusolver, address
from linproof.backends.cuda.panel import SCRATCH_WORDS, TRIANGLE_LEAF, PanelFactor, trsm_leaf
from linproof.backends.cuda.sources import loader_for
from linproof.backends.device import Array, Device, HostArray, Job, Kernels
from linproof.backends.memory import ALIGNMENT, WORD

# These must match kernels/matrix.cu.
_THREADS, _PER_THREAD, _TILE = 256, 4, 32
# For an update that is not much taller than wide, cuBLAS picks a kernel that is a tenth slower at the power limit.
_UPDATE_COLUMNS = 4096
_AMPERE = 80


def _allocate(words: int) -> Array:
    # Bypass CuPy's pool, which would keep one test's memory from the next test.
    memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(words * WORD), 0)
    vector: Array = cupy.ndarray(words, np.float64, memory)
    return vector


def _strided(a: Array) -> tuple[Array | int, ...]:
    return a, *element_strides(a)


def _tiles(length: int, most: int) -> list[slice]:
    """Cut a length into tiles. An unaligned end is a tile of its own, since it gets a slower kernel."""
    even = length - length % ALIGNMENT
    return [slice(*ends) for ends in pairwise([*range(0, even, max(most, 1)), even, length]) if ends[0] < ends[1]]


class CudaKernels(BlasKernels):
    triangle_leaf = TRIANGLE_LEAF

    def __init__(self, priority: int) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True, priority=priority)
        self.cublas, self._load = Cublas(self.stream), loader_for(self.stream)
        gpu = cupy.cuda.Device()
        self._capability, self._multiprocessors = int(gpu.compute_capability), gpu.attributes["MultiProcessorCount"]
        self.integers = (
            HopperIntegerKernels(self._load, self.cublas.multiply_bytes, self._multiprocessors)
            if self._capability == HOPPER
            else CudaIntegerKernels(self._load, self.cublas.multiply_bytes)
        )
        self._panel: PanelFactor | None = None

    @cached_property
    def cusolver(self) -> Cusolver:
        return Cusolver(self.stream)

    def blas(self, routine: str, *arguments: Argument) -> None:
        self.cublas.blas(routine, *arguments)

    def gemm(self, c: Array, a: Array, b: Array) -> None:
        height, width = c.shape
        if width <= _UPDATE_COLUMNS and height % ALIGNMENT == width % ALIGNMENT == 0:
            super().gemm(c, a, b)
            return
        for rows, columns in product(_tiles(height, height), _tiles(width, _UPDATE_COLUMNS)):
            super().gemm(c[rows, columns], a[rows], b[:, columns])

    def _trsm_leaf(self, lower: Array, b: Array) -> None:
        if self._capability >= _AMPERE and is_column_major(lower):
            trsm_leaf(self._load, lower, b)
        else:
            super()._trsm_leaf(lower, b)

    def _on_elements(self, name: str, shape: tuple[int, ...], *arguments: float | Array) -> None:
        rows, columns = shape
        grid = -(-columns // (_THREADS * _PER_THREAD)), min(rows, MAX_GRID_ROWS)
        self._load("matrix", name)(grid, (_THREADS,), rows, columns, *arguments)

    def _on_pivots(self, name: str, pivots: Array, *arguments: int | Array) -> None:
        self._load("pivots", name)((-(-len(pivots) // _THREADS),), (_THREADS,), len(pivots), pivots, *arguments)

    def generate(self, a: Array, states: Array, multipliers: Array, increments: Array) -> None:
        self._on_elements("generate", a.shape, a, a.strides[0] // WORD, states, multipliers, increments)

    def fill(self, vector: Array, value: float) -> None:
        self._on_elements("fill", (1, len(vector)), vector, value)

    def absolute(self, a: Array) -> None:
        self._on_elements("absolute", a.shape, a, a.strides[0] // WORD)

    def copy(self, to: Array, a: Array) -> None:
        if is_column_major(a):
            to, a = to.T, a.T
        if not is_column_major(to) or min(a.shape) <= 1:
            self._on_elements("move_rows", a.shape, *_strided(to), 0, *_strided(a), 0)
            return
        rows, columns = a.shape
        grid, block = (-(-columns // _TILE), min(-(-rows // _TILE), MAX_GRID_ROWS)), (_TILE, _THREADS // _TILE)
        transpose = self._load("matrix", "transpose")
        transpose(grid, block, rows, columns, to, leading_dimension(to), a, leading_dimension(a))

    def transfer(self, to: Array, a: Array) -> None:
        if a.size:
            row_bytes, runtime = WORD * a.shape[1], cupy.cuda.runtime
            views = address(to), max(to.strides[0], row_bytes), address(a), max(a.strides[0], row_bytes)
            runtime.memcpy2DAsync(*views, row_bytes, len(a), runtime.memcpyDefault, self.stream.ptr)

    def gather_rows(self, to: Array, a: Array, rows: Array) -> None:
        self._on_elements("move_rows", to.shape, *_strided(to), 0, *_strided(a), rows)

    def scatter_rows(self, to: Array, rows: Array, a: Array) -> None:
        self._on_elements("move_rows", a.shape, *_strided(to), rows, *_strided(a), 0)

    def prepare_getrf(self, rows: int, columns: int) -> None:
        if self._capability >= _AMPERE and self._panel is None:
            scratch = _allocate(SCRATCH_WORDS)
            self.fill(scratch, 0.0)
            self._panel = PanelFactor(self._load, self, self._multiprocessors, scratch)
        if self._panel:
            self._panel.prepare(rows)
        self.cusolver.reserve(rows, columns)

    def getrf(self, a: Array, pivots: Array, first: int) -> None:
        if self._panel and len(a) <= self._panel.most_rows:
            self._panel.getrf(a, pivots, first)
        else:
            self.cusolver.getrf(a, pivots)
            self._on_pivots("renumber_pivots", pivots, len(a), first)

    def trace_swaps(self, pivots: Array, first: int, sources: Array, targets: Array) -> None:
        self._on_pivots("trace_swaps", pivots, first, sources, targets)


def _record_event(stream: Any, *, sleeping: bool = False) -> Any:
    """Record an event. A host thread that waits for it spins, unless `sleeping` is set."""
    return stream.record(cupy.cuda.Event(block=sleeping, disable_timing=True))


class CudaDevice:
    concurrent = True
    queue = 0

    def __init__(self, ordinal: int = 0, cpu_threads: int = 1) -> None:
        """Open the GPU. `cpu_threads` is the number of threads for the host's share of a hybrid run."""
        self._gpu, self._cpu_threads = cupy.cuda.Device(ordinal), cpu_threads
        self._gpu.use()
        self.kernels = CudaKernels(priority=-1)
        self._queues = [self.kernels, CudaKernels(priority=0)]
        self._on_cpu = ThreadPoolExecutor(1, initializer=self._gpu.use)
        self.stream = self.kernels.stream
        self._last_event = _record_event(self.stream)

    def allocate(self, words: int) -> Array:
        return _allocate(words)

    def allocate_pinned(self, words: int) -> HostArray:
        return np.frombuffer(cupy.cuda.alloc_pinned_memory(words * WORD), np.float64, words)

    def allocate_mapped(self, words: int) -> tuple[Array, HostArray]:
        # Bypass CuPy's pool, which would round up to a power of two. CUDA maps pinned memory at its own address.
        pinned = cupy.cuda.PinnedMemory(words * WORD)
        mapped = cupy.cuda.UnownedMemory(pinned.ptr, pinned.size, pinned, self._gpu.id)
        own = np.frombuffer(cupy.cuda.PinnedMemoryPointer(pinned, 0), np.float64, words)
        return cupy.ndarray(words, np.float64, cupy.cuda.MemoryPointer(mapped, 0)), own

    def prepare_queues(self, count: int) -> None:
        # These have priority over the background, so that the link to the host never waits for a free GPU.
        self._queues += (CudaKernels(priority=-1) for _ in range(len(self._queues), count))

    def upload(self, to: Any, host: HostArray) -> None:
        if host.size:
            to.set(host, self.stream)
            # The caller may reuse the host's memory at once.
            self.stream.synchronize()

    def download(self, vector: Any, to: HostArray | None = None) -> HostArray:
        host: HostArray = vector.get(self.stream, out=to)
        return host

    def fork(self, work: Callable[[Kernels], None], queue: int) -> Job:
        kernels = self._queues[queue]
        kernels.stream.wait_event(_record_event(self.stream))
        work(kernels)
        return _record_event(kernels.stream)

    @cached_property
    def _cpu(self) -> Device:
        from linproof.backends.cpu.device import CpuDevice

        return CpuDevice(self._cpu_threads)

    def fork_on_cpu(self, work: Callable[[Kernels], None]) -> Job:
        ready = _record_event(self.stream, sleeping=True)

        def when_ready() -> None:
            ready.synchronize()
            work(self._cpu.kernels)

        return self._on_cpu.submit(when_ready)

    def join(self, job: Job) -> None:
        if isinstance(job, Future):
            job.result()
        else:
            self.stream.wait_event(job)

    def run_one_job(self) -> bool:
        return False

    def limit_run_ahead(self) -> None:
        previous, self._last_event = self._last_event, _record_event(self.stream)
        previous.synchronize()

    def synchronize(self) -> None:
        for queue in reversed(self._queues):
            queue.stream.synchronize()

    def timestamp(self) -> Any:
        return self.stream.record(cupy.cuda.Event())

    def seconds_between(self, first: Any, second: Any) -> float:
        return float(cupy.cuda.get_elapsed_time(first, second)) / 1e3

    def numerics(self, *, with_cpu: bool = False) -> str:
        gpu = self._gpu
        return (
            f"sm_{gpu.compute_capability}, {gpu.attributes['MultiProcessorCount']} SMs, "
            f"cuBLAS {self.kernels.cublas.version()}, cuSOLVER {self.kernels.cusolver.version()}"
        ) + (f", {self._cpu.numerics()}" if with_cpu else "")
