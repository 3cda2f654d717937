"""An NVIDIA GPU as a rank's backend. CuPy is loaded only once a backend is made."""

import os
from contextlib import ExitStack
from typing import TYPE_CHECKING

from linproof.backends.comm.base import DeviceComm, Transport
from linproof.backends.cuda.nccl_log import NcclLog
from linproof.hardware.nvidia.cuda_order import visible_uuids

if TYPE_CHECKING:
    from linproof.backends.comm.mpi import MpiHostComm

# Between two nodes of one NVLink domain, NCCL would otherwise do without the NIC.
THROUGH_THE_NIC = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_MNNVL_ENABLE": "0"}


class CudaBackend:
    needs_warm_up = True

    def __init__(self, uuid: str | None, transport: Transport | None, cpu_threads: int = 1) -> None:
        self._log = NcclLog() if transport == "nccl" else None
        ordinal = _ordinal(uuid)

        from linproof.backends.cuda.device import CudaDevice

        self.device = CudaDevice(ordinal, cpu_threads)

    def device_comm(self, comm: "MpiHostComm", is_row: bool, closing: ExitStack) -> DeviceComm:
        if self._log is None:
            from linproof.backends.comm.staged import SLOT_WORDS, StagedDeviceComm, slots_needed

            slots = [self.device.allocate_pinned(SLOT_WORDS) for _ in range(slots_needed(comm.size))]
            return StagedDeviceComm(comm, self.device, slots)

        from linproof.backends.cuda.nccl import NcclDeviceComm

        over_nccl = NcclDeviceComm(comm, self.device)
        closing.callback(over_nccl.close)
        return over_nccl

    def routes(self) -> set[str]:
        return self._log.routes() if self._log else set()

    def flush_log(self) -> None:
        if self._log:
            self._log.pass_on()


def allow_shared_gpus(rank: int, *, on_one_node: bool) -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them for different hosts."""
    os.environ["NCCL_HOSTID"] = f"linproof-rank-{rank}"
    if on_one_node:
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def _ordinal(uuid: str | None) -> int:
    """Find CUDA's number by UUID, since its order is not NVML's. The other GPUs stay visible for NCCL."""
    if uuid and uuid.startswith("MIG-"):
        os.environ["CUDA_VISIBLE_DEVICES"] = uuid
    visible, bare = visible_uuids(), (uuid or "").partition("-")[2]
    if bare not in visible:
        raise RuntimeError(f"CUDA does not show {uuid}, which NVML does; check CUDA_VISIBLE_DEVICES")
    return visible.index(bare)
