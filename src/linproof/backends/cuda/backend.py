"""An NVIDIA GPU as a rank's backend. CuPy is loaded only when a backend is made."""

import os
import re
import socket
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from linproof.backends.comm.base import DeviceComm, Transport
from linproof.core.text import KEEP_BYTES
from linproof.hardware.nvidia.cuda_order import visible_uuids

if TYPE_CHECKING:
    from linproof.backends.comm.mpi import MpiHostComm

# Without these, NCCL would bypass the NIC between two nodes of one NVLink domain.
THROUGH_THE_NIC = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_MNNVL_ENABLE": "0"}


_ROUTE = re.compile(r" via (P2P|SHM|COLLNET|NET/[^/\n]+)(?:/\S*?(/GDRDMA))?")


class CudaBackend:
    needs_warm_up = True

    def __init__(self, uuid: str | None, transport: Transport | None, cpu_threads: int = 1) -> None:
        self._log = NcclLog() if transport == "nccl" else None
        ordinal = _ordinal(uuid)

        from linproof.backends.cuda.device import CudaDevice

        self.device = CudaDevice(ordinal, cpu_threads)

    def device_comm(self, comm: "MpiHostComm", is_row: bool, closing: ExitStack) -> DeviceComm:
        if self._log is None:
            from linproof.backends.comm.mpi import SLOT_WORDS, StagedDeviceComm, slots_needed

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
            self._log.flush()


def allow_shared_gpus(rank: int, *, on_one_node: bool) -> None:
    """Make NCCL treat each rank as a separate host, since it refuses two ranks of one host on one GPU."""
    os.environ["NCCL_HOSTID"] = f"linproof-rank-{rank}"
    if on_one_node:
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def _ordinal(uuid: str | None) -> int:
    """Return CUDA's number for a GPU, which may differ from NVML's. The other GPUs stay visible for NCCL."""
    if uuid and uuid.startswith("MIG-"):
        os.environ["CUDA_VISIBLE_DEVICES"] = uuid
    visible, bare = visible_uuids(), (uuid or "").partition("-")[2]
    if bare not in visible:
        raise RuntimeError(f"CUDA does not show {uuid}, which NVML does; check CUDA_VISIBLE_DEVICES")
    return visible.index(bare)


def routes_in(log: str) -> set[str]:
    return {route + direct for route, direct in _ROUTE.findall(log)}


class NcclLog:
    """Captures NCCL's log, which alone says which routes it uses. Make it before the first call to NCCL."""

    def __init__(self) -> None:
        self._verbose = os.environ.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE")
        if not self._verbose:
            os.environ["NCCL_DEBUG"] = "INFO"
            os.environ.pop("NCCL_DEBUG_SUBSYS", None)
        named = os.environ.get("NCCL_DEBUG_FILE", "")
        self._captured = named == "" or named.startswith("/dev/")
        if self._captured:
            named = os.environ["NCCL_DEBUG_FILE"] = f"/proc/self/fd/{os.memfd_create('nccl')}"
        host = socket.gethostname().partition(".")[0]
        self._path = Path(named.replace("%h", host).replace("%p", str(os.getpid())))
        self._lines_written = 0

    def _text(self) -> str:
        return self._path.read_text(errors=KEEP_BYTES) if self._path.exists() else ""

    def routes(self) -> set[str]:
        return routes_in(self._text())

    def flush(self) -> None:
        """Write the new warnings to stderr, or all new lines if NCCL_DEBUG asked for them."""
        lines = self._text().splitlines(keepends=True) if self._captured else []
        sys.stderr.writelines(line for line in lines[self._lines_written :] if self._verbose or " WARN " in line)
        self._lines_written = len(lines)
