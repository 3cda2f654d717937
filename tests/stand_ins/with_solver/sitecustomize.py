"""Stands in for CUDA under the real solver: each GPU is one CPU thread, held to a steady pace.

A GPU's object in STAND_IN_GPUS may hold "seconds" for a solve, and "flips": the solve of each process in which
one low bit of the matrix changes.
"""

import json
import os
import sys
import time
from pathlib import Path
from types import ModuleType


def _gpus():
    return json.loads(Path(os.environ["STAND_IN_GPUS"]).read_text())


def _cuda_device(ordinal, cpu_threads):
    from linproof.backends.cpu.device import CpuDevice

    device, solves = CpuDevice(1), []
    generate, solve_upper = device.kernels.generate, device.kernels.solve_upper

    def generating(a, *stream):
        generate(a, *stream)
        # The check generates the matrix again, and that is not a solve.
        if sys._getframe(2).f_code.co_name == "run":
            solves.append(time.monotonic())
            if len(solves) == _gpus()[ordinal].get("flips"):
                a[3, 5:6].view("u8")[0] ^= 1 << 3

    def solving(upper, x):
        solve_upper(upper, x)
        time.sleep(max(solves[-1] + _gpus()[ordinal].get("seconds", 0.55) - time.monotonic(), 0) if solves else 0)

    device.kernels.generate, device.kernels.solve_upper = generating, solving
    device.allocate_pinned = device.allocate
    return device


if sys.orig_argv[-2:-1] == ["linproof.hpl"]:
    from linproof.hardware.nvidia import cuda_order

    cuda_order.visible_uuids = lambda: [f"{index}0000000-aaaa" for index in range(len(_gpus()))]
    sys.modules["linproof.backends.cuda.device"] = cuda = ModuleType("linproof.backends.cuda.device")
    cuda.CudaDevice = _cuda_device
