"""CuPy, for all of linproof. Left to itself it cannot be imported without a writable home."""

import os
from typing import Any

if "CUPY_CACHE_DIR" not in os.environ:
    # It insists on a folder, even for a cache that it keeps in memory.
    os.environ.update(CUPY_CACHE_IN_MEMORY="1", CUPY_CACHE_DIR=os.path.dirname(__file__))

import cupy
from cupy_backends.cuda.libs import nvrtc

__all__ = ["cupy", "load_nccl", "nvrtc"]


def load_nccl() -> Any:
    """Only where it is used, since the library is large."""
    from cupy.cuda import nccl

    return nccl
