"""The loads of a burn. Each is a workload and the scope at which it runs. All of `burnin` goes by this table."""

from enum import Enum, StrEnum, auto
from typing import Self

from linproof.core.units import format_rate, format_seconds
from linproof.workloads.base import Workload
from linproof.workloads.host_memory import HostMemory
from linproof.workloads.link_bandwidth import LinkBandwidth
from linproof.workloads.linpack import Linpack
from linproof.workloads.site_command import SiteCommand

_SLOW_GPU = "Swap the board with a sound one and burn again. If the fault follows it, have it replaced."
_SLOW_NODE = "Its GPUs are not slow alone, so check their NVLinks and PCIe links: linproof check --level extended"
_SLOW_CPUS = (
    "Compare its BIOS power profile, CPU clocks and memory modules with a peer's, and look for other processes."
)
_SLOW_COMMAND = "Burn it with Linpack, which narrows this to a GPU, the CPUs or the network."


class Scope(Enum):
    """What one run of a load occupies."""

    GPU = auto()
    # The CPUs and memory of a node, whatever becomes of its GPUs.
    HOST = auto()
    # A node with all its GPUs.
    NODE = auto()
    PAIR = auto()
    CLUSTER = auto()


class Load(StrEnum):
    """Its value is the name under which campaigns store it. A round runs the loads in this order."""

    label: str
    workload: type[Workload]
    scope: Scope
    # Its share of a round's time. A load with none runs as part of another's turn.
    weight: float
    # The names of its requirements: that its runs give right answers, and that they reach a floor.
    answers: str
    floor: str
    # The fix for a unit that is slower than its peers. Without one, units are not compared.
    if_slow: str

    def __new__(
        cls,
        name: str,
        label: str,
        workload: type[Workload],
        scope: Scope,
        weight: float,
        requirements: str,
        if_slow: str = "",
    ) -> Self:
        load = str.__new__(cls, name)
        load._value_, load.label, load.workload, load.scope, load.weight = name, label, workload, scope, weight
        load.answers, _, load.floor = requirements.partition(" ")
        load.if_slow = if_slow
        return load

    GPU = "gpu", "Linpack on each GPU", Linpack, Scope.GPU, 10, "gpu-solves gpu-linpack", _SLOW_GPU
    NODE = "node", "Linpack on each node", Linpack, Scope.NODE, 3, "node-solves node-linpack", _SLOW_NODE
    CPU = "cpu", "Linpack on the CPUs", Linpack, Scope.HOST, 1.2, "cpu-solves cpu-linpack", _SLOW_CPUS
    MEMORY = "memory", "Host memory", HostMemory, Scope.HOST, 1, "host-memory"
    LINK = "link", "Bandwidth between nodes", LinkBandwidth, Scope.PAIR, 0, "link-data link-bandwidth"
    PAIR = "pair", "Linpack on pairs of nodes", Linpack, Scope.PAIR, 3, "pair-solves pair-linpack"
    ALL = "all", "Linpack on all nodes", Linpack, Scope.CLUSTER, 2, "cluster-solves cluster-linpack"
    # A burn that has this load has no other.
    COMMAND = "command", "The site's command", SiteCommand, Scope.NODE, 0, "command-runs", _SLOW_COMMAND

    @property
    def speed(self) -> str:
        """The name of the requirement that a unit keeps up with its peers."""
        return f"{self}-speed"

    @property
    def spans_nodes(self) -> bool:
        return self.scope in (Scope.PAIR, Scope.CLUSTER)

    def format_rate(self, rate: float) -> str:
        if self.workload is SiteCommand:
            return f"one run in {format_seconds(3600 / rate)}"
        return format_rate(rate) if self.workload.unit == "GFLOP/s" else f"{rate:,.1f} {self.workload.unit}"
