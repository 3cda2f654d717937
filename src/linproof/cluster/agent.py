"""The agent on a node. It runs workloads, sensors and health checks as children, and sends a heartbeat each second."""

import os
import signal
import sys
import time
from collections.abc import Callable
from typing import IO

from msgspec.structs import replace

from linproof.cluster.checkup import TESTS_SECONDS
from linproof.cluster.messages import (
    AgentConfig,
    Alert,
    Done,
    Inspect,
    NodeReport,
    Order,
    Points,
    Start,
    Task,
    TaskMeasured,
    Watch,
)
from linproof.cluster.records import hosts_finding
from linproof.cluster.telemetry import Samples, SensorSupervisor
from linproof.core.children import Child, Children, Exit
from linproof.core.messages import module_command, send
from linproof.launch.targets import Place
from linproof.workloads.measurement import Measurement

_HEARTBEAT_SECONDS = 1
# A task that ends at once must not flood the coordinator.
_LEAST_SECONDS_BETWEEN_STARTS = 1


class Agent:
    def __init__(self, config: AgentConfig) -> None:
        self._config, self._children, self._samples = config, Children(), Samples()
        # Hydra's variables describe the agent's own rank, and would mislead its children.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MPI_LOCAL")}
        self._here = Place(hosts=(config.host,), environment=environment)
        self._first_report: NodeReport | None = None
        self._sensors: SensorSupervisor | None = None
        # A report that waits for the sensors to start, since the workloads begin once it is sent.
        self._unsent: NodeReport | None = None
        self._last_point = time.time()
        # The current `Start`: its number, its waiting tasks with their start times and indices, and its running tasks.
        self._number: int | None = None
        self._waiting: list[tuple[float, int, Task]] = []
        self._running: list[tuple[Task, Child]] = []

    def serve(self, orders: IO[bytes]) -> None:
        """Carry out orders until their pipe is closed."""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        last_heartbeat = 0.0
        with self._children:
            self._children.listen(orders, Child(Order, self._on_order).take_stdout)
            try:
                while not orders.closed:
                    self._children.serve()
                    self._advance()
                    self._send_telemetry()
                    if time.monotonic() >= last_heartbeat + _HEARTBEAT_SECONDS:
                        send(Points())
                        last_heartbeat = time.monotonic()
            finally:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def _send_telemetry(self) -> None:
        if self._sensors:
            self._sensors.tick()
        report = self._unsent if self._sensors is None or self._sensors.is_ready else None
        now = time.time()
        if report or not self._last_point <= now < self._last_point + self._config.seconds_per_point:
            send(Points(self._samples.between(self._last_point, now)))
            self._last_point = now
        if report:
            send(report)
            self._unsent = None

    def _on_order(self, order: Order) -> None:
        config, first = self._config, self._first_report
        if isinstance(order, Start):
            self._stop_tasks(lambda task: True)
            self._number = order.number
            self._waiting = [(time.monotonic() + task.delay, index, task) for index, task in enumerate(order.tasks)]
        elif isinstance(order, Inspect):
            # The snapshot, and then CUDA's order of the GPUs, may each take the driver's timeout.
            timeout = config.timeout + 2 * config.driver_timeout
            timeout += TESTS_SECONDS if first is None and config.policy.has_active_floor else 0
            child = Child(NodeReport, self._on_report, self._on_inspection_exit, timeout)
            self._start_own(Inspect(config, first.machine if first else None), child)

    def _start_own(self, order: Inspect | Watch, child: Child) -> Child:
        child.send(order)
        return self._children.start(self._here.command(1, module_command("linproof.cluster")), child)

    def _on_report(self, report: NodeReport) -> None:
        if self._first_report is None:
            self._first_report = report
            if report.resources and (gpus := {gpu.key: gpu.index for gpu in report.gpus if not gpu.error}):
                order = Watch(self._config, report.machine, gpus)
                self._sensors = SensorSupervisor(order, self._samples, self._start_own, self._on_alert)
        self._unsent = report

    def _on_inspection_exit(self, ending: Exit) -> None:
        if ending.error:
            evidence, fix = f"Its health check did not finish. {ending.error}", "Run `linproof check` there."
            send(Alert(hosts_finding((self._config.host,), "node-lost", "fail", evidence, fix)))

    def _on_alert(self, alert: Alert) -> None:
        send(alert)
        if (found := alert.finding).finding.severity == "fail":
            self._stop_tasks(lambda task: found.gpu is None or not task.gpus or found.gpu in task.gpus)

    def _stop_tasks(self, is_affected: Callable[[Task], bool]) -> None:
        self._waiting = [each for each in self._waiting if not is_affected(each[2])]
        for task, child in self._running:
            if is_affected(task):
                child.stop()

    def _advance(self) -> None:
        self._running = [(task, child) for task, child in self._running if not child.is_gone]
        now, waiting, self._waiting = time.monotonic(), self._waiting, []
        for moment, index, task in waiting:
            if moment <= now:
                self._running.append((task, self._start_task(index, task)))
            else:
                self._waiting.append((moment, index, task))
        if self._number is not None and not (self._running or self._waiting):
            send(Done(self._number))
            self._number = None

    def _start_task(self, index: int, task: Task) -> Child:
        number, again_at = self._number or 0, time.monotonic() + _LEAST_SECONDS_BETWEEN_STARTS

        def on_measurement(made: Measurement) -> None:
            send(TaskMeasured(number, index, self._samples.with_conditions(made)))
            if task.starts != 1 and not made.error:
                self._waiting.append((again_at, index, replace(task, starts=task.starts and task.starts - 1)))

        resources = self._first_report and self._first_report.resources
        gpus = {gpu.key: gpu for gpu in resources.gpus} if resources else {}
        place = self._here._replace(gpus=tuple(gpus[key] for key in task.gpus))
        return task.workload.start(place, self._children, on_measurement)
