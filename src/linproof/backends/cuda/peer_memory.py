"""Memory that the GPUs of a row or column have mapped from each other, by CUDA IPC."""

from collections.abc import Sequence

import numpy as np

from linproof.backends.comm.base import HostComm
from linproof.backends.cuda.gpu import Gpu
from linproof.backends.device import Array

# CUDA shares whole blocks of this size, so a smaller allocation would expose its neighbours too.
LEAST_SHARED_WORDS = 1 << 18


def zeros(gpu: Gpu, words: int) -> Array:
    memory = gpu.allocate(words)
    gpu.upload(memory, np.zeros(words))
    return memory


class PeerMemory:
    """One allocation on each rank. `offsets` are the distances in bytes from this rank's to each rank's."""

    def __init__(self, gpu: Gpu, rank: int, own: Array, handles: Sequence[bytes]) -> None:
        self._gpu, self.own, self._base = gpu, own, gpu.address(own)
        self.offsets = [0 if peer == rank else gpu.map_memory(each) - self._base for peer, each in enumerate(handles)]
        self.offsets_on_gpu = gpu.allocate(len(handles)).view(np.int64)
        gpu.upload(self.offsets_on_gpu, np.array(self.offsets, np.int64))

    @classmethod
    def shared(cls, gpu: Gpu, comm: HostComm, own: Array) -> "PeerMemory":
        """Map every rank's allocation. All ranks call it."""
        return cls(gpu, comm.rank, own, comm.allgather(gpu.export_memory(own)))

    def address(self, peer: int, view: Array) -> int:
        """Return the address of the same place in another rank's allocation."""
        return self._gpu.address(view) + self.offsets[peer]

    def unmap(self, comm: HostComm) -> None:
        """Unmap the peers' memory. All ranks call it, so that none frees memory that another still has mapped."""
        self._gpu.synchronize()
        for offset in filter(None, self.offsets):
            self._gpu.unmap_memory(self._base + offset)
        comm.barrier()


class SharedWorkspace:
    """The buffers of one system after another, mapped by the ranks of those lines that are on the peer route."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._lines: list[HostComm] = []
        self._mapped: dict[HostComm, PeerMemory] = {}

    def share_with(self, line: HostComm) -> None:
        self._lines.append(line)

    def allocate(self, words: int) -> Array:
        self.release()
        memory = self._gpu.allocate(max(words, LEAST_SHARED_WORDS))
        self._mapped = {line: PeerMemory.shared(self._gpu, line, memory) for line in self._lines}
        return memory[:words]

    def of(self, line: HostComm) -> PeerMemory:
        return self._mapped[line]

    def release(self) -> None:
        for line, memory in self._mapped.items():
            memory.unmap(line)
        self._mapped = {}
