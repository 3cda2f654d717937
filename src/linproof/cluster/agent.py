"""The agent: it starts a node's loads as children, and gives a sign of life whatever they do."""

import os
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import IO

from msgspec.structs import replace

from linproof.burnin.records import AttributedFinding, Incident, Work
from linproof.cluster.checkup import TESTS_SECONDS, driver_patience
from linproof.cluster.messages import AgentConfig, Done, Examine, Examined, Order, Points, Start, Stored, Task, Watch
from linproof.cluster.telemetry import Samples, SensorSupervisor
from linproof.core.children import Child, Children
from linproof.core.credentials.masking import credentials_in
from linproof.core.finding import Finding
from linproof.core.messages import send
from linproof.hardware.machine import Machine
from linproof.launch.targets import Command, LaunchTarget, start_command
from linproof.workloads.linpack import start_linpack

PROGRAM = [sys.executable, "-P", "-m", "linproof.cluster"]
_BEAT_SECONDS = 1
# A command that ends at once must not flood the folder.
_SHORTEST_COMMAND_SECONDS = 1


def _here(ranks: int, program: list[str], gpu: str | None = None) -> Command:
    """As from a shell on this node: what Hydra told the agent of its own rank is not for its children."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MPI_LOCAL")}
    return start_command(
        LaunchTarget(), ranks, 1, program, environment | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})
    )


class Agent:
    def __init__(self, config: AgentConfig) -> None:
        self._config, self._children, self._samples = config, Children(), Samples()
        self._first_snapshot: Machine | None = None
        self._sensors: SensorSupervisor | None = None
        # A checkup that waits for the sensors, since the loads begin once it is sent.
        self._unsent: Examined | None = None
        # The `Start` in hand; its tasks that are yet to begin, with their times; and those that have begun.
        self._number: int | None = None
        self._began, self._traced = 0.0, time.time()
        self._waiting: list[tuple[float, Task]] = []
        self._running: list[tuple[Task, Child]] = []

    def serve(self, orders: IO[bytes]) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        self._children.listen(orders, Child(Order, self._obey).hear_messages)
        beaten = 0.0
        try:
            while not orders.closed:
                self._children.serve()
                self._advance()
                self._look_after_sensors()
                if time.monotonic() >= beaten + _BEAT_SECONDS:
                    send(Points())
                    beaten = time.monotonic()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            self._children.close()

    def _look_after_sensors(self) -> None:
        if self._sensors:
            self._sensors.tick()
        examined = self._unsent if self._sensors is None or self._sensors.is_ready else None
        now = time.time()
        if examined or not self._traced <= now < self._traced + self._config.seconds_a_point:
            send(Points(self._samples.between(self._traced, now)))
            self._traced = now
        if examined:
            send(examined)
            self._unsent = None

    def _obey(self, order: Order) -> None:
        if isinstance(order, Start):
            self._halt(lambda task: True)
            self._number, self._began = order.number, time.monotonic()
            self._waiting = [(self._began + task.delay, task) for task in order.tasks]
        elif isinstance(order, Examine):
            # The snapshot, and then CUDA's order of the GPUs, may each take the driver's time.
            patience = self._config.timeout + 2 * driver_patience(self._config)
            patience += TESTS_SECONDS if self._first_snapshot is None and self._config.policy.has_bandwidth_floor else 0
            checkup = Child(Examined, self._examined, self._not_examined, patience)
            self._start_own(Examine(self._config, self._first_snapshot), checkup)

    def _start_own(self, order: Examine | Watch | Task, child: Child) -> Child:
        child.tell(order)
        return self._children.start(_here(1, PROGRAM), child)

    def _examined(self, examined: Examined) -> None:
        checkup, resources = examined.checkup, examined.resources
        if self._first_snapshot is None:
            self._first_snapshot = checkup.machine
            if resources and checkup.gpus:
                gpus = {gpu.key: gpu.index for gpu in checkup.gpus if not gpu.error}
                order = Watch(self._config, checkup.machine, gpus)
                self._sensors = SensorSupervisor(order, self._samples, self._start_own, self._sensed) if gpus else None
        self._unsent = examined

    def _not_examined(self, trouble: str | None) -> None:
        if trouble:
            host, fix = self._config.host, "Run `linproof check` there."
            finding = Finding("node-lost", "fail", host, f"Its health check did not finish. {trouble}", fix)
            send(Stored(Incident(AttributedFinding(finding, (host,)))))

    def _sensed(self, incident: Incident) -> None:
        send(Stored(incident))
        if (blame := incident.blame).finding.severity == "fail":
            self._halt(lambda task: None in (task.gpu, blame.gpu) or task.gpu == blame.gpu)

    def _halt(self, concerns: Callable[[Task], bool]) -> None:
        self._waiting = [each for each in self._waiting if not concerns(each[1])]
        for task, child in self._running:
            if concerns(task):
                child.end()

    def _advance(self) -> None:
        self._running = [(task, child) for task, child in self._running if not child.is_gone]
        now, waiting, self._waiting = time.monotonic(), self._waiting, []
        for moment, task in waiting:
            if moment <= now:
                self._running.append((task, self._begin(replace(task, seconds=self._began + task.seconds - now))))
            else:
                self._waiting.append((moment, task))
        if self._number is not None and not (self._running or self._waiting):
            send(Done(self._number))
            self._number = None

    def _report(self, work: Work) -> None:
        send(Stored(self._samples.with_conditions(replace(work, hosts=(self._config.host,)))))

    def _begin(self, task: Task) -> Child:
        if task.size:
            launch = partial(_here, gpu=task.gpu)
            return start_linpack(self._children, launch, task, (), self._config.timeout, self._report)
        if task.command:
            return self._begin_command(task)

        def on_message(message: Points | Stored) -> None:
            if isinstance(message, Stored) and isinstance(message.entry, Work):
                self._report(message.entry)

        def on_end(trouble: str | None) -> None:
            if trouble:
                self._report(Work(task.load, (), error=trouble))

        return self._start_own(task, Child(Points | Stored, on_message, on_end, self._config.timeout))

    def _begin_command(self, task: Task) -> Child:
        """It is repeated until the coordinator's halt, or until it has run `least_runs` times as a rerun."""
        began, started = time.monotonic(), time.time()

        def on_end(trouble: str | None) -> None:
            seconds = time.monotonic() - began
            rate = None if trouble else 3600 / seconds
            self._report(
                Work("command", (), started=started, seconds=seconds, rate=rate, error=trouble, rerun=task.rerun)
            )
            if not trouble and not (task.rerun and task.least_runs <= 1):
                again = replace(task, least_runs=task.least_runs - 1)
                self._waiting.append((began + _SHORTEST_COMMAND_SECONDS, again))

        credentials = credentials_in([*task.command, *(f"{name}={value}" for name, value in os.environ.items())])
        return self._children.start(_here(1, list(task.command)), Child(on_end=on_end, credentials=credentials))
