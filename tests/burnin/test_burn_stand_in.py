"""Burns of GPUs that we do not have: real solves on a CPU thread each, and the stand-in driver."""

import pytest
from burns import burning, failures, stored_entries, stored_incidents, stored_runs
from nodes import SMALL, Node, xid
from support import finding, wait_for

pytestmark = pytest.mark.slow

SOLVES = ("--here", "--workloads=linpack,host-memory")
HW_THERMAL = {"CurrentClocksEventReasons": 0x48, "TemperatureV": {"temperature": 91}}


def uuid(index):
    return f"GPU-{index}0000000-aaaa"


@pytest.mark.timing
def test_a_flipped_bit_and_a_slow_board_are_named_by_serial():
    node = Node(SMALL, SMALL | {"flips": 2}, SMALL | {"seconds": 0.8}, SMALL).with_solver()
    with burning(*SOLVES, "--duration=12s", "--stagger=1s", env=node.env) as burn:
        report = burn.report(1)
    assert [(each["serial"], each["reasons"]) for each in report["pull"]] == [
        ("1650001", ["silent-corruption"]),
        ("1650002", ["slow-unit"]),
    ]
    assert len(failures(report)) == 2
    assert "still passed the residual check" in finding(report, "silent-corruption")["evidence"]
    assert [unit["state"] == "failed" for unit in report["units"]] == [False, True, True, False]
    assert {each["load"] for each in stored_runs()} == {"gpu", "node", "cpu", "memory"}
    assert (len({each["n"] for each in stored_runs(load="gpu")}), len(stored_runs(gpu=uuid(2), rerun=True))) == (1, 5)
    first_starts = [stored_runs(gpu=uuid(index))[0]["started"] for index in (0, 3)]
    assert first_starts == sorted(first_starts)

    entries = stored_entries()
    [points] = next(each["points"] for each in entries if each["kind"] == "trace").values()
    assert sorted(points) == [[uuid(index), 35, 71.5, 345, 3, 1, 0, 0, 0, None] for index in range(4)]


@pytest.mark.timing
def test_what_happens_under_load_stops_that_gpu_and_no_other():
    node = Node(SMALL, SMALL, SMALL, SMALL | {"pids": [1]}).with_solver()
    with burning(*SOLVES, "--duration=1h", env=node.env) as burn:
        wait_for(lambda: all(stored_runs(gpu=uuid(index)) for index in range(3)))
        node.become(SMALL | {"pids": [1, 2]}, SMALL | HW_THERMAL, SMALL, SMALL)
        node.log(xid(2, 48))
        wait_for(lambda: len(stored_incidents()) == 2)
        count = len(stored_runs(gpu=uuid(0)))
        wait_for(lambda: len(stored_runs(gpu=uuid(0))) > count + 2)
        burn.process.terminate()
        burn.ending()
    assert "its load was stopped" in burn.messages
    # Files that are written together appear in any order, so this goes by their numbers.
    entries = stored_entries()
    last = max(number for number, each in enumerate(entries) if each["kind"] == "incident")
    assert {each["gpu"] for each in entries[last:] if each["kind"] == "work"} == {uuid(0)}
    assert stored_runs(gpu=uuid(3)) == []
    report = node.document("report", "out", status=1)
    assert [(each.split()[0], each.split()[-1]) for each in failures(report)] == [
        ("gpu-in-use", uuid(3)),
        ("gpu-throttled", uuid(1)),
        ("xid-hardware", uuid(2)),
    ]
    assert (finding(report, "gpu-shared")["uuid"], [each["gpu"] for each in report["pull"]]) == (uuid(0), [2, 1])


def test_counters_are_compared_and_a_gpu_that_a_command_leaves_idle_does_not_pass():
    busy, port = {"UtilizationRates": {"gpu": 99}}, "sys/class/infiniband/mlx5_0/ports/1"
    node = Node(busy, {}).with_solver()
    node.write({f"{port}/state": "4: ACTIVE", f"{port}/counters/symbol_error": 3})
    with burning("--here", "--duration=4s", "--", "true", env=node.env) as burn:
        wait_for(stored_runs)
        node.become(busy | {"PcieReplayCounter": 121}, {}, seconds_later=600)
        node.write({f"{port}/counters/symbol_error": 903})
        report = burn.report(1)
    assert [(each.split()[0], each.split()[-1]) for each in failures(report)] == [("no-work", uuid(1))]
    assert "symbol error by 900" in finding(report, "port-errors")["evidence"]
    assert (finding(report, "counters-rose")["uuid"], report["pull"]) == (uuid(0), [])
