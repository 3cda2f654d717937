"""Which GPU packages are installed, found without loading them."""

from importlib.util import find_spec

import msgspec


class GpuSoftware(msgspec.Struct, frozen=True):
    has_cupy: bool
    # The CUDA that CuPy was built for.
    cuda_major: int | None
    has_nccl: bool


def _installed(distribution: str) -> bool:
    from importlib import metadata  # Slow to load, and a passive check and `bind` do without it.

    return next(iter(metadata.distributions(name=distribution)), None) is not None


def gpu_software() -> GpuSoftware:
    if find_spec("cupy") is None:
        return GpuSoftware(has_cupy=False, cuda_major=None, has_nccl=False)
    import ctypes.util

    major = next((major for major in (13, 12) if _installed(f"cupy-cuda{major}x")), None)
    has_nccl = _installed(f"nvidia-nccl-cu{major}") or ctypes.util.find_library("nccl") is not None
    return GpuSoftware(has_cupy=True, cuda_major=major, has_nccl=has_nccl)
