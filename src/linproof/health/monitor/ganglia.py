"""Sending metrics to Ganglia. It has no labels, so the GPU's number or the port is part of the name."""

import math
import re
from collections.abc import Iterable

from linproof.health.monitor import rdma
from linproof.health.monitor.points import Point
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
    "linproof_rdma_port_up": ("up", ""),
    "linproof_rdma_rate_bytes_per_second": ("rate", "bytes/s"),
    "linproof_rdma_link_downed_total": ("link_downed", "times"),
    "linproof_rdma_symbol_error_total": ("symbol_errors", "errors"),
    "linproof_rdma_port_errors_received_total": ("receive_errors", "errors"),
}


def _group_and_subject(point: Point) -> tuple[str, str]:
    labels = point.labels
    if point.metric.name.startswith(rdma.PREFIX):
        # The name becomes that of a file on Ganglia's server.
        return "rdma", re.sub(r"\W", "_", f"rdma_{labels['device']}_{labels['port']}", flags=re.ASCII)
    return "gpu", "_".join(filter(None, (f"gpu{labels.get('gpu', '')}", labels.get("GPU_I_ID"))))


def send(points: Iterable[Point], interval: float, configuration: str | None) -> None:
    # With --dmax, gmond drops a value that is not renewed instead of showing it as current.
    times = f"--tmax={math.ceil(interval)}", f"--dmax={math.ceil(2 * interval + 10)}"
    common = ["--type=double", *times, *([f"--conf={configuration}"] if configuration else [])]
    for point in points:
        metric, labels, value = point
        if metric.name in _SENT:
            (short, unit), (group, subject) = _SENT[metric.name], _group_and_subject(point)
            name = "_".join(filter(None, (subject, short, labels.get("severity"))))
            arguments = f"--name={name}", f"--value={float(value)}", f"--units={unit}", f"--desc={metric.help}"
            run_tool(
                ("gmetric", *arguments, f"--group={group}", *common), 10, "gmetric-failed", "Nothing was sent", _FIX
            )
