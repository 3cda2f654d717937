"""The phases of a round: which load goes to which nodes."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import zip_longest
from typing import NamedTuple

from msgspec.structs import replace

from linproof.fleet.burning import joint, pairing
from linproof.fleet.burning.crew import Crew, Member
from linproof.fleet.burning.sizes import likeness, size_for
from linproof.fleet.orders import Task
from linproof.fleet.records import Load, Work
from linproof.fleet.store import Sitting
from linproof.records.errors import LinproofError
from linproof.records.plan import DeviceKind
from linproof.records.seat import Seat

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


def _device(seat: Seat) -> DeviceKind:
    return "gpu" if seat.gpus else "cpu"


class Phases:
    def __init__(self, crew: Crew, sitting: Sitting, command: tuple[str, ...]) -> None:
        self._crew, self._sitting, self._command_words = crew, sitting, command

    def _loads(self, member: Member, phase: Load) -> list[tuple[Load, Seat]]:
        """A node without GPUs burns its CPUs while the others burn their GPUs."""
        seat = member.seat
        if seat is None:
            return []
        host = replace(seat, gpus=())
        by_phase: dict[Load, list[tuple[Load, Seat]]] = {
            "gpu": [("gpu", replace(seat, gpus=(gpu,))) for gpu in seat.gpus] if member.gpus else [("cpu", host)],
            "node": [("node", seat)] if len(seat.gpus) > 1 and member.is_whole else [],
            "cpu": [("cpu", host)] if member.gpus else [],
            "memory": [("memory", host)],
            "command": [("command", seat)] if member.is_whole else [],
        }
        return [each for each in by_phase.get(phase, ()) if each[0] not in member.failed_loads]

    def _like_nodes(self, least: int) -> list[list[Seat]]:
        groups: dict[str, list[Seat]] = {}
        for member in self._crew.members.values():
            if (
                member.seat
                and member.is_whole
                and member.failed_loads.isdisjoint(("node",) if member.gpus else ("cpu",))
            ):
                groups.setdefault(likeness(member.seat, _device(member.seat)), []).append(member.seat)
        return [seats for seats in groups.values() if len(seats) >= least]

    def has_work(self, phase: Load) -> bool:
        if phase in ("pair", "all"):
            return bool(self._like_nodes(2 if phase == "pair" else 3))
        return any(self._loads(member, phase) for member in self._crew.members.values())

    def fewest_runs(self) -> int | None:
        """Of the units that can still be given their main load."""
        at_size = Counter((work.load, work.hosts[0], work.gpu, work.n) for work in self._sitting.log.works)
        # At its latest size: a resume with a new floor makes that larger.
        runs = Counter({key[:3]: count for key, count in at_size.items()})
        loads = (each for member in self._crew.members.values() for each in self._loads(member, "gpu"))
        return min(
            (runs[load, seat.host, seat.gpus[0].key if seat.gpus else None] for load, seat in loads), default=None
        )

    def run(self, phase: Load, turn: Turn) -> None:
        by_phase: dict[Load, Callable[[Turn], None]] = {"pair": self._pairs, "all": self._all, "command": self._command}
        if phase in by_phase:
            by_phase[phase](turn)
        else:
            self._crew.wait(self._crew.start(self._tasks(phase, turn)))
        self._crew.flush()

    def _task(self, load: Load, seats: Sequence[Seat], turn: Turn) -> Task | None:
        """None, and an error on record, where these seats cannot run it."""
        again, gpu = turn.suspects is not None, seats[0].gpus[0].key if load == "gpu" else None
        task = Task(
            load,
            0 if again else turn.seconds,
            _RERUNS if again and len(seats) == 1 else turn.least_runs,
            again,
            gpu=gpu,
        )
        if load in ("memory", "command"):
            return replace(task, command=self._command_words)
        device = _device(seats[0])
        try:
            size = size_for(self._sitting, load, seats, device, turn.seconds / _SOLVES_A_PHASE)
        except LinproofError as error:
            if error.findings[0].id == "write-failed":
                raise
            self._crew.fail(Work(load, tuple(seat.host for seat in seats), gpu, error=str(error.findings[0])))
            return None
        return replace(task, size=size, device=device)

    def _tasks(self, phase: Load, turn: Turn) -> dict[str, list[Task]]:
        loads = [each for member in self._crew.members.values() for each in self._loads(member, phase)]
        # The first of its kind sets the size for all.
        loads.sort(key=lambda each: each[1].machine.available_bytes or 0)
        tasks: dict[str, list[Task]] = {}
        for place, (load, seat) in enumerate(loads):
            if task := self._task(load, [seat], turn):
                delay = turn.stagger * place / max(len(loads) - 1, 1)
                tasks.setdefault(seat.host, []).append(replace(task, delay=delay, seconds=task.seconds + turn.stagger))
        return tasks

    def _command(self, turn: Turn) -> None:
        seconds = turn.seconds + turn.stagger
        if turn.suspects is not None:
            longest = max((work.seconds for work in self._sitting.log.works), default=0)
            seconds = _RERUNS * _COMMAND_PATIENCE * max(longest, 1)
        end, are_done = time.monotonic() + seconds, self._crew.start(self._tasks("command", turn))
        self._crew.wait(lambda: are_done() or time.monotonic() > end)
        self._crew.halt()

    def _solve_together(self, load: Load, groups: Sequence[Sequence[Seat]], turn: Turn) -> None:
        tasks = ((tuple(seat.host for seat in seats), self._task(load, seats, turn)) for seats in groups)
        joint.run_together(self._crew, [joint.linpack(self._crew, hosts, task) for hosts, task in tasks if task])

    def _all(self, turn: Turn) -> None:
        self._solve_together("all", self._like_nodes(3), turn)

    def _tried_pairs(self) -> set[pairing.Pair]:
        return {work.hosts for work in self._sitting.log.works if work.load in ("pair", "link")}

    def _pairs(self, turn: Turn) -> None:
        if turn.suspects is not None:
            self._pair_wave(
                lambda hosts: pairing.with_new_partners(turn.suspects or (), hosts, self._tried_pairs()), turn
            )
            return
        self._pair_wave(lambda hosts: pairing.round_robin(hosts, turn.round), turn)
        tried = self._tried_pairs()
        left_out = set(self._crew.members).difference(*tried)
        self._pair_wave(lambda hosts: pairing.with_new_partners(left_out, hosts, tried), turn)

    def _pair_wave(self, pair_up: Callable[[list[str]], list[pairing.Pair]], turn: Turn) -> None:
        crew, pairs, orders = self._crew, [], []
        for like in self._like_nodes(2):
            seats, fabric = {seat.host: seat for seat in like}, joint.fabric_of(like)
            for hosts in pair_up(list(seats)):
                pairs.append([seats[host] for host in hosts])
                orders.append(joint.link_orders(pairs[-1], fabric, crew.terms.timeout, turn.suspects is not None))
        for wave in zip_longest(*orders):
            due = (order for order in wave if order and crew.are_whole(order.blanks[0].hosts))
            joint.run_together(crew, [joint.link(crew, order) for order in due])
        self._solve_together("pair", [each for each in pairs if crew.are_whole(seat.host for seat in each)], turn)
        crew.flush()
