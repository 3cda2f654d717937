"""The calls to CUDA's driver that CuPy lacks: green contexts, and counters that streams write and wait for."""

import ctypes
import struct
from collections.abc import Sequence
from ctypes import byref, c_int, c_uint, c_void_p
from functools import cache

from linproof.backends.cuda.gpu import Flag

_MPS_ENABLED = 133
_MULTIPROCESSORS, _IGNORE_COSCHEDULING, _DEFAULT_STREAM, _NON_BLOCKING = 1, 1, 1, 1
_WAIT_32, _WRITE_32 = 1, 2
# CUstreamBatchMemOpParams: the operation, the address and the value. A batch has fewer than 256.
_OPERATION, _MOST_OPERATIONS = struct.Struct("=I4xQI28x"), 255


class _Resource(ctypes.Structure):
    """CUdevResource."""

    _fields_ = (("head", ctypes.c_uint64 * 12), ("multiprocessors", c_uint), ("tail", ctypes.c_ubyte * 44))


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, byref(name))
        raise RuntimeError(f"{function} failed: {(name.value or b'').decode()}")


def signal_and_wait(stream: int, signals: Sequence[Flag], waits: Sequence[Flag]) -> None:
    operations = [
        _OPERATION.pack(kind, address, value & 0xFFFFFFFF)
        for kind, flags in ((_WRITE_32, signals), (_WAIT_32, waits))
        for address, value in flags
    ]
    for first in range(0, len(operations), _MOST_OPERATIONS):
        batch = operations[first : first + _MOST_OPERATIONS]
        _call("cuStreamBatchMemOp_v2", c_void_p(stream), len(batch), ctypes.create_string_buffer(b"".join(batch)), 0)


class _Stream(c_void_p):
    def __cuda_stream__(self) -> tuple[int, int | None]:
        return 0, self.value


class Partition:
    """A green context: some of a GPU's multiprocessors, on which the work of its streams runs."""

    def __init__(self, gpu: c_int, resource: _Resource) -> None:
        self.multiprocessors: int = resource.multiprocessors
        description, self._context = c_void_p(), c_void_p()
        _call("cuDevResourceGenerateDesc", byref(description), byref(resource), 1)
        _call("cuGreenCtxCreate", byref(self._context), description, gpu, _DEFAULT_STREAM)

    def stream(self, priority: int) -> _Stream:
        stream = _Stream()
        _call("cuGreenCtxStreamCreate", byref(stream), self._context, _NON_BLOCKING, priority)
        return stream


def partition(ordinal: int, index: int, count: int) -> Partition | None:
    """Return one of `count` equal parts of a GPU. Without MPS, or if the driver cannot split it, return None."""
    if not hasattr(_library(), "cuGreenCtxStreamCreate"):
        return None
    gpu, has_mps, whole = c_int(), c_int(), _Resource()
    _call("cuDeviceGet", byref(gpu), ordinal)
    _call("cuDeviceGetAttribute", byref(has_mps), _MPS_ENABLED, gpu)
    if not has_mps:
        return None
    _call("cuDeviceGetDevResource", gpu, byref(whole), _MULTIPROCESSORS)
    # The driver rounds a size up to suit the GPU, and may then make fewer parts.
    for size in range(whole.multiprocessors // count, 0, -1):
        parts, made = (_Resource * count)(), c_uint(count)
        failed = _library().cuDevSmResourceSplitByCount(
            parts, byref(made), byref(whole), None, _IGNORE_COSCHEDULING, size
        )
        if not failed and made.value == count:
            return Partition(gpu, parts[index])
    return None
