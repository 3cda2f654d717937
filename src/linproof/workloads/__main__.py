"""The process that `Workload.start` starts. It makes the runs, and sends their measurements."""

import os
import signal
import sys

from msgspec.structs import replace

from linproof.core.children import die_with_parent
from linproof.core.messages import read_order, send
from linproof.hardware.machine import Gpu
from linproof.workloads.registry import AnyWorkload
from linproof.workloads.running import Limits, one_by_one

die_with_parent(signal.SIGKILL)
workload, gpus = read_order(tuple[AnyWorkload, tuple[Gpu, ...]])
try:
    if workload.all_steps:
        steps = replace(workload, all_steps=False).steps(gpus)
        measurements = one_by_one(steps, Limits(workload.timeout + workload.seconds))
    else:
        measurements = workload.measure_all(gpus)
    for measurement in measurements:
        send(measurement)
except Exception as error:
    sys.stderr.write(f"{type(error).__name__}: {error}\n")
    # Finalizing MPI would wait for the other ranks.
    os._exit(1)
