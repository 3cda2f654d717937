"""Running a check's workloads on those of a node's GPUs that are healthy and idle."""

import math
import os
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from linproof.hardware.live import with_cuda_order
from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.nvidia import visibility
from linproof.hardware.nvidia.software import gpu_software
from linproof.health.results import TITLE, CheckResult
from linproof.health.rules.judge import SWITCHED_OFF, drains
from linproof.health.rules.measured import figures_with_floors, judge_measurements, unmeasured
from linproof.health.rules.views import NodeView
from linproof.launch.gpu_access import software_obstacle
from linproof.workloads.base import Level, Step, Workload, new_seed
from linproof.workloads.gemm import Gemm
from linproof.workloads.measurement import Measurement, OnProgress, Progress
from linproof.workloads.registry import instances_of, workloads_at
from linproof.workloads.running import Limits, all_at_once, one_by_one, without_failed_gpus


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
    measured, in_probe, at_once = list[Measurement](), list[Step](), list[Workload]()
    for each in instances_of(workloads, seed=new_seed()):
        is_absent = not each.steps(chosen)
        for key, why in reasons.items():
            measured += (Measurement(name, (key,), skipped=why, absent=is_absent) for name in each.names() if why)
        if not (steps := each.steps(free)):
            keys, why = (free[0].key,) if free else (), "It needs two idle GPUs."
            measured += (Measurement(name, keys, skipped=why, absent=is_absent) for name in each.names() if free)
        elif obstacle := each.obstacle():
            measured += (blank for step in steps for blank in step.blanks(skipped=obstacle))
        elif each.longest_seconds is None:
            in_probe += steps
        else:
            at_once.append(each)

    reported = 0

    def begin(stage: str) -> None:
        nonlocal reported
        progress(Progress(TITLE, stage, measurements=tuple(measured[reported:])))
        reported = len(measured)

    begin(", ".join(dict.fromkeys(step.workload.name for step in in_probe)))
    measured += one_by_one(in_probe, limits)
    for each in at_once:
        begin(", ".join(each.names()))
        steps, left_out = without_failed_gpus(each.steps(free), measured)
        measured += (*left_out, *all_at_once(steps, each.longest_seconds or 0, limits))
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
    asked = (each for each in figures_with_floors(node.host, node.site_policy, gpus) if each.test == Gemm.name)
    if Gemm in wanted and not any(each.test == Gemm.name and not each.variant for each in measurements):
        measurements += unmeasured(asked, measurements, "The GPU does not have this precision.")
    skipped = (CheckResult(each.name, node.host, skipped=SWITCHED_OFF) for each in workloads if each.name in off)
    return measurements, [*judge_measurements(node, measurements, f"linproof check --level {level}"), *skipped]
