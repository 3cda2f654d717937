"""A node's own power meter. The files are stand-ins, written as the kernel's driver and HPE's manual describe them."""

import os
import threading
import time
from pathlib import Path

import pytest
from support import wait_for

from linproof.backends.comm.base import ONE_BY_ONE
from linproof.backends.cpu.backend import CpuBackend
from linproof.hardware import node_meter
from linproof.hardware.node_meter import NodeMeter, Sensor, find_sensor, node_power
from linproof.hardware.power_average import PowerAverage, Reading
from linproof.hpl import runner
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.planner import make_plan
from linproof.launch.resources import own_resources

ROOT = Path("root")


def write(folder, **files):
    (ROOT / folder).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (ROOT / folder / name).write_text(f"{text}\n")


def acpi(folder="hwmon1", **files):
    usual = {"name": "power_meter", "power1_average": 812_000_000, "power1_average_interval": 2000}
    write(f"sys/class/hwmon/{folder}", **usual | files)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(node_meter, "_SAMPLE_SECONDS", 0.005)
    yield
    wait_for(lambda: not node_meter._watching.locked())


@pytest.mark.parametrize("folder", ["hwmon1", "hwmon1/device"])
def test_an_acpi_meter_on_a_new_or_an_old_kernel(folder):
    write("sys/class/hwmon/hwmon0", name="amdgpu", power1_average=300_000_000)
    write("sys/class/hwmon/hwmon1/device/measures/LNXSYBUS:00")
    acpi(folder, power1_accuracy="97.50%", power1_oem_info="Intel(R) Node Manager")
    sensor = find_sensor(ROOT)
    # The kernel prints 97,050 thousandths in this way.
    assert (sensor.read(), sensor.window, sensor.accuracy_percent) == (812, 2, 2.95)
    for unknown in (4_294_967_295_000, 0, "", "error"):
        acpi(folder, power1_average=unknown)
        assert sensor.read() is None


def test_crays_counter_comes_first():
    acpi()
    write("sys/cray/pm_counters", energy="123456 J 1798280759550524 us", raw_scan_hz=10)
    sensor = find_sensor(ROOT)
    assert (sensor.read(), sensor.is_counter, sensor.sample_seconds) == (123_456, True, 0.1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: write("sys/class/powercap/intel-rapl:0", name="package-0", energy_uj=5),
        lambda: acpi(power1_oem_info="Module Power Socket 0"),
        lambda: acpi(power1_is_battery=1),
        lambda: (acpi(), write("sys/class/hwmon/hwmon1/device/measures/LNXCPU:00")),
        lambda: (acpi(), acpi("hwmon2")),
    ],
    ids=["RAPL", "Grace", "battery", "one device", "two meters"],
)
def test_a_part_of_a_node_is_not_the_node(make):
    make()
    assert find_sensor(ROOT) is None


@pytest.mark.parametrize(
    ("is_counter", "window", "values", "expected"),
    [
        (True, 0, [1000, 1700, 2600], PowerAverage(800, 3, 1, 1, 0)),
        (False, 0, [600, 700, 1100], PowerAverage(800, 3, 1, 1, 0)),
        (True, 0, [1000, 1700, 5], "Its counter was reset."),
        (False, 0, [600, 600, 600], "Its reading never changed."),
        (False, 300, [600, 601, 602], "It averages over 300 s."),
        (False, 0, [600], "It gave fewer than two readings."),
    ],
)
def test_readings_give_an_average_or_the_reason_for_none(is_counter, window, values, expected):
    readings = [Reading(second, value) for second, value in enumerate(values, 1)]
    power = node_power("n0", Sensor("meter", ROOT, is_counter, window), readings, 0, 3)
    assert (power.average or power.error) == expected


def test_a_meter_that_hangs_delays_nothing_and_is_not_asked_again(quick):
    acpi()
    file = ROOT / "sys/class/hwmon/hwmon1/power1_average"
    file.unlink()
    os.mkfifo(file)
    threads = threading.active_count()
    with NodeMeter(ROOT) as meter:
        wait_for(lambda: meter.power("n0", 1))
    assert meter.power("n0", 1).error == "It gave fewer than two readings."
    with NodeMeter(ROOT) as second:
        wait_for(lambda: threading.active_count() <= threads + 1)
    assert second.power("n0", 1) is None
    file.write_text("1\n")


def test_a_solve_stores_its_nodes_power(quick, monkeypatch):
    resources = own_resources({})
    plan = make_plan(RunOptions.parse(size=50, device="cpu", ranks=1, here=True).with_dat(), [resources])
    acpi(power1_average_interval=1)
    monkeypatch.setenv("LINPROOF_SYSROOT", str(ROOT))
    counts = []

    def read(sensor):
        counts.append(None)
        return 800 + len(counts) % 2

    def on_progress(stage, done):
        # The solve lasts until the meter has been read often enough.
        enough = len(counts) + 6
        while stage == "solving" and len(counts) < enough:
            time.sleep(0.005)

    monkeypatch.setattr(Sensor, "read", read)
    solver = runner.ProblemRunner(plan, CpuBackend(1), resources, None)
    [power] = solver.run(next(iter(plan.dat.tests())), ONE_BY_ONE, 16.0, on_progress).node_power
    assert (power.host, power.meter, 800 < power.average.watts < 801) == (resources.host, "power_meter", True)
