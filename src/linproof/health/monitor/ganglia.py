"""Metrics to Ganglia. It has no labels, so the GPU's number goes into the name."""

import math
import subprocess
from collections.abc import Iterable

from linproof.core.errors import LinproofError
from linproof.core.finding import Finding
from linproof.core.text import KEEP_BYTES
from linproof.health.monitor.metrics import Point

# A few, since each costs a process. By the metric: Ganglia's name, and the unit.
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
    # With a lifetime, gmond drops a value that is not renewed, and does not show it as fresh.
    times = f"--tmax={math.ceil(interval)}", f"--dmax={math.ceil(2 * interval + 10)}"
    common = ["--type=double", "--group=gpu", *times, *([f"--conf={configuration}"] if configuration else [])]
    for metric, labels, value in points:
        if metric.name in _SENT:
            short, unit = _SENT[metric.name]
            parts = (f"gpu{labels.get('gpu', '')}", labels.get("GPU_I_ID"), short, labels.get("severity"))
            name = "_".join(filter(None, parts))
            _gmetric([f"--name={name}", f"--value={float(value)}", f"--units={unit}", f"--desc={metric.help}", *common])


def _gmetric(arguments: list[str]) -> None:
    try:
        done = subprocess.run(["gmetric", *arguments], capture_output=True, errors=KEEP_BYTES, timeout=10)
        if done.returncode == 0:
            return
        said = " ".join((done.stderr or done.stdout).split())
    except (OSError, subprocess.TimeoutExpired) as error:
        said = str(error)
    fix = "Install Ganglia's gmetric, and name its gmond.conf with --gmond-conf."
    raise LinproofError(Finding("gmetric-failed", "fail", "gmetric", f"Nothing was sent: {said}", fix))
