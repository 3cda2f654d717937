"""Stands in for the part of CuPy that the active tests use, with host memory.

STAND_IN_FAULTS holds a JSON object from a GPU's UUID to "corrupt-copy", "stuck-bit", "hang", "error", "crash",
"corrupt-collective", or a fault that sitecustomize.py describes.
"""

import ctypes
import os
from types import SimpleNamespace

import numpy as np

from cupy import cuda

# As CuPy does.
os.makedirs(os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache")), exist_ok=True)


class _Array(np.ndarray):
    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)


def zeros(count, kind):
    return cuda.allocated(np.zeros(count, kind).view(_Array))


empty = zeros


def _words(address, count):
    return np.frombuffer((ctypes.c_uint64 * int(count)).from_address(int(address)), np.uint64)


def _pattern(count, first, seed, mask):
    return np.arange(first + seed, first + seed + count, dtype=np.uint64) ^ mask if seed else mask


def _write_pattern(address, count, *which):
    _words(address, count)[:] = _pattern(count, *which)
    if cuda.fault() == "stuck-bit" and count > 1:
        _words(address, count)[1] |= np.uint64(1 << 40)


def _verify_pattern(address, count, first, seed, mask, counters):
    difference = _words(address, count) ^ _pattern(count, first, seed, mask)
    _words(counters, 2)[0] += np.uint64(np.count_nonzero(difference))
    _words(counters, 2)[1] |= np.bitwise_or.reduce(difference)


def _values(address, count, *fields):
    from linproof.backends.comm.sweep import Values

    return np.frombuffer((ctypes.c_float * int(count)).from_address(int(address)), np.float32), Values(
        *map(int, fields)
    )


def _write_values(*arguments):
    from linproof.backends.cpu.collectives import MpiCollectives

    MpiCollectives.write(None, *_values(*arguments))


def _verify_values(*arguments):
    from linproof.backends.cpu.collectives import MpiCollectives

    _words(arguments[-1], 1)[0] += np.uint64(MpiCollectives.count_wrong(None, *_values(*arguments[:-1])))


class _Module:
    def load(self, binary):
        self.code = binary.decode()

    def get_function(self, name):
        assert f"void {name}(" in self.code
        return lambda grid, block, arguments: globals()[f"_{name}"](*arguments)


cuda.Module, cuda.Device.compute_capability = _Module, "90"
cuda.runtime.getDevice = lambda: 0
