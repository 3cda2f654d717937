"""Running the steps of workloads on this node, so that one bad GPU neither hangs the caller nor hides the others."""

import math
import os
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from linproof.core.children import Children
from linproof.hardware import deadline
from linproof.hardware.nvidia import visibility
from linproof.launch.launchers import outside_any_job
from linproof.launch.targets import Place
from linproof.workloads.base import Step
from linproof.workloads.measurement import Measurement

_OUT_OF_TIME = "The time for this check ran out first."
AFTER_A_FAILURE = "It failed an earlier test."


class Limits(NamedTuple):
    # A step that takes longer than this is stuck.
    seconds: float
    # The monotonic time after which the remaining steps are skipped.
    end: float = math.inf


class _Done(NamedTuple):
    measurements: list[Measurement]


def _measure_each(steps: list[Step], seconds: float, send: deadline.Send) -> None:
    """Run the steps in the child. Stop at the first error, after which CUDA may be unusable in this process."""
    os.environ.update(visibility.only({gpu.key: gpu for step in steps for gpu in step.gpus}.values()))
    for step in steps:
        deadline.renew(seconds, step.gpus[0].index)
        try:
            send(_Done(list(step.workload.measure_all(step.gpus))))
        except Exception as error:
            send(_Done(step.blanks(error=f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")))
            return


def without_failed_gpus(steps: list[Step], measured: list[Measurement]) -> tuple[list[Step], list[Measurement]]:
    """Return the steps that use no GPU that has failed so far, and skipped measurements for the others."""
    failed = {key for each in measured if (each.error or each.stuck) and not each.ranks for key in each.gpus}
    left = [step for step in steps if failed.isdisjoint(gpu.key for gpu in step.gpus)]
    return left, [each for step in steps if step not in left for each in step.blanks(skipped=AFTER_A_FAILURE)]


def one_by_one(steps: list[Step], limits: Limits) -> Iterator[Measurement]:
    """Run the steps in turn in one child process, since each new process would have to make CUDA contexts again."""
    while steps and time.monotonic() < limits.end:
        answers = deadline.within(limits.seconds, partial(_measure_each, steps, limits.seconds), limits.end)
        done = [each.measurements for each in answers.all(_Done)]
        if not answers.complete and len(done) < len(steps) and (answers.late or time.monotonic() < limits.end):
            cause = {"stuck": True} if answers.late else {"error": "Its process crashed."}
            done.append(steps[len(done)].blanks(**cause))
        measured = [each for own in done for each in own]
        steps, skipped = without_failed_gpus(steps[len(done) :], measured)
        yield from (*measured, *skipped)
    yield from (each for step in steps for each in step.blanks(skipped=_OUT_OF_TIME))


def all_at_once(steps: list[Step], longest_seconds: float, limits: Limits) -> Iterator[Measurement]:
    """Run the steps together, which loads the node's power supply and cooling as a job does."""
    stuck_at, made = time.monotonic() + limits.seconds + longest_seconds, [list[Measurement]() for _ in steps]
    end, environment = min(stuck_at, limits.end), outside_any_job(os.environ)
    with Children() as children:
        running = [
            workload.start(Place(gpus=gpus, environment=environment), children, own.append)
            for (workload, gpus), own in zip(steps, made, strict=True)
            if time.monotonic() < limits.end
        ]
        children.serve_until(lambda: all(each.is_gone for each in running) or time.monotonic() > end)
        ended = {number for number, child in enumerate(running) if child.is_gone}
        children.kill()
    unfinished = {"stuck": True} if stuck_at < limits.end else {"skipped": _OUT_OF_TIME}
    for number, (step, own) in enumerate(zip(steps, made, strict=True)):
        if number in ended:
            yield from step.completed(own, skipped=AFTER_A_FAILURE)
        else:
            # A good result does not count if its process never ends: the GPU may have hung just afterwards.
            yield from step.completed([each for each in own if each.wrong], **unfinished)
