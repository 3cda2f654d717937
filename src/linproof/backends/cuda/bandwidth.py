"""Copies to, from, within and between GPUs. The data that is timed is then verified."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from linproof.backends.cuda.cupy_import import cupy
from linproof.backends.cuda.patterns import count_wrong, cuda_ordinal, fill, using
from linproof.hardware.machine import Gpu
from linproof.hardware.nvidia import nvml

runtime = cupy.cuda.runtime
_COPY_WORDS = 1 << 24
# This is far more than the L2 cache of any GPU holds.
_MEMORY_COPY_BYTES = 1 << 30
_PEER_COPIES, _MEMORY_ROUND_TRIPS = 4, 4
_OWN_CPUS = os.sched_getaffinity(0)


class Checked(NamedTuple):
    rate: float  # GB/s
    wrong_words: int


def _best_rate(size: float, seconds: float, work: Callable[[], None], between: Callable[[], None]) -> float:
    """Return the best GB/s of many runs. The first run wakes the link, and other work on the host slows some."""
    end, times = time.perf_counter() + seconds, list[float]()
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
        between()
    return size / min(times) / 1e9


def _queue_copy(target: int, source: int, size: int, stream: int = 0) -> None:
    runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream)


def _pattern_of(gpu: Gpu, seed: int) -> int:
    """Return one of the 65,535 patterns in which each word differs. Each GPU gets its own."""
    return 1 + (seed + cuda_ordinal(gpu)) % 0xFFFF


@cache
def _pinned(key: str, cpus: tuple[int, ...]) -> Any:
    """Return a GPU's pinned buffer, near these CPUs. Pages are placed on the NUMA node of the CPU that pins them."""
    os.sched_setaffinity(0, _OWN_CPUS.intersection(cpus) or _OWN_CPUS)
    memory = cupy.cuda.alloc_pinned_memory(8 * _COPY_WORDS)
    os.sched_setaffinity(0, _OWN_CPUS)
    return np.frombuffer(memory, np.uint64, _COPY_WORDS)


class _HostCopies:
    """A pattern that goes back and forth between the current GPU and the host."""

    def __init__(self, gpu: Gpu, seed: int) -> None:
        self._host, self._words = _pinned(gpu.key, gpu.cpus or ()), cupy.empty(_COPY_WORDS, np.uint64)
        self._pattern, self.size = _pattern_of(gpu, seed), self._words.nbytes
        fill(self._words, self._pattern)
        runtime.deviceSynchronize()

    def queue_up(self) -> None:
        _queue_copy(self._words.data.ptr, self._host.ctypes.data, self.size)

    def up(self) -> None:
        self.queue_up()
        runtime.deviceSynchronize()

    def down(self) -> None:
        _queue_copy(self._host.ctypes.data, self._words.data.ptr, self.size)
        runtime.deviceSynchronize()

    def clear(self) -> None:
        fill(self._words, 0)
        runtime.deviceSynchronize()

    def wrong_words(self) -> int:
        return count_wrong(self._words, self._pattern).words


def copy_with_host(gpu: Gpu, seed: int, seconds: float, *, to_gpu: bool) -> Checked:
    """Time one direction. The data goes there and back, so a wrong word of any copy stays until the check."""
    with using(gpu):
        copies = _HostCopies(gpu, seed)

        def fetch() -> None:
            copies.down()
            copies.clear()

        def put_back() -> None:
            copies.clear()
            copies.up()

        if to_gpu:
            fetch()
            rate = _best_rate(copies.size, seconds, copies.up, fetch)
            copies.up()
        else:
            rate = _best_rate(copies.size, seconds, copies.down, put_back)
        return Checked(rate, copies.wrong_words())


def copy_with_host_at_once(gpus: Sequence[Gpu], seed: int, seconds: float, *, to_gpu: bool) -> list[Checked]:
    """Return each GPU's mean rate while all of them copy in one direction. The last copy of each is checked."""
    prepared = []
    for gpu in gpus:
        with using(gpu):
            prepared.append(_HostCopies(gpu, seed))
            prepared[-1].down()
    end = time.perf_counter() + seconds

    def run(gpu: Gpu, copies: _HostCopies) -> Checked:
        with using(gpu):
            start, count = time.perf_counter(), 0
            while not count or time.perf_counter() < end:
                (copies.up if to_gpu else copies.down)()
                count += 1
            rate = count * copies.size / (time.perf_counter() - start) / 1e9
            if not to_gpu:
                copies.up()
            return Checked(rate, copies.wrong_words())

    with ThreadPoolExecutor(len(gpus)) as pool:
        return list(pool.map(run, gpus, prepared))


def pcie_generation_under_load(gpu: Gpu) -> int | None:
    with using(gpu):
        copies = _HostCopies(gpu, 0)
        if (device := nvml.open_by_uuid(gpu.key)) is None:
            return None
        generation, end = None, time.monotonic() + 2
        most = device.get("MaxPcieLinkGeneration")
        # A link may take a moment to come up to speed.
        while time.monotonic() < end:
            for _ in range(4):
                copies.queue_up()
            generation = device.get("CurrPcieLinkGeneration")
            runtime.deviceSynchronize()
            if generation is None or generation >= (most or 0):
                break
        return generation


@contextmanager
def _peer_access(gpu: Gpu, peer: Gpu) -> Iterator[None]:
    with using(gpu):
        runtime.deviceEnablePeerAccess(cuda_ordinal(peer))
    yield
    # Without an NVSwitch, a GPU may have only eight peers at a time.
    with using(gpu):
        runtime.deviceDisablePeerAccess(cuda_ordinal(peer))


class _PeerCopies:
    """A pattern that one GPU writes to another. On the default stream, a copy would wait for the other direction."""

    def __init__(self, gpu: Gpu, peer: Gpu, seed: int) -> None:
        self._gpu, self._peer, self._pattern, self.wrong_words = gpu, peer, _pattern_of(gpu, seed), 0
        with using(gpu):
            self._sent, self.stream = cupy.empty(_COPY_WORDS, np.uint64), cupy.cuda.Stream(non_blocking=True)
            fill(self._sent, self._pattern)
            runtime.deviceSynchronize()
        with using(peer):
            self._received = cupy.zeros(_COPY_WORDS, np.uint64)
            runtime.deviceSynchronize()

    def queue(self) -> None:
        with using(self._gpu):
            for _ in range(_PEER_COPIES):
                _queue_copy(self._received.data.ptr, self._sent.data.ptr, self._sent.nbytes, self.stream.ptr)

    def check(self) -> None:
        with using(self._peer):
            self.wrong_words += count_wrong(self._received, self._pattern).words
            fill(self._received, 0)
            runtime.deviceSynchronize()


def copy_to_peer(gpu: Gpu, peer: Gpu, seed: int, seconds: float, *, both_ways: bool) -> Checked | None:
    """Measure the rate in one direction, perhaps while the other is busy too. Without peer access, return None."""
    pairs = [(gpu, peer), (peer, gpu)][: 1 + both_ways]
    if not all(runtime.deviceCanAccessPeer(*map(cuda_ordinal, pair)) for pair in pairs):
        return None
    with ExitStack() as access:
        for pair in pairs:
            access.enter_context(_peer_access(*pair))
        directions = [_PeerCopies(*pair, seed) for pair in pairs]

        def copy() -> None:
            for each in directions:
                each.queue()
            for each in directions:
                each.stream.synchronize()

        def check() -> None:
            for each in directions:
                each.check()

        rate = _best_rate(_PEER_COPIES * 8 * _COPY_WORDS, seconds, copy, check)
        return Checked(rate, sum(each.wrong_words for each in directions))


def copy_within(gpu: Gpu, seed: int, seconds: float) -> Checked:
    """Measure copies there and back inside the GPU's memory. The rate counts reads and writes, as data sheets do."""
    with using(gpu):
        size = min(_MEMORY_COPY_BYTES, runtime.memGetInfo()[0] // 4)
        one, other = cupy.empty(size // 8, np.uint64), cupy.zeros(size // 8, np.uint64)
        fill(one, pattern := _pattern_of(gpu, seed))

        def copy() -> None:
            for source, target in ((one, other), (other, one)) * _MEMORY_ROUND_TRIPS:
                _queue_copy(target.data.ptr, source.data.ptr, source.nbytes)
            runtime.deviceSynchronize()

        rate = _best_rate(4 * _MEMORY_ROUND_TRIPS * one.nbytes, seconds, copy, lambda: None)
        return Checked(rate, count_wrong(one, pattern).words)
