"""The coordinator's side of a cluster: it starts an agent on each node, and runs workloads through them."""

import resource
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self

from msgspec.structs import replace

from linproof.cluster.messages import (
    AgentConfig,
    Alert,
    Answer,
    Done,
    Inspect,
    NodeReport,
    Points,
    Start,
    Task,
    TaskMeasured,
)
from linproof.cluster.records import BMC_FIX, hosts_finding
from linproof.core.children import Child, Children, Exit
from linproof.core.messages import module_command
from linproof.hardware.machine import Gpu
from linproof.hardware.nvidia.visibility import board_of
from linproof.launch.resources import RankResources
from linproof.launch.targets import Place
from linproof.workloads.base import Workload
from linproof.workloads.measurement import Measurement, OnMeasurement

# When a whole job is cancelled, its agents may end before the coordinator gets the signal. So a loss is reported late.
_BEFORE_LOST_SECONDS = 3
# However short the timeout is, an agent needs this long to start on a busy node.
_START_SECONDS = 30
# An agent sends a heartbeat each second.
_SILENT_SECONDS = 5


class JointRun(NamedTuple):
    """A workload that spans these nodes."""

    hosts: tuple[str, ...]
    workload: Workload
    on_measurement: OnMeasurement


@dataclass
class Member:
    """One node of the pool."""

    host: str
    agent: Child = field(default_factory=Child)
    # These have only the GPUs that are still fit for load. They are None while the node is to have no load.
    resources: RankResources | None = None
    # All of its GPUs, fit or not.
    gpus: tuple[Gpu, ...] = ()
    reports: int = 0
    # The number of the last `Start` that it has finished, and the callbacks of those that it has not.
    done: int = 0
    callbacks: dict[int, list[OnMeasurement]] = field(default_factory=dict)

    @property
    def is_whole(self) -> bool:
        """Whether all its GPUs are fit. Only such a node takes part in a joint run."""
        return self.resources is not None and len(self.resources.gpus) == len(self.gpus)

    def retire(self, gpu: str | None) -> None:
        """Give no more load to one GPU, or else to the node."""
        if (own := self.resources) and gpu:
            # A board's fault is that of its MIG devices too.
            fit = (each for each in own.gpus if gpu not in (each.key, board_of(own.machine, each).key))
            self.resources = replace(own, gpus=tuple(fit))
        else:
            self.resources = None


class AgentPool:
    """The agents of some nodes. Leaving its `with` block ends them.

    `on_message` gets a host and each report, alert or set of points from it. While the pool waits, it calls `on_tick`
    several times a second.
    """

    def __init__(
        self,
        nodes: Place,
        config: AgentConfig,
        on_message: Callable[[str, NodeReport | Alert | Points], None] = lambda host, message: None,
        on_tick: Callable[[], None] = lambda: None,
    ) -> None:
        self.nodes, self.config, self.children = nodes, config, Children()
        self.members = {host: Member(host) for host in nodes.hosts}
        self._on_message, self.tick = on_message, on_tick
        # Agents that have ended, each with the time at which that is reported.
        self._lost: list[tuple[float, str, Alert]] = []
        self._number = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.children.__exit__(*error)

    def start_agents(self) -> None:
        files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        # Three pipes for each agent, and two for each pair. No more, since srun hands the limit to its tasks.
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(files + 4 * len(self.members), most), most))
        for host, member in self.members.items():
            timeout = max(self.config.timeout, _START_SECONDS)
            member.agent = Child(Answer, partial(self._on_answer, member), partial(self._on_exit, member), timeout)
            member.agent.send(replace(self.config, host=host))
            self.children.start(self.nodes.on((host,)).command(1, module_command("linproof.cluster")), member.agent)

    def _on_answer(self, member: Member, answer: Answer) -> None:
        member.agent.timeout = self.config.timeout
        match answer:
            case Done(number):
                member.done = number
                member.callbacks = {key: each for key, each in member.callbacks.items() if key > number}
            case TaskMeasured(number, index, measurement):
                member.callbacks[number][index](measurement)
            case NodeReport():
                member.reports += 1
                member.resources, member.gpus = answer.resources, answer.gpus
            case Alert(found):
                if found.finding.severity == "fail":
                    member.retire(found.gpu)
                if found.finding.id == "node-lost":
                    member.agent.stop()
        if isinstance(answer, NodeReport | Alert) or (isinstance(answer, Points) and answer.points):
            self._on_message(member.host, answer)

    def _on_exit(self, member: Member, ending: Exit) -> None:
        member.resources, cause = None, ending.error or "Its agent ended."
        evidence, fix = f"It was lost under load. {cause}", BMC_FIX
        if not member.reports:
            evidence = f"It never reported. {cause}"
            fix = f"Check that it is up, can be reached with no password, and has {sys.executable} and this folder."
        found = hosts_finding((member.host,), "node-lost", "fail", evidence, fix)
        self._lost.append((time.monotonic() + _BEFORE_LOST_SECONDS, member.host, Alert(found)))

    def wait(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            self.children.serve()
            while self._lost and self._lost[0][0] < time.monotonic():
                self._on_message(*self._lost.pop(0)[1:])
            self.tick()

    def report_lost_nodes(self) -> None:
        """Wait until every agent that has ended is reported."""
        self.wait(lambda: not self._lost)

    def alive(self) -> list[Member]:
        return [member for member in self.members.values() if not member.agent.is_over]

    def are_whole(self, hosts: Iterable[str]) -> bool:
        return all(self.members[host].is_whole for host in hosts)

    def silent_hosts(self) -> tuple[str, ...]:
        """Return the hosts that have missed several heartbeats, though the timeout may not have run out yet."""
        return tuple(host for host, member in self.members.items() if member.agent.silent_seconds > _SILENT_SECONDS)

    def inspect(self) -> None:
        """Have every node check its health, and wait for the reports. No node gets any load before its first."""
        before = {member.host: member.reports for member in self.alive()}
        for member in self.alive():
            member.agent.send(Inspect())
        self.wait(lambda: all(member.reports > before[member.host] for member in self.alive()))

    def start(self, tasks: Mapping[str, Sequence[tuple[Task, OnMeasurement]]]) -> Callable[[], bool]:
        """Give each host its tasks, and stop what the others run. Return a function that says if all have ended."""
        number = self._number = self._number + 1
        for member in self.alive():
            own = tasks.get(member.host, ())
            member.callbacks[number] = [callback for _, callback in own]
            member.agent.send(Start(number, tuple(task for task, _ in own)))
        return lambda: all(member.done == number for member in self.alive())

    def halt(self) -> None:
        """Stop all tasks. Afterwards, every node that counts as alive has answered."""
        self.wait(self.start({}))

    def run_together(self, runs: Sequence[JointRun]) -> None:
        """Run workloads that span nodes, side by side. The error of a run is dropped if one of its nodes has failed."""
        errors: list[tuple[JointRun, Measurement]] = []

        def on_measurement(run: JointRun, made: Measurement) -> None:
            if made.error:
                errors.append((run, made))
            else:
                run.on_measurement(made)

        running = [
            (run.hosts, run.workload.start(self.nodes.on(run.hosts), self.children, partial(on_measurement, run)))
            for run in runs
        ]

        def have_gone() -> bool:
            for hosts, child in running:
                if not self.are_whole(hosts):
                    child.stop()
            return all(child.is_gone for _, child in running)

        try:
            self.wait(have_gone)
        finally:
            for _, child in running:
                child.stop()
        if errors:
            self.halt()
        for run, made in errors:
            if self.are_whole(run.hosts):
                run.on_measurement(made)
