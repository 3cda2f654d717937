"""Rules for temperatures, and for clocks that are slowed down by heat or power."""

from linproof.hardware.readings import ClockEvent, Readings
from linproof.health.rules.views import Answers, Fault, GpuView, Measured, Rule

_NEAR_DEGREES = 5
COOLING = "Check the fans or pump, the inlet temperature, and the heat sink's seating."
POWER = "Check the power supplies, their feeds and the GPU's cables."
_SLOWDOWNS = {
    ClockEvent.HW_THERMAL: "hardware thermal slowdown",
    ClockEvent.HW_POWER_BRAKE: "power brake",
    ClockEvent.HW_SLOWDOWN: "hardware slowdown",
    ClockEvent.SW_THERMAL: "software thermal slowdown",
}


def default_warning_degrees(readings: Readings) -> int | None:
    """Return the temperature, in C, from which a GPU is near its operating maximum."""
    if readings.temperature is not None and readings.margin is not None and readings.slowdown_margin is not None:
        return readings.temperature + readings.margin - (readings.least_margin or 0) - _NEAR_DEGREES
    most = readings.max_temperature or readings.slowdown_temperature
    return most and most - _NEAR_DEGREES


def _temperature(view: GpuView) -> Answers:
    readings, degrees = view.readings, view.need("temperature")
    if readings.margin is not None and readings.slowdown_margin is not None:
        to_slowdown = readings.margin - readings.slowdown_margin
    else:
        to_slowdown = view.need("slowdown_temperature") - degrees
    yield Measured(f"{degrees} C", degrees)
    limit, near = view.policy.warn_temperature, default_warning_degrees(readings)
    if to_slowdown <= 0:
        yield Fault("gpu-too-hot", "fail", f"It is at {degrees} C, where the hardware slows it down.", COOLING)
    elif limit and degrees >= limit:
        yield Fault("gpu-too-hot", "warn", f"It is at {degrees} C, and the policy warns from {limit:g} C.", COOLING)
    elif not limit and near and degrees >= near:
        evidence = f"It is at {degrees} C, and its operating maximum is {near + _NEAR_DEGREES} C."
        yield Fault("gpu-too-hot", "warn", evidence, COOLING)


def _memory_temperature(view: GpuView) -> Answers:
    degrees, most = view.need("memory_temperature"), view.need("max_memory_temperature")
    if degrees >= most - _NEAR_DEGREES:
        yield Fault("memory-too-hot", "warn", f"Its memory is at {degrees} C, and the limit is {most} C.", COOLING)


def _clock_events(view: GpuView) -> Answers:
    events = view.need("clock_events")
    yield Measured(", ".join(words for bit, words in _SLOWDOWNS.items() if events & bit) or "none")
    if events & ClockEvent.HW_THERMAL:
        yield Fault("gpu-throttled", "fail", "Heat holds its clocks down (hardware thermal slowdown).", COOLING)
    elif events & ClockEvent.HW_POWER_BRAKE:
        yield Fault("gpu-throttled", "fail", "The server's power brake holds its clocks down.", POWER)
    elif events & ClockEvent.HW_SLOWDOWN and view.readings.slowdown_lasts is not False:
        lasts = view.readings.slowdown_lasts
        evidence = "A hardware slowdown halves its clocks" + (", and persists." if lasts else ", for an unknown time.")
        yield Fault("gpu-throttled", "fail" if lasts else "warn", evidence, f"{COOLING} {POWER}")
    elif events & ClockEvent.SW_THERMAL:
        yield Fault("gpu-throttled", "warn", "The driver lowers its clocks to keep it cool.", COOLING)


def _past_slowdowns(view: GpuView) -> Answers:
    for counter, cause, fix in (("hw_thermal_ns", "Heat", COOLING), ("power_brake_ns", "The power brake", POWER)):
        # Shorter slowdowns are normal while the clocks change.
        if (seconds := view.per_minute(counter) / 1e9) >= 0.1:
            evidence = f"{cause} has held its clocks down for {seconds:.1f} s a minute since an earlier check."
            yield Fault("gpu-was-throttled", "warn", evidence, fix)


RULES = {
    "temperature": Rule(_temperature, "below the slowdown point", is_essential=lambda view: True),
    "memory-temperature": Rule(_memory_temperature),
    "clock-events": Rule(_clock_events, "no hardware slowdown", is_essential=lambda view: True),
    "past-slowdowns": Rule(_past_slowdowns),
}
