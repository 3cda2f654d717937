"""What the routes between GPUs need from a GPU. It needs no CuPy, so that tests can put the host in its place."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeAlias

from linproof.backends.cuda.kernel_launch import Loader
from linproof.backends.device import Array, Device, HostArray

# The address of a 32-bit counter on a GPU, and a value.
Flag: TypeAlias = tuple[int, int]


class Gpu(Device, Hashable, Protocol):
    # The number of multiprocessors that this rank uses.
    multiprocessors: int
    # Whether its panel kernel may wait for other ranks. That takes Ampere, and multiprocessors of its own.
    can_distribute_panel: bool

    @property
    def load(self) -> Loader:
        """The loader of kernels for the current queue."""

    def allocate_pinned(self, words: int) -> HostArray: ...

    def on_spare_queue(self) -> AbstractContextManager[None]:
        """Give this thread a new queue within the block. If its work never ends, the other queues still run."""

    def address(self, array: Array) -> int: ...

    def can_access(self, uuid: str) -> bool | None:
        """Return whether the driver offers access to another GPU's memory, or None if that GPU is hidden."""

    def export_memory(self, memory: Array) -> bytes:
        """Return a handle with which other processes can map a whole allocation."""

    def map_memory(self, handle: bytes) -> int: ...

    def unmap_memory(self, address: int) -> None: ...

    def copy_from_peer(self, to: Array, peer_address: int) -> None:
        """Queue the copy of a vector, on a copy engine."""

    def signal_and_wait(self, signals: Sequence[Flag], waits: Sequence[Flag]) -> None:
        """Queue writes of counters, and then waits until others have reached their values. No kernel runs for this.

        A counter is written only after all earlier writes of the queue have arrived.
        """
