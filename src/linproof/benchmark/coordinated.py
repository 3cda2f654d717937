"""A bench that starts its own processes, through an agent on each node."""

import time
from collections.abc import Sequence
from functools import partial

from msgspec.structs import asdict, replace

from linproof.benchmark import plan
from linproof.benchmark.record import Bench, Halving
from linproof.cluster.coordinator import AgentPool, JointRun, Member
from linproof.cluster.messages import AgentConfig, Alert, NodeReport, Points
from linproof.cluster.narrowing import narrow_in_pool
from linproof.cluster.records import AttributedFinding
from linproof.cluster.tasks import steps_side_by_side, task_of
from linproof.core.text import count_of, name_hosts
from linproof.core.units import format_value
from linproof.hardware.machine import share_a_machine
from linproof.hardware.recorded import recorded_node
from linproof.health.rules.judge import TESTS
from linproof.launch.network import tcp_fallback
from linproof.launch.resources import RankResources, hardware_key
from linproof.launch.targets import Place
from linproof.workloads.base import Step, Workload, missing_figures
from linproof.workloads.collectives import COLLECTIVES, NO_NCCL, Collective, usual_size
from linproof.workloads.measurement import Measurement, OnProgress, Progress
from linproof.workloads.verdicts.records import Node

_UNFIT = "It, or its node, is not fit for load, or has failed an earlier test."


class CoordinatedBench:
    def __init__(self, bench: Bench, place: Place, progress: OnProgress) -> None:
        options = bench.options
        self._bench, self._options, self._progress = bench, options, progress
        config = AgentConfig(bench.policy, options.device, options.timeout, measured_later=TESTS, for_linpack=False)
        self._pool = AgentPool(place, config, self._on_message, self._tick)
        self._title = f"Benchmarks on {count_of(len(place.hosts), 'node')} ({name_hosts(place.hosts)})"
        self._stage, self._detail, self._began = "Checking health", "", time.monotonic()
        # The stages that are done and those in all, and the measurements that this one has made and should make.
        self._stages, self._figures = (0, 1), (0, 1)
        self._new: list[Measurement] = []

    def run(self) -> None:
        bench = self._bench
        with self._pool as pool:
            pool.start_agents()
            pool.inspect()
            asked = {host: plan.workloads_of(self._options, bench.policy, host, bench.seed) for host in bench.nodes}
            collective = next((each for own in asked.values() for each in own if isinstance(each, Collective)), None)
            # Options that the nodes cannot meet are refused before anything is measured.
            whole = [each.resources for each in pool.members.values() if each.resources and each.is_whole]
            nodes = [node for node in whole if node.gpus] or whole
            plan.check_binding(self._options, nodes)
            sweep = self._sweep(collective, nodes) if collective and nodes else None

            kinds = dict.fromkeys(type(each) for own in asked.values() for each in own if not each.is_collective)
            for number, kind in enumerate(kinds):
                self._stages = number, len(kinds) + bool(sweep)
                self._on_nodes({host: each for host, own in asked.items() for each in own if type(each) is kind})
            self._stages = len(kinds), len(kinds) + 1
            if collective:
                self._collectives(collective, sweep, nodes)
            pool.halt()
            pool.report_lost_nodes()
            self._tick()

    def _on_message(self, host: str, message: NodeReport | Alert | Points) -> None:
        if isinstance(message, Alert):
            self._bench.incidents.append(message.finding)
        elif isinstance(message, NodeReport):
            self._bench.nodes[host] = Node.of(host, message.machine, message.gpus)
            self._bench.configuration.append(recorded_node(host, message.machine))
            fit = {gpu.key for gpu in message.resources.gpus} if message.resources else None
            unfit = {gpu.key for gpu in message.gpus if fit is None or gpu.key not in fit}
            # Only what keeps hardware from its load is a bench's business. `check` reports the rest.
            failures = (each for each in message.findings if each.finding.severity == "fail")
            self._bench.incidents += (each for each in failures if fit is None or each.gpu in unfit)

    def _tick(self) -> None:
        done = (self._stages[0] + min(self._figures[0] / self._figures[1], 1)) / self._stages[1]
        new, self._new = tuple(self._new), []
        detail = ", ".join(filter(None, (f"{time.monotonic() - self._began:.0f} s", self._detail)))
        self._progress(Progress(self._title, self._stage, detail, done, measurements=new))

    def _begin(self, stage: str, figures: int) -> None:
        self._stage, self._detail, self._figures = stage, "", (0, max(figures, 1))
        self._tick()

    def _note(self, made: Measurement) -> None:
        self._new.append(made)
        self._figures = self._figures[0] + 1, self._figures[1]
        if made.value:
            self._detail = f"last {format_value(made.value, made.unit)} {made.detail}".rstrip()

    def _record(self, own: list[Measurement], made: Measurement) -> None:
        if not made.hardware and not made.gpus and (node := self._pool.members[made.hosts[0]].resources):
            made = replace(made, hardware=hardware_key(node))
        own.append(made)
        self._note(made)

    def _keep(self, hosts: tuple[str, ...], made: Sequence[Measurement], due: Sequence[Measurement]) -> None:
        """Keep what was measured, and a skipped measurement for each figure that is missing."""
        missing = missing_figures(due, made)
        self._bench.measurements += made
        self._bench.measurements += (replace(each, hosts=hosts, skipped=each.skipped or _UNFIT) for each in missing)

    def _run_steps(self, stage: str, steps: dict[str, list[Step]], due: dict[str, list[Measurement]]) -> None:
        made = {host: list[Measurement]() for host in due}
        if any(steps.values()):
            self._begin(stage, sum(map(len, due.values())))
            record = {host: partial(self._record, own) for host, own in made.items()}
            tasks = {host: [(task_of(step), record[host]) for step in own] for host, own in steps.items()}
            self._pool.wait(self._pool.start(tasks))
        for host, own in made.items():
            self._keep((host,), own, due[host])
            # A GPU that hangs or crashes in one test would hold up every other one.
            for each in (each for each in own if (each.error or each.stuck) and len(each.gpus) == 1 and not each.ranks):
                self._pool.members[host].retire(each.gpus[0])

    def _on_nodes(self, workloads: dict[str, Workload]) -> None:
        def steps_of(member: Member, workload: Workload) -> list[Step]:
            gpus = plan.chosen_gpus(self._options, member.resources.gpus) if member.resources else ()
            return steps_side_by_side(workload, gpus) if gpus or (member.resources and not member.gpus) else []

        members = {host: self._pool.members[host] for host in workloads}
        steps = {host: steps_of(members[host], each) for host, each in workloads.items()}
        due = {
            host: list(plan.due_on_node(self._options, each, plan.chosen_gpus(self._options, members[host].gpus)))
            for host, each in workloads.items()
        }
        self._run_steps(next(iter(workloads.values())).bench_name or "", steps, due)

    def _sweep(self, collective: Collective, nodes: Sequence[RankResources]) -> Collective | None:
        """Return the collectives on all these nodes, or None if they have only one rank."""
        options = self._options
        if any(gpu.is_mig_device for node in nodes for gpu in node.gpus):
            return None
        count = plan.ranks_per_node(options, nodes)
        room, ranks = min(plan.room_for(options, node, count) for node in nodes), count * len(nodes)
        return plan.with_sweep(options, collective, ranks, room, on_gpus=bool(nodes[0].gpus)) if ranks > 1 else None

    def _collectives(self, asked: Collective, sweep: Collective | None, nodes: Sequence[RankResources]) -> None:
        hosts, stage = tuple(node.host for node in nodes), ", ".join(asked.names())
        obstacle = NO_NCCL if any(node.lacks_nccl for node in nodes) else None
        if left_out := tuple(host for host in self._bench.nodes if host not in hosts):
            self._keep(left_out, (), asked.blanks(()))
        if not hosts:
            return
        if sweep is None or obstacle:
            why = {"skipped": obstacle if sweep else plan.TWO_RANKS, "absent": not (sweep or self._options.workloads)}
            self._keep(hosts, (), Step(asked, ()).blanks(**why))
            return
        gpus = plan.chosen_gpus(self._options, nodes[0].gpus)
        if not hosts[1:] or (sweep.on_gpus and sweep.ranks > len(hosts)):
            own = replace(sweep, ranks=sweep.ranks // len(hosts))
            # Beside the sweep over all nodes, each node's own collectives show whether a fault is inside it.
            own = replace(own, sizes=(min(usual_size(gpus), own.sizes[-1]),)) if hosts[1:] else own
            fit = (node for node in nodes if self._pool.are_whole([node.host]))
            steps = {node.host: [Step(own, plan.chosen_gpus(self._options, node.gpus))] for node in fit}
            self._run_steps(stage, steps, {host: own.blanks(()) for host in hosts})
        if hosts[1:]:
            made = list[Measurement]()
            self._begin(f"{stage} on all nodes", len(sweep.names()))
            if self._pool.are_whole(hosts):
                self._pool.run_together([JointRun(hosts, sweep, partial(self._record, made))])
            self._keep(hosts, made, sweep.blanks(()))
            routes = {route for each in made if each.sweep for route in each.sweep.routes}
            if self._options.ranks_per_gpu == 1 and (fallback := tcp_fallback(nodes[0], routes)):
                self._bench.incidents.append(AttributedFinding(fallback, hosts[:1]))
            if made and hosts[2:]:
                self._halve(sweep, nodes, made)

    def _halve(self, sweep: Collective, nodes: Sequence[RankResources], made: Sequence[Measurement]) -> None:
        """Look for a node that breaks a collective, or else one that slows it. The policy's floor may rule that out."""
        policy, gpus = self._bench.policy, plan.chosen_gpus(self._options, nodes[0].gpus)

        def is_enough(each: Measurement) -> bool:
            floor = COLLECTIVES[each.test].stated_floor(each, (), policy)
            return bool(floor and each.value and not floor.missed_by(each.value))

        chosen = min(made, key=lambda each: (not each.has_failed, is_enough(each)))
        kind, is_like = COLLECTIVES[chosen.test], len(set(map(hardware_key, nodes))) == 1
        is_timed = is_like and not (kind.shortfall(chosen) or share_a_machine(node.machine for node in nodes))
        if not chosen.has_failed and (is_enough(chosen) or not is_timed or chosen.skipped):
            return
        size = min(usual_size(gpus), chosen.bytes or sweep.sizes[-1])
        if chosen.has_failed:
            # It may fail only at a larger size than the usual one.
            wrong = (row.bytes for row in (chosen.sweep.rows if chosen.sweep else ()) if row.wrong)
            size = max(next(wrong, chosen.bytes or 0), min(usual_size(gpus), sweep.sizes[-1]))
        trial = kind(**asdict(replace(sweep, others=(), sizes=(size,))))
        hosts = [node.host for node in nodes]
        self._begin(f"Halving the nodes, with {kind.name}", 2 * len(hosts))
        narrowed, findings = narrow_in_pool(self._pool, hosts, trial, self._note, is_timed=is_timed)
        self._bench.incidents += findings
        self._bench.halving = Halving(kind.name, narrowed.rounds, tuple(hosts), tuple(narrowed.culprits))
