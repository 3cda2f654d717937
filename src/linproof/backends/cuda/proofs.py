"""Tests of a route between GPUs, with checked data and a deadline. Every rank of the line gets the same verdict."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from linproof.backends.comm.base import DeviceComm, HostComm, RowMoves, tree_distances
from linproof.backends.cuda.gpu import Gpu
from linproof.backends.cuda.peer_memory import PeerMemory, zeros
from linproof.backends.cuda.peer_rows import PeerRowKernels
from linproof.backends.device import Array, HostArray
from linproof.backends.memory import WORD
from linproof.core.units import format_seconds

T = TypeVar("T")
Comm = TypeVar("Comm", bound=DeviceComm)
# The words that a rank sends in all. That is enough for NCCL to connect all of its channels.
_WORDS = 1 << 21


# The buffers of tests that failed are never freed: a peer may still write to them, and freeing waits for the GPU.
_kept: list[Array] = []


class RouteError(Exception):
    """A route has failed its test on some rank. All ranks of the line raise it."""


class _Outcome(Generic[T]):
    value: T
    failure: str | None = None


def _on_all_ranks(gpu: Gpu, comm: HostComm, deadline: float, work: Callable[[], T]) -> T:
    """Do one part of a test on a thread and a queue of its own, which are left behind if it never ends."""
    outcome = _Outcome[T]()

    def attempt() -> None:
        try:
            with gpu.on_spare_queue():
                outcome.value = work()
        except Exception as error:
            outcome.failure = str(error) or type(error).__name__

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(deadline)
    own = f"it did not end in {format_seconds(deadline)}" if thread.is_alive() else outcome.failure
    if failures := list(filter(None, comm.allgather(own))):
        # A rank that fails keeps the others waiting, so its own error says more than their timeouts.
        raise RouteError(min(failures, key=lambda failure: failure.startswith("it did not end")))
    return outcome.value


def _patterns(ranks: int, words: int) -> HostArray:
    """Return a row of random numbers for each rank."""
    return np.random.default_rng(ranks).random((ranks, words))


def _check(gpu: Gpu, got: Array, expected: HostArray, how: str) -> None:
    if wrong := np.count_nonzero(gpu.download(got) != expected):
        raise RuntimeError(f"{wrong:,} of {expected.size:,} words {how} were wrong")


def prove_peer_access(gpu: Gpu, comm: HostComm, deadline: float) -> None:
    """Test the kernels' writes and reads, copies, and counters. Nothing on the GPU waits for what may be lost."""
    step = partial(_on_all_ranks, gpu, comm, deadline)
    rank, size, words = comm.rank, comm.size, _WORDS // comm.size
    expected, own = _patterns(size, words), zeros(gpu, 4 * size * words)
    written, read, copied, rest = own.reshape(4, size, words)
    source, numbers = rest[:1], rest[1].view(np.int64)
    counters, sources, targets = numbers[: 3 * size].reshape(3, size)
    gpu.upload(source, expected[rank : rank + 1])
    gpu.upload(sources, np.arange(size))
    gpu.upload(targets, np.full(size, -1))
    # Compiling must not count against the deadline.
    gpu.load("swaps", "send_rows")
    handles = comm.allgather(step(lambda: gpu.export_memory(own)))

    def send() -> PeerMemory:
        memory = PeerMemory(gpu, rank, own, handles)
        kernels = PeerRowKernels(gpu, comm, lambda: memory)
        kernels.send_rows(RowMoves(sources, targets, 0, 1, 0), source, written, written, 0)
        kernels.get_slices(read.reshape(1, -1), source)
        for peer in range(size):
            gpu.copy_from_peer(copied[peer], memory.address(peer, source))
        gpu.signal_and_wait([(memory.address(peer, counters) + WORD * rank, rank + 1) for peer in range(size)], ())
        gpu.download(counters)
        return memory

    def receive() -> None:
        _check(gpu, written, expected, "that peers wrote")
        _check(gpu, read, expected, "read from peers")
        _check(gpu, copied, expected, "copied from peers")
        _check(gpu, counters, np.arange(1, size + 1), "in the counters that peers wrote")
        gpu.signal_and_wait((), [(gpu.address(counters) + WORD * peer, peer + 1) for peer in range(size)])
        gpu.download(counters)

    _kept.append(own)
    memory = step(send)
    step(receive)
    memory.unmap(comm)
    _kept.pop()


def prove_comm(gpu: Gpu, comm: HostComm, deadline: float, connect: Callable[[], Comm], *, is_column: bool) -> Comm:
    """Connect, and test each kind of message that a line will send, so that no connection is made in a solve."""
    rank, size, words = comm.rank, comm.size, _WORDS // comm.size
    expected, memory = _patterns(size, words), zeros(gpu, 3 * size * words)
    gathered, broadcast, exchanged = memory.reshape(3, size, words)
    for each in (gathered, exchanged):
        gpu.upload(each[rank], expected[rank])
    if rank == 0:
        gpu.upload(broadcast, expected)
    distances = range(1, size) if is_column else tree_distances(size)
    senders = [(rank + distance) % size for distance in distances]

    def send() -> Comm:
        device_comm = connect()
        device_comm.bcast(broadcast.reshape(-1), 0)
        sends = [((rank - distance) % size, exchanged[rank]) for distance in distances]
        device_comm.exchange(sends, [(peer, exchanged[peer]) for peer in senders])
        if is_column:
            device_comm.allgather(gathered)
            _check(gpu, gathered, expected, "of an allgather")
        _check(gpu, broadcast, expected, "of a broadcast")
        for peer in senders:
            _check(gpu, exchanged[peer], expected[peer], "of a message")
        return device_comm

    _kept.append(memory)
    connected = _on_all_ranks(gpu, comm, deadline, send)
    _kept.pop()
    return connected
