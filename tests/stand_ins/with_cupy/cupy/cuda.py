import ctypes
import json
import os
import signal
import threading
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np

_MEMORY_BYTES = 100 << 20
_used, _peers = [0], []


class _Thread(threading.local):
    def __init__(self):
        self.devices = [0]


_thread = _Thread()


def visible_uuids():
    count = len(json.loads(Path(os.environ["STAND_IN_GPUS"]).read_text()))
    everything = ",".join(f"GPU-{index}0000000-aaaa" for index in range(count))
    return os.environ.get("CUDA_VISIBLE_DEVICES", everything).split(",")


def fault(uuid=None):
    return json.loads(os.environ.get("STAND_IN_FAULTS", "{}")).get(uuid or visible_uuids()[_thread.devices[-1]])


def allocated(array):
    _used.append(array.nbytes)
    weakref.finalize(array, _used.append, -array.nbytes)
    return array


class Device:
    def __init__(self, number):
        self.number = number

    def __enter__(self):
        _thread.devices.append(self.number)

    def __exit__(self, *error):
        _thread.devices.pop()


class Stream:
    ptr = 1

    def __init__(self, non_blocking):
        assert non_blocking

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
    if _thread.devices[-1] in dict(_peers):
        raise RuntimeError("cudaErrorTooManyPeers: peer mapping resources exhausted")
    _peers.append((_thread.devices[-1], target))


runtime = SimpleNamespace(
    memcpyDefault=4,
    memcpyAsync=_copy,
    memGetInfo=lambda: (_MEMORY_BYTES - sum(_used), _MEMORY_BYTES),
    deviceSynchronize=lambda: None,
    deviceCanAccessPeer=lambda source, target: True,
    deviceEnablePeerAccess=_enable_peer,
    deviceDisablePeerAccess=lambda target: _peers.remove((_thread.devices[-1], target)),
    setDevice=_thread.devices.append,
    CUDARuntimeError=RuntimeError,
)


def _floats(address, count):
    return np.frombuffer((ctypes.c_float * count).from_address(address), np.float32)


class _Communicator:
    """NCCL's calls, over MPI."""

    def __init__(self, size, identity, rank):
        from mpi4py import MPI

        self._comm, self._size = MPI.COMM_WORLD.Dup(), size
        assert (self._comm.size, self._comm.rank) == (size, rank)

    def _run(self, call, send, sent, receive, received):
        call(_floats(send, sent).copy(), result := _floats(receive, received))
        if fault() == "corrupt-collective":
            result.view(np.uint32)[-1] ^= 1

    def allReduce(self, send, receive, count, kind, operation, stream):
        self._run(self._comm.Allreduce, send, count, receive, count)

    def allGather(self, send, receive, count, kind, stream):
        self._run(self._comm.Allgather, send, count, receive, count * self._size)

    def reduceScatter(self, send, receive, count, kind, operation, stream):
        self._run(self._comm.Reduce_scatter_block, send, count * self._size, receive, count)

    def send(self, address, count, kind, peer, stream):
        _grouped.append(self._comm.Isend(_floats(address, count).copy(), peer))

    def recv(self, address, count, kind, peer, stream):
        _grouped.append(self._comm.Irecv(_floats(address, count), peer))

    def destroy(self):
        self._comm.Free()


def _end_group():
    while _grouped:
        _grouped.pop().Wait()


_grouped = []
nccl = SimpleNamespace(
    NCCL_FLOAT32=7,
    NCCL_SUM=0,
    get_version=lambda: 22809,
    get_unique_id=lambda: "id",
    groupStart=_grouped.clear,
    groupEnd=_end_group,
    NcclCommunicator=_Communicator,
)
