"""The ranks that measure two nodes' NICs. Each has one NIC, and swaps data with its like on the other node."""

import os
import signal
import sys
import time
from contextlib import ExitStack

import msgspec

from linproof.backends.backend import Backend, CpuBackend, CudaBackend
from linproof.backends.comm.base import DeviceComm, HostComm
from linproof.burnin.records import Work
from linproof.cluster.messages import Stored
from linproof.core.messages import read_order, send
from linproof.hpl.plan.record import Plan
from linproof.hpl.request import Request
from linproof.launch.binding import Placement
from linproof.launch.launchers import detect_launcher
from linproof.launch.supervisor import die_with_parent
from linproof.launch.world import join_world

_WORDS = 1 << 23
_ROUNDS, _SECONDS = 5, 0.5
# Between two nodes of one NVLink domain, NCCL would otherwise do without the NIC.
_THROUGH_THE_NIC = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_MNNVL_ENABLE": "0"}


class End(msgspec.Struct, frozen=True):
    # With no GPU the data goes over MPI.
    gpu: str | None
    variables: dict[str, str]


class LinkOrder(msgspec.Struct, frozen=True):
    # For each NIC, the work to fill in. The ends are by rank: all of the first node's, and then the second's.
    blanks: tuple[Work, ...]
    ends: tuple[End, ...]
    timeout: float


def _measure(blank: Work, pair: HostComm, line: DeviceComm, backend: Backend) -> Work:
    """Both ways at once. The rate is that of one way, in the best round, since others meet the host's own work."""
    import numpy as np

    device, other = backend.device, 1 - pair.rank
    outgoing, incoming = device.allocate(2 * _WORDS).reshape(2, _WORDS)
    device.upload(outgoing, np.random.default_rng(pair.rank).random(_WORDS))
    device.kernels.fill(incoming, 0.0)
    started, began, times = time.time(), time.monotonic(), list[float]()
    while pair.bcast(len(times) < _ROUNDS or time.monotonic() < began + _SECONDS):
        device.synchronize()
        pair.barrier()
        start = time.perf_counter()
        line.exchange([(other, outgoing)], [(other, incoming)])
        device.synchronize()
        times.append(time.perf_counter() - start)
    changed = int(np.count_nonzero(device.download(incoming) != np.random.default_rng(other).random(_WORDS)))
    wrong = sum(pair.allgather(changed))
    return msgspec.structs.replace(
        blank,
        started=started,
        seconds=time.monotonic() - began,
        rate=outgoing.nbytes / min(map(max, zip(*pair.allgather(times), strict=True))) / 1e9,
        wrong=f"{wrong:,} words that arrived changed" if wrong else None,
    )


def main() -> None:
    die_with_parent(signal.SIGKILL)
    order: LinkOrder = read_order(sys.argv[1], LinkOrder)
    launcher, nics = detect_launcher(os.environ), len(order.blanks)
    assert launcher
    end = order.ends[launcher.rank]
    os.environ.update(end.variables | _THROUGH_THE_NIC)
    world = join_world(Request(timeout=order.timeout), lambda event: print(event, file=sys.stderr))  # noqa: T201

    from linproof.backends.comm.mpi import MpiHostComm

    assert isinstance(world, MpiHostComm)
    placement = Placement(world.rank, "", 0, gpu_uuid=end.gpu)
    backend = CudaBackend(placement, Plan("gpu", "", (), transport="nccl")) if end.gpu else CpuBackend(placement)
    pair = world.split(world.rank % nics, world.rank)
    # One at a time, since two NICs may share a PCIe switch.
    for number, blank in enumerate(order.blanks):
        work, closing = None, ExitStack()
        if world.rank % nics == number:
            try:
                work = _measure(blank, pair, backend.line(pair, False, closing), backend)
            finally:
                backend.pass_on_logs()
            closing.close()
        world.idle_barrier()
        # Through rank 0, since launchers may interleave the lines of different ranks.
        if measured := next(filter(None, world.gather(work)), None):
            send(Stored(measured))


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        # Ending MPI in order would wait for the other ranks.
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)  # noqa: T201
        os._exit(1)
