"""The plan of a run: what will run, and where."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from linproof.backends.comm.base import Routing, Transport
from linproof.core.finding import Finding, failures
from linproof.hardware.machine import Gpu
from linproof.hpl.dat.record import Dat
from linproof.hpl.problem import Hybrid, SolverOptions
from linproof.launch.binding import Placement
from linproof.launch.resources import DeviceKind, RankResources


class Forecast(msgspec.Struct, frozen=True):
    """The memory and the predicted time of one shape of test."""

    n: int
    nb: int
    p: int
    q: int
    # The memory of the rank that needs most.
    rank_bytes: int
    # None where the size of the memory is not known.
    fits: bool | None
    seconds: float | None
    gflops: float | None
    # The rate as a share of what the ranks' dgemm could do together, at this NB. In HPL-MxP: their FP16 or FP32 GEMM.
    efficiency: float | None
    # In a hybrid run: the two values of `Problem`, and the host memory of the rank that needs most.
    host_blocks: int = 0
    cpu_share: float = 0.0
    host_bytes: int = 0

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.n, self.nb, self.p, self.q


class Plan(msgspec.Struct, frozen=True):
    device: DeviceKind
    # A description, such as "8 x NVIDIA H100 80GB HBM3".
    hardware: str
    findings: tuple[Finding, ...]
    placements: tuple[Placement, ...] = ()
    transport: Transport | None = None
    # None where planning did not get that far.
    dat: Dat | None = None
    forecasts: tuple[Forecast, ...] = ()
    # Whether nothing may run. A plan can also fail and still run, if only some of its sizes do not fit.
    refused: bool = True
    solver: SolverOptions = SolverOptions()
    hybrid: Hybrid | None = None
    routing: Routing = Routing()
    # The dgemm rate of one GPU, if it was timed for lack of a data sheet.
    timed_gflops: float | None = None

    @property
    def failed(self) -> bool:
        return bool(failures(self.findings))

    @property
    def nodes(self) -> int:
        return len({placement.node for placement in self.placements})

    @property
    def gpus_per_node(self) -> int:
        """The number of GPUs used on the first node. Each MIG device counts as one, as it does for a scheduler."""
        return sum(node == self.placements[0].node for node, _ in set(self._gpus_used()))

    @property
    def shares_gpus(self) -> bool:
        return len(set(self._gpus_used())) < len(self._gpus_used())

    def _gpus_used(self) -> list[tuple[int, object]]:
        return [(each.node, each.gpu_uuid or each.gpu) for each in self.placements if each.gpu is not None]


class Rank(NamedTuple):
    resources: RankResources
    placement: Placement
    gpu: Gpu | None


def by_node(ranks: Sequence[Rank]) -> list[list[Rank]]:
    nodes: dict[int, list[Rank]] = {}
    for rank in ranks:
        nodes.setdefault(rank.resources.node, []).append(rank)
    return list(nodes.values())


def gpu_sharers(ranks: Sequence[Rank]) -> list[int]:
    """Return for each rank how many ranks use its GPU."""
    keys = [(rank.resources.node, rank.gpu and rank.gpu.key) for rank in ranks]
    counts = Counter(keys)
    return [counts[key] for key in keys]
