"""The phases of the workloads that a burn shares with `bench`, and of its power swings."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import asdict, replace

from linproof.burnin.analysis.peers import LEAST_RUNS, SHORTEST_SECONDS
from linproof.burnin.loads import Load, Scope
from linproof.burnin.recorder import Recorder
from linproof.burnin.records import Incident, StoredRun
from linproof.burnin.turn import RERUNS, Turn
from linproof.cluster.coordinator import AgentPool, JointRun, Member
from linproof.cluster.halving import GAP
from linproof.cluster.messages import Task
from linproof.cluster.narrowing import narrow_in_pool
from linproof.cluster.tasks import steps_side_by_side, task_of
from linproof.launch.resources import RankResources, hardware_key
from linproof.workloads.base import Step, Workload, new_seed
from linproof.workloads.collectives import COLLECTIVES, NO_NCCL, Collective
from linproof.workloads.gemm import Gemm
from linproof.workloads.measurement import Measurement, OnMeasurement
from linproof.workloads.power_swing import PowerSwing, phase_of

# A run is long enough for its speed to be judged. A phase has several runs if each then gets a second.
_LEAST_RUN_SECONDS, _LONG_RUN_SECONDS = 1.1 * SHORTEST_SECONDS, 1.0


class BenchmarkPhases:
    def __init__(
        self, pool: AgentPool, recorder: Recorder, like_nodes: Callable[[], list[list[RankResources]]]
    ) -> None:
        """`like_nodes` returns the groups of two or more like nodes that are fit for a joint run."""
        self._pool, self._recorder, self._log, self._like_nodes = pool, recorder, recorder.log, like_nodes
        # The loads that could not run on a node, and are not tried there again.
        self._failed: set[tuple[str, Load]] = set()
        # The rate of each collective on each group of nodes, when that group was last halved.
        self._halved: dict[tuple[str, ...], dict[str, float]] = {}

    def _workload(self, load: Load, host: str, seed: int = 0) -> Workload | None:
        workload = self._log.campaign.workload_of(load, host)
        return workload and replace(workload, seed=seed, timeout=self._pool.config.timeout)

    def _steps(self, member: Member, phase: Load, workload: Workload | None) -> list[Step]:
        node = member.resources
        if not (node and workload) or (member.host, phase) in self._failed or (member.gpus and not node.gpus):
            return []
        return steps_side_by_side(workload, node.gpus) if member.is_whole or phase.scope is Scope.GPU else []

    def _groups(self) -> list[list[RankResources]]:
        """Return the groups of nodes that run the collectives together."""

        def is_fit(node: RankResources) -> bool:
            has_failed = any((node.host, load) in self._failed for load in (Load.COLLECTIVES, Load.NODE_COLLECTIVES))
            is_whole_boards = not any(gpu.is_mig_device for gpu in node.gpus)
            return is_whole_boards and not has_failed and self._workload(Load.COLLECTIVES, node.host) is not None

        return [nodes for like in self._like_nodes() if len(nodes := list(filter(is_fit, like))) > 1]

    def can_run(self, phase: Load) -> bool:
        if phase.spans_nodes:
            return bool(self._groups())
        return any(self._steps(each, phase, self._workload(phase, each.host)) for each in self._pool.members.values())

    def fewest_runs(self, phase: Load) -> int | None:
        """Return the fewest runs that any unit has had of a figure of this phase, among the units that can run it."""
        runs = Counter[tuple[str, str | None, str]]()
        for each in self._log.runs.series((phase, phase.on_node(False))):
            runs[each.hosts[0], each.gpu, each.figure.variant] += len(each)
        steps = (
            (host, self._steps(each, phase, self._workload(phase, host))) for host, each in self._pool.members.items()
        )
        blanks = ((host, blank) for host, own in steps for step in own for blank in step.blanks())
        return min((runs[host, next(iter(each.gpus), None), each.variant] for host, each in blanks), default=None)

    def run(self, phase: Load, turn: Turn) -> None:
        # All units get the same new data, so that their bits can be compared.
        seed = new_seed()
        if phase.spans_nodes:
            self._run_collectives(turn, seed)
            return
        tasks: dict[str, list[tuple[Task, OnMeasurement]]] = {}
        members = list(self._pool.members.values())
        for position, member in enumerate(members):
            workload, load = self._workload(phase, member.host, seed), phase.on_node(member.gpus)
            if not (workload and member.resources and self._steps(member, phase, workload)):
                continue
            record = partial(self._record, load, turn, member.resources)
            if workload.is_collective and member.resources.lacks_nccl:
                record(replace(workload.blanks(())[0], hosts=(member.host,), error=NO_NCCL))
                continue
            delay = turn.stagger * position / max(len(members) - 1, 1)
            workload = _fitted(workload, member.resources, turn, turn.seconds + turn.stagger - delay)
            if isinstance(workload, PowerSwing):
                workload = replace(workload, phase=phase_of(len(tasks)))
            tasks[member.host] = [(task_of(step, delay), record) for step in self._steps(member, phase, workload)]
        self._pool.wait(self._pool.start(tasks))

    def _record(self, load: Load, turn: Turn, node: RankResources, made: Measurement) -> None:
        """Record a run. A load that could not run on one GPU or node is not tried there again."""
        if made.skipped and not made.absent:
            return
        made = made if made.gpus or made.ranks else replace(made, hardware=hardware_key(node))
        run = StoredRun.from_measurement(load, made, is_full_size=False, rerun=turn.suspects is not None)
        self._recorder.record(run, made)
        if run.error and run.gpu and not run.peer:
            self._pool.members[node.host].retire(run.gpu)
        elif run.error and not load.spans_nodes:
            self._failed.update((node.host, each) for each in Load if load in (each, each.on_node(False)))

    def _run_collectives(self, turn: Turn, seed: int) -> None:
        runs, made = list[tuple[JointRun, Collective, RankResources]](), list[Measurement]()

        def record(node: RankResources, measurement: Measurement) -> None:
            made.append(measurement)
            self._record(Load.COLLECTIVES, turn, node, measurement)

        for nodes in self._groups():
            hosts, first = tuple(node.host for node in nodes), nodes[0]
            workload = self._workload(Load.COLLECTIVES, first.host, seed)
            assert isinstance(workload, Collective)
            workload = workload.on(first.gpus, len(nodes))
            if any(node.lacks_nccl for node in nodes):
                record(first, replace(workload.blanks(())[0], hosts=hosts, error=NO_NCCL))
                self._failed.update((host, Load.COLLECTIVES) for host in hosts)
            else:
                whole = JointRun(hosts, _fitted(workload, first, turn, turn.seconds), partial(record, first))
                runs.append((whole, workload, first))
        self._pool.run_together([run for run, _, _ in runs])
        for run, workload, first in runs:
            if own := [each for each in made if each.hosts == run.hosts]:
                self._halve(run.hosts, workload, own, partial(self._record, Load.HALVING, turn, first))

    def _halve(
        self, hosts: tuple[str, ...], workload: Collective, made: Sequence[Measurement], record: OnMeasurement
    ) -> None:
        """Halve a group after its first run, and whenever a collective has failed or has become slower."""
        before, is_timed = self._halved.get(hosts), not self._log.share_a_machine(hosts)
        failed = [each for each in made if each.has_failed]
        slower = [each for each in made if not before or (each.value or 0) < (1 - GAP) * before.get(each.test, 0)]
        culprits: Sequence[str] = ()
        if hosts[2:] and (chosen := next(iter(failed or slower * is_timed), None)):
            self._halved[hosts] = {each.test: each.value or 0 for each in made}
            trial = COLLECTIVES[chosen.test](**asdict(replace(workload, others=())))
            trials = list[Measurement]()
            narrowed, findings = narrow_in_pool(self._pool, hosts, trial, trials.append, is_timed=is_timed)
            culprits = tuple(narrowed.culprits)
            # The trials are stored only now, since a search that was cut short has shown nothing.
            for measurement in trials:
                record(measurement)
            for each in findings:
                self._recorder.record(Incident(each))
        # The others go on without the culprits. If a failure has none, each new round would only wait for it again.
        self._failed.update((host, Load.COLLECTIVES) for host in culprits or hosts * any(each.error for each in failed))


def _fitted(workload: Workload, node: RankResources, turn: Turn, seconds: float) -> Workload:
    """Return a workload with the runs that fill about this many seconds on a node."""
    if isinstance(workload, PowerSwing):
        return replace(workload, seconds=seconds)
    seconds /= len(workload.precisions_on(node.gpus) if isinstance(workload, Gemm) else workload.names())
    runs = RERUNS if turn.suspects is not None else turn.least_runs
    if workload.takes_turns or workload.is_collective:
        return replace(workload, least_runs=runs, seconds=0 if turn.suspects is not None else seconds)
    if turn.suspects is None and seconds >= LEAST_RUNS * _LONG_RUN_SECONDS:
        runs = max(runs, LEAST_RUNS)
    least = runs * _LEAST_RUN_SECONDS if node.gpus or turn.suspects is not None else 0
    return replace(workload, least_runs=runs, seconds=max(seconds if turn.suspects is None else 0, least))
