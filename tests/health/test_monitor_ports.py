"""RDMA ports in the monitor's metrics and in a drain's reason. The ports are files, as Linux shows them."""

import json
import os
from pathlib import Path

import pytest
from monitoring import add_port, set_port, values
from nodes import Node, policy, write_tree
from support import command, shared

from linproof.hardware import deadline
from linproof.hardware.nvidia import nvml
from linproof.hardware.port_counters import read_port_numbers
from linproof.hardware.snapshot import SnapshotOptions
from linproof.health import passive
from linproof.health.draining import drain_reason
from linproof.health.monitor import prometheus, rdma
from linproof.health.monitor.sampling import Sampler
from linproof.health.results import Health
from linproof.health.rules.judge import judge
from linproof.health.site_policy import site_policy

DOWN = {"state": "1: DOWN", "phys_state": "2: Polling", "rate": "10 Gb/sec (4X SDR)"}


@pytest.fixture
def node(monkeypatch):
    """A node without a GPU driver, read in this process."""
    node = Node()
    monkeypatch.setenv("LINPROOF_SYSROOT", str(node.root))
    monkeypatch.setattr(nvml, "start", lambda: "Driver Not Loaded")
    return node


def policy_of(text):
    return site_policy(policy(f"[node]\n{text}").removeprefix("--policy="))


def monitor(rules=""):
    sampler = Sampler(policy_of(rules), 30, print, job_folder=None, with_jobs=True)
    return lambda: prometheus.exposition(sampler.take().points).decode()


def port(text, device):
    """Return whether the port is up and whether it is expected, and its rate and expected rate in Gb/s."""
    flags = [values(text, f"linproof_rdma_port_{name}", device=device, port=1) for name in ("up", "expected")]
    rates = [values(text, f"linproof_rdma_{name}rate_bytes_per_second", device=device) for name in ("", "expected_")]
    return (*(each[0] if each else None for each in flags), *(each[0] * 8e-9 if each else None for each in rates))


def test_node_exporters_names_and_units_and_nothing_that_was_not_read(node, program):
    add_port(node, "mlx5_0", **{"counters/link_downed": "N/A (no PMA)"})
    add_port(node, "mlx5_1", link_layer="Ethernet", rate="2.5 Gb/sec (1X SDR)", state="")
    add_port(node, "mlx5_2", board_id="MT_0000001121")
    # Reading this would block.
    os.mkfifo(node.root / "sys/class/infiniband/mlx5_2/ports/1/counters/port_xmit_wait")
    text = monitor()()
    expected = {"state_id": [4], "physical_state_id": [5], "rate_bytes_per_second": [50e9], "symbol_error_total": [3]}
    expected |= {"port_data_received_bytes_total": [4000], "local_ack_timeout_errors_total": [2]}
    expected |= {"link_downed_total": [], "vl15_dropped_total": []}
    assert {name: values(text, f"linproof_rdma_{name}", device="mlx5_0", port=1) for name in expected} == expected
    assert values(text, "linproof_rdma_port_info", device="mlx5_1", link_layer="Ethernet") == [1]
    assert (port(text, "mlx5_1"), "mlx5_2" in text) == ((None, 0, None, None), False)
    Path("metrics").write_text(text)
    done = command("sh", "-c", '"$0" check metrics < metrics', program("promtool"))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("state_folder", ["state", "/proc/not-writable"])
def test_a_port_is_expected_once_it_has_been_up(node, monkeypatch, state_folder):
    monkeypatch.setenv("LINPROOF_STATE", state_folder)
    for number in range(4):
        add_port(node, f"mlx5_{number}", **DOWN if number == 3 else {})
    sample = monitor()
    text = sample()
    assert (port(text, "mlx5_0"), port(text, "mlx5_3")) == ((1, 1, 400, 400), (0, 0, None, None))
    set_port(node, "mlx5_0", **DOWN)
    set_port(node, "mlx5_1", rate="200 Gb/sec (2X NDR)")
    (node.root / "sys/class/infiniband/mlx5_2").unlink()
    for text in (sample(), sample()):
        ports = [port(text, f"mlx5_{number}") for number in range(4)]
        assert ports == [(0, 1, None, 400), (1, 1, 200, 400), (0, 1, None, 400), (0, 0, None, None)]
        for number, kind in enumerate(("port-down", "port-slow", "port-missing")):
            assert values(text, "linproof_finding", id=kind, device=f"mlx5_{number}", port=1, severity="warn") == [1]


def test_an_acknowledgement_accepts_the_ports_as_they_are(node):
    add_port(node, "mlx5_0")
    (sample := monitor())()
    set_port(node, "mlx5_0", **DOWN)
    node.become(seconds_later=60)
    passive.acknowledge(passive.read_live_node(policy_of(""), SnapshotOptions(30)), None)
    assert port(sample(), "mlx5_0") == (0, 0, None, None)


def test_the_policy_says_which_ports_are_expected(node):
    add_port(node, "mlx5_0", **DOWN)
    add_port(node, "mlx5_1")
    text = monitor('rdma_ports = ["mlx5_0", "mlx5_1:1", "mlx5_9"]\nrdma_gigabits = 800')()
    assert [port(text, f"mlx5_{n}") for n in (0, 1, 9)] == [(0, 1, None, 800), (1, 1, 400, 800), (0, 1, None, 800)]
    assert values(text, "linproof_finding", id="port-missing", device="mlx5_9", port=1) == [1]
    assert port(monitor('skip = ["rdma-ports"]')(), "mlx5_1") == (1, 0, 400, None)


def test_ports_are_exported_while_the_whole_driver_hangs(node, monkeypatch):
    add_port(node, "mlx5_0")
    (sample := monitor())()
    set_port(node, "mlx5_0", **DOWN)
    monkeypatch.setattr(deadline, "still_stuck", lambda: {deadline.WHOLE_DRIVER: 77})
    text = sample()
    assert (values(text, "linproof_driver_stuck"), port(text, "mlx5_0")) == ([1], (0, 1, None, 400))


def test_an_adapter_that_hangs_hides_no_gpu_and_takes_no_port_down(node, monkeypatch):
    add_port(node, "mlx5_0")
    os.mkfifo(node.root / "sys/class/infiniband/mlx5_0/ports/1/hw_counters/out_of_buffer")
    monkeypatch.setattr(rdma, "READING_SECONDS", 0.2)
    text = monitor()()
    assert values(text, "linproof_rdma_readable") == values(text, "linproof_driver_stuck") == [0]
    assert "mlx5_0" not in text


def test_old_readings_of_ports_are_dropped_too(node, monkeypatch):
    add_port(node, "mlx5_0")
    latest, shown = prometheus.LatestSample(30, 30), []
    latest.update(Sampler(policy_of(""), 30, print, job_folder=None, with_jobs=False).take().points, 0)
    now = prometheus.time.monotonic()
    for seconds in (0, 60, 90):
        with monkeypatch.context() as later:
            later.setattr(prometheus.time, "monotonic", lambda seconds=seconds: now + seconds)
            text = latest.text().decode()
        shown.append((values(text, "linproof_sample_stale"), values(text, "linproof_rdma_port_up")))
    assert shown == [([0], [1]), ([1], [1]), ([1], [])]


def test_the_counters_of_a_real_h100_node():
    write_tree("root", json.loads(shared("samples/machines/sysfs/h100-infiniband.json").read_text()))
    first = read_port_numbers(Path("root"), rdma._FILES, 30)[0]
    lacking = {"hw_counters/np_cnp_sent", "hw_counters/rp_cnp_handled"}
    assert (first.numbers["counters/port_rcv_errors"], rdma._FILES.keys() - first.numbers.keys()) == (14, lacking)


@pytest.mark.parametrize(
    ("changes", "line", "reason"),
    [
        ({1: DOWN}, None, "mlx5_1:1 port-down"),
        ({0: {"rate": "100 Gb/sec"}, 1: DOWN, 2: DOWN}, None, "mlx5_0:1 port-slow; mlx5_1:1, mlx5_2:1 port-down"),
        ({3: DOWN}, "mlx5_core 0000:03:00.0: poll_health: device's health compromised", "mlx5_3:1 nic-failed"),
        ({}, "mlx5_core 0000:09:00.0: poll_health: device's health compromised", "NIC 0000:09:00.0 nic-failed"),
        ({3: DOWN}, None, None),
    ],
)
def test_a_drains_reason_begins_with_the_port(node, changes, line, reason):
    for number in range(4):
        add_port(node, f"mlx5_{number}", **changes.get(number, {}))
    node.log(*filter(None, [line]))
    rules = policy_of('rdma_ports = ["mlx5_0", "mlx5_1", "mlx5_2"]\nrdma_gigabits = 400')
    view = passive.read_live_node(rules, SnapshotOptions(30))
    assert drain_reason(Health("passive", view.machine, tuple(judge(view)))) == (reason and f"linproof: {reason}")


def test_a_port_of_the_policy_that_vanishes_drains_and_one_that_was_never_there_does_not(node):
    rules = 'rdma_ports = ["mlx5_0", "mlx5_1", "mxl5_2"]'
    for number in range(3):
        add_port(node, f"mlx5_{number}")
    monitor(rules)()
    for adapter in ("mlx5_1", "mlx5_2"):
        (node.root / "sys/class/infiniband" / adapter).unlink()
    view = passive.read_live_node(policy_of(rules), SnapshotOptions(30))
    results = tuple(judge(view))
    found = [(each.finding.id, each.finding.severity) for each in results if each.check == "rdma-ports"]
    assert found == [("port-missing", "warn"), ("port-lost", "fail"), ("port-missing", "fail")]
    assert drain_reason(Health("passive", view.machine, results)) == "linproof: mlx5_1:1 port-lost"
