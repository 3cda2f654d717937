"""Copies and collectives on GPUs, for the workloads that measure bandwidth. All data that is timed is then verified."""

import os
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from linproof.backends.cuda.cupy_import import cupy, load_nccl
from linproof.backends.cuda.patterns import count_wrong, cuda_ordinal, fill, on_gpu
from linproof.hardware.machine import Gpu
from linproof.hardware.nvidia import nvml

runtime = cupy.cuda.runtime
_COPY_WORDS = 1 << 24
_ALL_REDUCE_BYTES = 1 << 29
# This is far more than the L2 cache of any GPU holds.
_MEMORY_COPY_BYTES = 1 << 30
_OWN_CPUS = os.sched_getaffinity(0)


def _best_rate(size: float, work: Callable[[], object], seconds: float) -> float:
    """Return the best GB/s of many runs. The first run wakes the link, and other work on the host slows some."""
    end, times = time.perf_counter() + seconds, list[float]()
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return size / min(times) / 1e9


def _copier(target: int, source: int, size: int, times: int = 1) -> Callable[[], None]:
    def copy() -> None:
        for _ in range(times):
            runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, 0)
        runtime.deviceSynchronize()

    return copy


class Checked(NamedTuple):
    rate: float  # GB/s
    wrong_words: int


@cache
def _pinned(cpus: tuple[int, ...]) -> Any:
    """Return a pinned buffer near these CPUs. Pages are placed on the NUMA node of the CPU that pins them."""
    os.sched_setaffinity(0, _OWN_CPUS.intersection(cpus) or _OWN_CPUS)
    memory = cupy.cuda.alloc_pinned_memory(8 * _COPY_WORDS)
    os.sched_setaffinity(0, _OWN_CPUS)
    return np.frombuffer(memory, np.uint64, _COPY_WORDS)


@on_gpu
def copy_with_host(gpu: Gpu, *, to_gpu: bool) -> Checked:
    host, words = _pinned(gpu.cpus or ()), cupy.empty(_COPY_WORDS, np.uint64)
    up = _copier(words.data.ptr, host.ctypes.data, host.nbytes)
    down = _copier(host.ctypes.data, words.data.ptr, host.nbytes)
    seed = 1 + cuda_ordinal(gpu)
    fill(words, seed)
    rate = _best_rate(host.nbytes, down, 0 if to_gpu else 0.1)
    words.fill(0)
    rate_up = _best_rate(host.nbytes, up, 0.1 if to_gpu else 0)
    return Checked(rate_up if to_gpu else rate, count_wrong(words, seed).words)


@on_gpu
def pcie_generation_under_load(gpu: Gpu) -> int | None:
    host, words = _pinned(gpu.cpus or ()), cupy.empty(_COPY_WORDS, np.uint64)
    if (device := nvml.open_by_uuid(gpu.key)) is None:
        return None
    generation, end = None, time.monotonic() + 2
    most = device.get("MaxPcieLinkGeneration")
    # A link may take a moment to come up to speed.
    while time.monotonic() < end:
        for _ in range(4):
            runtime.memcpyAsync(words.data.ptr, host.ctypes.data, host.nbytes, runtime.memcpyDefault, 0)
        generation = device.get("CurrPcieLinkGeneration")
        runtime.deviceSynchronize()
        if generation is None or generation >= (most or 0):
            break
    return generation


@on_gpu
def copy_to_peer(gpu: Gpu, peer: Gpu) -> Checked | None:
    """Measure a copy to the peer. Return None if the GPU has no peer access to it."""
    source, target = cuda_ordinal(gpu), cuda_ordinal(peer)
    if not runtime.deviceCanAccessPeer(source, target):
        return None
    runtime.deviceEnablePeerAccess(target)
    sent = cupy.empty(_COPY_WORDS, np.uint64)
    fill(sent, 1 + source)
    with cupy.cuda.Device(target):
        received = cupy.zeros(_COPY_WORDS, np.uint64)
        runtime.deviceSynchronize()
    rate = _best_rate(4 * sent.nbytes, _copier(received.data.ptr, sent.data.ptr, sent.nbytes, 4), 0.01)
    # Without an NVSwitch, a GPU may have only eight peers at a time.
    runtime.deviceDisablePeerAccess(target)
    with cupy.cuda.Device(target):
        return Checked(rate, count_wrong(received, 1 + source).words)


@on_gpu
def copy_within(gpu: Gpu) -> Checked:
    """Measure a copy inside the GPU's memory. The rate counts both reads and writes, as data sheets do."""
    size = min(_MEMORY_COPY_BYTES, runtime.memGetInfo()[0] // 4)
    source, target = cupy.empty(size // 8, np.uint64), cupy.zeros(size // 8, np.uint64)
    fill(source, 1)
    rate = _best_rate(16 * source.nbytes, _copier(target.data.ptr, source.data.ptr, source.nbytes, 8), 0.2)
    return Checked(rate, count_wrong(target, 1).words)


@on_gpu
def all_reduce(gpu: Gpu, /, *others: Gpu) -> Checked:
    """Measure an all-reduce. The rate is the bus bandwidth, as nccl-tests defines it."""
    nccl, devices = load_nccl(), [cuda_ordinal(each) for each in (gpu, *others)]
    ranks, buffers = nccl.NcclCommunicator.initAll(devices), []
    count = min(_ALL_REDUCE_BYTES, runtime.memGetInfo()[0] // 4) // 4
    for rank, device in enumerate(devices):
        with cupy.cuda.Device(device):
            buffers.append((cupy.full(count, rank + 1, np.float32), cupy.zeros(count, np.float32)))

    def reduce() -> None:
        nccl.groupStart()
        for communicator, (own, total) in zip(ranks, buffers, strict=True):
            communicator.allReduce(own.data.ptr, total.data.ptr, count, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
        nccl.groupEnd()
        for device in devices:
            cupy.cuda.Device(device).synchronize()

    size, wrong = len(devices), 0
    rate = _best_rate(4 * count * 2 * (size - 1) / size, reduce, 0.5)
    for device, communicator, (_, total) in zip(devices, ranks, buffers, strict=True):
        with cupy.cuda.Device(device):
            wrong += int((total != size * (size + 1) // 2).sum())
            communicator.destroy()
    return Checked(rate, wrong)
