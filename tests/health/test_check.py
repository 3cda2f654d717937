"""`linproof check` and `nvidia-healthmon` on a live node, which is a stand-in."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from nodes import HANGS, UNCORRECTED, WARM, Node, faults, passed, policy, requirement, skipped, unmet, xid
from support import BIN, command, finding, linproof, processes_marked, wait_for

from linproof import check

HEALTHMON = BIN / "nvidia-healthmon"


def test_a_healthy_node_passes_and_its_readings_are_in_their_units():
    node = Node({}, {})
    report = node.document("check")
    assert report["findings"] == []
    readings = report["machine"]["gpus"][1]["readings"]
    expected = {"power_watts": 71.5, "min_power_limit_watts": 200, "temperature": 35, "slowdown_margin": -2}
    expected |= {"nvlinks_up": 18, "fabric_status": "Success", "bar1_bytes": 1 << 37, "double_bit_pages": None}
    assert {name: readings[name] for name in expected} == expected
    assert (report["verdict"], unmet(report), requirement(report, "temperature")["asked_of"]) == ("passed", [], 2)
    assert (requirement(report, "retired-pages"), skipped(report, "retired-pages")) == (None, [])
    heading, *lines, last = node.linproof("check").stdout.splitlines()
    assert (heading.split(), last[:8]) == (["requirement", "required", "measured", "status"], "Passed: ")
    assert not any("skipped" in line for line in lines)


def test_a_passive_check_loads_nothing_that_computes():
    done = command(sys.executable, "-X", "importtime", "-m", "linproof", "check", env=Node({}).with_cupy().env)
    assert "linproof.health.rules" in done.stderr
    assert not re.search(r"\| +(cupy|numpy|mpi4py)$", done.stderr, re.MULTILINE)


def test_an_old_driver_is_read_through_its_older_calls():
    missing = {"error": 13}
    old = {"TemperatureV": missing, "Temperature 0": 91, "MarginTemperature": missing, "TemperatureThreshold 1": 89}
    old |= {"CurrentClocksEventReasons": missing, "CurrentClocksThrottleReasons": 0x40}
    old |= {"RetiredPages 0": list(range(63)), "RetiredPages 1": [], "ValidateInforom": {"error": 14}}
    report = Node(old | {"RemappedRows": {"error": 4}}).document("check", status=1)
    assert faults(report) == [
        "gpu-throttled fail 0",
        "gpu-too-hot fail 0",
        "inforom-corrupt warn 0",
        "pages-retired fail 0",
    ]
    assert skipped(report, "row-remapping") == ["NVML says: Insufficient Permissions. It needs root."]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("driver", "fields"),
    [
        ("570.172.08", [None] * 3),
        ("575.57.08", [251, 252, 253]),
        ("580.65.06", [251, 252, 253]),
        ("580.105.08", [269, 270, 271]),
    ],
)
def test_slowdown_times_are_read_from_the_right_fields_for_each_driver(driver, fields):
    node = Node({f"field {number}": number for number in range(251, 274)})
    [gpu] = node.document("check", env={"STAND_IN_DRIVER": driver})["machine"]["gpus"]
    assert [gpu["readings"][name] for name in ("sw_thermal_ns", "hw_thermal_ns", "power_brake_ns")] == fields


def test_answers_that_are_easily_misread():
    mps = {"pids": [7], "mps_pids": [999_999_999]}
    refused_then_zero = {"TemperatureThreshold 1": {"error": 4}, "TemperatureThreshold 2": 0}
    joining = {"GpuFabricInfoV": {"state": 2}, "ComputeRunningProcesses": {"error": 13}}
    node = Node(mps | refused_then_zero, joining)
    node.write({"proc/7/comm": "nvidia-cuda-mps"})
    first, second = node.document("check")["machine"]["gpus"]
    assert (first["processes"], first["readings"]["unread"]["max_memory_temperature"]) == (
        [999_999_999],
        "Not Supported",
    )
    assert (second["processes"], second["readings"]["fabric_status"]) == (None, None)


def test_a_lost_gpu_is_named_by_the_serial_it_had_and_hides_no_other():
    node = Node({}, {}, {})
    node.linproof("check")
    node.become({"lost": True}, UNCORRECTED, {"PowerUsage": {"error": 15}})
    report = node.document("check", status=1)
    assert faults(report) == ["ecc-uncorrected fail 1", "gpu-lost fail 0", "gpu-lost fail 2"]
    assert "serial 1650000" in report["findings"][0]["subject"]


def test_a_node_that_should_have_gpus_and_shows_none_fails():
    unloaded = {"STAND_IN_ERROR": "Driver Not Loaded"}
    assert Node().linproof("check", env=unloaded).stdout.splitlines()[-1].startswith("No GPU was checked")
    assert faults(Node().document("check", policy("[node]\ngpus = 2"), env=unloaded, status=1)) == [
        "driver-missing fail"
    ]
    assert faults(Node(on_bus=2).document("check", env=unloaded, status=1)) == ["driver-missing fail"]


@pytest.mark.parametrize(
    ("gpus", "env", "expected"),
    [
        ([HANGS, UNCORRECTED], {}, ["driver-stuck fail 0", "ecc-uncorrected fail 1"]),
        ([{}], {"STAND_IN_ERROR": "hang"}, ["driver-stuck fail"]),
    ],
)
@pytest.mark.timing
def test_a_stuck_call_ends_at_the_deadline(gpus, env, expected):
    report = Node(*gpus).document("check", "--timeout=2", env=env | {"LINPROOF_TEST": "stuck"}, status=1)
    assert faults(report) == expected
    wait_for(lambda: not processes_marked("stuck"))


@pytest.mark.timing
def test_a_gpu_with_a_stuck_probe_is_not_probed_again():
    """The script imitates a probe that cannot be killed. Every check on this machine sees it, so it runs alone."""
    script = "import time, linproof.hardware.deadline as d; d.name_thread(0, 1); print(flush=True); time.sleep(60)"
    node = Node({}, HANGS)
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as stuck:
        try:
            stuck.stdout.readline()
            command("sleep", 2.2)
            report = node.document("check", "--timeout=1h", status=1)
        finally:
            stuck.kill()
    assert faults(report) == ["driver-stuck fail 1"]
    assert f"process {stuck.pid}" in finding(report, "driver-stuck")["evidence"]
    assert "temperature" in passed(report)


@pytest.mark.slow
def test_counters_are_remembered_for_one_boot_and_a_repair_is_acknowledged():
    node = Node({"field 162": 5}, {})
    assert faults(node.document("check")) == []
    node.become({"field 162": 6}, {"PcieReplayCounter": 900}, seconds_later=120)
    assert faults(node.document("check", status=1)) == ["nvlink-errors fail 0", "pcie-replays warn 1"]
    node.become({"field 162": 6}, {"PcieReplayCounter": 900}, seconds_later=120)
    assert faults(node.document("check", status=1)) == ["nvlink-errors fail 0"]
    assert faults(node.document("check", "--acknowledge")) == faults(node.document("check")) == []
    node.become({"field 162": 7}, {}, seconds_later=120)
    assert faults(node.document("check", status=1)) == ["nvlink-errors fail 0"]
    node.write({"proc/sys/kernel/random/boot_id": "second"})
    assert faults(node.document("check")) == []


@pytest.mark.slow
def test_an_xid_stands_until_it_is_acknowledged_even_if_the_log_has_moved_on():
    node = Node({}, UNCORRECTED)
    node.log(xid(0, 119), xid(1, 48), xid(0, 13))
    before = ["ecc-uncorrected fail 1", "xid-hardware fail 0", "xid-hardware fail 1"]
    assert faults(node.document("check", status=1)) == before
    node.write({"dev/kmsg": ""})
    assert faults(node.document("check", status=1)) == before
    node.linproof("check", "--acknowledge", "--gpus=1650001")
    assert faults(node.document("check", status=1)) == ["xid-hardware fail 0"]
    assert node.document("check", "--acknowledge")["findings"] == []
    node.log(xid(0, 119))
    assert faults(node.document("check", status=1)) == ["xid-hardware fail 0"]


@pytest.mark.slow
def test_a_damaged_or_unwritable_state_stops_no_check():
    node = Node({})
    node.linproof("check")
    [history] = Path("state").glob("*/history.json")
    history.write_text('{"boot_id": "fi')
    assert "temperature" in passed(node.document("check"))
    assert skipped(node.document("check", env={"LINPROOF_STATE": "/proc/none"}), "history")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["1", "GPU-1", "1650001", "00000000:E1:00.0", "0000:e1:00.0", "e1:00.0"])
def test_a_gpu_is_chosen_by_any_of_its_names(name):
    assert faults(Node(UNCORRECTED, WARM).document("check", "--gpus", name)) == ["gpu-too-hot warn 1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", ["--gpus=7", "--gpus=", "--level=deep", "--timeout=0", "--timeout=2h", "--acknowledge --machine=x"]
)
def test_bad_usage(arguments):
    done = Node({}).linproof("check", *arguments.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert "fix: " in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "status", "state"), [({}, 0, "OK"), (WARM, 1, "WARNING"), (UNCORRECTED, 2, "CRITICAL")]
)
def test_nagios(gpu, status, state):
    done = Node({}, gpu | {"Serial": "a|b"}).linproof("check", "--nagios")
    assert (done.returncode, done.stdout.count("|")) == (status, 1)
    words, data = done.stdout.splitlines()[0].split(" | ")
    assert words.startswith(f"GPU {state}: ")
    assert all(re.fullmatch(r"\w{1,19}=[0-9.]+(%|B|c)?(;[0-9]*)*", each) for each in data.split())
    assert "gpu0_temp=35" in data.split()


@pytest.mark.slow
@pytest.mark.parametrize("mistake", ["--no-such-flag", "--level=deep"])
def test_a_usage_error_is_unknown_for_nagios_and_does_not_fail_a_prolog(mistake):
    done = linproof("check", "--nagios", mistake)
    assert (done.returncode, done.stdout[:13]) == (3, "GPU UNKNOWN: ")
    done = linproof("check", "--prolog", mistake, env={"SLURM_JOB_GPUS": "0"})
    assert (done.returncode, done.stdout) == (0, "")
    assert "not checked" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "reason"),
    [
        ({}, ""),
        ({"SLURM_JOB_GPUS": "0,1"}, ""),
        ({"SLURM_JOB_GPUS": "0,2"}, "linproof: GPU 2 serial 1650002: Xid 48, ecc-uncorrected\n"),
        ({"CUDA_VISIBLE_DEVICES": "2"}, "linproof: GPU 2 serial 1650002: Xid 48, ecc-uncorrected\n"),
        ({"SLURM_JOB_GPUS": "9"}, "linproof: node: gpus-missing\n"),
        ({"SLURM_JOB_GPUS": "0,9"}, "linproof: node: gpus-missing\n"),
    ],
)
def test_a_prolog_judges_only_the_jobs_gpus_and_fails_only_on_hardware(job, reason):
    node = Node(WARM, {"pids": [999_999_999], "mode": 2}, UNCORRECTED, HANGS)
    node.log(xid(2, 48))
    done = node.linproof("check", "--prolog", "--timeout=1h", env=job)
    assert (done.returncode, done.stdout) == (int(bool(reason)), reason)


def test_a_prolog_for_a_job_without_gpus_reads_nothing_and_says_so_in_python():
    done = Node(HANGS).linproof("check", "--prolog", "--timeout=1h", "--json=report.json")
    assert (done.returncode, done.stdout, done.stderr, Path("report.json").exists()) == (0, "", "", False)
    report = check(prolog=True)
    assert (report.verdict, report.findings, report.machine.gpus) == ("incomplete", (), ())
    assert [each.reason for each in report.skipped] == ["The job has no GPUs."]


def test_a_load_sensor_reports_a_mistake_in_the_policy_only_once():
    done = Node({}).linproof("check", "--load-sensor", policy("[gpu]\necc_mode = true"), input="\n\n\n")
    assert (done.stdout.count(":gpu_healthy:1\n"), done.stderr.count("error: ")) == (3, 1)


def test_grid_engines_load_sensor():
    node = Node({}, {"pids": [999_999_999]}, UNCORRECTED)
    Path("sensor").write_text(linproof("config", "--emit=load-sensor").stdout)
    done = command("sh", "sensor", input="\n\nquit\n\n", env=node.env)
    host = os.uname().nodename
    assert done.stdout == f"begin\n{host}:gpu_healthy:2\n{host}:gpu_free:1\n{host}:gpu_fault:1\nend\n" * 2


def test_healthmon_takes_its_ini_file_and_flags():
    node = Node({}, {"MaxPcieLinkWidth": 8, "CurrPcieLinkWidth": 8})
    ini = "; ours\n[global]\ndevices.tesla.count = 2\n"
    ini += "[H100 80GB HBM3]\n pci.width = 16 ; lanes\ntemperature.warn=35\npci.gem=5"
    Path("healthmon.ini").write_text(ini)
    done = command(HEALTHMON, "-c", "healthmon.ini", "-v", "-l", "log", env=node.env)
    assert (done.returncode, Path("log").read_text()) == (1, done.stdout)
    assert "maximum width is 8" in done.stdout
    assert "warns from 35 C" in done.stdout
    assert "Did you mean pci.gen?" in done.stderr
    assert command(HEALTHMON, "-q", "-c", "healthmon.ini", "-i", "0", env=node.env).returncode == 0
    assert "1650001" in command(HEALTHMON, "-L", env=node.env).stdout


def test_healthmon_as_nhc_calls_it_is_incomplete_without_cupy_and_keeps_the_node_in_service():
    done = command(HEALTHMON, "-e", "-v", env=Node({}).without_cupy().env)
    assert (done.returncode, done.stdout.splitlines()[-1].partition(":")[0]) == (0, "Incomplete")
    [gap] = re.findall(r"^not shown: (.*?): .*CuPy is not installed", done.stdout, re.MULTILINE)
    assert gap == "host-bandwidth, pcie-under-load, solve"


@pytest.mark.timing
def test_healthmon_as_nhc_calls_it_runs_the_quick_tests():
    policy('[node]\nskip = ["solve"]')  # The stand-in for CuPy cannot solve.
    done = command(HEALTHMON, "-e", "-v", env=Node({}, {}, {}).with_cupy().env | {"LINPROOF_POLICY": "policy.toml"})
    assert (done.returncode, done.stdout.splitlines()[-1].partition(":")[0]) == (0, "Passed")
    assert re.search(r"^passed: .*, pcie-under-load, host-bandwidth, peer-bandwidth$", done.stdout, re.MULTILINE)
    slowest = re.findall(r"^peer-bandwidth to GPU \d \(slowest\) +(\d) +[\d,.]+ GB/s$", done.stdout, re.MULTILINE)
    assert (slowest, done.stdout.count("peer-bandwidth to GPU")) == (["0", "1", "2"], 3)
    assert done.stdout.count("peer-bandwidth to and from GPU") == 2  # Each pair is copied both ways once.
    assert re.findall(r"^pcie-under-load +(\d) +generation 5$", done.stdout, re.MULTILINE) == ["0", "1", "2"]
