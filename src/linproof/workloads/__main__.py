"""The process that `Workload.start` starts. It makes the runs, and sends their measurements."""

import os
import signal
import sys

from linproof.core.children import die_with_parent
from linproof.core.messages import read_order, send
from linproof.hardware.machine import Gpu
from linproof.workloads.registry import AnyWorkload

die_with_parent(signal.SIGKILL)
workload, gpus = read_order(tuple[AnyWorkload, tuple[Gpu, ...]])
try:
    for measurement in workload.measure_all(gpus):
        send(measurement)
except Exception as error:
    sys.stderr.write(f"{type(error).__name__}: {error}\n")
    # Finalizing MPI would wait for the other ranks.
    os._exit(1)
