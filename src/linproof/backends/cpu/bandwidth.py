"""Copies within host memory, on all CPUs. The data is verified afterwards."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from linproof.backends.cpu.patterns import Words

# Each thread copies this much, which is far more than its share of any cache.
_WORDS = 1 << 23


def copy_within_host(seed: int, seconds: float) -> tuple[float, int]:
    """Return the best GB/s, counting both reads and writes, and the number of words that have changed."""
    cpus = sorted(os.sched_getaffinity(0))

    def pattern(cpu: int) -> Words:
        return np.random.PCG64([seed, cpu]).random_raw(_WORDS)

    def prepare(cpu: int) -> tuple[Words, Words]:
        # A page is placed on the NUMA node of the CPU that first writes it.
        os.sched_setaffinity(0, [cpu])
        return pattern(cpu), np.ones(_WORDS, np.uint64)

    def copy(cpu: int, pair: tuple[Words, Words]) -> None:
        os.sched_setaffinity(0, [cpu])
        # There and back, so that a wrong word of any copy stays until the check.
        np.copyto(pair[1], pair[0])
        np.copyto(pair[0], pair[1])

    def count_wrong(cpu: int, pair: tuple[Words, Words]) -> int:
        return int(np.count_nonzero(pair[0] != pattern(cpu)))

    with ThreadPoolExecutor(len(cpus)) as pool:
        pairs, times = list(pool.map(prepare, cpus)), list[float]()
        while len(times) < 3 or sum(times) < seconds:
            start = time.perf_counter()
            list(pool.map(copy, cpus, pairs))
            times.append(time.perf_counter() - start)
        return 4 * pairs[0][0].nbytes * len(cpus) / min(times) / 1e9, sum(pool.map(count_wrong, cpus, pairs))
