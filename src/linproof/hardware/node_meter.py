"""Measuring a whole node's power during a solve, where Linux shows a meter for it.

A thread finds and reads the meter, and nothing waits for it. So a meter that hangs costs the figure and not the work.
"""

import re
import threading
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from linproof.hardware.power_average import PowerAverage, Reading, average_of_energy, average_of_power
from linproof.hardware.sysfs import read, read_number

_SAMPLE_SECONDS = 1.0
# Grace has one ACPI meter for each rail, with names such as "Module Power Socket 0".
_PART_OF_A_NODE = re.compile(r"socket|module|grace|sysio|\b(cpu|gpu|dram|memory)", re.IGNORECASE)
# Linux's names for the root of the ACPI namespace and for \_SB, which a meter of the whole system measures.
_WHOLE_SYSTEM = ("LNXSYSTM", "LNXSYBUS")
# ACPI gives a number with all 32 bits set for what it does not know.
_UNKNOWN = 2**32 - 1
# A thread holds this while it watches, so that a meter that hangs is not asked again.
_watching = threading.Lock()


class NodePower(msgspec.Struct, frozen=True):
    """What a node's own meter gave during the timed solve."""

    host: str
    # "pm_counters" or "power_meter".
    meter: str
    # It is None if the meter gave no usable readings, and `error` then says why.
    average: PowerAverage | None
    error: str | None = None
    # What the firmware says of the meter: its relative error, and the time between its samples.
    accuracy_percent: float | None = None
    sample_seconds: float | None = None


class Sensor(NamedTuple):
    name: str
    file: Path
    is_counter: bool
    # The seconds over which each reading is averaged.
    window: float = 0.0
    accuracy_percent: float | None = None
    sample_seconds: float | None = None

    def read(self) -> float | None:
        """Return joules from a counter, whose file reads `123 J 456 us`, or else watts."""
        number = re.match(r"[0-9]{1,20}\b", read(self.file) or "")
        if not number or not (value := int(number[0])):
            return None
        return value if self.is_counter else value / 1e6 if value < _UNKNOWN * 1000 else None


def _cray_sensor(root: Path) -> Sensor | None:
    folder = root / "sys/cray/pm_counters"
    if read(folder / "energy") is None:
        return None
    hertz = read_number(folder / "raw_scan_hz")
    return Sensor("pm_counters", folder / "energy", True, sample_seconds=1 / hertz if hertz else None)


def _is_whole_node(hwmon: Path, folder: Path) -> bool:
    measured = [each.name for each in hwmon.glob("device/measures/*")]
    return (
        read(folder / "name") == "power_meter"
        and read(folder / "power1_is_battery") != "1"
        and not _PART_OF_A_NODE.search(read(folder / "power1_oem_info") or "")
        and (not measured or any(name.startswith(_WHOLE_SYSTEM) for name in measured))
    )


def _error_percent(accuracy: str | None) -> float | None:
    """Return the error of a meter whose accuracy reads `97.500%`. The second number counts thousandths."""
    match = re.fullmatch(r"([5-9][0-9])\.([0-9]{1,3})%", accuracy or "")
    return round(100 - int(match[1]) - int(match[2]) / 1000, 3) if match else None


def _acpi_sensor(root: Path) -> Sensor | None:
    # Newer kernels have the files in the hwmon folder itself, and older ones in that of its device.
    places = ((hwmon, hwmon / place) for hwmon in root.glob("sys/class/hwmon/*") for place in (".", "device"))
    folders = [each for hwmon, each in places if _is_whole_node(hwmon, each) and (each / "power1_average").exists()]
    # Nothing says whether several meters measure the same power or parts of it.
    if len(folders) != 1:
        return None
    [folder] = folders
    window = (read_number(folder / "power1_average_interval") or 0) / 1000
    return Sensor(
        "power_meter", folder / "power1_average", False, window, _error_percent(read(folder / "power1_accuracy"))
    )


def find_sensor(root: Path) -> Sensor | None:
    """Return the meter of the whole node. RAPL, Grace's rails and the GPUs' sensors each measure only a part."""
    try:
        return _cray_sensor(root) or _acpi_sensor(root)
    except OSError:
        return None


def node_power(host: str, sensor: Sensor, readings: list[Reading], start: float, end: float) -> NodePower:
    average, error = None, None
    if readings[1:] and len({each.value for each in readings}) == 1:
        # Linux repeats the last value if the firmware fails.
        error = "Its reading never changed."
    elif not sensor.is_counter:
        average = average_of_power(readings, start, end, sensor.window)
    elif any(later.value < earlier.value for earlier, later in pairwise(readings)):
        error = "Its counter was reset."
    else:
        average = average_of_energy(readings, start, end)
    if not (average or error):
        is_slow = readings[1:] and sensor.window
        error = f"It averages over {sensor.window:g} s." if is_slow else "It gave fewer than two readings."
    return NodePower(host, sensor.name, average, error, sensor.accuracy_percent, sensor.sample_seconds)


class NodeMeter:
    """Watches the node under `root` for the length of a `with` block. With None it does nothing."""

    def __init__(self, root: Path | None) -> None:
        self._root, self._start = root, 0.0
        self._sensor: Sensor | None = None
        self._readings: list[Reading] = []
        self._is_stopped = threading.Event()

    def __enter__(self) -> Self:
        if self._root:
            try:
                threading.Thread(target=self._watch, args=(self._root,), daemon=True).start()
            except RuntimeError:  # The limit on threads has been reached.
                self._root = None
        return self

    def __exit__(self, *error: object) -> None:
        self._is_stopped.set()

    def begin(self) -> None:
        """Mark the start of the timed solve. Each node uses its own clock, so the nodes' clocks need not agree."""
        self._start = time.monotonic()

    def power(self, host: str, seconds: float) -> NodePower | None:
        """Return the power over the first `seconds` of the solve, or None if no meter was found."""
        return self._sensor and node_power(host, self._sensor, self._readings[:], self._start, self._start + seconds)

    def _watch(self, root: Path) -> None:
        # A short solve ends before the first reading, and so costs nothing.
        if self._is_stopped.wait(_SAMPLE_SECONDS) or not _watching.acquire(blocking=False):
            return
        try:
            self._sensor = sensor = find_sensor(root)
            first = time.monotonic()
            while sensor:
                if (value := sensor.read()) is not None:
                    self._readings.append(Reading(time.monotonic(), value))
                # The readings keep their spacing, however long each takes.
                if self._is_stopped.wait(_SAMPLE_SECONDS - (time.monotonic() - first) % _SAMPLE_SECONDS):
                    break
        finally:
            _watching.release()
