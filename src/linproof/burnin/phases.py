"""The phases of a round. Each gives one load to all the GPUs, nodes or pairs of nodes that are fit for it."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple, cast

from msgspec.structs import replace

from linproof.burnin import pairing
from linproof.burnin.loads import Load, Scope
from linproof.burnin.recorder import Recorder
from linproof.burnin.records import Work
from linproof.burnin.sizes import likeness, size_for
from linproof.cluster.coordinator import AgentPool, JointRun, Member
from linproof.cluster.messages import Task
from linproof.core.errors import LinproofError
from linproof.hpl.options import RunOptions
from linproof.launch.resources import DeviceKind, RankResources
from linproof.workloads.base import Workload
from linproof.workloads.link_bandwidth import LinkBandwidth, fabric_of
from linproof.workloads.linpack import Linpack
from linproof.workloads.measurement import Measurement, OnMeasurement
from linproof.workloads.registry import AnyWorkload
from linproof.workloads.site_command import SiteCommand

_SOLVES_A_PHASE = 4
_RERUNS = 5
# As a limit it takes nothing away, and lets a run go on beside a process that has come to share its GPU.
_ALL_MEMORY = 1 << 60
# How many times its slowest run a command may take when it is tried again.
_COMMAND_PATIENCE = 2


class Turn(NamedTuple):
    """One phase's."""

    seconds: float
    round: int = 0
    stagger: float = 0.0
    least_runs: int = 1
    # To be tried again. In pairs only they run; alone, their peers run too.
    suspects: Collection[str] | None = None


def _device(resources: RankResources) -> DeviceKind:
    return "gpu" if resources.gpus else "cpu"


class Phases:
    def __init__(self, pool: AgentPool, recorder: Recorder, command: tuple[str, ...]) -> None:
        self._pool, self._recorder, self._log, self._command = pool, recorder, recorder.log, command
        # The loads that could not run on a node, and are not tried there again.
        self._failed: set[tuple[str, Load]] = set()

    def _parts(self, member: Member, load: Load) -> list[tuple[Load, RankResources]]:
        """Return the parts of a node that each get a run in this load's phase, and the load that each gets."""
        if (node := member.resources) is None:
            return []
        host, parts = replace(node, gpus=()), []
        if load is Load.GPU and not member.gpus:
            # A node without GPUs burns its CPUs while the others burn their GPUs.
            parts = [(Load.CPU, host)]
        elif load.scope is Scope.GPU:
            parts = [(load, replace(node, gpus=(gpu,))) for gpu in node.gpus]
        elif load.scope is Scope.HOST and (member.gpus or load is not Load.CPU):
            parts = [(load, host)]
        elif load.scope is Scope.NODE and member.is_whole and (len(node.gpus) > 1 or load is Load.COMMAND):
            parts = [(load, node)]
        return [each for each in parts if (member.host, each[0]) not in self._failed]

    def _all_parts(self, load: Load) -> list[tuple[Load, RankResources]]:
        return [each for member in self._pool.members.values() for each in self._parts(member, load)]

    def _like_nodes(self, least: int) -> list[list[RankResources]]:
        """Return the groups of at least so many like nodes that are fit for a joint run."""
        groups: dict[str, list[RankResources]] = {}
        for member in self._pool.members.values():
            has_failed_alone = (member.host, Load.NODE if member.gpus else Load.CPU) in self._failed
            if member.resources and member.is_whole and not has_failed_alone:
                groups.setdefault(likeness(member.resources, _device(member.resources)), []).append(member.resources)
        return [nodes for nodes in groups.values() if len(nodes) >= least]

    def has_work(self, load: Load) -> bool:
        return bool(
            self._like_nodes(2 if load.scope is Scope.PAIR else 3) if load.spans_nodes else self._all_parts(load)
        )

    def fewest_runs(self) -> int | None:
        """Return the fewest runs that any unit has had of its main load, among the units that can still run it."""
        at_size = Counter((work.load, work.hosts[0], work.gpu, work.n) for work in self._log.works)
        # Only the latest size counts: a resume with a new floor makes it larger.
        runs = Counter({key[:3]: count for key, count in at_size.items()})
        units = ((load, part.host, part.gpus[0].key if part.gpus else None) for load, part in self._all_parts(Load.GPU))
        return min((runs[unit] for unit in units), default=None)

    def run(self, load: Load, turn: Turn) -> None:
        if load.scope is Scope.PAIR:
            self._run_in_pairs(load, turn)
        elif load.scope is Scope.CLUSTER:
            self._run_together(load, self._like_nodes(3), turn)
        elif load is Load.COMMAND:
            self._run_command(turn)
        else:
            self._pool.wait(self._pool.start(self._tasks(load, turn)))

    def _record(self, load: Load, turn: Turn, made: Measurement, *, is_full_size: bool = False) -> None:
        """What could not run on one GPU or node is not tried there again."""
        run = Work.of(load, made, is_full_size=is_full_size, rerun=turn.suspects is not None)
        self._recorder.record_run(run, made)
        if run.error and run.gpu:
            self._pool.members[run.hosts[0]].retire(run.gpu)
        elif run.error and len(run.hosts) == 1:
            self._failed.add((run.hosts[0], load))

    def _workload(
        self, load: Load, nodes: Sequence[RankResources], turn: Turn, seconds: float
    ) -> tuple[Workload, OnMeasurement] | None:
        """Return a load's workload for these nodes and its callback, or record why they cannot run it."""
        is_rerun, record = turn.suspects is not None, partial(self._record, load, turn)
        workload = load.workload(
            least_runs=_RERUNS if is_rerun and len(nodes) == 1 else turn.least_runs,
            seconds=0 if is_rerun else seconds,
            timeout=self._pool.config.timeout,
        )
        if isinstance(workload, SiteCommand):
            return replace(workload, words=self._command), record
        if not isinstance(workload, Linpack):
            return workload, record
        device = _device(nodes[0])
        try:
            size = size_for(self._log, load, nodes, device, turn.seconds / _SOLVES_A_PHASE)
        except LinproofError as error:
            if error.findings[0].id == "write-failed":
                raise
            hosts = tuple(node.host for node in nodes)
            record(workload.measurement(nodes[0].gpus, hosts=hosts, error=str(error.findings[0])))
            return None
        options = RunOptions(
            size=size.n, nb=size.nb, device=device, gpu_memory=_ALL_MEMORY if device == "gpu" else None
        )
        return replace(workload, options=options, ranks=size.ranks), partial(record, is_full_size=size.is_full)

    def _tasks(self, phase: Load, turn: Turn) -> dict[str, list[tuple[Task, OnMeasurement]]]:
        # The first of its kind sets the size for all, so that must be the one with the least memory.
        parts = sorted(self._all_parts(phase), key=lambda each: each[1].machine.available_bytes or 0)
        tasks: dict[str, list[tuple[Task, OnMeasurement]]] = {}
        for place, (load, part) in enumerate(parts):
            delay = turn.stagger * place / max(len(parts) - 1, 1)
            if found := self._workload(load, [part], turn, turn.seconds + turn.stagger - delay):
                gpus = (part.gpus[0].key,) if load.scope is Scope.GPU else ()
                starts = 1 if load is not Load.COMMAND else None if turn.suspects is None else _RERUNS
                tasks.setdefault(part.host, []).append(
                    (Task(cast(AnyWorkload, found[0]), gpus, delay, starts), found[1])
                )
        return tasks

    def _run_command(self, turn: Turn) -> None:
        seconds = turn.seconds + turn.stagger
        if turn.suspects is not None:
            longest = max((work.seconds for work in self._log.works), default=0)
            seconds = _RERUNS * _COMMAND_PATIENCE * max(longest, 1)
        end, are_done = time.monotonic() + seconds, self._pool.start(self._tasks(Load.COMMAND, turn))
        self._pool.wait(lambda: are_done() or time.monotonic() > end)
        self._pool.halt()

    def _run_together(self, load: Load, groups: Sequence[Sequence[RankResources]], turn: Turn) -> None:
        runs = (
            (tuple(node.host for node in nodes), self._workload(load, nodes, turn, turn.seconds)) for nodes in groups
        )
        self._pool.run_together([JointRun(hosts, *found) for hosts, found in runs if found])

    def _tried_pairs(self) -> set[pairing.Pair]:
        return {work.hosts for work in self._log.works if work.load.scope is Scope.PAIR}

    def _run_in_pairs(self, load: Load, turn: Turn) -> None:
        wanting = turn.suspects
        if wanting is None:
            self._run_wave(load, lambda hosts: pairing.round_robin(hosts, turn.round), turn)
            wanting = set(self._pool.members).difference(*self._tried_pairs())
        self._run_wave(load, partial(pairing.with_new_partners, wanting, tried=self._tried_pairs()), turn)

    def _run_wave(self, load: Load, pair_up: Callable[[list[str]], list[pairing.Pair]], turn: Turn) -> None:
        """Measure the links of each pair, and then run the load on it."""
        pool, pairs, links = self._pool, [], []
        for like in self._like_nodes(2):
            nodes, fabric = {node.host: node for node in like}, fabric_of(like)
            for hosts in pair_up(list(nodes)):
                pairs.append([nodes[host] for host in hosts])
                workloads = LinkBandwidth.between(pairs[-1], fabric, pool.config.timeout)
                links.append([JointRun(hosts, each, partial(self._record, Load.LINK, turn)) for each in workloads])
        for runs in zip_longest(*links):
            pool.run_together([run for run in runs if run and pool.are_whole(run.hosts)])
        self._run_together(load, [pair for pair in pairs if pool.are_whole(node.host for node in pair)], turn)
        pool.tick()
