"""The CPU as a rank's backend."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from linproof.backends.comm.base import DeviceComm
from linproof.backends.cpu.device import CpuDevice
from linproof.backends.device import Device

if TYPE_CHECKING:
    from linproof.backends.comm.mpi import MpiHostComm


class CpuBackend:
    needs_warm_up = False

    def __init__(self, threads: int = 1) -> None:
        self.device: Device = CpuDevice(threads)

    def device_comm(self, comm: "MpiHostComm", is_row: bool, closing: ExitStack) -> DeviceComm:
        from linproof.backends.comm.mpi import MpiDeviceComm, RingDeviceComm

        return RingDeviceComm(comm, self.device.run_one_job) if is_row else MpiDeviceComm(comm)

    def routes(self) -> set[str]:
        return set()

    def flush_log(self) -> None:
        pass
