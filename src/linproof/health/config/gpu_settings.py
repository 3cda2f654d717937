"""A GPU's settings as nvidia-smi changes them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from linproof.core.finding import Finding
from linproof.hardware.machine import Gpu, describe_gpu
from linproof.hardware.readings import Readings
from linproof.health.config.changes import Change, Command, Value
from linproof.health.rules.settings import CLOCK_STEP_MHZ
from linproof.policy.site import GpuPolicy


class _Setting(NamedTuple):
    title: str
    flag: str
    # The reading that holds it. Locked clocks have none.
    reading: str | None
    unit: str = ""
    lasts: bool = False


# Persistence comes first: without it, the driver forgets the others when its last client goes.
SETTINGS = {
    "persistence": _Setting("persistence mode", "-pm", "persistence"),
    "ecc": _Setting("ECC", "-e", "ecc_after_reset", lasts=True),
    "mig": _Setting("MIG", "-mig", "mig"),
    "compute_mode": _Setting("compute mode", "-c", "compute_mode"),
    "power_limit_watts": _Setting("power limit", "-pl", "set_power_limit_watts", " W"),
    "clock_mhz": _Setting("clock", "-lgc", None, " MHz"),
    "memory_clock_mhz": _Setting("memory clock", "-lmc", None, " MHz"),
    "accounting": _Setting("accounting", "-am", "accounting"),
}
_COMPUTE_MODES = {"default": "DEFAULT", "exclusive": "EXCLUSIVE_PROCESS", "prohibited": "PROHIBITED"}
# What linproof has locked during this boot, by UUID and setting.
Locks = Mapping[tuple[str, str], Value]


def smi_arguments(key: str, value: Value) -> Command:
    setting = SETTINGS[key]
    if value is None:
        return (setting.flag.replace("-l", "-r"),)
    word = _COMPUTE_MODES[value] if isinstance(value, str) else f"{value:g}"
    return setting.flag, word if setting.reading else f"{word},{word}"


def _shown(key: str, value: Value) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unlocked" if value is None else value if isinstance(value, str) else f"{value:g}{SETTINGS[key].unit}"


def _present(gpu: Gpu, key: str, locks: Locks) -> Value:
    if (reading := SETTINGS[key].reading) is None:
        return locks.get((gpu.key, key))
    value: Value = gpu.compute_mode if key == "compute_mode" else getattr(gpu.readings, reading, None)
    # A saved file may hold only the one in force.
    fallback = {"power_limit_watts": "power_limit_watts", "ecc": "ecc"}.get(key, reading)
    return getattr(gpu.readings, fallback, None) if value is None else value


def setting_change(host: str, gpu: Gpu, key: str, value: Value, locks: Locks) -> Change | None:
    """None if it is so already, or if the GPU has no such setting."""
    setting, old, readings = SETTINGS[key], _present(gpu, key, locks), gpu.readings or Readings()
    clock = {"clock_mhz": readings.sm_clock_mhz, "memory_clock_mhz": readings.memory_clock_mhz}.get(key)
    # A reset or a new driver drops a lock, unseen.
    escaped = clock and isinstance(value, int | float) and clock > value + CLOCK_STEP_MHZ
    if (old is None and setting.reading) or (old == value and not escaped):
        return None
    return Change(
        setting=key,
        subject=describe_gpu(host, gpu),
        what=f"{setting.title} to {_shown(key, value)}"
        + ("" if old in (None, value) else f", from {_shown(key, old)}"),
        commands=(("nvidia-smi", "-i", gpu.key, *smi_arguments(key, value)),),
        needs="reboot" if key == "ecc" and value != readings.ecc else None,
        lost_at_reboot=not setting.lasts,
        # It destroys or needs MIG devices, whose layout the policy does not hold.
        by_hand=key == "mig",
        gpu=gpu.key,
        old=old,
        new=value,
    )


def wanted_settings(policy: GpuPolicy) -> dict[str, Value]:
    return {key: value for key in SETTINGS if (value := getattr(policy, key)) is not None}


def out_of_range(host: str, gpu: Gpu, policy: GpuPolicy) -> Iterator[Finding]:
    readings = gpu.readings or Readings()
    ranges = {
        "power_limit_watts": (readings.min_power_limit_watts, readings.max_power_limit_watts),
        "clock_mhz": (None, gpu.max_clock_mhz),
        "memory_clock_mhz": (None, readings.max_memory_clock_mhz),
    }
    for key, (least, most) in ranges.items():
        if (value := getattr(policy, key)) and most and not (least or 0) <= value <= most:
            takes = (f"from {least:g} " if least else "up ") + f"to {_shown(key, most)}"
            evidence = f"The policy's {key} is {value:g}, and this card takes {takes}."
            yield Finding("out-of-range", "fail", describe_gpu(host, gpu), evidence, "Correct the policy.")
