import ctypes
import json
import os
import signal
import time
import weakref
from types import SimpleNamespace

import numpy as np

_MEMORY_BYTES = 100 << 20
_current, _used, _grouped, _peers = [0], [0], [], []


def fault():
    uuid = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[_current[-1]]
    return json.loads(os.environ.get("STAND_IN_FAULTS", "{}")).get(uuid)


def allocated(array):
    _used.append(array.nbytes)
    weakref.finalize(array, _used.append, -array.nbytes)
    return array


class Device:
    def __init__(self, number):
        self.number = number

    def __enter__(self):
        _current.append(self.number)

    def __exit__(self, *error):
        _current.pop()

    def synchronize(self):
        pass


def set_allocator(allocator):
    pass


alloc_pinned_memory = bytearray


def _copy(target, source, size, kind, stream):
    if fault() == "hang":
        time.sleep(3600)
    elif fault() == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault() == "error":
        raise RuntimeError("cudaErrorECCUncorrectable: uncorrectable ECC error encountered")
    ctypes.memmove(target, source, size)
    if fault() == "corrupt-copy":
        ctypes.memset(target + 64, 0xA5, 1)


def _enable_peer(target):
    """Allow only one peer, where CUDA allows eight. Two GPUs then show whether peer access is disabled again."""
    if _peers:
        raise RuntimeError("cudaErrorTooManyPeers: peer mapping resources exhausted")
    _peers.append((_current[-1], target))


runtime = SimpleNamespace(
    memcpyDefault=4,
    memcpyAsync=_copy,
    memGetInfo=lambda: (_MEMORY_BYTES - sum(_used), _MEMORY_BYTES),
    deviceSynchronize=lambda: None,
    deviceCanAccessPeer=lambda source, target: True,
    deviceEnablePeerAccess=_enable_peer,
    deviceDisablePeerAccess=lambda target: _peers.remove((_current[-1], target)),
    CUDARuntimeError=RuntimeError,
)


def _reduce():
    total = sum(own for own, _ in _grouped)
    while _grouped:
        _grouped.pop()[1][:] = total


def _post(own, total, count, kind, operation, stream):
    _grouped.append([np.frombuffer((ctypes.c_float * count).from_address(each), np.float32) for each in (own, total)])


_communicator = SimpleNamespace(allReduce=_post, destroy=lambda: None)
nccl = SimpleNamespace(
    NCCL_FLOAT32=7,
    NCCL_SUM=0,
    groupStart=_grouped.clear,
    groupEnd=_reduce,
    NcclCommunicator=SimpleNamespace(initAll=lambda devices: [_communicator] * len(devices)),
)
