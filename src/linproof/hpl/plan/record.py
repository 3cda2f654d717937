"""What will run, and where."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from linproof.backends.comm.base import Transport
from linproof.core.finding import Finding, failures
from linproof.hardware.machine import Gpu
from linproof.hpl.dat.record import Dat
from linproof.hpl.problem import Hybrid, SolverOptions
from linproof.launch.binding import Placement
from linproof.launch.resources import DeviceKind, RankResources


class Forecast(msgspec.Struct, frozen=True):
    """One shape of test. The times come from a model."""

    n: int
    nb: int
    p: int
    q: int
    # Of the fullest rank.
    rank_bytes: int
    # None where the size of the memory is not known.
    fits: bool | None
    seconds: float | None
    gflops: float | None
    # The rate as a share of what the ranks' dgemm could do together, at this NB.
    efficiency: float | None
    # Of a hybrid run, as in `Problem`; and the host memory that they take of the fullest rank.
    host_blocks: int = 0
    cpu_share: float = 0.0
    host_bytes: int = 0


class Plan(msgspec.Struct, frozen=True):
    device: DeviceKind
    # In words: "8 x NVIDIA H100 80GB HBM3".
    hardware: str
    findings: tuple[Finding, ...]
    placements: tuple[Placement, ...] = ()
    transport: Transport | None = None
    # None where planning did not get that far.
    dat: Dat | None = None
    forecasts: tuple[Forecast, ...] = ()
    # Whether nothing at all may run. A plan can fail without that: one size of several does not fit.
    refused: bool = True
    solver: SolverOptions = SolverOptions()
    hybrid: Hybrid | None = None

    @property
    def failed(self) -> bool:
        return bool(failures(self.findings))

    @property
    def nodes(self) -> int:
        return len({placement.node for placement in self.placements})

    @property
    def gpus_per_node(self) -> int:
        """Of the first node. MIG devices count one by one, as schedulers count them."""
        first = self.placements[0].node
        return len(
            {each.gpu_uuid or each.gpu for each in self.placements if each.node == first and each.gpu is not None}
        )

    @property
    def shares_gpus(self) -> bool:
        used = [(each.node, each.gpu_uuid or each.gpu) for each in self.placements if each.gpu is not None]
        return len(set(used)) < len(used)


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
    """For each rank, how many ranks use its GPU."""
    keys = [(rank.resources.node, rank.gpu and rank.gpu.key) for rank in ranks]
    counts = Counter(keys)
    return [counts[key] for key in keys]
