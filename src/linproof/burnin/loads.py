"""The table of a burn's loads. A new workload for each GPU or each host needs only a row here."""

from enum import Enum, StrEnum, auto
from typing import Any, Self

from linproof.core.units import format_rate, format_seconds
from linproof.workloads.base import Workload
from linproof.workloads.host_memory import HostMemory
from linproof.workloads.link_bandwidth import LinkBandwidth
from linproof.workloads.linpack import Linpack
from linproof.workloads.site_command import SiteCommand

_SLOW_GPU = "Swap the board with a good one and burn again. If the fault moves with it, have it replaced."
_SLOW_NODE = "Its GPUs are not slow alone, so check their NVLinks and PCIe links: linproof check --level extended"
_SLOW_CPUS = "Compare its BIOS power profile, CPU clocks and memory modules with a peer's. Look for other processes."
_SLOW_COMMAND = "Burn it with Linpack, which narrows this to a GPU, the CPUs or the network."


class Scope(Enum):
    """What one run of a load occupies."""

    GPU = auto()
    # The CPUs and memory of a node, even if its GPUs have failed.
    HOST = auto()
    # A node with all its GPUs.
    NODE = auto()
    PAIR = auto()
    CLUSTER = auto()


# The fewest like nodes on which a load of this scope runs.
LEAST_NODES = {Scope.PAIR: 2, Scope.CLUSTER: 3}


class Load(StrEnum):
    """A round runs the loads in this order. A load's value is the name under which campaigns store it."""

    label: str
    workload: type[Workload]
    scope: Scope
    # Its share of a round's time. A load with weight 0 has no phase of its own in a round.
    weight: float
    # The names of two requirements: that its runs give right answers, and that they reach a floor.
    answers: str
    floor: str
    # The fix for a unit that is slower than its peers. Without one, units are not compared.
    if_slow: str

    def __new__(cls, name: str, *row: Any) -> Self:
        load = str.__new__(cls, name)
        load._value_ = name
        load.label, load.workload, load.scope, load.weight, load.answers, load.floor, load.if_slow = row
        return load

    GPU = "gpu", "Linpack on each GPU", Linpack, Scope.GPU, 10, "gpu-solves", "gpu-linpack", _SLOW_GPU
    NODE = "node", "Linpack on each node", Linpack, Scope.NODE, 3, "node-solves", "node-linpack", _SLOW_NODE
    CPU = "cpu", "Linpack on the CPUs", Linpack, Scope.HOST, 1.2, "cpu-solves", "cpu-linpack", _SLOW_CPUS
    MEMORY = "memory", "Host memory", HostMemory, Scope.HOST, 1, "host-memory", "", ""
    # LINK runs in the phase of PAIR, before each pair's solves.
    LINK = "link", "Bandwidth between nodes", LinkBandwidth, Scope.PAIR, 0, "link-data", "link-bandwidth", ""
    PAIR = "pair", "Linpack on pairs of nodes", Linpack, Scope.PAIR, 3, "pair-solves", "pair-linpack", ""
    ALL = "all", "Linpack on all nodes", Linpack, Scope.CLUSTER, 2, "cluster-solves", "cluster-linpack", ""
    # A burn that has this load has no other.
    COMMAND = "command", "The site's command", SiteCommand, Scope.NODE, 0, "command-runs", "", _SLOW_COMMAND

    @property
    def speed(self) -> str:
        """The name of the requirement that a unit keeps up with its peers."""
        return f"{self}-speed"

    @property
    def spans_nodes(self) -> bool:
        return self.scope in (Scope.PAIR, Scope.CLUSTER)

    def on_node(self, has_gpus: object) -> "Load":
        """Return the load that a node runs in this load's phase. One without GPUs loads its CPUs in their place."""
        return Load.CPU if self is Load.GPU and not has_gpus else self

    def format_rate(self, rate: float) -> str:
        if self.workload is SiteCommand:
            return f"one run in {format_seconds(3600 / rate)}"
        return format_rate(rate) if self.workload.unit == "GFLOP/s" else f"{rate:,.1f} {self.workload.unit}"


# The loads whose rate can stand for a unit in a report.
MAIN_LOADS = (Load.GPU, Load.CPU, Load.COMMAND)
