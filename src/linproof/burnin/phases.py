"""The phases of a round: which load goes to which nodes."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import zip_longest
from typing import NamedTuple

from msgspec.structs import replace

from linproof.burnin import joint, pairing
from linproof.burnin.records import Load, Work
from linproof.burnin.sizes import likeness, size_for
from linproof.burnin.store import Attempt
from linproof.cluster.coordinator import AgentPool, Member
from linproof.cluster.messages import Task
from linproof.core.errors import LinproofError
from linproof.launch.resources import DeviceKind, RankResources

_SOLVES_A_PHASE = 4
_RERUNS = 5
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
    def __init__(self, pool: AgentPool, attempt: Attempt, command: tuple[str, ...]) -> None:
        self._pool, self._attempt, self._command_words = pool, attempt, command

    def _loads(self, member: Member, phase: Load) -> list[tuple[Load, RankResources]]:
        """A node without GPUs burns its CPUs while the others burn their GPUs."""
        resources = member.resources
        if resources is None:
            return []
        host = replace(resources, gpus=())
        by_phase: dict[Load, list[tuple[Load, RankResources]]] = {
            "gpu": [("gpu", replace(resources, gpus=(gpu,))) for gpu in resources.gpus]
            if member.gpus
            else [("cpu", host)],
            "node": [("node", resources)] if len(resources.gpus) > 1 and member.is_whole else [],
            "cpu": [("cpu", host)] if member.gpus else [],
            "memory": [("memory", host)],
            "command": [("command", resources)] if member.is_whole else [],
        }
        return [each for each in by_phase.get(phase, ()) if each[0] not in member.failed_loads]

    def _like_nodes(self, least: int) -> list[list[RankResources]]:
        groups: dict[str, list[RankResources]] = {}
        for member in self._pool.members.values():
            if (
                member.resources
                and member.is_whole
                and member.failed_loads.isdisjoint(("node",) if member.gpus else ("cpu",))
            ):
                groups.setdefault(likeness(member.resources, _device(member.resources)), []).append(member.resources)
        return [all_resources for all_resources in groups.values() if len(all_resources) >= least]

    def has_work(self, phase: Load) -> bool:
        if phase in ("pair", "all"):
            return bool(self._like_nodes(2 if phase == "pair" else 3))
        return any(self._loads(member, phase) for member in self._pool.members.values())

    def fewest_runs(self) -> int | None:
        """Of the units that can still be given their main load."""
        at_size = Counter((work.load, work.hosts[0], work.gpu, work.n) for work in self._attempt.log.works)
        # At its latest size: a resume with a new floor makes that larger.
        runs = Counter({key[:3]: count for key, count in at_size.items()})
        loads = (each for member in self._pool.members.values() for each in self._loads(member, "gpu"))
        return min(
            (
                runs[load, resources.host, resources.gpus[0].key if resources.gpus else None]
                for load, resources in loads
            ),
            default=None,
        )

    def run(self, phase: Load, turn: Turn) -> None:
        by_phase: dict[Load, Callable[[Turn], None]] = {"pair": self._pairs, "all": self._all, "command": self._command}
        if phase in by_phase:
            by_phase[phase](turn)
        else:
            self._pool.wait(self._pool.start(self._tasks(phase, turn)))
        self._pool.flush()

    def _task(self, load: Load, all_resources: Sequence[RankResources], turn: Turn) -> Task | None:
        """None, and an error on record, where these seats cannot run it."""
        again, gpu = turn.suspects is not None, all_resources[0].gpus[0].key if load == "gpu" else None
        task = Task(
            load,
            0 if again else turn.seconds,
            _RERUNS if again and len(all_resources) == 1 else turn.least_runs,
            again,
            gpu=gpu,
        )
        if load in ("memory", "command"):
            return replace(task, command=self._command_words)
        device = _device(all_resources[0])
        try:
            size = size_for(self._attempt, load, all_resources, device, turn.seconds / _SOLVES_A_PHASE)
        except LinproofError as error:
            if error.findings[0].id == "write-failed":
                raise
            self._pool.fail(
                Work(load, tuple(resources.host for resources in all_resources), gpu, error=str(error.findings[0]))
            )
            return None
        return replace(task, size=size, device=device)

    def _tasks(self, phase: Load, turn: Turn) -> dict[str, list[Task]]:
        loads = [each for member in self._pool.members.values() for each in self._loads(member, phase)]
        # The first of its kind sets the size for all.
        loads.sort(key=lambda each: each[1].machine.available_bytes or 0)
        tasks: dict[str, list[Task]] = {}
        for place, (load, resources) in enumerate(loads):
            if task := self._task(load, [resources], turn):
                delay = turn.stagger * place / max(len(loads) - 1, 1)
                tasks.setdefault(resources.host, []).append(
                    replace(task, delay=delay, seconds=task.seconds + turn.stagger)
                )
        return tasks

    def _command(self, turn: Turn) -> None:
        seconds = turn.seconds + turn.stagger
        if turn.suspects is not None:
            longest = max((work.seconds for work in self._attempt.log.works), default=0)
            seconds = _RERUNS * _COMMAND_PATIENCE * max(longest, 1)
        end, are_done = time.monotonic() + seconds, self._pool.start(self._tasks("command", turn))
        self._pool.wait(lambda: are_done() or time.monotonic() > end)
        self._pool.halt()

    def _solve_together(self, load: Load, groups: Sequence[Sequence[RankResources]], turn: Turn) -> None:
        tasks = (
            (tuple(resources.host for resources in all_resources), self._task(load, all_resources, turn))
            for all_resources in groups
        )
        joint.run_together(self._pool, [joint.linpack(self._pool, hosts, task) for hosts, task in tasks if task])

    def _all(self, turn: Turn) -> None:
        self._solve_together("all", self._like_nodes(3), turn)

    def _tried_pairs(self) -> set[pairing.Pair]:
        return {work.hosts for work in self._attempt.log.works if work.load in ("pair", "link")}

    def _pairs(self, turn: Turn) -> None:
        if turn.suspects is not None:
            self._pair_wave(
                lambda hosts: pairing.with_new_partners(turn.suspects or (), hosts, self._tried_pairs()), turn
            )
            return
        self._pair_wave(lambda hosts: pairing.round_robin(hosts, turn.round), turn)
        tried = self._tried_pairs()
        left_out = set(self._pool.members).difference(*tried)
        self._pair_wave(lambda hosts: pairing.with_new_partners(left_out, hosts, tried), turn)

    def _pair_wave(self, pair_up: Callable[[list[str]], list[pairing.Pair]], turn: Turn) -> None:
        pool, pairs, orders = self._pool, [], []
        for like in self._like_nodes(2):
            all_resources, fabric = {resources.host: resources for resources in like}, joint.fabric_of(like)
            for hosts in pair_up(list(all_resources)):
                pairs.append([all_resources[host] for host in hosts])
                orders.append(joint.link_orders(pairs[-1], fabric, pool.config.timeout, turn.suspects is not None))
        for wave in zip_longest(*orders):
            due = (order for order in wave if order and pool.are_whole(order.blanks[0].hosts))
            joint.run_together(pool, [joint.link(pool, order) for order in due])
        self._solve_together(
            "pair", [each for each in pairs if pool.are_whole(resources.host for resources in each)], turn
        )
        pool.flush()
