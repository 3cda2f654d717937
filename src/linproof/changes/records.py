"""The figures that are compared, and the changes in configuration that are set beside them."""

import math
from typing import Literal, NamedTuple, TypeAlias

import msgspec

# What one figure is measured on: a GPU or a pair of GPUs, all GPUs of some nodes, or their CPUs or network.
Extent: TypeAlias = Literal["gpu", "all-gpus", "hosts"]
# The standard deviation of one run's rate, as a share of it, that is assumed until the figures show their own.
# A GPU's own work repeats best. The rest share the host's cores, memory or network with other work.
_ON_A_GPU, _ELSEWHERE = 0.01, 0.03
# The variant of the figure that is the geometric mean of a GPU's GEMM rates.
ALL_PRECISIONS = "in all precisions"
_ON_THE_GPU_ALONE = ("linpack", "gemm", "memory")


class Kind(NamedTuple):
    """What figures must have in common to be compared."""

    # As `bench` names it, and its precision or direction.
    workload: str
    variant: str
    # The name and value of each parameter, such as ("N", "92,160").
    parameters: tuple[tuple[str, str], ...]
    unit: str
    extent: Extent

    @property
    def title(self) -> str:
        return f"{self.workload} {self.variant}".rstrip()


class Figure(msgspec.Struct, frozen=True, gc=False):
    """The median rate of the like runs on one GPU, link, node or group of nodes."""

    kind: Kind
    hosts: tuple[str, ...]
    # The keys of its GPU, or of the source and the target of a copy.
    gpus: tuple[str, ...]
    rate: float
    runs: int = 1
    # The standard deviation of the runs, as a share of the rate.
    scatter: float | None = None
    port: str = ""
    # How many times the usual scatter is assumed, for a run that is too short to be steady.
    unsteadiness: float = 1
    watts: float | None = None
    clock_mhz: float | None = None
    temperature: float | None = None

    @property
    def assumed_scatter(self) -> float:
        is_steady = self.kind.extent != "hosts" and self.kind.workload in _ON_THE_GPU_ALONE
        return (_ON_A_GPU if is_steady else _ELSEWHERE) * self.unsteadiness


class Change(NamedTuple):
    """A setting that is known on both sides, and differs."""

    name: str
    label: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.label} {self.before} -> {self.after}"


class Pair(msgspec.Struct, frozen=True, gc=False):
    """One figure before and after, with what has changed on its hardware."""

    before: Figure
    after: Figure
    changes: frozenset[Change] = frozenset()

    @property
    def shift(self) -> float:
        """The logarithm of the ratio of the rates. A loss and the gain that undoes it are equally large."""
        return math.log(self.after.rate) - math.log(self.before.rate)
