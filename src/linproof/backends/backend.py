"""A rank's device, and its lines to the other ranks of a grid. NumPy, CuPy and NCCL load from here."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from linproof.backends.comm.base import ONE_BY_ONE, DeviceComm, Grid, HostComm, SingleRankComm
from linproof.backends.cuda.nccl_log import NcclLog
from linproof.hardware.nvidia.cuda_order import visible_uuids
from linproof.hpl.plan.record import Plan
from linproof.hpl.problem import Problem
from linproof.launch.binding import Placement

if TYPE_CHECKING:
    from linproof.backends.comm.mpi import MpiHostComm
    from linproof.backends.device import Device


class CpuBackend:
    needs_warm_up = False

    def __init__(self, placement: Placement) -> None:
        from linproof.backends.cpu.device import CpuDevice

        self.device: Device = CpuDevice(placement.threads)

    def line(self, team: "MpiHostComm", is_row: bool, closing: ExitStack) -> DeviceComm:
        from linproof.backends.comm.mpi import MpiDeviceComm, RingDeviceComm

        return RingDeviceComm(team, self.device.help) if is_row else MpiDeviceComm(team)

    def nccl_routes(self) -> set[str]:
        return set()

    def pass_on_logs(self) -> None:
        pass


class CudaBackend:
    needs_warm_up = True

    def __init__(self, placement: Placement, plan: Plan) -> None:
        self._log = NcclLog() if plan.transport == "nccl" else None
        if self._log and plan.shares_gpus:
            # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
            os.environ["NCCL_HOSTID"] = f"linproof-rank-{placement.rank}"
            if plan.nodes == 1:
                os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        ordinal = _cuda_ordinal(placement.gpu_uuid)
        from linproof.backends.cuda.device import CudaDevice

        self.device = CudaDevice(ordinal, plan.hybrid.threads_of(placement.threads) if plan.hybrid else 1)

    def line(self, team: "MpiHostComm", is_row: bool, closing: ExitStack) -> DeviceComm:
        if self._log is None:
            from linproof.backends.comm.staged import SLOT_WORDS, StagedDeviceComm, slots_needed

            slots = [self.device.allocate_pinned(SLOT_WORDS) for _ in range(slots_needed(team.size))]
            return StagedDeviceComm(team, self.device, slots)
        from linproof.backends.cuda.nccl import NcclDeviceComm

        line = NcclDeviceComm(team, self.device)
        closing.callback(line.close)
        return line

    def nccl_routes(self) -> set[str]:
        return self._log.routes() if self._log else set()

    def pass_on_logs(self) -> None:
        if self._log:
            self._log.pass_on()


Backend = CpuBackend | CudaBackend


def _cuda_ordinal(uuid: str | None) -> int:
    """By UUID, since CUDA's order is not NVML's. The other GPUs stay visible: NCCL reaches them directly."""
    if uuid and uuid.startswith("MIG-"):
        os.environ["CUDA_VISIBLE_DEVICES"] = uuid
    visible, bare = visible_uuids(), (uuid or "").partition("-")[2]
    if bare not in visible:
        raise RuntimeError(f"CUDA does not show {uuid}, which NVML does; check CUDA_VISIBLE_DEVICES")
    return visible.index(bare)


@contextmanager
def open_grid(world: HostComm, shape: Problem, backend: Backend | None) -> Iterator[Grid | None]:
    """Every rank of the world calls this. Those beyond P x Q get None."""
    if world.size == 1:
        yield ONE_BY_ONE
        return
    from linproof.backends.comm.mpi import MpiHostComm

    assert isinstance(world, MpiHostComm)
    # Closed only after success: after a failure, closing would wait for ranks that never come.
    closing = ExitStack()

    def split(team: MpiHostComm, group: int, order: int) -> MpiHostComm:
        part = team.split(group, order)
        closing.callback(part.free)
        return part

    team = split(world, world.rank < shape.ranks, world.rank)
    if backend is None or world.rank >= shape.ranks:
        yield None
    else:
        row, column = shape.position(world.rank)
        yield Grid(
            team,
            row=backend.line(split(team, row, column), True, closing) if shape.q > 1 else SingleRankComm(),
            column=backend.line(split(team, column, row), False, closing) if shape.p > 1 else SingleRankComm(),
        )
    closing.close()
