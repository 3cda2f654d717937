"""A test of host memory: write known words, and count those that read back differently."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from linproof.hardware import limits

Words = NDArray[np.uint64]
_FREE_MEMORY_SHARE = 0.75
_BLOCK_WORDS = 1 << 22
# A piece stays in a core's cache, so that only the block goes to memory.
_PIECE_WORDS = 1 << 15
_BLOCKS_PER_THREAD = 4
# This is odd, so no two words of the memory are equal, and its set bits are spread over the word.
_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_OFFSETS = np.arange(_PIECE_WORDS, dtype=np.uint64)


def _pattern(first: int, inverted: bool) -> Words:
    words: Words = (_OFFSETS + np.uint64(first)) * _SPREAD
    return ~words if inverted else words


def write(blocks: list[Words], inverted: bool, number: int) -> None:
    for place, piece in enumerate(blocks[number].reshape(-1, _PIECE_WORDS)):
        piece[:] = _pattern(number * _BLOCK_WORDS + place * _PIECE_WORDS, inverted)


def count_wrong(blocks: list[Words], inverted: bool, number: int) -> int:
    pieces = enumerate(blocks[number].reshape(-1, _PIECE_WORDS))
    first = number * _BLOCK_WORDS
    return sum(int(np.count_nonzero(piece != _pattern(first + at * _PIECE_WORDS, inverted))) for at, piece in pieces)


class MemoryTest(NamedTuple):
    tested_bytes: int
    # The GB/s of all writes and reads.
    rate: float
    wrong_words: int


def check_free_memory(seconds: float, on_progress: Callable[[], None]) -> MemoryTest:
    """Fill memory for a third of the time. Then read all back and write the inverse, until the time is up."""
    known = filter(None, (limits.available_bytes(Path("/")), limits.cgroup_available_bytes(Path("/"))))
    most = max(int(_FREE_MEMORY_SHARE * min(known, default=0)) // (8 * _BLOCK_WORDS), 1)
    threads, began = len(os.sched_getaffinity(0)), time.monotonic()
    blocks, wrong, moved = list[Words](), 0, 0

    with ThreadPoolExecutor(threads) as pool:

        def sweep(step: Callable[[int], int | None], first: int = 0) -> int:
            nonlocal moved
            total = 0
            for start in range(first, len(blocks), stride := _BLOCKS_PER_THREAD * threads):
                total += sum(filter(None, pool.map(step, range(start, min(start + stride, len(blocks))))))
                on_progress()
            moved += sum(block.nbytes for block in blocks[first:])
            return total

        while not blocks or (len(blocks) < most and time.monotonic() < began + seconds / 3):
            filled = len(blocks)
            blocks += (np.empty(_BLOCK_WORDS, np.uint64) for _ in range(min(threads, most - filled)))
            sweep(partial(write, blocks, False), filled)
        for passes in count(1):
            wrong += sweep(partial(count_wrong, blocks, passes % 2 == 0))
            if wrong or (passes > 1 and time.monotonic() > began + seconds):
                break
            sweep(partial(write, blocks, passes % 2 == 1))

    return MemoryTest(sum(block.nbytes for block in blocks), moved / (time.monotonic() - began) / 1e9, wrong)
