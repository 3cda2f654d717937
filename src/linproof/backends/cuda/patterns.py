"""A test of GPU memory: write known words, and find those that read back differently."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from linproof.backends.cuda.cupy_import import cupy
from linproof.backends.cuda.sources import compiled_kernel
from linproof.hardware.machine import Gpu

_GRID, _BLOCK = (2048,), (256,)
_ONES = 2**64 - 1
_LARGEST_PIECE, _SMALLEST_PIECE = 1 << 30, 1 << 24
# This much is left to the driver, which loads each kernel at its first use.
_SPARE_BYTES = 1 << 26
# Each pattern is a seed and a mask. Seed 0 writes the mask itself. The others give every word its own value, which
# finds addressing faults. Each pattern is followed by its inverse, so that every bit must change both ways.
_PATTERNS = [
    (seed, mask ^ inverse)
    for seed, mask in ((0, 0), (0, _ONES // 3), (0, _ONES // 17), (0, _ONES // 257), *((n, 0) for n in range(1, 9)))
    for inverse in (0, _ONES)
]


def cuda_ordinal(gpu: Gpu) -> int:
    """Return CUDA's number for a GPU that `visibility.only` has made visible."""
    return os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(gpu.key)


def using(gpu: Gpu) -> AbstractContextManager[object]:
    """Return a context in which this GPU is the thread's current device."""
    # Without CuPy's pool, memory that one test frees is available to the next.
    cupy.cuda.set_allocator(None)
    device: AbstractContextManager[object] = cupy.cuda.Device(cuda_ordinal(gpu))
    return device


class Wrong(NamedTuple):
    words: int
    # A mask of the bits that differ in any word.
    bits: int


def launch(name: str, words: Any, *arguments: int) -> None:
    """Launch a kernel of patterns.cu on a vector."""
    values = (words.data.ptr, words.size, *arguments)
    compiled_kernel("patterns", name)(_GRID, _BLOCK, tuple(map(np.uint64, values)))


def fill(words: Any, seed: int, mask: int = 0, first: int = 0) -> None:
    """Write a pattern. `first` is the position of these words among all that are tested."""
    launch("write_pattern", words, first, seed, mask)


def count_wrong(words: Any, seed: int, mask: int = 0, first: int = 0, counters: Any = None) -> Wrong:
    """Compare the words with a pattern. If `counters` is given, the result is added to its two words."""
    counters = cupy.zeros(2, np.uint64) if counters is None else counters
    launch("verify_pattern", words, first, seed, mask, counters.data.ptr)
    return Wrong(*counters.tolist())


def _all_free_memory() -> Iterator[Any]:
    size = _LARGEST_PIECE
    while size >= _SMALLEST_PIECE:
        if cupy.cuda.runtime.memGetInfo()[0] - _SPARE_BYTES < size:
            size //= 2
            continue
        try:
            yield cupy.empty(size // 8, np.uint64)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            if "MemoryAllocation" not in str(error):
                raise
            size //= 2


def check_free_memory() -> tuple[int, Wrong]:
    """Write and verify every pattern in the current GPU's free memory. Return the bytes tested, and what differed."""
    # The kernels are loaded while there is still room for them.
    counters, probe = cupy.zeros(2, np.uint64), cupy.empty(1, np.uint64)
    fill(probe, 0)
    wrong = count_wrong(probe, 0, counters=counters)
    pieces = [(piece, number * _LARGEST_PIECE) for number, piece in enumerate(_all_free_memory())]
    for seed, mask in _PATTERNS:
        # All is written before any is read, so that nothing comes from the cache.
        for piece, first in pieces:
            fill(piece, seed, mask, first)
        for piece, first in pieces:
            wrong = count_wrong(piece, seed, mask, first, counters)
    return sum(piece.nbytes for piece, _ in pieces), wrong
