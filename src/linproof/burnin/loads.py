"""The table of a burn's loads. A new workload for each GPU or each host needs only a row here."""

from enum import Enum, StrEnum, auto
from typing import Any, Self

from linproof.backends.comm.collective import OPERATIONS
from linproof.core.units import format_seconds, format_value
from linproof.workloads.base import Workload
from linproof.workloads.collectives import AllReduce
from linproof.workloads.gemm import Gemm
from linproof.workloads.host_bandwidth import HostBandwidth
from linproof.workloads.host_memory import HostMemory
from linproof.workloads.link_bandwidth import LinkBandwidth
from linproof.workloads.linpack import Linpack, MixedLinpack
from linproof.workloads.memory_bandwidth import MemoryBandwidth
from linproof.workloads.peer_bandwidth import PeerBandwidth
from linproof.workloads.power_swing import PowerSwing
from linproof.workloads.registry import BENCHMARKS
from linproof.workloads.site_command import SiteCommand

_SLOW_GPU = "Swap the board with a good one and burn again. If the fault moves with it, have it replaced."
_SLOW_NODE = "Its GPUs are not slow alone, so check their NVLinks and PCIe links: linproof check --level extended"
_SLOW_CPUS = "Compare its BIOS power profile, CPU clocks and memory modules with a peer's. Look for other processes."
_SLOW_COMMAND = "Burn it with Linpack, which narrows this to a GPU, the CPUs or the network."

# The workloads by the names that `--workloads` takes.
CHOICES: dict[str, type[Workload]] = {
    "linpack": Linpack,
    "linpack-mixed": MixedLinpack,
    **BENCHMARKS,
    "power-swing": PowerSwing,
    "host-memory": HostMemory,
    "link": LinkBandwidth,
}


class Scope(Enum):
    """What one run of a load occupies."""

    GPU = auto()
    # The CPUs and memory of a node, even if its GPUs have failed.
    HOST = auto()
    # A node with all its GPUs.
    NODE = auto()
    PAIR = auto()
    CLUSTER = auto()


# The fewest like nodes on which a Linpack of this scope runs.
LEAST_NODES = {Scope.PAIR: 2, Scope.CLUSTER: 3}


class Load(StrEnum):
    """A round runs the loads in this order. A load's value is the name under which campaigns store it."""

    label: str
    workload: type[Workload]
    scope: Scope
    # Its share of a round's time. A load with weight 0 has no phase of its own in a round.
    weight: float
    # The fix for a unit that is slower than its peers. Without one, the runs of units are not compared.
    if_slow: str
    # The names of two requirements: that its runs give right answers, and that they reach a floor, if any. A load
    # that `bench` shares has neither: see `is_benchmark`.
    answers: str
    floor: str

    def __new__(cls, name: str, *row: Any) -> Self:
        load = str.__new__(cls, name)
        load._value_ = name
        load.label, load.workload, load.scope, load.weight = row[:4]
        load.if_slow, load.answers, load.floor, *_ = *row[4:], "", "", ""
        return load

    GPU = "gpu", "Linpack on each GPU", Linpack, Scope.GPU, 10, _SLOW_GPU, "gpu-solves", "gpu-linpack"
    GEMM = "gemm", "GEMM on each GPU", Gemm, Scope.GPU, 7, _SLOW_GPU
    GPU_MIXED = "gpu-mixed", "HPL-MxP on each GPU", MixedLinpack, Scope.GPU, 3, _SLOW_GPU, "gpu-mixed-solves"
    SWING = "power-swing", "Power swings", PowerSwing, Scope.GPU, 1.5
    GPU_MEMORY = "gpu-memory", "Copies in each GPU's memory", MemoryBandwidth, Scope.GPU, 1, _SLOW_GPU
    HOST = "host", "Copies between host and GPU", HostBandwidth, Scope.GPU, 0.5
    PEER = "peer", "Copies between GPUs", PeerBandwidth, Scope.GPU, 0.5
    NODE_COLLECTIVES = "node-collectives", "Collectives in each node", AllReduce, Scope.NODE, 1
    NODE = "node", "Linpack on each node", Linpack, Scope.NODE, 3, _SLOW_NODE, "node-solves", "node-linpack"
    CPU = "cpu", "Linpack on the CPUs", Linpack, Scope.HOST, 1.2, _SLOW_CPUS, "cpu-solves", "cpu-linpack"
    CPU_GEMM = "cpu-gemm", "GEMM on the CPUs", Gemm, Scope.HOST, 0, _SLOW_CPUS
    CPU_MIXED = "cpu-mixed", "HPL-MxP on the CPUs", MixedLinpack, Scope.HOST, 0, _SLOW_CPUS, "cpu-mixed-solves"
    CPU_MEMORY = "cpu-memory", "Copies in host memory", MemoryBandwidth, Scope.HOST, 0, _SLOW_CPUS
    MEMORY = "memory", "Host memory", HostMemory, Scope.HOST, 1, "", "host-memory"
    # LINK runs in the phase of PAIR, before each pair's solves.
    LINK = "link", "Bandwidth between nodes", LinkBandwidth, Scope.PAIR, 0, "", "link-data", "link-bandwidth"
    PAIR = "pair", "Linpack on pairs of nodes", Linpack, Scope.PAIR, 3, "", "pair-solves", "pair-linpack"
    ALL = "all", "Linpack on all nodes", Linpack, Scope.CLUSTER, 2, "", "cluster-solves", "cluster-linpack"
    COLLECTIVES = "collectives", "Collectives on all nodes", AllReduce, Scope.CLUSTER, 2
    # HALVING runs in the phase of COLLECTIVES.
    HALVING = "halving", "Collectives on groups of nodes", AllReduce, Scope.CLUSTER, 0
    # A burn that has this load has no other.
    COMMAND = "command", "The site's command", SiteCommand, Scope.NODE, 0, _SLOW_COMMAND, "command-runs"

    @property
    def is_benchmark(self) -> bool:
        """Whether each of its figures is a requirement, as in `bench`."""
        return not self.answers

    @property
    def is_mixed(self) -> bool:
        """Whether it is HPL-MxP, whose rate must never stand beside one of FP64 without its name."""
        return self.workload is MixedLinpack

    @property
    def choices(self) -> tuple[str, ...]:
        """The names in `--workloads` that choose it."""
        if self.workload.is_collective:
            return OPERATIONS
        return tuple(name for name, workload in CHOICES.items() if workload is self.workload)

    @property
    def spans_nodes(self) -> bool:
        return self.scope in (Scope.PAIR, Scope.CLUSTER)

    def speed(self, variant: str = "") -> str:
        """Return the name of the requirement that a unit keeps up with its peers."""
        return "-".join(filter(None, (self.workload.bench_name or self, variant, "speed")))

    def label_of(self, variant: str) -> str:
        return f"{self.label} ({variant})" if variant else self.label

    def on_node(self, has_gpus: object) -> "Load":
        """Return the load that a node runs in this load's phase. One without GPUs loads its CPUs in their place."""
        return self if has_gpus else _ON_CPUS.get(self, self)

    def format_rate(self, rate: float) -> str:
        if self.workload is SiteCommand:
            return f"one run in {format_seconds(3600 / rate)}"
        return f"{rate:,.0f} swings" if self.workload is PowerSwing else format_value(rate, self.workload.unit)


_ON_CPUS = {
    Load.GPU: Load.CPU,
    Load.GEMM: Load.CPU_GEMM,
    Load.GPU_MIXED: Load.CPU_MIXED,
    Load.GPU_MEMORY: Load.CPU_MEMORY,
}
# The loads whose rate can stand for a unit in a report, the best first.
MAIN_LOADS = (Load.GPU, Load.CPU, Load.COMMAND, Load.GEMM, Load.CPU_GEMM)
