"""A backend, which gives a rank its device and its communicators, and the process grid."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Protocol

from linproof.backends.comm.base import ONE_BY_ONE, DeviceComm, Grid, HostComm, Routing

if TYPE_CHECKING:
    from linproof.backends.comm.mpi import MpiHostComm
    from linproof.backends.device import Device


class Backend(Protocol):
    # Whether the device does work at first use that must stay out of the timed region.
    needs_warm_up: bool

    @property
    def device(self) -> "Device": ...

    def device_comm(self, comm: "MpiHostComm", closing: ExitStack) -> DeviceComm:
        """Connect the devices of these ranks by the library that they use between nodes, without testing it."""

    def connect(
        self, comm: "MpiHostComm", row: "MpiHostComm", column: "MpiHostComm", routing: Routing, closing: ExitStack
    ) -> Grid:
        """Connect the devices of a grid. `row` and `column` are this rank's, and all ranks of `comm` call it."""

    def routes(self) -> set[str]:
        """Return the routes that the communication library has used, such as "P2P"."""

    def flush_log(self) -> None:
        """Write the new lines of the communication library's log to stderr."""


@contextmanager
def open_grid(
    world: HostComm, shape: tuple[int, int], position: tuple[int, int], backend: Backend | None, routing: Routing
) -> Iterator[Grid | None]:
    """Make a P x Q grid in which this rank has this row and column. All ranks call it, and spare ones get None."""
    if world.size == 1:
        yield ONE_BY_ONE
        return

    from linproof.backends.comm.mpi import MpiHostComm

    assert isinstance(world, MpiHostComm)
    (p, q), (row, column) = shape, position
    # Closed only after success: after a failure, closing would wait for ranks that never come.
    closing = ExitStack()

    def split(comm: MpiHostComm, color: int, key: int) -> MpiHostComm:
        part = comm.split(color, key)
        closing.callback(part.free)
        return part

    comm = split(world, world.rank < p * q, world.rank)
    if backend is None or world.rank >= p * q:
        yield None
    else:
        yield backend.connect(comm, split(comm, row, column), split(comm, column, row), routing, closing)
    closing.close()
