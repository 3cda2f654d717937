"""What the solver and the benchmark ask of the other ranks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

if TYPE_CHECKING:  # Ranks meet before they are bound, and NumPy must load after.
    from linproof.backends.device import Array, HostArray

T = TypeVar("T")
# A peer, and a contiguous vector of 8-byte words on the device. Both ends skip an empty one.
Message: TypeAlias = tuple[int, "Array"]


class DeviceComm(Protocol):
    """One row or column of the process grid. Its calls are ordered with the device's foreground."""

    def broadcast(self, vector: "Array", root: int) -> None: ...

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        """All at once, so in no order that could deadlock; between two ranks, in the order listed."""


class HostComm(Protocol):
    """A set of ranks that talk between their hosts, about small things."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def barrier(self) -> None: ...

    def idle_barrier(self) -> None:
        """A barrier that sleeps, for ranks that would otherwise spin through someone else's test."""

    def gather(self, mine: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""

    def allgather(self, mine: T) -> list[T]: ...

    def bcast(self, value: T | None) -> T:
        """Rank 0's value."""

    def allreduce(self, vector: "HostArray") -> None:
        """Replace each rank's vector with the sum of them all."""

    def node(self) -> int:
        """The lowest rank that shares memory with this one."""

    def library(self) -> str | None:
        """The MPI in use."""


class Grid(NamedTuple):
    """One rank's view of a P x Q grid."""

    team: HostComm
    row: DeviceComm
    column: DeviceComm


class SingleRankComm:
    """A team, or a line, of one: it needs no MPI."""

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

    def gather(self, mine: T) -> list[T]:
        return [mine]

    def allgather(self, mine: T) -> list[T]:
        return [mine]

    def bcast(self, value: T | None) -> T:
        assert value is not None
        return value

    def allreduce(self, vector: "HostArray") -> None:
        pass

    def broadcast(self, vector: "Array", root: int) -> None:
        pass

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        pass


ONE_BY_ONE = Grid(SingleRankComm(), SingleRankComm(), SingleRankComm())


Transport: TypeAlias = Literal["nccl", "mpi"]
