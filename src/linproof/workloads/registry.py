"""All the workloads. `check` runs those that have a level, in this order."""

from typing import TypeAlias, get_args

from linproof.workloads.all_reduce import AllReduce
from linproof.workloads.base import Level, Workload
from linproof.workloads.host_bandwidth import HostBandwidth
from linproof.workloads.host_memory import HostMemory
from linproof.workloads.link_bandwidth import LinkBandwidth
from linproof.workloads.linpack import Linpack, ShortSolve
from linproof.workloads.memory_bandwidth import MemoryBandwidth
from linproof.workloads.memory_patterns import MemoryPatterns
from linproof.workloads.pcie_under_load import PcieUnderLoad
from linproof.workloads.peer_bandwidth import PeerBandwidth
from linproof.workloads.site_command import SiteCommand

AnyWorkload: TypeAlias = (
    HostBandwidth
    | PcieUnderLoad
    | PeerBandwidth
    | MemoryPatterns
    | MemoryBandwidth
    | AllReduce
    | ShortSolve
    | Linpack
    | HostMemory
    | LinkBandwidth
    | SiteCommand
)
WORKLOADS: dict[str, type[Workload]] = {each.name: each for each in get_args(AnyWorkload)}


def workloads_at(level: Level) -> list[type[Workload]]:
    """Return the workloads that `check` runs at this level."""
    levels = get_args(Level)
    return [each for each in WORKLOADS.values() if each.level in levels[: levels.index(level) + 1]]
