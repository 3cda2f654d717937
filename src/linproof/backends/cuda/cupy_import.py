"""The one place that imports CuPy. A plain import of it fails without a writable home folder."""

import os
from typing import Any

if "CUPY_CACHE_DIR" not in os.environ:
    # CuPy requires a folder, even for a cache that it keeps in memory.
    os.environ.update(CUPY_CACHE_IN_MEMORY="1", CUPY_CACHE_DIR=os.path.dirname(__file__))

import cupy
from cupy_backends.cuda.libs import nvrtc

__all__ = ["cupy", "load_nccl", "nvrtc"]


def load_nccl() -> Any:
    """Import NCCL. The library is large, so it is loaded only where it is used."""
    from cupy.cuda import nccl

    return nccl
