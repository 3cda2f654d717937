"""What every result records of its GPUs, and `results` on linproof's own JSON."""

import csv
import gzip
import json
import threading
import time
from pathlib import Path

import pytest
from nodes import Node
from support import TESTS

import linproof
from linproof.cli.results import _csv, _text
from linproof.core.logs import Block
from linproof.hardware.machine import Gpu
from linproof.hardware.nvidia import meter
from linproof.results.answer import read_files
from linproof.results.documents import DocumentReader
from linproof.workloads.gemm import Gemm
from linproof.workloads.measurement import Conditions

STORED = TESTS / "stored"
RUN = (STORED / "run-format-1.json").read_text()


class Board:
    """Answers as a GPU does that draws 500 W."""

    def __init__(self, hangs_in=None):
        self.hangs_in, self.released = hangs_in, threading.Event()

    def get(self, what, *arguments):
        if what == self.hangs_in:
            self.released.wait()
        answers = {"EnforcedPowerLimit": 600_000, "PowerUsage": 500_000, "ClockInfo": 1500}
        return time.monotonic() * 500_000 if what == "TotalEnergyConsumption" else answers.get(what)


def test_the_meter_gives_the_energy_and_the_mean_clock(monkeypatch):
    monkeypatch.setattr(meter.nvml, "open_by_uuid", lambda uuid: Board())
    began = time.monotonic()
    with meter.Meter("GPU-1") as watching:
        watching.wait_until_ready()
        time.sleep(0.3)
    assert 0.3 * 500 <= watching.joules <= (time.monotonic() - began) * 500
    assert (watching.limits.power_limit_watts, watching.overall().clock_mhz) == (600, 1500)
    assert watching.since(time.time()) == meter.Sample()


def test_a_gemm_has_the_power_and_the_clock_of_its_own_time(monkeypatch):
    def measure_precision(self, gpus, precision, warm_up):
        started = time.time()
        time.sleep(0.3 if precision == "fp64" else 0)
        yield self.measurement(gpus, value=1.0, started=started if precision == "fp64" else started + 1)

    monkeypatch.setattr(meter.nvml, "open_by_uuid", lambda uuid: Board())
    monkeypatch.setattr(meter, "_SAMPLE_SECONDS", 0.01)
    monkeypatch.setattr(Gemm, "measure_precision", measure_precision)
    made = Gemm(precisions=("fp64", "fp32")).measure_all([Gpu(0, "GPU-1", compute_capability=(9, 0))])
    assert [each.conditions for each in made] == [Conditions(watts=500, clock_mhz=1500), None]


@pytest.mark.parametrize("call", ["EnforcedPowerLimit", "TotalEnergyConsumption"])
def test_a_driver_that_hangs_costs_only_the_figures_and_is_not_asked_again(monkeypatch, call):
    board, opened = Board(call), []
    monkeypatch.setattr(meter.nvml, "open_by_uuid", lambda uuid: opened.append(uuid) or board)
    monkeypatch.setattr(meter, "_ANSWER_SECONDS", 0.05)
    monkeypatch.setattr(meter, "_silent", set())
    for _ in range(3):
        with meter.Meter("GPU-1") as watching:
            watching.wait_until_ready()
        assert (watching.joules, watching.overall().clock_mhz) == (None, None)
    assert len(opened) <= 1
    board.released.set()


@pytest.mark.slow
def test_a_run_records_each_gpu_once_and_no_part_of_the_power_passes_for_the_whole():
    gpu = {"bytes": 3_100_000_000, "seconds": 1.1}
    gpus = [gpu, gpu | {"EnforcedPowerLimit": 500_000}]
    node, done = Node(*gpus).with_solver(), threading.Event()

    def count_energy():
        while not done.wait(0.05):
            counted = {"TotalEnergyConsumption": int(time.monotonic() * 400_000)}
            node.become(gpus[0] | counted, gpus[1] | {"TotalEnergyConsumption": None})

    (counter := threading.Thread(target=count_energy)).start()
    try:
        run = node.document("run", "--size=200", "--nb=32", "--ranks=3", "--ranks-per-gpu=2", "--here")
    finally:
        done.set()
        counter.join()
    [result] = run["results"]
    keys = "serial", "driver_version", "power_limit_watts", "max_clock_mhz", "clock_mhz", "memory_clock_mhz"
    assert [[gpu[key] for key in keys] for gpu in result["gpus"]] == [
        ["1650000", "580.95.05", 700, 1980, 345, 2619],
        ["1650001", "580.95.05", 500, 1980, 345, 2619],
    ]
    assert [gpu["watts"] is None for gpu in result["gpus"]] == [False, True]
    assert (result["watts"], result["gflops_per_watt"]) == (None, None)
    [recorded] = run["configuration"]
    assert (recorded["settings"]["driver"], recorded["settings"]["kernel"]) == ("580.95.05", "6.8.0")


def with_energy():
    run = json.loads(RUN)
    run["results"][0] |= {"gflops": 52_000.0, "seconds": 10.0, "energy_joules": 6500.0, "gflops_per_watt": 80.0}
    return run


def test_results_shows_the_watts_of_a_run_that_stored_only_its_energy():
    Path("run.json").write_text(json.dumps(with_energy(), indent=2))
    found = read_files(["run.json"])
    [result], [row] = found.results, csv.DictReader(_csv(found).splitlines())
    assert (result.watts, result.gflops_per_watt, result.verdict, result.best) == (650, 80, "passed", True)
    assert Path("run.json").read_text().splitlines()[result.line - 1].strip() == '"n": 257,'
    assert (row["watts"], row["gflops_per_watt"]) == ("650.0", "80.0")
    assert _text(found).splitlines()[1].split()[10:12] == ["650", "80"]
    assert "GPU boards, not of the whole system" in _text(found)
    assert linproof.read_results("run.json")[0].watts == 650


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + RUN.replace("\n", "\r\n").encode(),
        f"Job 7 starts\n{RUN}Job 7 ends {{\n".encode(),
        json.dumps(json.loads(RUN), sort_keys=True, indent=1).encode(),
        json.dumps(json.loads(RUN)).encode(),
        gzip.compress(RUN.encode()),
    ],
    ids=["windows", "in a log", "sorted", "one line", "gzip"],
)
def test_json_is_read_however_it_was_saved(saved):
    Path("run.json").write_bytes(saved)
    assert [each.gpus[1].serial for each in linproof.read_results("run.json")] == ["1650001"]


def test_documents_are_found_wherever_the_blocks_end():
    lines = f"text\n{RUN}more\n{json.dumps(json.loads(RUN))}\n{RUN}".splitlines(keepends=True)
    count = RUN.count("\n")
    for cut in range(1, len(lines)):
        reader = DocumentReader("log")
        reader.feed(Block(1, "".join(lines[:cut])))
        reader.feed(Block(cut + 1, "".join(lines[cut:])))
        found = [(each.line, each.parsed().command) for each in reader.documents()]
        assert found == [(2, "run"), (count + 3, "run"), (count + 4, "run")], cut


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (RUN[:900], "is cut short"),
        (RUN.replace('"nb": 64,', '"nb": 64'), "is damaged, at line 9"),
        (RUN.replace('"format": 1', '"format": 2'), "newer linproof"),
        (RUN.replace('"nb": 64', '"nb": "N/A"'), r"results\[0\].nb"),
    ],
    ids=["cut", "damaged", "newer", "type"],
)
def test_damaged_json_is_refused_with_its_cause(text, words):
    Path("run.json").write_text(text)
    with pytest.raises(linproof.UsageError, match=words):
        read_files(["run.json"])


def test_a_bench_gives_its_figures_with_the_largest_size_of_each_collective():
    bench = json.loads((STORED / "bench-format-1.json").read_text())
    bench["measurements"][0]["conditions"] = {"watts": 700.0, "clock_mhz": 1500.0}
    Path("bench.json").write_text(json.dumps(bench))
    figures = read_files(["bench.json"]).measurements
    assert (figures[0].variant, figures[0].watts, figures[0].gflops_per_watt) == ("fp64", 700, 55)
    assert [each.bytes for each in figures if each.workload == "all-reduce"] == [1024]


@pytest.mark.parametrize("kind", ["check", "inventory", "report", "tune", "plan", "config", "usage", "doctor"])
def test_the_json_of_another_command_gets_a_message(kind):
    [finding] = read_files([str(STORED / f"{kind}-format-1.json")]).findings
    assert (finding.id, f"`linproof {kind.replace('report', 'burn')}`" in finding.evidence) == ("no-results", True)
