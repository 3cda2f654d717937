"""The interfaces of communicators, and their forms for a single rank."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from linproof.core.finding import Finding

if TYPE_CHECKING:  # MPI starts before a rank is bound, and NumPy must load after that.
    from linproof.backends.device import Array, HostArray

T = TypeVar("T")
# The routes between devices, fastest first. "peer" is a GPU's access to the memory of another GPU of its node.
Transport: TypeAlias = Literal["peer", "nccl", "mpi"]
TransportChoice: TypeAlias = Literal["auto", "peer", "nccl", "mpi"]
PivotChoice: TypeAlias = Literal["auto", "host"]
# A peer, and a contiguous vector of 8-byte words on the device. Both ends skip an empty one.
Message: TypeAlias = tuple[int, "Array"]


class Routing(NamedTuple):
    """What the rows and columns of a grid may use. Each takes the first of `routes` that proves to work."""

    routes: tuple[Transport, ...] = ("mpi",)
    pivots: PivotChoice = "auto"


class DeviceComm(Protocol):
    """The devices of one row or column of the process grid. Its calls are ordered with the foreground queue."""

    def bcast(self, vector: "Array", root: int) -> None: ...

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        """Post all sends and receives together, so none can deadlock. Messages between two ranks keep their order."""


class HostComm(Protocol):
    """A communicator for small values in host memory."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def barrier(self) -> None: ...

    def idle_barrier(self) -> None:
        """Wait for all ranks by sleeping, so that a long wait takes no core from a rank that works."""

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list on the others."""

    def allgather(self, value: T) -> list[T]: ...

    def bcast(self, value: T | None) -> T:
        """Broadcast rank 0's value to all ranks."""

    def allreduce(self, vector: "HostArray") -> None:
        """Replace each rank's vector with the sum of them all."""

    def node(self) -> int:
        """Return the lowest rank that shares memory with this one."""

    def library(self) -> str | None:
        """Return the name and version of the MPI library, or None if there is none."""


class Grid(NamedTuple):
    """One rank's view of a P x Q grid."""

    comm: HostComm
    row_comm: DeviceComm
    column_comm: DeviceComm
    # Why this rank's row or column takes a slower route than it should.
    finding: Finding | None = None


class SingleRankComm:
    """A `HostComm` of one rank. It needs no MPI."""

    rank = 0
    size = 1

    def barrier(self) -> None:
        pass

    def idle_barrier(self) -> None:
        pass

    def node(self) -> int:
        return 0

    def library(self) -> None:
        return None

    def gather(self, value: T) -> list[T]:
        return [value]

    def allgather(self, value: T) -> list[T]:
        return [value]

    def bcast(self, value: T | None) -> T:
        assert value is not None
        return value

    def allreduce(self, vector: "HostArray") -> None:
        pass


class NoPeers:
    """A `DeviceComm` of one rank."""

    def bcast(self, vector: "Array", root: int) -> None:
        pass

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        pass


ONE_BY_ONE = Grid(SingleRankComm(), NoPeers(), NoPeers())
