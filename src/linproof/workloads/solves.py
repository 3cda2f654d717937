"""Linpack as a health test: a run of its own on each GPU, all at once, which loads power and cooling as a job does."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from linproof.hardware.machine import Gpu
from linproof.launch.launchers import outside_any_job
from linproof.workloads.base import OUT_OF_TIME, Measurement, Step

_SHORT_SOLVE = ("--size=8192",)
# A run of the default size aims at a minute. A GPU whose clocks are held down needs more, and is not stuck.
_LONGEST_SECONDS = {"solve": 60, "linpack": 900}


def _start(step: Step, folder: Path) -> subprocess.Popen[bytes]:
    # A run that is refused writes no file, and gives its findings only on stdout.
    command = [sys.executable, "-P", "-m", "linproof", "run", "--here", "--device=gpu", "--json=-"]
    folder.mkdir()
    with open(folder / "log", "wb") as log, open(folder / "run.json", "wb") as document:
        return subprocess.Popen(
            [*command, *(_SHORT_SOLVE if step.test == "solve" else ())],
            env=outside_any_job(os.environ) | {"CUDA_VISIBLE_DEVICES": step.keys[0]},
            stdin=subprocess.DEVNULL,
            stdout=document,
            stderr=log,
            start_new_session=True,
        )


def outcome_of(step: Step, folder: Path) -> Measurement:
    try:
        run = json.loads((folder / "run.json").read_text())
    except ValueError:  # It ended before it had written its document.
        run = {}
    if results := run.get("results"):
        [result] = results
        wrong = None if result["passed"] else f"a scaled residual of {result['residual']}"
        step = step._replace(detail=f"of N = {result['n']:,}")
        return step.gave(value=result["gflops"], unit="GFLOP/s", wrong=wrong, n=result["n"])
    failures = {each["id"]: each["evidence"] for each in run.get("findings", ()) if each["severity"] == "fail"}
    if busy := failures.get("gpu-in-use"):
        return step.gave(skipped=busy)
    last_words = (folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
    return step.gave(error=next(iter(failures.values()), last_words or "Its process crashed."))


def solve_on_each(test: str, gpus: list[Gpu], patience: float, end: float) -> list[Measurement]:
    steps, stuck_at = [Step(test, (gpu,)) for gpu in gpus], time.monotonic() + patience + _LONGEST_SECONDS[test]
    if time.monotonic() >= end:
        return [step.gave(skipped=OUT_OF_TIME) for step in steps]
    measured = []
    with tempfile.TemporaryDirectory(prefix="linproof-") as scratch, contextlib.ExitStack() as endings:
        folders, runs = [Path(scratch, str(gpu.index)) for gpu in gpus], []
        for step, folder in zip(steps, folders, strict=True):
            runs.append(_start(step, folder))
            endings.callback(_end, runs[-1])
        for step, folder, run in zip(steps, folders, runs, strict=True):
            try:
                run.wait(min(stuck_at, end) - time.monotonic())
                measured.append(outcome_of(step, folder))
            except subprocess.TimeoutExpired:
                measured.append(step.gave(stuck=True) if stuck_at < end else step.gave(skipped=OUT_OF_TIME))
    return measured


def _end(run: subprocess.Popen[bytes]) -> None:
    """It is not waited for: a stuck driver may never let it go."""
    if run.poll() is None:
        os.killpg(run.pid, signal.SIGKILL)
