"""Turning a workload into the tasks of one node."""

from collections.abc import Sequence
from typing import cast

from msgspec.structs import replace

from linproof.cluster.messages import Task
from linproof.hardware.machine import Gpu
from linproof.workloads.base import Step, Workload
from linproof.workloads.registry import AnyWorkload


def task_of(step: Step, delay: float = 0) -> Task:
    return Task(cast(AnyWorkload, step.workload), tuple(gpu.key for gpu in step.gpus), delay)


def steps_side_by_side(workload: Workload, gpus: Sequence[Gpu]) -> list[Step]:
    """Return what runs at the same time to put a workload on these GPUs, or else on the CPUs."""
    if not gpus:
        return [Step(workload, ())] if workload.runs_on_cpus and not workload.is_collective else []
    steps = workload.steps(gpus)
    return [Step(replace(workload, all_steps=True), tuple(gpus))] if steps and workload.takes_turns else steps
