"""Work on the rows of a matrix in NumPy, shared among threads and cut into bands that stay in the cache."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from linproof.backends.device import Array

_CACHED_WORDS = 1 << 15
# A copy takes this many rows at a time, since one side may be column-major.
COPIED_ROWS = 256
# A smaller task would be finished before a sleeping thread wakes.
_WORDS_PER_THREAD = 1 << 18


def generated(states: Array, multipliers: Array, increments: Array) -> Array:
    """Return the entries that `Kernels.generate` defines."""
    stream = np.multiply.outer(states, multipliers)
    stream += increments
    entries: Array = stream * -(2.0**-64)
    entries += 0.5
    return entries


class RowThreads:
    def __init__(self, count: int) -> None:
        self._count, self._pool = count, ThreadPoolExecutor(count)

    def share(self, shape: tuple[int, ...], work: Callable[[range], None]) -> None:
        """Split the rows among the threads. NumPy releases the GIL while it works on a long row."""
        rows, columns = shape
        parts = min(self._count, rows * columns // _WORDS_PER_THREAD)
        if parts <= 1:
            work(range(rows))
            return
        list(self._pool.map(work, [range(rows * part // parts, rows * (part + 1) // parts) for part in range(parts)]))

    def in_bands(self, shape: tuple[int, ...], work: Callable[[slice], None], height: int | None = None) -> None:
        """Call `work` for each band of rows. By default a band is as high as fits in the cache."""
        step = height or max(1, _CACHED_WORDS // max(1, shape[1]))

        def on_bands(part: range) -> None:
            for first in part[::step]:
                work(slice(first, min(first + step, part.stop)))

        self.share(shape, on_bands)
