"""Measuring a GPU's energy, power and clocks while this process loads it.

Every call to the driver is made in a thread, so a call that hangs costs the figures and not the work.
"""

import threading
import time
from collections.abc import Iterable
from functools import reduce
from operator import or_
from statistics import fmean
from typing import NamedTuple, Self

import pynvml

from linproof.hardware.nvidia import nvml

_SAMPLE_SECONDS = 0.25
# How long the caller waits for the readings at either end.
_ANSWER_SECONDS = 2.0
# The GPUs that did not answer in time. They are not asked again, so that a run of many tests waits only once.
_silent: set[str] = set()


class Limits(NamedTuple):
    """The settings that bound a GPU's speed."""

    vbios: str | None = None
    power_limit_watts: float | None = None
    max_memory_clock_mhz: int | None = None


class Sample(NamedTuple):
    """A GPU's state at one moment, or over a time: the means, the highest temperature, and all clock events."""

    watts: float | None = None
    clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    temperature: float | None = None
    clock_events: int = 0


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(fmean(known), 1) if known else None


def _merged(samples: list[Sample]) -> Sample:
    return Sample(
        _mean(each.watts for each in samples),
        _mean(each.clock_mhz for each in samples),
        _mean(each.memory_clock_mhz for each in samples),
        max((each.temperature for each in samples if each.temperature is not None), default=None),
        reduce(or_, (each.clock_events for each in samples), 0),
    )


def _sample(device: nvml.Device) -> Sample:
    """Read the sensors, and no error counters, which take the driver longer. Old drivers lack the newer calls."""
    milliwatts, sensor = device.get("PowerUsage"), pynvml.NVML_TEMPERATURE_GPU
    return Sample(
        milliwatts and milliwatts / 1000,
        device.get("ClockInfo", pynvml.NVML_CLOCK_SM),
        device.get("ClockInfo", pynvml.NVML_CLOCK_MEM),
        device.get("TemperatureV", sensor) or device.get("Temperature", sensor),
        device.get("CurrentClocksEventReasons") or device.get("CurrentClocksThrottleReasons") or 0,
    )


class Meter:
    """Watches one board for the length of a `with` block. What the driver does not give stays None."""

    def __init__(self, uuid: str | None) -> None:
        self.limits = Limits()
        # The energy that the board used, once the block has ended. GPUs before Volta do not count it.
        self.joules: float | None = None
        self._uuid = None if uuid in _silent else uuid
        self._samples: list[tuple[float, Sample]] = []
        self._last = Sample()
        self._is_ready, self._is_stopped, self._is_done = (threading.Event() for _ in range(3))

    def __enter__(self) -> Self:
        if self._uuid:
            threading.Thread(target=self._watch, args=(self._uuid,), daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._is_stopped.set()
        self._wait_for(self._is_done)

    def wait_until_ready(self) -> None:
        """Wait for the first readings, so that the energy counts from now on."""
        self._wait_for(self._is_ready)

    def since(self, start: float) -> Sample:
        """Return the board's state from this Unix time until now."""
        return _merged([sample for moment, sample in self._samples if moment >= start])

    def overall(self) -> Sample:
        """Return the board's state while it was watched, or just afterwards if that was too short for a sample."""
        return _merged([sample for _, sample in self._samples] or [self._last])

    def _wait_for(self, event: threading.Event) -> None:
        if self._uuid and not event.wait(_ANSWER_SECONDS):
            _silent.add(self._uuid)
            self._uuid = None

    def _watch(self, uuid: str) -> None:
        try:
            if device := nvml.open_by_uuid(uuid):
                self._read(device)
        finally:
            self._is_ready.set()
            self._is_done.set()

    def _read(self, device: nvml.Device) -> None:
        limit, memory_clock = device.get("EnforcedPowerLimit"), device.get("MaxClockInfo", pynvml.NVML_CLOCK_MEM)
        self.limits = Limits(device.get("VbiosVersion"), limit and limit / 1000, memory_clock)
        before = device.get("TotalEnergyConsumption")
        self._is_ready.set()
        while not self._is_stopped.wait(_SAMPLE_SECONDS):
            self._samples.append((time.time(), _sample(device)))
        after = device.get("TotalEnergyConsumption")
        # If the caller gave up waiting, the counter was read too late.
        if self._uuid and before and after and after > before:
            self.joules = (after - before) / 1000
        if not self._samples:
            self._last = _sample(device)
