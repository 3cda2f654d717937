"""Faults of the driver, of CUDA, of the GPU's clocks, and of MPI with GPU memory."""

import re
from collections.abc import Iterator
from itertools import chain

from linproof.doctor.causes.hpl import share_of_peak
from linproof.doctor.clocks import clocks
from linproof.doctor.command_line import whole_number
from linproof.doctor.diagnosis import Diagnosis, advice, cause, guess
from linproof.doctor.facts import Facts
from linproof.doctor.fixes import in_brackets
from linproof.hardware.nvidia.data_sheets import OLDEST_DRIVER

# The names of the GPUs of each compute capability.
_ARCHITECTURES = {
    35: r"K80|K40|K20",
    60: r"P100",
    61: r"GTX 10|P40",
    70: r"V100|TITAN V",
    75: r"\bT4\b|RTX 20",
    80: r"A100|A800|A30\b",
    86: r"RTX 30|\bA40\b|\bA10G?\b|RTX A\d",
    89: r"RTX 40|\bL40|\bL4\b| Ada",
    90: r"H[128]00",
    100: r"B200",
    120: r"RTX 50|Blackwell",
}
# A run that reaches this share of the data sheet's peak was not throttled.
_NORMAL_SHARE = 0.7


def driver(facts: Facts) -> Iterator[Diagnosis]:
    version = facts.value("driver", "driver")
    # A run on CPUs may call nvidia-smi just to describe the node.
    is_unharmed = facts.finished and facts.seen("banner") and not (facts.matrix_on_gpus or facts.seen("no-device"))
    is_too_old = facts.values("driver", "driver-old")
    if seen := facts.seen("driver-mismatch") + ([] if is_too_old else facts.seen("driver-combination")):
        why = "The loaded kernel module and the driver's libraries differ in version, as after an upgrade."
        fix = "Reboot the node, or reload the nvidia modules. Compare /proc/driver/nvidia/version with the packages."
        yield (advice if is_unharmed else cause)("driver-library-mismatch", why, fix, seen)
    seen = facts.seen("driver-old", "driver-insufficient")
    if seen and not facts.finished and not (facts.seen("forward-compatible") and not facts.seen("job-died")):
        supports = facts.value("cuda", "driver")
        needs = facts.value("cuda", "driver-old") or ""
        oldest = OLDEST_DRIVER.get(whole_number(needs.partition(".")[0]) or 0)
        release = facts.number("driver", "driver-old") or oldest
        why = f"The driver{in_brackets(version)} is older than the program's CUDA {needs or 'runtime'} needs."
        fix = f"Upgrade the host's driver{in_brackets(release and f'release {release} or later')}, or use a build for "
        fix += f"CUDA {supports} or older." if supports else "the CUDA version that nvidia-smi shows."
        yield cause("driver-too-old", why, fix, seen, facts.seen("driver"))
    # The service also fails, harmlessly, on a machine that has no NVSwitch.
    service_failed = [] if facts.seen("no-nvswitch") else facts.seen("fabric-service-failed")
    if seen := facts.seen("fabric-not-ready") + service_failed:
        why = "CUDA cannot start on an NVSwitch machine until Fabric Manager has set up the links (error 802)."
        fix = f"Install nvidia-fabricmanager in the driver's exact version{in_brackets(version)}, then: "
        yield cause("fabric-manager-down", why, fix + "systemctl enable --now nvidia-fabricmanager", seen)
    if seen := facts.seen("persistenced-socket"):
        why = "NVIDIA's container hook fails as it mounts the socket of the persistence daemon."
        fix = (
            "If /run/nvidia-persistenced/socket is missing, start nvidia-persistenced. If it is there, update "
            "libnvidia-container and keep the host's /run out of the container, or stop the daemon for the run."
        )
        yield cause("container-persistenced-socket", why, fix, seen)
    if seen := facts.seen("xid"):
        yield advice("gpu-xid", "The driver has logged an Xid error.", "Look it up in NVIDIA's Xid catalog.", seen)


def architecture(facts: Facts) -> Iterator[Diagnosis]:
    if (seen := facts.seen("no-kernel-image", "no-kernel-symbol")) and not facts.finished:
        named = (sm for sm, pattern in _ARCHITECTURES.items() if re.search(pattern, facts.gpu_name or "", re.I))
        dotted = (int(each.values["major"] + each.values["minor"]) for each in seen if "major" in each.values)
        sm = next(chain(facts.numbers("sm", "no-kernel-image", "sm-version"), dotted, named), None)
        why = f"The program holds no code for this GPU's generation{in_brackets(facts.gpu_name)}."
        code = sm or "XY"
        fix = f"Rebuild with -gencode arch=compute_{code},code=sm_{code}, or use a release that supports it."
        fix += "" if sm else " `nvidia-smi --query-gpu=compute_cap --format=csv` gives X.Y."
        for gfx in facts.values("gfx", "no-kernel-image")[:1]:
            fix = f"Rebuild with --offload-arch={gfx}, on a release of ROCm that supports it."
        conclude = cause if facts.seen("no-kernel-image") else guess
        yield conclude("gpu-arch-mismatch", why, fix, seen, facts.seen("gpu-listed")[:1])


def gpu_buffers_in_mpi(facts: Facts) -> Iterator[Diagnosis]:
    if facts.finished:
        return
    crashed, lacking = facts.seen("segfault"), facts.seen("built-without-cuda")
    copying, in_mpi, forbidden = facts.seen("copy-in-mpi"), facts.seen("mpi-in-stack"), facts.seen("forbidden-page")
    has_gpus = facts.script_needs_gpus or facts.gpus_per_node or facts.seen("cuda-in-stack")
    seen = facts.seen("not-gpu-aware", "bad-address")
    if crashed and (lacking or ((has_gpus or forbidden) and copying and in_mpi)):
        seen += crashed
    fix = "Use a CUDA-aware MPI (`ompi_info --all | grep built_with_cuda`), or copy through the host in the program."
    if facts.seen("cray-mpich") or re.search("cray|MPICH_GPU_SUPPORT", facts.script_text):
        fix = "Link with the craype-accel module of your GPU loaded, and export MPICH_GPU_SUPPORT_ENABLED=1."
    fix += " For NVIDIA's HPL: HPL_P2P_AS_BCAST=1." if facts.seen("nvidia-hpl") else ""
    if seen:
        why = "MPI was given a buffer in GPU memory, and treated it as host memory."
        yield cause("mpi-not-gpu-aware", why, fix, seen, lacking, copying)
    elif crashed and has_gpus and (forbidden or in_mpi):
        why = "A rank crashed as it does when MPI is given a buffer in GPU memory, and treats it as host memory."
        yield guess("mpi-not-gpu-aware", why, fix, crashed, forbidden, in_mpi)


def throttled(facts: Facts) -> Iterator[Diagnosis]:
    slow = [each for each in clocks(facts) if each.state in ("hot", "held")]
    heat, brake, setting = facts.seen("slowed-by-heat"), facts.seen("slowed-by-brake"), facts.seen("slowed-by-setting")
    share = share_of_peak(facts) or 0
    # Many sites lock the clock at a good value, so a setting proves nothing without a low rate.
    if share > _NORMAL_SHARE or not (slow or heat or brake or (setting and share)):
        return
    worst = min(slow, key=lambda each: each.mhz, default=None)
    why = "The driver holds a GPU's clock down."
    if worst:
        readings = (f"{value:.0f} {unit}" for value, unit in ((worst.celsius, "C"), (worst.watts, "W")) if value)
        why = f"A GPU runs at {worst.mhz:.0f} of {worst.full_mhz} MHz{in_brackets(', '.join(readings))}."
    if heat or (worst and worst.state == "hot"):
        why, fix = f"{why} It is too hot.", "Repair the cooling: fans, airflow, heat sink and inlet temperature."
    elif brake:
        why, fix = f"{why} The server has applied its power brake.", "Check the power supplies, cables and BMC log."
    elif facts.seen("at-power-cap") and not setting:
        why += " Its power limit is too low."
        fix = "See the limit with `nvidia-smi -q -d POWER`, and raise it with nvidia-smi -pl."
    else:
        why += " Neither heat nor its power limit explains that."
        fix = "See `nvidia-smi -q -d CLOCK,PERFORMANCE`. Remove a clock lock with: nvidia-smi -rgc; nvidia-smi -rac"
    yield cause("gpu-throttled", why, fix, worst.quotes if worst else [], heat, brake, setting)


RULES = (driver, architecture, gpu_buffers_in_mpi, throttled)
