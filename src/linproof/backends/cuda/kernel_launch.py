"""The interface for launching kernels. It needs no CuPy, so that tests can run the kernels on the host."""

from typing import Protocol

from linproof.backends.device import Array

MAX_GRID_ROWS = 65535


class Kernel(Protocol):
    def __call__(self, grid: tuple[int, ...], block: tuple[int, ...], *arguments: float | Array) -> None:
        """Launch the kernel. An int is passed as 64 bits, a float as a double, and an array as its address."""


class Loader(Protocol):
    def __call__(
        self, source: str, name: str, *options: str, shared_bytes: int = 0, cooperative: bool = False
    ) -> Kernel:
        """Return a kernel of kernels/SOURCE.cu, bound to a stream."""


def element_strides(a: Array) -> list[int]:
    return [stride // a.itemsize for stride in a.strides]
