"""Running a check's workloads on a node's GPUs, so that one bad GPU neither hangs the check nor hides the others."""

import math
import os
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from linproof.core.children import Children
from linproof.hardware import deadline
from linproof.hardware.live import with_cuda_order
from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.nvidia import visibility
from linproof.hardware.nvidia.software import gpu_software
from linproof.health.results import TITLE, CheckResult
from linproof.health.rules.judge import SWITCHED_OFF, drains, judge_measurements
from linproof.health.rules.views import NodeView
from linproof.launch.gpu_access import software_obstacle
from linproof.launch.launchers import outside_any_job
from linproof.launch.targets import Place
from linproof.workloads.base import Level, Step, Workload
from linproof.workloads.measurement import Measurement, OnProgress, Progress
from linproof.workloads.registry import workloads_at

_OUT_OF_TIME = "The time for this check ran out first."


class Limits(NamedTuple):
    # A step that takes longer than this is stuck.
    seconds: float
    # The monotonic time after which the remaining steps are skipped.
    end: float = math.inf


def in_use(gpu: Gpu) -> str | None:
    """Return the evidence that another process is using this GPU, if there is any."""
    if gpu.processes:
        return f"It is in use by process {', '.join(map(str, gpu.processes))}, and is left alone."
    # A container does not see other processes on the GPU, but it does see their memory.
    if gpu.readings and (gpu.readings.used_bytes or 0) > max((gpu.memory_bytes or 0) // 20, 1 << 30):
        return "Its memory is in use, and it is left alone."
    return None


def _skip_reason(machine: Machine, gpu: Gpu, faulty: Collection[int]) -> str | None:
    if gpu.error or gpu.index in faulty:
        return "It has a fault already, and is not loaded."
    if gpu.mig_devices is not None:
        return "It is in MIG mode."
    if gpu.processes is None:
        return "The driver does not say whether it is in use."
    if busy := in_use(gpu):
        return busy
    if gpu.compute_mode == "prohibited":
        return "Its compute mode is prohibited."
    if gpu.key not in {each.key for each in visibility.visible_gpus(machine, os.environ.get("CUDA_VISIBLE_DEVICES"))}:
        return "CUDA_VISIBLE_DEVICES hides it."
    obstacle = software_obstacle(machine, gpu_software(), [gpu], "The GPU is there")
    return obstacle and f"{obstacle[1]} {obstacle[2]}"


def _measure_each(steps: list[Step], seconds: float, send: deadline.Send) -> None:
    """Run the steps in the child. Stop at the first error, after which CUDA may be unusable in this process."""
    os.environ.update(visibility.only({gpu.key: gpu for step in steps for gpu in step.gpus}.values()))
    for step in steps:
        deadline.renew(seconds, step.gpus[0].index)
        try:
            send(next(step.workload.measure_all(step.gpus)))
        except Exception as error:
            send(step.measurement(error=f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"))
            return


def _without_failed_gpus(steps: list[Step], measured: list[Measurement]) -> tuple[list[Step], list[Measurement]]:
    """Return the steps that use no GPU that has failed so far, and skipped measurements for the others."""
    failed = {key for each in measured if each.error or each.stuck for key in each.gpus}
    left = [step for step in steps if failed.isdisjoint(gpu.key for gpu in step.gpus)]
    return left, [step.measurement(skipped="It failed an earlier test.") for step in steps if step not in left]


def _one_by_one(steps: list[Step], limits: Limits) -> Iterator[Measurement]:
    """Run the steps in turn in one child process, since each new process would have to make CUDA contexts again."""
    while steps and time.monotonic() < limits.end:
        answers = deadline.within(limits.seconds, partial(_measure_each, steps, limits.seconds), limits.end)
        done = answers.all(Measurement)
        if not answers.complete and len(done) < len(steps) and (answers.late or time.monotonic() < limits.end):
            cause = {"stuck": True} if answers.late else {"error": "Its process crashed."}
            done.append(steps[len(done)].measurement(**cause))
        steps, skipped = _without_failed_gpus(steps[len(done) :], done)
        yield from (*done, *skipped)
    yield from (step.measurement(skipped=_OUT_OF_TIME) for step in steps)


def _all_at_once(steps: list[Step], longest_seconds: float, limits: Limits) -> list[Measurement]:
    """Run the steps together, which loads the node's power supply and cooling as a job does."""
    stuck_at, made = time.monotonic() + limits.seconds + longest_seconds, dict[int, Measurement]()
    end, environment = min(stuck_at, limits.end), outside_any_job(os.environ)
    with Children() as children:
        running = [
            workload.start(Place(gpus=gpus, environment=environment), children, partial(made.__setitem__, number))
            for number, (workload, gpus) in enumerate(steps)
            if time.monotonic() < limits.end
        ]
        children.serve_until(lambda: all(each.is_gone for each in running) or time.monotonic() > end)
        # A good result does not count if its process never ends: the GPU may have hung just afterwards.
        ended = {number for number, child in enumerate(running) if child.is_gone}
        made = {number: each for number, each in made.items() if number in ended or each.wrong}
        children.kill()
    unfinished = {"stuck": True} if stuck_at < limits.end else {"skipped": _OUT_OF_TIME}
    return [made.get(number) or step.measurement(**unfinished) for number, step in enumerate(steps)]


def run_workloads(
    machine: Machine,
    chosen: Sequence[Gpu],
    faulty: Collection[int],
    workloads: Sequence[type[Workload]],
    limits: Limits,
    progress: OnProgress = lambda progress: None,
) -> list[Measurement]:
    """Run the workloads on the chosen GPUs that are healthy and idle. The other GPUs get skipped measurements."""
    reasons = {gpu.key: _skip_reason(machine, gpu, faulty) for gpu in chosen}
    free = [gpu for gpu in chosen if not reasons[gpu.key]]
    measured = [
        Measurement(each.name, (key,), skipped=why, absent=not each.steps(chosen))
        for key, why in reasons.items()
        if why
        for each in workloads
    ]
    in_probe: list[Step] = []
    for each in workloads if free else ():
        if not (steps := each.steps(free)):
            reason = "It needs two idle GPUs."
            measured.append(Measurement(each.name, (free[0].key,), skipped=reason, absent=len(chosen) < 2))
        elif obstacle := each.obstacle():
            measured += (step.measurement(skipped=obstacle) for step in steps)
        elif each.longest_seconds is None:
            in_probe += steps

    reported = 0

    def begin(stage: str) -> None:
        nonlocal reported
        progress(Progress(TITLE, stage, measurements=tuple(measured[reported:])))
        reported = len(measured)

    begin(", ".join(dict.fromkeys(step.workload.name for step in in_probe)))
    measured += _one_by_one(in_probe, limits)
    for each in workloads:
        if each.longest_seconds and not each.obstacle():
            begin(each.name)
            steps, skipped = _without_failed_gpus(each.steps(free), measured)
            measured += (*skipped, *_all_at_once(steps, each.longest_seconds, limits))
    begin("judging")
    hosts = (machine.host or "node",)
    return [replace(each, value=each.value and round(each.value, 2), hosts=hosts) for each in measured]


def run_level(
    level: Level,
    node: NodeView,
    gpus: Sequence[Gpu],
    results: Iterable[CheckResult],
    limits: Limits,
    progress: OnProgress,
) -> tuple[list[Measurement], list[CheckResult]]:
    """Run and judge a level's workloads. `results` are those of the passive rules, which show the faulty GPUs."""
    workloads, off = workloads_at(level), node.policy.skip or ()
    faulty = {each.gpu.index for each in results if each.gpu and each.finding and drains(each.finding)}
    machine = with_cuda_order(node.machine, limits.seconds) if limits.end == math.inf else node.machine
    wanted = [each for each in workloads if each.name not in off]
    measurements = run_workloads(machine, gpus, faulty, wanted, limits, progress)
    skipped = (CheckResult(each.name, node.host, skipped=SWITCHED_OFF) for each in workloads if each.name in off)
    return measurements, [*judge_measurements(node, measurements, f"linproof check --level {level}"), *skipped]
