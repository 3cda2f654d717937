"""The agents as the coordinator sees them. It alone writes to the campaign's folder."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from linproof.burnin.analysis.interruptions import BMC_FIX
from linproof.burnin.log import blame_hosts
from linproof.burnin.records import Entry, Incident, Load, Point, Trace, Work
from linproof.burnin.store import Attempt
from linproof.cluster.agent import PROGRAM
from linproof.cluster.messages import AgentConfig, Answer, Done, Examine, Examined, Points, Start, Stored, Task
from linproof.cluster.nodes import Nodes
from linproof.core.children import Child, Children
from linproof.hardware.machine import Gpu
from linproof.hardware.nvidia.visibility import board_of
from linproof.launch.resources import RankResources

# When a whole job is cancelled its agents may end before the signal reaches us, and are then not to blame.
_DOUBT_SECONDS = 3
# However short the timeout is, an agent needs this long to start on a busy node.
_START_SECONDS = 30
# An agent gives a sign of life each second.
_SILENT_SECONDS = 5


@dataclass
class Member:
    host: str
    agent: Child = field(default_factory=Child)
    # With the GPUs that may still be loaded. None while the node is to have no load.
    resources: RankResources | None = None
    # All of its GPUs, fit or not.
    gpus: tuple[Gpu, ...] = ()
    failed_loads: set[Load] = field(default_factory=set)
    checkups: int = 0
    done: int = 0

    @property
    def is_alive(self) -> bool:
        return not self.agent.is_over

    @property
    def is_whole(self) -> bool:
        """Only such a node takes part in a joint run."""
        return self.resources is not None and len(self.resources.gpus) == len(self.gpus)

    def retire(self, gpu: str | None) -> None:
        """One GPU, or else the node."""
        if self.resources and gpu:
            # A board's fault is that of its MIG devices too.
            fit = (
                each
                for each in self.resources.gpus
                if gpu not in (each.key, board_of(self.resources.machine, each).key)
            )
            self.resources = replace(self.resources, gpus=tuple(fit))
        else:
            self.resources = None


class AgentPool:
    def __init__(
        self, nodes: Nodes, config: AgentConfig, attempt: Attempt, on_tick: Callable[[Sequence[Entry]], None]
    ) -> None:
        self.nodes, self.config, self.children = nodes, config, Children()
        self.members = {host: Member(host) for host in nodes.hosts}
        self._attempt, self._on_tick = attempt, on_tick
        self._unstored: list[Entry] = []
        self._doubted: list[tuple[float, Incident]] = []
        self._points: dict[str, tuple[Point, ...]] = {}
        self._traced = time.monotonic()
        self._number = 0
        self._spent, self._loading_since = attempt.log.spent, list[float]()

    @property
    def spent(self) -> float:
        """Seconds of load, over all sittings."""
        return self._spent + sum(time.monotonic() - since for since in self._loading_since)

    def run_clock(self, running: bool) -> None:
        self._spent, self._loading_since = self.spent, [time.monotonic()] if running else []

    def start_agents(self) -> None:
        for host, member in self.members.items():
            patience = max(self.config.timeout, _START_SECONDS)
            member.agent = Child(Answer, partial(self._hear, member), partial(self._lose, member), patience)
            member.agent.tell(replace(self.config, host=host))
            self.children.start(self.nodes.launch((host,), 1, PROGRAM), member.agent)

    def record(self, entry: Entry) -> None:
        self._unstored.append(replace(entry, at=round(self.spent, 3)))

    def fail(self, work: Work) -> None:
        """What could not run on one GPU or node is not tried there again."""
        self.record(work)
        if work.gpu:
            self.members[work.hosts[0]].retire(work.gpu)
        elif len(work.hosts) == 1:
            self.members[work.hosts[0]].failed_loads.add(work.load)

    def are_whole(self, hosts: Iterable[str]) -> bool:
        return all(self.members[host].is_whole for host in hosts)

    def _hear(self, member: Member, answer: Answer) -> None:
        member.agent.patience = self.config.timeout
        match answer:
            case Examined(checkup, resources):
                member.checkups += 1
                member.resources, member.gpus = resources, checkup.gpus
                self.record(checkup)
            case Done(number):
                member.done = number
            case Points(points) if points:
                if member.host in self._points:
                    self._trace()
                self._points[member.host] = points
            case Stored(Incident(blame) as incident):
                self.record(incident)
                if blame.finding.severity == "fail":
                    member.retire(blame.gpu)
                if blame.finding.id == "node-lost":
                    member.agent.end()
            case Stored(Work() as work):
                (self.fail if work.error else self.record)(work)

    def _lose(self, member: Member, trouble: str | None) -> None:
        member.resources, cause = None, trouble or "Its agent ended."
        evidence = f"It was lost under load. {cause}" if member.checkups else f"It never reported. {cause}"
        fix = BMC_FIX
        if not member.checkups:
            fix = f"Check that it is up, can be reached with no password, and has {PROGRAM[0]} and this folder."
        blame = blame_hosts((member.host,), "node-lost", "fail", evidence, fix)
        self._doubted.append((time.monotonic() + _DOUBT_SECONDS, Incident(blame)))

    def _trace(self) -> None:
        if self._points:
            self.record(Trace(self._points))
        self._points, self._traced = {}, time.monotonic()

    def flush(self) -> None:
        entries, self._unstored = self._unstored, []
        if entries:
            self._attempt.store(entries)
        self._on_tick(entries)

    def wait(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            self.children.serve()
            while self._doubted and self._doubted[0][0] < time.monotonic():
                self.record(self._doubted.pop(0)[1])
            if time.monotonic() > self._traced + self.config.seconds_a_point:
                self._trace()
            self.flush()

    def silent_hosts(self) -> tuple[str, ...]:
        """Those that have missed many signs of life, though the timeout may not have run out yet."""
        return tuple(host for host, member in self.members.items() if member.agent.silent_seconds > _SILENT_SECONDS)

    def _alive(self) -> Iterable[Member]:
        return (member for member in self.members.values() if member.is_alive)

    def examine(self) -> None:
        counts = {member.host: member.checkups for member in self._alive()}
        for member in self._alive():
            member.agent.tell(Examine())
        self.wait(lambda: all(member.checkups > counts[member.host] for member in self._alive()))

    def start(self, tasks: Mapping[str, Sequence[Task]]) -> Callable[[], bool]:
        """The other nodes halt. It returns the test of whether all are done, or lost."""
        number = self._number = self._number + 1
        for member in self._alive():
            member.agent.tell(Start(number, tuple(tasks.get(member.host, ()))))
        return lambda: all(member.done == number for member in self._alive())

    def halt(self) -> None:
        """After it, a node that counts as alive has answered."""
        self.wait(self.start({}))

    def settle(self) -> None:
        self._trace()
        self.wait(lambda: not self._doubted)
        self.flush()

    def dismiss(self) -> None:
        self.children.close()
