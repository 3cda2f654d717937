"""Burns of a real GPU, which must be idle and sound."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import pytest
from burns import burning, failures, stored_runs
from nodes import policy, requirement, unmet
from running import measurements_of
from support import document, linproof, wait_for

from linproof.hardware.machine import Gpu
from linproof.hardware.nvidia import nvml
from linproof.workloads.link_bandwidth import LinkBandwidth, LinkEnd, LinkPort
from linproof.workloads.power_swing import PowerSwing

pytestmark = pytest.mark.gpu
RIVAL = "import cupy\na = cupy.ones((8192, 8192))\nwhile True: (a @ a).sum().get()"
STRAY = """import cupy
cupy.RawKernel('extern "C" __global__ void stray(int *p) { *p = 1; }', "stray")((1,), (1,), (cupy.uint64(8),))
cupy.cuda.Device().synchronize()"""


@pytest.mark.slow
def test_two_minutes_of_every_workload_give_no_alarm_near_the_power_limit():
    with burning("--here", "--duration=2m") as burn:
        burn.process.wait(300)
        report = burn.report(0)
    unit, solves = report["units"][0], stored_runs(load="gpu")
    watts = fmean(each["watts"] for each in solves)
    print(linproof("report", "out").stdout, f"Linpack's mean power: {watts:.0f} W")
    assert [each for each in report["findings"] if each["severity"] != "info"] == []
    assert (unit["slow_runs"], watts > 0.9 * unit["power_limit_watts"]) == ([], True)
    assert len(unit["digests"]) == len({each["numerics"] for each in solves}) > 1
    assert {"gemm", "power-swing", "gpu-memory", "host"} <= {each["load"] for each in stored_runs()}

    mixed = stored_runs(load="gpu-mixed")
    assert len({each["digest"] for each in mixed}) == len({each["numerics"] for each in mixed}) < len(mixed)
    assert all(2 <= each["iterations"] <= 5 and 0 < each["lu_share"] < 1 for each in mixed)
    assert [requirement(report, name)["status"] for name in ("gpu-mixed-solves", "gpu-mixed-speed")] == ["met"] * 2


def test_the_power_swings_between_idle_and_full():
    assert not nvml.start()
    device, watts = nvml.open_gpu(0), []
    with ThreadPoolExecutor() as pool:
        running = pool.submit(measurements_of, PowerSwing(), Gpu(0, device.get("UUID")))
        while not running.done():
            watts.append(device.field("POWER_INSTANT") / 1000)
            time.sleep(0.02)
    [made] = running.result()
    during = watts[next(at for at, each in enumerate(watts) if each > 0.8 * max(watts)) : -50]
    print(f"{made.value} swings between {min(during):.0f} and {max(during):.0f} W")
    assert (made.wrong, made.error, made.value >= 15, min(during) < 0.4 * max(during)) == (None, None, True, True)


@pytest.mark.slow
def test_a_burn_measures_what_the_policy_asks_and_a_stricter_one_fails_it():
    floors = "[gpu]\nhost_bandwidth = {{ fail = {0} }}\nmemory_bandwidth = {{ fail = {0} }}\n"
    floors += "linpack_gflops = {{ fail = {0} }}\n[node]\nlinpack_gflops = {{ fail = {0} }}\nhours_under_load = 0.005"
    with burning("--here", "--workloads=linpack,memory,host", policy(floors.format(1))) as burn:
        burn.process.wait(300)
        report = burn.report(0)
    names = ["gpu-linpack", "host-bandwidth", "memory-bandwidth", "node-linpack"]
    print(*(requirement(report, name) for name in names), sep="\n")
    assert {requirement(report, name)["source"] for name in (*names, "hours-under-load")} == {"policy"}
    stricter = unmet(document("report", "out", policy(floors.format(1e9)), status=1))
    assert [each for each in stricter if each.endswith("failed")] == [f"{name} failed" for name in names]


def test_nvmls_events_give_the_xid_of_a_program_that_writes_out_of_bounds():
    assert not nvml.start()
    events = nvml.open_gpu(0).xid_events()
    assert events.take() == ([], True)
    assert (
        "cudaErrorIllegalAddress"
        in subprocess.run([sys.executable, "-c", STRAY], capture_output=True, text=True).stderr
    )
    assert set(wait_for(lambda: events.take()[0], 10)) <= {13, 31, 43}


@pytest.mark.slow
def test_the_runs_beside_a_rival_are_flagged():
    with burning("--here", "--duration=1m", "--workloads=linpack") as burn:
        wait_for(lambda: len(stored_runs(load="gpu")) >= 4, 120)
        with subprocess.Popen([sys.executable, "-c", RIVAL]) as rival:
            began = time.time()
            try:
                burn.ending(300)
            finally:
                rival.kill()
    report = json.loads(burn.out)
    unit = report["units"][0]
    beside = {each["at"] for each in stored_runs(gpu=unit["uuid"]) if each["started"] > began + 5}
    assert beside and beside <= {each["at"] for each in unit["slow_runs"]}
    assert {"gpu-shared", "unsteady"} & {each["id"] for each in report["findings"]}
    assert not any("corruption" in each for each in failures(report))


def test_a_link_is_measured_over_nccl():
    """Two ranks on one GPU, which NCCL takes for two hosts."""
    gpu = document("inventory")["machine"]["gpus"][0]["uuid"]
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    ends = tuple(LinkEnd(gpu, loopback | {"NCCL_HOSTID": host}) for host in "ab")
    [made] = measurements_of(LinkBandwidth(ports=(LinkPort(""),), ends=ends, timeout=60))
    assert (made.error, made.value > 0, made.wrong, "NCCL" in made.hardware) == (None, True, None, True)
