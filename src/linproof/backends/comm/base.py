"""The interfaces of communicators, and their forms for a single rank."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from linproof.core.finding import Finding

if TYPE_CHECKING:  # MPI starts before a rank is bound, and NumPy must load after that.
    from linproof.backends.device import Array, HostArray, Job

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
    # Whether each rank of a process column factors its own rows. Otherwise one rank gathers each strip of a panel.
    distributed_panel: bool = False
    # The seconds that the test of a route may take.
    deadline: float = 150.0
    # Whether ranks are kept from the GPUs of other ranks on their node, as by Slurm's device cgroups.
    gpus_hidden: bool = False


class DeviceComm(Protocol):
    """The devices of one row or column of the process grid. Its calls are work in the device's current queue.

    On the peer route, both ends of a message must name the same place in the grid's workspace.
    """

    @property
    def route(self) -> Transport | None: ...

    def bcast(self, vector: "Array", root: int) -> "Job | None":
        """Broadcast a vector. If this rank has it before it has passed it on, return a job that ends at that time."""

    def allgather(self, parts: "Array") -> None:
        """Give every rank all rows of a contiguous matrix, of which each rank has the row with its own number."""

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        """Post all sends and receives together, so none can deadlock. Messages between two ranks keep their order."""


def allgather_by_exchange(comm: DeviceComm, rank: int, parts: "Array") -> None:
    others = [peer for peer in range(len(parts)) if peer != rank]
    comm.exchange([(peer, parts[rank]) for peer in others], [(peer, parts[peer]) for peer in others])


def tree_distances(size: int) -> list[int]:
    """Return the distances of a binomial tree. Beside broadcasts, a process row sends only across these."""
    return [1 << level for level in range((size - 1).bit_length())]


class RowMoves(NamedTuple):
    """The moves of `Kernels.trace_swaps` in a block-cyclic matrix, and the rows of it that a rank's view has."""

    sources: "Array"
    targets: "Array"
    # The global row at which the pivot rows end.
    top: int
    nb: int
    # The view begins at this local row.
    first: int


class PeerRows(Protocol):
    """Moves rows straight between the workspaces of the ranks of a process column."""

    def barrier(self) -> None:
        """Make the current queue wait until all ranks' queues have got here, and their writes have arrived."""

    def send_rows(self, moves: RowMoves, a: "Array", arrived: "Array", displaced: "Array", slice_width: int) -> None:
        """Send this rank's pivot rows to `arrived`, and the rows that they displace to their new rank's `displaced`.

        Rank k gets the k-th `slice_width` columns of a pivot row. With 0, all ranks get all columns.
        """

    def place_rows(
        self, moves: RowMoves, a: "Array", arrived: "Array", displaced: "Array", pivot_rows: "Array | None"
    ) -> None:
        """Put the displaced rows in their places in `a`, and copy `arrived` to `pivot_rows` if that is given."""

    def get_slices(self, to: "Array", own: "Array") -> None:
        """Put all ranks' contiguous matrices `own` side by side in `to`, as far as it has columns."""


class ColumnWork(NamedTuple):
    """The size of the work of the fullest rank in a process column. It is the same on all its ranks."""

    rows: int
    # The columns of the update that can run beside the panel.
    columns: int


class PivotComm(Protocol):
    """Factors strips whose rows are spread over a process column. The ranks exchange one row for each column."""

    # "peer", or "host" for the hosts' relay.
    route: str

    def prepare_getrf(self, most: ColumnWork) -> None:
        """Allocate and compile what `getrf` needs, for work up to this size."""

    def getrf(self, a: "Array", numbers: "Array", pivots: "Array", first: int, work: ColumnWork) -> None:
        """Factor a strip as `Kernels.getrf` does, but leave its rows unswapped. All ranks get the pivots.

        `a` is this rank's rows, and `numbers` their global numbers.
        """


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
    # The next two are set if the column is on the peer route. A second channel lets panels run beside the row swaps.
    peer_rows: PeerRows | None = None
    panel_channel: tuple[DeviceComm, PeerRows] | None = None
    # None if one rank gathers each strip of a panel.
    pivot_comm: PivotComm | None = None
    # Allocates the buffers that peers access, in place of the previous ones. All ranks call it, with the same size.
    allocate_shared: "Callable[[int], Array] | None" = None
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

    route = None

    def bcast(self, vector: "Array", root: int) -> None:
        pass

    def allgather(self, parts: "Array") -> None:
        pass

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        pass


ONE_BY_ONE = Grid(SingleRankComm(), NoPeers(), NoPeers())
