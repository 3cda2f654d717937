"""An NVIDIA GPU: its memory, its streams as work queues, and its access to other GPUs."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from linproof.backends.cuda import driver
from linproof.backends.cuda.cupy_import import cupy
from linproof.backends.cuda.gpu import Flag
from linproof.backends.cuda.kernel_launch import Kernel
from linproof.backends.cuda.libraries import address
from linproof.backends.cuda.operations import AMPERE, CudaKernels, allocate
from linproof.backends.device import Array, Device, HostArray, Job, Kernels
from linproof.backends.memory import WORD
from linproof.hardware.nvidia.cuda_order import visible_uuids

# The host queues at most this many steps more than the GPU has begun.
_RUN_AHEAD = 2


def _record_event(stream: Any, *, sleeping: bool = False) -> Any:
    """Record an event. A host thread that waits for it spins, unless `sleeping` is set."""
    return stream.record(cupy.cuda.Event(block=sleeping, disable_timing=True))


class _ThisThread(threading.local):
    spare_queue: CudaKernels | None = None


class CudaDevice:
    concurrent = True

    def __init__(self, ordinal: int = 0, cpu_threads: int = 1, share: tuple[int, int] = (0, 1)) -> None:
        """Open the GPU. `cpu_threads` is the number of threads for the host's share of a hybrid run.

        `share` is this rank's index among the ranks that use the GPU, and their number.
        """
        self._gpu, self._cpu_threads = cupy.cuda.Device(ordinal), cpu_threads
        self._gpu.use()
        self._partition = driver.partition(ordinal, *share) if share[1] > 1 else None
        whole = self._gpu.attributes["MultiProcessorCount"]
        self.multiprocessors: int = self._partition.multiprocessors if self._partition else whole
        has_own = share[1] == 1 or self._partition is not None
        self.can_distribute_panel = has_own and int(self._gpu.compute_capability) >= AMPERE
        self.queue, self._queues, self._thread = 0, [self._new_queue(1)], _ThisThread()
        self._idle_spares: list[CudaKernels] = []
        self._on_cpu = ThreadPoolExecutor(1, initializer=self._gpu.use)
        self._steps: deque[Any] = deque()

    def _new_queue(self, priority: int) -> CudaKernels:
        if self._partition:
            stream = cupy.cuda.Stream.from_external(self._partition.stream(-priority))
        else:
            stream = cupy.cuda.Stream(non_blocking=True, priority=-priority)
        return CudaKernels(stream, self.multiprocessors)

    @property
    def kernels(self) -> CudaKernels:
        return self._thread.spare_queue or self._queues[self.queue]

    @property
    def stream(self) -> Any:
        return self.kernels.stream

    def load(self, source: str, name: str, *options: str, shared_bytes: int = 0, cooperative: bool = False) -> Kernel:
        return self.kernels.load(source, name, *options, shared_bytes=shared_bytes, cooperative=cooperative)

    def allocate(self, words: int) -> Array:
        return allocate(words)

    def allocate_pinned(self, words: int) -> HostArray:
        return np.frombuffer(cupy.cuda.alloc_pinned_memory(words * WORD), np.float64, words)

    def allocate_mapped(self, words: int) -> tuple[Array, HostArray]:
        # Bypass CuPy's pool, which would round up to a power of two. CUDA maps pinned memory at its own address.
        pinned = cupy.cuda.PinnedMemory(words * WORD)
        mapped = cupy.cuda.UnownedMemory(pinned.ptr, pinned.size, pinned, self._gpu.id)
        own = np.frombuffer(cupy.cuda.PinnedMemoryPointer(pinned, 0), np.float64, words)
        return cupy.ndarray(words, np.float64, cupy.cuda.MemoryPointer(mapped, 0)), own

    def prepare_queues(self, priorities: Iterable[int]) -> None:
        self._queues += map(self._new_queue, list(priorities)[len(self._queues) :])

    @contextmanager
    def on_queue(self, queue: int, after: Iterable[Job] = ()) -> Iterator[None]:
        previous, self.queue = self.queue, queue
        try:
            for job in after:
                self.join(job)
            yield
        finally:
            self.queue = previous

    @contextmanager
    def on_spare_queue(self) -> Iterator[None]:
        self._gpu.use()
        self._thread.spare_queue = spare = self._idle_spares.pop() if self._idle_spares else self._new_queue(0)
        yield
        self._thread.spare_queue = None
        self._idle_spares.append(spare)

    def mark(self) -> Job:
        return _record_event(self.stream)

    def upload(self, to: Any, host: HostArray) -> None:
        if host.size:
            to.set(host, self.stream)
            # The caller may reuse the host's memory at once.
            self.stream.synchronize()

    def download(self, vector: Any, to: HostArray | None = None) -> HostArray:
        host: HostArray = vector.get(self.stream, out=to)
        return host

    def fork(self, work: Callable[[Kernels], None], queue: int) -> Job:
        with self.on_queue(queue, [self.mark()]):
            work(self.kernels)
            return self.mark()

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
        self._steps.append(self.mark())
        if len(self._steps) > _RUN_AHEAD:
            self._steps.popleft().synchronize()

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
            f"sm_{gpu.compute_capability}, {self.multiprocessors} SMs, "
            f"cuBLAS {self.kernels.cublas.version()}, cuSOLVER {self.kernels.cusolver.version()}"
        ) + (f", {self._cpu.numerics()}" if with_cpu else "")

    def address(self, array: Array) -> int:
        return address(array)

    def can_access(self, uuid: str) -> bool | None:
        visible, bare = visible_uuids(), uuid.partition("-")[2]
        if uuid.startswith("MIG-"):
            return False
        return (
            bool(cupy.cuda.runtime.deviceCanAccessPeer(self._gpu.id, visible.index(bare))) if bare in visible else None
        )

    def export_memory(self, memory: Array) -> bytes:
        return bytes(cupy.cuda.runtime.ipcGetMemHandle(address(memory)))

    def map_memory(self, handle: bytes) -> int:
        return int(cupy.cuda.runtime.ipcOpenMemHandle(handle))

    def unmap_memory(self, address: int) -> None:
        cupy.cuda.runtime.ipcCloseMemHandle(address)

    def copy_from_peer(self, to: Array, peer_address: int) -> None:
        runtime = cupy.cuda.runtime
        runtime.memcpyAsync(address(to), peer_address, to.nbytes, runtime.memcpyDefault, self.stream.ptr)

    def signal_and_wait(self, signals: Sequence[Flag], waits: Sequence[Flag]) -> None:
        driver.signal_and_wait(self.stream.ptr, signals, waits)
