"""The four collectives, over NCCL on GPUs and MPI on CPUs. Their value is the bus bandwidth at the largest size."""

import os
from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

from msgspec.structs import replace

from linproof.backends.comm.collective import Operation, bus_factor
from linproof.core.children import Child, Children, pass_to_stderr
from linproof.core.messages import send
from linproof.core.text import encode
from linproof.core.units import format_size
from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.nvidia.software import gpu_software
from linproof.launch.affinity import Affinity
from linproof.launch.targets import Place
from linproof.policy.floors import Expectation
from linproof.policy.references import cluster_collective_floor, node_collective_floor
from linproof.policy.site import Floor, Policy, stated
from linproof.workloads.base import ALIVE, Step, Workload, whole_boards
from linproof.workloads.measurement import Measurement, OnMeasurement

NO_NCCL = "NCCL is not installed."
# Where only one size is measured: one that fills the links, and takes at most this share of a GPU's memory.
_GPU_BYTES, _CPU_BYTES, _SHARE_OF_MEMORY = 1 << 30, 1 << 24, 8
# Below these sizes latency sets the rate, unless a call takes this long.
_LARGE_ON_GPUS, _LARGE_ON_CPUS, _LONG_SECONDS = 1 << 28, 1 << 16, 0.1


def usual_size(gpus: Sequence[Gpu]) -> int:
    """Return the one size at which these GPUs, or else CPUs, are compared. It is a power of two."""
    fitting = (gpu.memory_bytes // _SHARE_OF_MEMORY for gpu in gpus if gpu.memory_bytes)
    return 1 << min([_GPU_BYTES if gpus else _CPU_BYTES, *fitting]).bit_length() - 1


class Collective(Workload, frozen=True, kw_only=True):
    """One or more collectives, for which the ranks are started once."""

    name: ClassVar[Operation]
    level = "extended"
    if_slow = "Check the NVLinks and the Fabric Manager, or the network; NCCL_DEBUG=INFO shows the route."
    if_all_slow = if_slow
    peer_shares = Floor(0.9, 0.85)
    is_collective = True
    runs_on_cpus = True
    longest_seconds = 120

    # The collectives that run after its own.
    others: tuple[Operation, ...] = ()
    # The bytes of the whole array, in rising order. With `ends_early` a sweep stops once a call takes a second.
    sizes: tuple[int, ...] = (_CPU_BYTES,)
    ends_early: bool = False
    ranks: int = 2
    on_gpus: bool = True
    ranks_per_gpu: int = 1
    affinity: Affinity = Affinity()

    def names(self) -> tuple[Operation, ...]:
        return self.name, *self.others

    def on(self, gpus: Sequence[Gpu], nodes: int = 1) -> Self:
        """Return it with the usual size, and a rank for each of a node's GPUs, or one for a node that has none."""
        return replace(self, ranks=nodes * max(len(gpus), 1), sizes=(usual_size(gpus),), on_gpus=bool(gpus))

    def steps(self, gpus: Sequence[Gpu]) -> list[Step]:
        return [Step(self.on(gpus), tuple(gpus))] if len(whole_boards(gpus)) == len(gpus) > 1 else []

    @classmethod
    def obstacle(cls) -> str | None:
        return None if gpu_software().has_nccl else NO_NCCL

    @classmethod
    def requirement(cls, made: Measurement) -> str:
        return f"cluster-{cls.name}" if made.hosts[1:] else cls.name

    @classmethod
    def stated_floor(cls, made: Measurement, gpus: Sequence[Gpu], policy: Policy) -> Floor | None:
        table = policy.cluster if made.hosts[1:] else policy.for_host(next(iter(made.hosts), ""))
        return stated(getattr(table, f"{cls.name.replace('-', '_')}_bandwidth"))

    @classmethod
    def default_floor(
        cls, made: Measurement, gpus: Sequence[Gpu], machine: Machine, policy: Policy
    ) -> Expectation | None:
        if made.ranks not in (None, len(gpus) * max(len(made.hosts), 1)):
            return None
        if not made.hosts[1:]:
            return node_collective_floor(machine, gpus, is_all_reduce=cls.name == "all-reduce")

        from linproof.launch.binding import main_fabric

        ports = [(nic.gigabits or 0) / 8 for nic in machine.nics if nic.name in main_fabric(machine)]
        # An all-to-all is no ring. Its rate depends on how many of its messages leave the node.
        return None if cls.name == "all-to-all" else cluster_collective_floor(machine, gpus, ports)

    @classmethod
    def shortfall(cls, made: Measurement) -> str | None:
        if not (made.bytes and made.value and made.ranks):
            return None
        seconds = made.bytes * bus_factor(cls.name, made.ranks) / made.value / 1e9
        least = _LARGE_ON_GPUS if made.gpus else _LARGE_ON_CPUS
        # Sizes are rounded down to suit the ranks.
        if made.bytes > 0.9 * least or seconds >= _LONG_SECONDS:
            return None
        return f"Latency sets the rate at {format_size(made.bytes)}: a floor needs {format_size(least)}."

    def blanks(self, gpus: Sequence[Gpu]) -> list[Measurement]:
        keys = tuple(gpu.key for gpu in gpus)
        return [Measurement(each, keys, ranks=self.ranks) for each in self.names()]

    def longest_silence(self, gpus: Sequence[Gpu]) -> float:
        return self.timeout

    def start(self, place: Place, children: Children, on_measurement: OnMeasurement) -> Child:
        return self._start_processes(self.ranks, self.blanks(place.gpus), place, children, on_measurement)

    def measure_all(self, gpus: Sequence[Gpu]) -> Iterator[Measurement]:
        """Run as one rank. Its measurements are sent from here, since a watchdog's thread may have to send the last."""
        from linproof.launch.resources import own_resources
        from linproof.launch.world import join_world
        from linproof.workloads.collective_rank import CollectiveRank

        world = join_world(self.timeout, lambda stop: pass_to_stderr(encode(f"{stop}\n")), self.affinity.nics or ())
        rank = CollectiveRank(self, world, own_resources(os.environ, world.node()), on_failure=send)
        # Only rank 0 sends, since a launcher may mix the lines of different ranks.
        rank.run(lambda made: None if world.rank else send(made), lambda: None if world.rank else send(ALIVE))
        return iter(())


class AllReduce(Collective, frozen=True, kw_only=True):
    name = bench_name = "all-reduce"


class AllGather(Collective, frozen=True, kw_only=True):
    name = bench_name = "all-gather"


class ReduceScatter(Collective, frozen=True, kw_only=True):
    name = bench_name = "reduce-scatter"


class AllToAll(Collective, frozen=True, kw_only=True):
    name = bench_name = "all-to-all"


COLLECTIVES: dict[str, type[Collective]] = {each.name: each for each in (AllReduce, AllGather, ReduceScatter, AllToAll)}
