"""The phases of a round. Each gives one load to all the GPUs, nodes or pairs of nodes that are fit for it."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import zip_longest
from typing import cast

from msgspec.structs import replace

from linproof.burnin.benchmark_phases import BenchmarkPhases
from linproof.burnin.loads import LEAST_NODES, Load, Scope
from linproof.burnin.log import grouped
from linproof.burnin.recorder import Recorder
from linproof.burnin.records import StoredRun
from linproof.burnin.sizes import device_of, size_for
from linproof.burnin.turn import RERUNS, Turn
from linproof.cluster.coordinator import AgentPool, JointRun, Member
from linproof.cluster.messages import Task
from linproof.core.errors import LinproofError
from linproof.hpl.problem import NETLIB_SEED
from linproof.launch.resources import RankResources, hardware_key
from linproof.workloads.base import Workload
from linproof.workloads.link_bandwidth import LinkBandwidth, fabric_of
from linproof.workloads.linpack import Linpack
from linproof.workloads.measurement import Measurement, OnMeasurement
from linproof.workloads.registry import AnyWorkload
from linproof.workloads.site_command import SiteCommand

_SOLVES_PER_PHASE = 4
# A memory limit that restricts nothing. With a limit, a solve also runs on a GPU that another process has begun to use.
_ALL_MEMORY = 1 << 60
# In a rerun, a command may take this many times as long as its slowest run.
_RERUN_TIME_FACTOR = 2

Pair = tuple[str, ...]


def round_robin(hosts: Sequence[str], turn: int) -> list[Pair]:
    """Pair each host with a new partner in each turn, until it has had all. Of an odd number, one is left out."""
    fixed, ring = (None, list(hosts)) if len(hosts) % 2 else (hosts[-1], list(hosts[:-1]))
    ring = ring[turn % len(ring) :] + ring[: turn % len(ring)]
    pairs = [(ring[0], fixed), *((ring[place], ring[-place]) for place in range(1, (len(ring) + 1) // 2))]
    return [tuple(sorted((one, other))) for one, other in pairs if other is not None]


def with_new_partners(wanting: Collection[str], hosts: Sequence[str], tried: Collection[Pair]) -> list[Pair]:
    """Pair each host that is `wanting` a partner. Prefer an untried partner, and then one that is not wanting."""
    free, pairs = dict.fromkeys(hosts), []
    for host in hosts:
        if host in wanting and host in free and len(free) > 1:
            del free[host]
            choices = ((tuple(sorted((host, other))), other) for other in free)
            chosen, partner = min(choices, key=lambda each: (each[0] in tried, each[1] in wanting, each))
            del free[partner]
            pairs.append(chosen)
    return pairs


class Phases:
    def __init__(self, pool: AgentPool, recorder: Recorder, command: tuple[str, ...]) -> None:
        self._pool, self._recorder, self._log, self._command = pool, recorder, recorder.log, command
        # The loads that could not run on a node, and are not tried there again.
        self._failed: set[tuple[str, Load]] = set()
        self._benchmarks = BenchmarkPhases(pool, recorder, partial(self._like_nodes, Scope.PAIR))
        # The seed of each Linpack load's matrix, and how often each problem has been solved with it.
        self._seeds: dict[Load, int] = {}
        self._solves: dict[Load, Counter[str]] = defaultdict(Counter)

    def _parts(self, member: Member, phase: Load) -> list[tuple[Load, RankResources]]:
        """Return the parts of a node that each get a run in this phase, and the load that each gets."""
        node, load = member.resources, phase.on_node(member.gpus)
        if node is None or (member.host, load) in self._failed or not self._log.campaign.runs(load):
            return []
        if load.scope is Scope.GPU:
            return [(load, replace(node, gpus=(gpu,))) for gpu in node.gpus]
        if load.scope is Scope.HOST:
            # A node without GPUs has had its CPUs loaded in the GPUs' phase.
            return [(load, replace(node, gpus=()))] if member.gpus or phase is not Load.CPU else []
        return [(load, node)] if member.is_whole and (len(node.gpus) > 1 or load is Load.COMMAND) else []

    def _all_parts(self, load: Load) -> list[tuple[Load, RankResources]]:
        return [each for member in self._pool.members.values() for each in self._parts(member, load)]

    def _like_nodes(self, scope: Scope) -> list[list[RankResources]]:
        """Return the groups of like nodes that are fit for a joint run, and large enough for this scope."""
        whole = (each.resources for each in self._pool.members.values() if each.resources and each.is_whole)
        fit = (node for node in whole if (node.host, Load.NODE if node.gpus else Load.CPU) not in self._failed)
        return [nodes for nodes in grouped(fit, hardware_key).values() if len(nodes) >= LEAST_NODES[scope]]

    def can_run(self, load: Load) -> bool:
        if load.is_benchmark:
            return self._benchmarks.can_run(load)
        if not (self._log.campaign.runs(load) or (load is Load.PAIR and self._log.campaign.runs(Load.LINK))):
            return False
        return bool(self._like_nodes(load.scope) if load.spans_nodes else self._all_parts(load))

    def fewest_runs(self, phase: Load) -> int | None:
        """Return the fewest runs that any unit has had in a phase for each GPU, among the units that can run it."""
        if phase.is_benchmark:
            return self._benchmarks.fewest_runs(phase)
        # Only the latest size counts: a resume with a new floor makes it larger.
        series = self._log.runs.series((phase, phase.on_node(False)))
        runs = Counter({(each.load, each.hosts[0], each.gpu): len(each) for each in series})
        units = ((load, part.host, part.gpus[0].key if part.gpus else None) for load, part in self._all_parts(phase))
        return min((runs[unit] for unit in units), default=None)

    def run(self, load: Load, turn: Turn) -> None:
        if load.is_benchmark:
            self._benchmarks.run(load, turn)
        elif load.scope is Scope.PAIR:
            self._run_in_pairs(load, turn)
        elif load.scope is Scope.CLUSTER:
            self._run_together(load, self._like_nodes(load.scope), turn)
        elif load is Load.COMMAND:
            self._run_command(turn)
        else:
            self._pool.wait(self._pool.start(self._tasks(load, turn)))

    def _record(self, load: Load, turn: Turn, made: Measurement, *, is_full_size: bool = False) -> None:
        """Record a run. A load that could not run on one GPU or node is not tried there again."""
        run = StoredRun.from_measurement(load, made, is_full_size=is_full_size, rerun=turn.suspects is not None)
        self._recorder.record(run, made)
        self._solves[load].update([run.numerics] if run.numerics else [])
        if run.error and run.gpu:
            self._pool.members[run.hosts[0]].retire(run.gpu)
        elif run.error and len(run.hosts) == 1:
            self._failed.add((run.hosts[0], load))

    def _seed(self, load: Load, turn: Turn) -> int:
        """Return the seed of a round's matrix. The last one stays until its bits can be compared with a repeat's."""
        solves = self._solves[load]
        if self._seeds.get(load, 0) < NETLIB_SEED + turn.round and 1 not in solves.values():
            self._seeds[load] = NETLIB_SEED + turn.round
            solves.clear()
        return self._seeds[load]

    def _workload(
        self, load: Load, nodes: Sequence[RankResources], turn: Turn, seconds: float
    ) -> tuple[Workload, OnMeasurement] | None:
        """Return a load's workload for these nodes and its callback, or record why they cannot run it."""
        is_rerun, record = turn.suspects is not None, partial(self._record, load, turn)
        workload = load.workload(
            least_runs=RERUNS if is_rerun and len(nodes) == 1 else turn.least_runs,
            seconds=0 if is_rerun else seconds,
            timeout=self._pool.config.timeout,
        )
        if isinstance(workload, SiteCommand):
            return replace(workload, words=self._command), record
        if not isinstance(workload, Linpack):
            # Units are compared only on the same hardware, and not every workload says which it ran on.
            hardware = hardware_key(nodes[0]) if load.if_slow else ""
            return workload, lambda made: record(replace(made, hardware=made.hardware or hardware))
        try:
            size = size_for(self._log, load, nodes, turn.seconds / _SOLVES_PER_PHASE)
        except LinproofError as error:
            if error.findings[0].id == "write-failed":
                raise
            hosts = tuple(node.host for node in nodes)
            record(workload.measurement(nodes[0].gpus, hosts=hosts, error=str(error.findings[0])))
            return None
        gpu_memory = _ALL_MEMORY if nodes[0].gpus else None
        options = replace(workload.options, size=size.n, nb=size.nb, device=device_of(nodes[0]), gpu_memory=gpu_memory)
        options = replace(options, seed=self._seed(load, turn))
        return replace(workload, options=options, ranks=size.ranks), partial(record, is_full_size=size.is_full)

    def _tasks(self, phase: Load, turn: Turn) -> dict[str, list[tuple[Task, OnMeasurement]]]:
        # The first part on each kind of hardware sets the size for all, so it must be the one with the least memory.
        parts = sorted(self._all_parts(phase), key=lambda each: each[1].machine.available_bytes or 0)
        tasks: dict[str, list[tuple[Task, OnMeasurement]]] = {}
        for place, (load, part) in enumerate(parts):
            delay = turn.stagger * place / max(len(parts) - 1, 1)
            if found := self._workload(load, [part], turn, turn.seconds + turn.stagger - delay):
                gpus = (part.gpus[0].key,) if load.scope is Scope.GPU else ()
                starts = 1 if load is not Load.COMMAND else None if turn.suspects is None else RERUNS
                task = Task(cast(AnyWorkload, found[0]), gpus, delay, starts)
                tasks.setdefault(part.host, []).append((task, found[1]))
        return tasks

    def _run_command(self, turn: Turn) -> None:
        seconds = turn.seconds + turn.stagger
        if turn.suspects is not None:
            longest = max((each.column("seconds").max() for each in self._log.runs.series()), default=0)
            seconds = RERUNS * _RERUN_TIME_FACTOR * max(longest, 1)
        end, are_done = time.monotonic() + seconds, self._pool.start(self._tasks(Load.COMMAND, turn))
        self._pool.wait(lambda: are_done() or time.monotonic() > end)
        self._pool.halt()

    def _run_together(self, load: Load, groups: Sequence[Sequence[RankResources]], turn: Turn) -> None:
        runs = ((nodes, self._workload(load, nodes, turn, turn.seconds)) for nodes in groups)
        self._pool.run_together([JointRun(tuple(node.host for node in nodes), *run) for nodes, run in runs if run])

    def _tried_pairs(self) -> set[Pair]:
        self._recorder.store()
        return {hosts for hosts, _, _ in self._log.runs.places(Load.LINK, Load.PAIR)}

    def _run_in_pairs(self, load: Load, turn: Turn) -> None:
        wanting = turn.suspects
        if wanting is None:
            self._run_wave(load, lambda hosts: round_robin(hosts, turn.round), turn)
            wanting = set(self._pool.members).difference(*self._tried_pairs())
        self._run_wave(load, partial(with_new_partners, wanting, tried=self._tried_pairs()), turn)

    def _run_wave(self, load: Load, pair_up: Callable[[list[str]], list[Pair]], turn: Turn) -> None:
        """Measure the links of each pair, and then run the load on it. The pairs have no node in common."""
        pool, pairs, links = self._pool, [], []
        for like in self._like_nodes(load.scope):
            nodes, fabric = {node.host: node for node in like}, fabric_of(like)
            for hosts in pair_up(list(nodes)):
                pairs.append([nodes[host] for host in hosts])
                workloads = LinkBandwidth.between(pairs[-1], fabric, pool.config.timeout)
                links.append([JointRun(hosts, each, partial(self._record, Load.LINK, turn)) for each in workloads])
        for runs in zip_longest(*links) if self._log.campaign.runs(Load.LINK) else ():
            pool.run_together([run for run in runs if run and pool.are_whole(run.hosts)])
        if self._log.campaign.runs(load):
            self._run_together(load, [pair for pair in pairs if pool.are_whole(node.host for node in pair)], turn)
        pool.tick()
