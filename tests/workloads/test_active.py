"""The active levels against a stand-in for CuPy: which tests run, and how their faults are reported."""

import time

import pytest
from nodes import TINY, UNCORRECTED, Node, faults, passed, policy, requirement, skipped, unmet
from running import measurements_of
from support import write_dat

from linproof.core.children import Child
from linproof.hardware.machine import Gpu
from linproof.hpl.options import RunOptions
from linproof.workloads.base import Step
from linproof.workloads.linpack import ShortSolve
from linproof.workloads.running import Limits, all_at_once

# The stand-in cannot solve.
NO_SOLVES = '[node]\nskip = ["solve", "linpack"]'


def measured(report, test):
    return [each for each in report["measurements"] if each["test"] == test and each["value"]]


@pytest.mark.slow
def test_every_test_of_the_extended_level_runs_with_no_home_to_write_to():
    report = (
        Node(TINY, TINY).with_cupy().document("check", "--level=extended", policy(NO_SOLVES), env={"HOME": "/proc"})
    )
    assert report["findings"] == []
    counts = {"host-bandwidth": 8, "pcie-under-load": 2, "peer-bandwidth": 3, "memory-patterns": 2, "gemm": 14}
    counts |= dict.fromkeys(["all-reduce", "all-gather", "reduce-scatter", "all-to-all"], 1)
    assert {test: len(measured(report, test)) for test in counts} == counts
    assert {"memory-patterns", "memory-bandwidth"} <= set(passed(report))
    assert (requirement(report, "all-reduce")["required"], unmet(report)) == ("right data", [])


def test_a_gpu_that_is_busy_faulty_in_mig_mode_or_hidden_is_left_alone():
    gpus = {"pids": [999_999_999]}, {"used": 10**10}, UNCORRECTED, {"mig": 1}, {}
    node = Node(*gpus).with_cupy(dict.fromkeys(range(5), "error"))
    report = node.document("check", "--level=quick", env={"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, status=1)
    assert faults(report) == ["ecc-uncorrected fail 2"]
    words = ("process 999999999", "memory is in use", "a fault already", "MIG", "CUDA_VISIBLE_DEVICES")
    assert all(word in reason for word, reason in zip(words, skipped(report, "solve"), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("busy", [1, 2])
def test_a_level_that_could_not_test_a_gpu_is_incomplete(busy):
    node = Node(*[{"pids": [999_999_999]}] * busy, *[{}] * (2 - busy)).with_cupy()
    report = node.document("check", "--level=extended", policy(NO_SOLVES), status=1)
    assert (report["verdict"], faults(report)) == ("incomplete", [])
    row = requirement(report, "memory-patterns")
    assert (row["status"], len(row["subjects"]), row["command"]) == (
        "not-shown",
        busy,
        "linproof check --level extended",
    )
    assert node.document("check")["verdict"] == "passed"


@pytest.mark.slow
def test_wrong_data_is_found():
    node = Node({"CurrPcieLinkGeneration": 4}).with_cupy({0: "corrupt-copy"})
    report = node.document("check", "--level=quick", policy(NO_SOLVES), status=1)
    assert set(faults(report)) == {"data-corrupted fail 0", "pcie-generation warn 0"}
    only_patterns = NO_SOLVES.replace('"solve"', '"solve", "host-bandwidth", "pcie-under-load", "memory-bandwidth"')
    report = node.with_cupy({0: "stuck-bit"}).document("check", "--level=extended", policy(only_patterns), status=1)
    assert "in the bits 0x0000010000000000" in report["findings"][0]["evidence"]


@pytest.mark.timing
def test_a_gpu_that_hangs_fails_or_crashes_hides_no_other():
    node = Node({}, {}, {}, {}).with_cupy({0: "hang", 1: "error", 2: "crash"})
    report = node.document("check", "--level=quick", "--timeout=4", policy(NO_SOLVES), status=1)
    assert faults(report) == ["driver-stuck fail 0", "test-failed fail 1", "test-failed fail 2"]
    assert [each["gpus"] for each in measured(report, "host-bandwidth")] == [["GPU-30000000-aaaa"]] * 2


def test_a_solve_that_cannot_run_says_why():
    only_solve = '[node]\nskip = ["host-bandwidth", "pcie-under-load"]'
    report = Node({}).with_cupy().document("check", "--level=quick", policy(only_solve), status=1)
    assert faults(report) == ["test-failed fail 0"]
    assert report["findings"][0]["evidence"].startswith("The solve test could not run: ")


@pytest.mark.parametrize("threshold", ["16.0", "1e-9"])
def test_a_solve_becomes_a_measurement(threshold):
    [made] = measurements_of(ShortSolve(options=RunOptions(dat=write_dat(lines={13: threshold}), device="cpu")))
    assert (made.test, made.detail, made.value > 0, made.error) == ("solve", "of N = 100", True, None)
    assert (made.wrong is None) == (threshold == "16.0")


@pytest.mark.timing
def test_a_solve_that_runs_out_of_time_is_skipped_and_not_stuck():
    [made] = all_at_once([Step(ShortSolve(), (Gpu(0),))], 60, Limits(30, time.monotonic() + 0.01))
    assert (made.skipped, made.stuck) == ("The time for this check ran out first.", False)


class HangsAfterItsResult(ShortSolve, frozen=True, kw_only=True):
    wrong: str | None = None

    def start(self, place, children, on_measurement):
        on_measurement(self.measurement(place.gpus, value=1.0, wrong=self.wrong))
        return children.start(place.command(1, ["sleep", "60"]), Child())


def test_a_solve_that_gives_its_result_and_then_never_ends_is_stuck():
    steps = [Step(HangsAfterItsResult(wrong=wrong), (Gpu(0),)) for wrong in (None, "a NaN")]
    right, wrong = all_at_once(steps, 0.1, Limits(0.1))
    assert (right.stuck, right.value, wrong.wrong) == (True, None, "a NaN")
