"""Sending metrics to Ganglia. It has no labels, so the GPU's number is part of the name."""

import math
from collections.abc import Iterable

from linproof.health.monitor.metrics import Point
from linproof.health.tools import run_tool

_FIX = "Install Ganglia's gmetric, and name its gmond.conf with --gmond-conf."
# The name and unit in Ganglia of each metric that is sent. There are few, since each value starts a process.
_SENT = {
    "linproof_gpu_up": ("up", ""),
    "DCGM_FI_DEV_GPU_TEMP": ("temp", "C"),
    "DCGM_FI_DEV_POWER_USAGE": ("power", "W"),
    "DCGM_FI_DEV_GPU_UTIL": ("util", "%"),
    "DCGM_FI_DEV_MEM_COPY_UTIL": ("mem_util", "%"),
    "DCGM_FI_DEV_FB_USED": ("mem_used", "MiB"),
    "DCGM_FI_DEV_SM_CLOCK": ("sm_clock", "MHz"),
    "DCGM_FI_DEV_CLOCKS_EVENT_REASONS": ("clock_events", ""),
    "DCGM_FI_DEV_ECC_SBE_VOL_TOTAL": ("ecc_corrected", "errors"),
    "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL": ("ecc_uncorrected", "errors"),
    "DCGM_FI_DEV_XID_ERRORS": ("last_xid", ""),
    "linproof_driver_stuck": ("driver_stuck", ""),
    "linproof_findings": ("findings", ""),
}


def send(points: Iterable[Point], interval: float, configuration: str | None) -> None:
    # With --dmax, gmond drops a value that is not renewed instead of showing it as current.
    times = f"--tmax={math.ceil(interval)}", f"--dmax={math.ceil(2 * interval + 10)}"
    common = ["--type=double", "--group=gpu", *times, *([f"--conf={configuration}"] if configuration else [])]
    for metric, labels, value in points:
        if metric.name in _SENT:
            short, unit = _SENT[metric.name]
            parts = (f"gpu{labels.get('gpu', '')}", labels.get("GPU_I_ID"), short, labels.get("severity"))
            name = "_".join(filter(None, parts))
            arguments = f"--name={name}", f"--value={float(value)}", f"--units={unit}", f"--desc={metric.help}"
            run_tool(("gmetric", *arguments, *common), 10, "gmetric-failed", "Nothing was sent", _FIX)
