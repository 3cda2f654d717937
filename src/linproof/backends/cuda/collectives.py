"""Collectives on the memory of one GPU for each rank, over NCCL. They run on the default stream."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from linproof.backends.comm.base import HostComm
from linproof.backends.comm.collective import ELEMENT_BYTES, Operation
from linproof.backends.comm.sweep import Values
from linproof.backends.cuda.backend import NcclLog
from linproof.backends.cuda.cupy_import import cupy, load_nccl
from linproof.backends.cuda.patterns import launch
from linproof.backends.device import Array


class NcclCollectives:
    scatters_to_start = False

    def __init__(self, world: HostComm, ordinal: int, log: NcclLog, elements: int) -> None:
        self._nccl, self._log, self._ranks = load_nccl(), log, world.size
        version = self._nccl.get_version()
        self.library = f"NCCL {version // 10_000}.{version // 100 % 100}.{version % 100}"
        cupy.cuda.runtime.setDevice(ordinal)
        cupy.cuda.set_allocator(None)
        identity = world.bcast(self._nccl.get_unique_id() if world.rank == 0 else None)
        self._comm = self._nccl.NcclCommunicator(world.size, identity, world.rank)
        self.send, self.receive = (cupy.empty(elements, np.float32) for _ in range(2))
        self._wrong, self._counted = cupy.zeros(1, np.uint64), 0

    def write(self, vector: Array, values: Values) -> None:
        launch("write_values", vector, *values)

    def count_wrong(self, vector: Array, values: Values) -> int:
        launch("verify_values", vector, *values, self._wrong.data.ptr)
        before, [self._counted] = self._counted, self._wrong.tolist()
        return self._counted - before

    def call(self, operation: Operation, send: Any, receive: Any, count: int, in_place: bool) -> Callable[[], None]:
        nccl, comm = self._nccl, self._comm
        data = int(send.data.ptr), int(receive.data.ptr), count
        if operation == "all-to-all":
            return partial(self._all_to_all, *data)
        if operation == "all-gather":
            return partial(comm.allGather, *data, nccl.NCCL_FLOAT32, 0)
        reduction = comm.allReduce if operation == "all-reduce" else comm.reduceScatter
        return partial(reduction, *data, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)

    def _all_to_all(self, send: int, receive: int, count: int) -> None:
        nccl, comm = self._nccl, self._comm
        nccl.groupStart()
        for peer in range(self._ranks):
            comm.send(send + peer * count * ELEMENT_BYTES, count, nccl.NCCL_FLOAT32, peer, 0)
            comm.recv(receive + peer * count * ELEMENT_BYTES, count, nccl.NCCL_FLOAT32, peer, 0)
        nccl.groupEnd()

    def synchronize(self) -> None:
        cupy.cuda.runtime.deviceSynchronize()

    def routes(self) -> set[str]:
        return self._log.routes()

    def flush_log(self) -> None:
        self._log.flush()

    def close(self) -> None:
        self._comm.destroy()
