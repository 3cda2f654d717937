"""Which active tests run on which GPUs, and running them so that one bad GPU neither hangs nor hides the rest."""

import math
import os
import time
from collections.abc import Collection, Iterator
from functools import partial
from itertools import permutations
from typing import NamedTuple

from msgspec.structs import replace

from linproof.hardware import deadline
from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.nvidia.software import gpu_software
from linproof.hardware.nvidia.visibility import visible_gpus
from linproof.launch.gpu_access import software_obstacle
from linproof.workloads.base import OUT_OF_TIME, Measurement, Step
from linproof.workloads.solves import solve_on_each

_SOLVES = ("solve", "linpack")
_FAILED_BEFORE = "It failed an earlier test."


class Limits(NamedTuple):
    # For each step, after which it is stuck.
    seconds: float
    # The monotonic time at which whatever is left is skipped.
    end: float = math.inf


def in_use(gpu: Gpu) -> str | None:
    """The sign that it is."""
    if gpu.processes:
        return f"It is in use by process {', '.join(map(str, gpu.processes))}, and is left alone."
    # A container is not shown the processes of others, but it sees their memory.
    if gpu.readings and (gpu.readings.used_bytes or 0) > max((gpu.memory_bytes or 0) // 20, 1 << 30):
        return "Its memory is in use, and it is left alone."
    return None


def _why_not(machine: Machine, gpu: Gpu, faulty: Collection[int]) -> str | None:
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
    if gpu.key not in {each.key for each in visible_gpus(machine, os.environ.get("CUDA_VISIBLE_DEVICES"))}:
        return "CUDA_VISIBLE_DEVICES hides it."
    obstacle = software_obstacle(machine, gpu_software(), [gpu], "The GPU is there")
    return obstacle and f"{obstacle[1]} {obstacle[2]}"


def _steps(test: str, gpus: list[Gpu]) -> list[Step]:
    if test == "host-bandwidth":
        return [Step(test, (gpu,), way) for gpu in gpus for way in ("to the GPU", "from the GPU")]
    if test == "peer-bandwidth":
        return [Step(test, pair, f"to GPU {pair[1].index}") for pair in permutations(gpus, 2)]
    if test == "all-reduce":
        return [Step(test, tuple(gpus))] if len(gpus) > 1 else []
    return [Step(test, (gpu,)) for gpu in gpus]


def _work(steps: list[Step], seconds: float, send: deadline.Send) -> None:
    """In the child. It stops at the first error, which may have spoilt the process for CUDA."""
    order = list(dict.fromkeys(gpu.key for step in steps for gpu in step.gpus))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(order)
    for step in steps:
        deadline.renew(seconds, step.gpus[0].index)
        try:
            from linproof.backends.cuda.bandwidth import measure

            send(measure(step, [order.index(gpu.key) for gpu in step.gpus]))
        except Exception as error:
            send(step.gave(error=f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"))
            return


def _run_steps(steps: list[Step], limits: Limits) -> Iterator[Measurement]:
    while steps and time.monotonic() < limits.end:
        answers = deadline.within(limits.seconds, partial(_work, steps, limits.seconds), limits.end)
        done = answers.all(Measurement)
        if not answers.complete and len(done) < len(steps) and (answers.late or time.monotonic() < limits.end):
            step = steps[len(done)]
            done.append(step.gave(stuck=True) if answers.late else step.gave(error="Its process crashed."))
        yield from done
        broken, steps = _broken(done), steps[len(done) :]
        yield from (step.gave(skipped=_FAILED_BEFORE) for step in steps if not broken.isdisjoint(step.keys))
        steps = [step for step in steps if broken.isdisjoint(step.keys)]
    yield from (step.gave(skipped=OUT_OF_TIME) for step in steps)


def _broken(measurements: list[Measurement]) -> set[str]:
    return {key for each in measurements if each.error or each.stuck for key in each.gpus}


def run_tests(
    machine: Machine, chosen: Collection[Gpu], faulty: Collection[int], tests: Collection[str], limits: Limits
) -> list[Measurement]:
    reasons = {gpu.key: _why_not(machine, gpu, faulty) for gpu in chosen}
    free = [gpu for gpu in chosen if not reasons[gpu.key]]
    measured = [
        Measurement(test, (key,), skipped=why, absent=not _steps(test, list(chosen)))
        for key, why in reasons.items()
        if why
        for test in tests
    ]
    for test in (test for test in tests if free and not _steps(test, free)):
        measured.append(Measurement(test, (free[0].key,), skipped="It takes two free GPUs.", absent=len(chosen) < 2))

    steps = [step for test in tests if test not in _SOLVES for step in _steps(test, free)]
    if not gpu_software().has_nccl:
        measured += (step.gave(skipped="NCCL is not installed.") for step in steps if step.test == "all-reduce")
        steps = [step for step in steps if step.test != "all-reduce"]
    measured += _run_steps(steps, limits)
    for test in (test for test in tests if test in _SOLVES):
        broken = _broken(measured)
        measured += (Measurement(test, (gpu.key,), skipped=_FAILED_BEFORE) for gpu in free if gpu.key in broken)
        measured += solve_on_each(test, [gpu for gpu in free if gpu.key not in broken], *limits)
    return [replace(each, value=each.value and round(each.value, 2)) for each in measured]
