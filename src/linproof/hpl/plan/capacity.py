"""How much memory a set of ranks has for a solve, and the largest N that fits in it."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from linproof.backends.comm.base import Routing, tree_distances
from linproof.backends.memory import NCCL_CHANNELS
from linproof.core.finding import Finding
from linproof.core.options import LARGEST_INT32
from linproof.core.units import format_bytes
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.grids import grid_lines, nvlink_group
from linproof.hpl.plan.record import Forecast, Rank, by_node, gpu_sharers
from linproof.hpl.plan.routes import expected_route
from linproof.hpl.problem import Problem, SolverOptions
from linproof.hpl.solver.workspace import fullest_host_bytes, fullest_rank_bytes

# What a rank takes beside its workspace. On an H100 the context and libraries took 0.96 GB.
_GPU_RESERVE = 1_500_000_000
# NCCL took 0.5 GB more to load. By its source, each channel then has buffers for a communicator's ring, and for each
# peer on NVLink to which a rank sends.
_NCCL_LIBRARY, _NCCL_CHANNEL = 500_000_000, 15_000_000
_HOST_RESERVE = 100_000_000
_HOST_RESERVE_PER_THREAD = 16_000_000
# This is an estimate for CUDA's libraries and the transport's pinned buffers.
_CUDA_HOST_RESERVE = 2_000_000_000
# The rest is left to the system and the page cache, so that nothing is swapped out.
_HOST_SHARE = 0.95
# Free memory changes over time, and a suggested N must still fit when the user asks for it.
_OFFER_MARGIN = 0.99
ASSUMED_BYTES = 16_000_000_000


class Capacity(NamedTuple):
    """The memory of the rank that has least."""

    # The bytes for the workspace. This is 0 or less if the rank itself does not fit.
    usable_bytes: int
    # The total to which `--size 80%` refers.
    nominal_bytes: int
    # A description of what sets the limit. None means that it is unknown, and ASSUMED_BYTES is used.
    source: str | None
    # What the rank takes beside its workspace.
    reserve_bytes: int
    solver: SolverOptions = SolverOptions()
    # The rank's host memory, in a hybrid run.
    host: "Capacity | None" = None
    distributed_panel: bool = False
    half_operands: bool = False

    def fitted(self, shape: Problem) -> Problem:
        """Return the problem in the run's math mode, with the fewest columns on the host that let it fit."""
        problem = replace(
            shape, options=self.solver, distributed_panel=self.distributed_panel, half_operands=self.half_operands
        )
        if self.host is None or self.holds_unchanged(problem):
            return problem

        def device_holds(blocks: int) -> bool:
            return fullest_rank_bytes(replace(problem, host_blocks=blocks)) <= self.usable_bytes

        most = problem.n // problem.nb
        return replace(problem, host_blocks=bisect_left(range(most), True, min(1, most), key=device_holds))

    def host_holds(self, problem: Problem) -> bool:
        return fullest_host_bytes(problem) <= (max(self.host.usable_bytes, 0) if self.host else 0)

    def holds_unchanged(self, problem: Problem) -> bool:
        return fullest_rank_bytes(problem) <= self.usable_bytes and self.host_holds(problem)

    def holds(self, shape: Problem) -> bool:
        return self.holds_unchanged(self.fitted(shape))


def _with_margin(room: Capacity) -> Capacity:
    host = _with_margin(room.host) if room.host else None
    return room._replace(usable_bytes=int(room.usable_bytes * _OFFER_MARGIN), host=host)


@cache
def largest_n(room: Capacity, nb: int, grid: tuple[int, int]) -> int:
    offered = _with_margin(room)
    fitting = bisect_left(range(LARGEST_INT32), True, key=lambda n: not offered.holds(Problem(n, nb, *grid)))
    return whole_blocks(max(fitting - 1, 0), nb)


def whole_blocks(n: int, nb: int) -> int:
    return n - n % nb if n >= nb else n


def nccl_bytes(ranks: Sequence[Rank], shape: Problem, routing: Routing) -> int:
    """Return the most that NCCL takes on a GPU. A column connects all pairs, and a row the pairs of a tree."""
    if "nccl" not in routing.routes or shape.ranks == 1:
        return 0

    def of_lines(lines: list[list[Rank]], most_peers: int) -> int:
        # Peers on the network share buffers. So do those in host memory, if NCCL replaces peer access that has failed.
        direct = (Counter(map(nvlink_group, line)) for line in lines if expected_route(routing, line) == "nccl")
        peers = min(max((max(groups.values()) - 1 for groups in direct), default=0), most_peers)
        return _NCCL_CHANNEL * NCCL_CHANNELS * (1 + peers) if most_peers else 0

    rows, columns = grid_lines(ranks, shape)
    return _NCCL_LIBRARY + of_lines(rows, len(tree_distances(shape.q))) + of_lines(columns, shape.p - 1)


def capacity(options: RunOptions, ranks: Sequence[Rank], routing: Routing, shape: Problem) -> Capacity:
    """Return the memory of these ranks, as the grid of `shape`."""
    room = host = min(map(_host_capacity, by_node(ranks)), key=attrgetter("usable_bytes"))
    if ranks[0].gpu:
        reserve = _GPU_RESERVE + nccl_bytes(ranks, shape, routing)
        shares = zip(ranks, gpu_sharers(ranks), strict=True)
        gpus = (_gpu_capacity(rank, sharers, reserve, options.gpu_memory) for rank, sharers in shares)
        room = min(gpus, key=attrgetter("usable_bytes"))._replace(half_operands=True)
        if options.split:
            room = room._replace(nominal_bytes=room.nominal_bytes + host.nominal_bytes, host=host)
    return room._replace(solver=options.part(SolverOptions), distributed_panel=routing.distributed_panel)


def _gpu_capacity(rank: Rank, sharers: int, reserve: int, limit: int | None) -> Capacity:
    assert rank.gpu
    total = rank.gpu.memory_bytes
    free = total if rank.gpu.free_bytes is None else rank.gpu.free_bytes
    source: str | None = f"the free memory of GPU {rank.gpu.index} on {rank.resources.host}"
    if limit and (free is None or limit < free):
        total, free, source = limit, limit, "--gpu-memory"
    elif free is None:
        total, free, source = ASSUMED_BYTES, ASSUMED_BYTES, None
    return Capacity(free // sharers - reserve, (total or free) // sharers, source, reserve)


def _host_capacity(node: Sequence[Rank]) -> Capacity:
    resources = node[0].resources
    limits = {
        f"the free RAM of {resources.host}": resources.machine.available_bytes,
        f"the cgroup's memory limit on {resources.host}": resources.machine.cgroup_available_bytes,
    }
    known: list[tuple[int, str | None]] = [(free, source) for source, free in limits.items() if free is not None]
    free, source = min(known, default=(ASSUMED_BYTES, None))
    reserve = _HOST_RESERVE + _HOST_RESERVE_PER_THREAD * max(rank.placement.threads for rank in node)
    reserve += _CUDA_HOST_RESERVE if node[0].gpu else 0
    return Capacity(int(free * _HOST_SHARE) // len(node) - reserve, free // len(node), source, reserve)


def out_of_memory(test: Forecast, room: Capacity, if_hybrid: Capacity, *, on_gpus: bool) -> Finding:
    grid, kind, needed, short = (test.p, test.q), "gpu" if on_gpus else "host", test.rank_bytes, room
    if room.host and test.rank_bytes <= room.usable_bytes:
        kind, needed, short = "host", test.host_bytes, room.host
    need = f"{format_bytes(needed)} per rank{' in host memory' if short is room.host else ''}"
    source, left = short.source or f"an assumed {format_bytes(ASSUMED_BYTES)} of RAM", max(short.usable_bytes, 0)
    evidence = f"With NB = {test.nb} on {test.p}x{test.q} it needs {need}, and {source} leaves {format_bytes(left)}."
    fix = f"No N fits: a rank takes {format_bytes(room.reserve_bytes)} even without a matrix."
    if largest := largest_n(room, test.nb, grid):
        fix = f"The largest N that fits is {largest}."
    if if_hybrid.host and not (room.host or room.solver.is_mixed):
        reach = largest_n(if_hybrid, test.nb, grid)
        if reach > largest and (reach >= test.n or not if_hybrid.host.source):
            fix += " With --hybrid, host memory holds what the GPU cannot."
    return Finding(f"{kind}-out-of-memory", "fail", f"N = {test.n}", evidence, fix)
