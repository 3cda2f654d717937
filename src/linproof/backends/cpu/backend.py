"""The CPU as a rank's backend."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from linproof.backends.comm.base import DeviceComm, Grid, NoPeers, Routing
from linproof.backends.cpu.device import CpuDevice
from linproof.backends.device import Device

if TYPE_CHECKING:
    from linproof.backends.comm.mpi import MpiHostComm


class CpuBackend:
    needs_warm_up = False

    def __init__(self, threads: int = 1) -> None:
        self.device: Device = CpuDevice(threads)

    def device_comm(self, comm: "MpiHostComm", closing: ExitStack) -> DeviceComm:
        from linproof.backends.comm.mpi import MpiDeviceComm

        return MpiDeviceComm(comm)

    def connect(
        self, comm: "MpiHostComm", row: "MpiHostComm", column: "MpiHostComm", routing: Routing, closing: ExitStack
    ) -> Grid:
        from linproof.backends.comm.mpi import RingDeviceComm

        row_comm = RingDeviceComm(row, self.device.run_one_job) if row.size > 1 else NoPeers()
        column_comm = self.device_comm(column, closing) if column.size > 1 else NoPeers()
        return Grid(comm, row_comm, column_comm)

    def routes(self) -> set[str]:
        return set()

    def flush_log(self) -> None:
        pass
