"""Stands in for CUDA under the real solver: each GPU is one CPU thread, slowed to a steady speed.

A GPU's object in STAND_IN_GPUS may hold "seconds", the time of a solve, and "flips": the number of the solve, in each
process, in which one low bit of the matrix changes. With "peer", it is a `HostGpu` that has this fault, or none if
that is "works". Other GPUs have no peer access. "job_seconds" gives the times of a job on the GPU and on the CPU, as a
hybrid run measures them.
"""

import json
import os
import sys
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace


def _gpus():
    return json.loads(Path(os.environ["STAND_IN_GPUS"]).read_text())


def _simulate_job_times(device, on_gpu, on_cpu):
    """Give the measurement of the CPU's share a clock that only forked jobs advance."""
    from linproof.hpl.solver import updates

    elapsed, fork = [], device.fork_on_cpu

    def forked(work, seconds):
        elapsed.append(seconds)
        return fork(work)

    device.fork = lambda work, queue: forked(work, on_gpu)
    device.fork_on_cpu = lambda work: forked(work, on_cpu)
    updates.time = SimpleNamespace(perf_counter=lambda: sum(elapsed))


def _cuda_device(ordinal, cpu_threads, share):
    if fault := _gpus()[ordinal].get("peer"):
        sys.path.append(str(Path(__file__).parents[2] / "helpers"))
        from host_gpu import HostGpu

        return HostGpu(os.environ["KERNEL_FOLDER"], ordinal, fault, lag=0)

    from linproof.backends.cpu.device import CpuDevice

    device, solves = CpuDevice(1), []
    generate, trsv = device.kernels.generate, device.kernels.trsv

    def generating(a, *stream):
        generate(a, *stream)
        # Count only the matrix that ProblemRunner.run generates: the warm-up and the check generate it too.
        if sys._getframe(2).f_code.co_name == "run":
            solves.append(time.monotonic())
            if len(solves) == _gpus()[ordinal].get("flips"):
                a[3, 5:6].view("u8")[0] ^= 1 << 3

    def solving(upper, x):
        trsv(upper, x)
        time.sleep(max(solves[-1] + _gpus()[ordinal].get("seconds", 0.55) - time.monotonic(), 0) if solves else 0)

    device.kernels.generate, device.kernels.trsv = generating, solving
    device.allocate_pinned = device.allocate
    device.can_access, device.can_distribute_panel = lambda uuid: False, False
    if job_seconds := _gpus()[ordinal].get("job_seconds"):
        _simulate_job_times(device, *job_seconds)
    return device


if sys.orig_argv[-2:-1] in (["linproof.hpl"], ["linproof.backends.timed_gemm"]):
    from linproof.hardware.nvidia import cuda_order

    cuda_order.visible_uuids = lambda: [f"{index}0000000-aaaa" for index in range(len(_gpus()))]
    sys.modules["linproof.backends.cuda.device"] = cuda = ModuleType("linproof.backends.cuda.device")
    cuda.CudaDevice = _cuda_device
