"""Sparing Python's collector of reference cycles its slowest work."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS, _NEVER = 20_000, 1 << 30


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Collect only young objects, in work that makes millions of lasting ones. A full collection walks them all."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_YOUNG_OBJECTS, thresholds[1], _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
