"""All the workloads. `check` runs those that have a level, and `bench` those with a `bench_name`, in this order."""

from collections.abc import Iterable
from typing import Any, TypeAlias, get_args

from linproof.workloads.base import Level, Workload
from linproof.workloads.collectives import AllGather, AllReduce, AllToAll, Collective, ReduceScatter
from linproof.workloads.gemm import Gemm
from linproof.workloads.host_bandwidth import HostBandwidth
from linproof.workloads.host_memory import HostMemory
from linproof.workloads.link_bandwidth import LinkBandwidth
from linproof.workloads.linpack import Linpack, MixedLinpack, ShortSolve
from linproof.workloads.memory_bandwidth import MemoryBandwidth
from linproof.workloads.memory_patterns import MemoryPatterns
from linproof.workloads.pcie_under_load import PcieUnderLoad
from linproof.workloads.peer_bandwidth import PeerBandwidth
from linproof.workloads.power_swing import PowerSwing
from linproof.workloads.site_command import SiteCommand

AnyWorkload: TypeAlias = (
    Gemm
    | MemoryPatterns
    | MemoryBandwidth
    | HostBandwidth
    | PcieUnderLoad
    | PeerBandwidth
    | AllReduce
    | AllGather
    | ReduceScatter
    | AllToAll
    | ShortSolve
    | Linpack
    | MixedLinpack
    | HostMemory
    | LinkBandwidth
    | PowerSwing
    | SiteCommand
)
WORKLOADS: dict[str, type[Workload]] = {each.name: each for each in get_args(AnyWorkload)}
BENCHMARKS: dict[str, type[Workload]] = {each.bench_name: each for each in WORKLOADS.values() if each.bench_name}


def workloads_at(level: Level) -> list[type[Workload]]:
    """Return the workloads that `check` runs at this level."""
    levels = get_args(Level)
    return [each for each in WORKLOADS.values() if each.level in levels[: levels.index(level) + 1]]


def instances_of(kinds: Iterable[type[Workload]], **fields: Any) -> list[Workload]:
    """Return these workloads with these fields. All collectives become one, since their ranks are slow to start."""
    kinds = list(kinds)
    collectives = [each for each in kinds if issubclass(each, Collective)]
    others = tuple(each.name for each in collectives[1:])
    return [
        each(others=others, **fields) if issubclass(each, Collective) else each(**fields)
        for each in kinds
        if each not in collectives[1:]
    ]
