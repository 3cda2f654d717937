"""An NVIDIA GPU as a rank's backend. CuPy is loaded only when a backend is made."""

import os
import re
import socket
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from linproof.backends.comm.base import DeviceComm, Grid, Routing
from linproof.backends.memory import NCCL_CHANNELS
from linproof.core.text import KEEP_BYTES
from linproof.hardware.nvidia.cuda_order import visible_uuids

if TYPE_CHECKING:
    from linproof.backends.comm.mpi import MpiHostComm

# Without these, NCCL would bypass the NIC between two nodes of one NVLink domain.
THROUGH_THE_NIC = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_MNNVL_ENABLE": "0"}
# The connections that the clients of MPS share on one GPU: two each for 48 clients.
_MPS_CONNECTIONS = 96

_ROUTE = re.compile(r" via (P2P|SHM|COLLNET|NET/[^/\n]+)(?:/\S*?(/GDRDMA))?")


class CudaBackend:
    needs_warm_up = True

    def __init__(
        self, uuid: str | None, *, with_nccl: bool = False, cpu_threads: int = 1, share: tuple[int, int] = (0, 1)
    ) -> None:
        """`share` is this rank's index among the ranks that use its GPU, and their number."""
        self._log = NcclLog() if with_nccl else None
        self._uuid = uuid or ""
        if share[1] > 1:
            # A client of MPS gets only two connections by default, and its streams would wait for each other.
            os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", str(max(min(_MPS_CONNECTIONS // share[1], 8), 2)))
        ordinal = ordinal_of(uuid)

        from linproof.backends.cuda.device import CudaDevice

        self.device = CudaDevice(ordinal, cpu_threads, share)

    def device_comm(self, comm: "MpiHostComm", closing: ExitStack) -> DeviceComm:
        from linproof.backends.cuda.nccl import NcclDeviceComm

        over_nccl = NcclDeviceComm(comm, self.device).connect()
        closing.callback(over_nccl.close)
        return over_nccl

    def connect(
        self, comm: "MpiHostComm", row: "MpiHostComm", column: "MpiHostComm", routing: Routing, closing: ExitStack
    ) -> Grid:
        from linproof.backends.cuda.routing import Router

        return Router(self.device, self._uuid, routing, closing).connect(comm, row, column)

    def routes(self) -> set[str]:
        return self._log.routes() if self._log else set()

    def flush_log(self) -> None:
        if self._log:
            self._log.flush()


def limit_nccl() -> None:
    """Limit NCCL's channels. Each takes a multiprocessor from the update, and memory that the planner must count."""
    os.environ.update(NCCL_MAX_CTAS=str(NCCL_CHANNELS), NCCL_NVLS_ENABLE="0")
    # These two would override the limit. The environment takes precedence over a site's nccl.conf.
    os.environ.update(NCCL_MIN_NCHANNELS="1", NCCL_MIN_P2P_NCHANNELS="1")


def allow_shared_gpus(rank: int, *, on_one_node: bool) -> None:
    """Make NCCL treat each rank as a separate host, since it refuses two ranks of one host on one GPU."""
    os.environ["NCCL_HOSTID"] = f"linproof-rank-{rank}"
    if on_one_node:
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def ordinal_of(uuid: str | None) -> int:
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
