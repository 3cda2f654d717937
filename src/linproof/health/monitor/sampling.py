"""Taking the monitor's samples."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from linproof.core.finding import Finding
from linproof.hardware.machine import Machine
from linproof.hardware.snapshot import SnapshotOptions
from linproof.health import passive
from linproof.health.history import History, after_acknowledging, after_seeing
from linproof.health.monitor import jobs
from linproof.health.monitor.metrics import check_points
from linproof.health.monitor.points import Point
from linproof.health.monitor.rdma import port_points
from linproof.health.rules.judge import judge
from linproof.policy.site import Policy


class Sample(NamedTuple):
    points: list[Point]
    # The same, with the label hpc_job.
    points_by_job: list[Point]


class Sampler:
    def __init__(
        self,
        policy: Policy,
        timeout: float,
        warn: Callable[[Finding], None],
        *,
        job_folder: str | None,
        with_jobs: bool,
    ) -> None:
        self._policy, self._timeout, self._warn = policy, timeout, warn
        self._job_folder, self._with_jobs = job_folder, with_jobs
        self._warnings: list[Finding] = []
        # The history, while the state folder cannot be written. Without it a port that falls would look uncabled.
        self._unsaved: History | None = None

    def take(self) -> Sample:
        """Check the node. A child process reads the GPUs, so no open handle blocks a reset."""
        node = passive.read_live_node(self._policy, SnapshotOptions(self._timeout, profile=True))
        if self._unsaved and node.repaired:
            node = dataclasses.replace(node, history=after_acknowledging(self._unsaved, node.repaired))
        results, failed_to_save = list(judge(node)), passive.remember(node)
        if node.history and node.machine.system:
            self._unsaved = after_seeing(node.history, node.machine) if failed_to_save else None
        points = [*check_points(node, results + failed_to_save), *port_points(node)]
        if not self._with_jobs:
            return Sample(points, points)
        return Sample(points, list(jobs.with_jobs(points, self._jobs(node.machine))))

    def _jobs(self, machine: Machine) -> jobs.Jobs:
        if not self._job_folder:
            return jobs.jobs_of_processes(machine)
        found, warnings = jobs.jobs_in_folder(self._job_folder)
        for warning in warnings:
            if warning not in self._warnings:
                self._warn(warning)
        self._warnings = warnings
        return found
