"""The files of a campaign, and its runs in memory."""

import json
import math
import random
import shutil
from pathlib import Path

import pytest
from burns import stored, stored_entries, stored_runs
from fleets import Fleet, named, saved
from msgspec.structs import replace
from simulated_agents import Servers, simulating
from support import TESTS

import linproof
from linproof.burnin import batches, runs, store
from linproof.burnin.loads import CHOICES, Load
from linproof.burnin.log import Log, grouped
from linproof.burnin.recorder import SECONDS_PER_FILE
from linproof.burnin.records import Campaign, StoredRun, Trace
from linproof.burnin.report.report import Report
from linproof.core import parallel
from linproof.core.children import TICK_SECONDS


def random_run(chance, at):
    def maybe(*values):
        return chance.choice([None, *values])

    return StoredRun(
        chance.choice([Load.GPU, Load.PEER]),
        (chance.choice(["a", 'b "é"']),),
        maybe("GPU-0", "GPU-1"),
        rate=maybe(chance.random()),
        seconds=chance.random(),
        digest=maybe("1"),
        wrong=maybe(None, None, "bits"),
        temperature=maybe(60.0),
        watts=maybe(699.9),
        clock_mhz=maybe(1700.5),
        at=at,
    )


def by_series(all_runs):
    return grouped(all_runs, lambda run: (run.load, run.hosts, run.gpu))


@pytest.mark.parametrize("seed", range(5))
def test_each_units_runs_come_back_whole_and_in_order(seed, monkeypatch):
    for module, name, value in (
        (batches, "_FULL_BYTES", 3000),
        (batches, "_MOST_RUNS", 9),
        (runs, "_MOST_WAITING", 70),
    ):
        monkeypatch.setattr(module, name, value)
    chance, log, made = random.Random(seed), Log(Campaign("id", "0.1.0", 0, 1, ("a",)), "."), []
    for _ in range(2):
        attempt = store.Attempt(log)
        made.append([random_run(chance, log.spent + at // 3) for at in range(300)])
        for first in range(0, 300, 100):
            attempt.store([*made[-1][first : first + 60], Trace({}), *made[-1][first + 60 : first + 100]])
        log.entry_counts.append(attempt.files)
    for each in (log, store.load(".")):
        assert (by_series(each.runs), each.damaged) == (by_series(made[0] + made[1]), [])
        assert [by_series(each.runs.of_attempt(number)) for number in (0, 1)] == list(map(by_series, made))
    assert "runs" in {entry["kind"] for text in stored(".").values() for entry in json.loads(text)["entries"]}


@pytest.mark.parametrize("rate", [math.nan, math.inf, 0, -1])
def test_a_rate_that_is_no_rate_is_not_good_once_stored(rate):
    attempt = store.Attempt(Log(Campaign("id", "0.1.0", 0, 1, ("a",)), "."))
    attempt.store([StoredRun(Load.GPU, (host,), rate=rate) for host in "ab"])
    assert [len(each.good()) for log in (attempt.log, store.load(".")) for each in log.runs.series()] == [0] * 4


def test_the_compact_rows_of_a_large_campaign_give_the_same_findings(monkeypatch):
    fleet = Fleet(24).with_benchmarks()
    slow, hot, wrong = (fleet.units[place][1] for place in (3, 9, 20))
    fleet.speeds[slow] = 0.85
    warming = lambda run, number: {"temperature": 60 + 2 * number, "rate": run.rate * 0.98**number, "clock_mhz": None}  # noqa: E731
    fleet.fault(lambda run: run.gpu == hot and run.load is Load.GPU, warming)
    fleet.fault(lambda run: run.gpu == wrong and run.digest, lambda _, number: {"digest": "f"} if number == 4 else {})
    exact = Report([store.load(saved(fleet, joint_rounds=2))])
    monkeypatch.setattr(runs, "MOST_EXACT_RUNS", 900)
    monkeypatch.setattr(runs, "_MOST_WAITING", 500)
    compact = Report([store.load("out")])
    assert {gpu for _, _, gpu in named(compact)} == {slow, hot, wrong}
    assert (named(compact), named(compact, "warn")) == (named(exact), named(exact, "warn"))
    rates = [[unit.rate for unit in report.units.values()] for report in (exact, compact)]
    assert rates[1] != rates[0] == pytest.approx(rates[1], rel=1e-7)


@pytest.mark.parametrize("change", [{"rate": [1]}, {"where": [[[], None, None]] * 8}, {"temperature": [1e300] * 8}])
def test_runs_that_no_burn_can_have_written_are_damaged(change):
    saved(Fleet(8))
    path, text = list(stored().items())[1]
    batch = json.loads(text)
    batch["entries"][0] |= change
    Path(path).write_text(json.dumps(batch))
    log = store.load("out")
    assert (log.damaged, len(log.runs)) == ([path], 32)


def test_files_that_other_processes_decode_give_the_same_log(monkeypatch):
    burnt(Servers(2))
    paths = list(stored())
    Path(paths[9]).write_text("{")
    alone = store.load("out")
    monkeypatch.setattr(store, "_FILES_A_PROCESS", 1)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(parallel, "_ITEMS_A_MESSAGE", 1)
    shared = store.load("out")
    assert (shared.damaged, list(shared.runs)) == ([paths[9]], list(alone.runs))
    assert (shared.checkups, shared.attempts, shared.spent) == (alone.checkups, alone.attempts, alone.spent)
    assert {unit: rows.tobytes() for unit, rows in shared.traces.items()} == {
        unit: rows.tobytes() for unit, rows in alone.traces.items()
    }
    assert min(len(alone.runs), len(alone.checkups), len(alone.traces)) > 0


def burnt(fleet, change=lambda made, seconds: made, **options):
    with simulating(fleet, change) as clock:
        return linproof.burn(**{"out": "out", "hosts": ",".join(fleet.hosts), "duration": 120, **options}), clock


def test_sound_runs_share_files_and_none_waits_long():
    made = []
    report, clock = burnt(Servers(2), lambda each, seconds: made.append(seconds) or each)
    assert (report.verdict, report.campaigns[0].runs, len(stored_runs())) == ("passed", len(made), len(made))
    assert len(stored()) < min(clock.seconds / SECONDS_PER_FILE + 50, len(made) / 10)
    files = list(map(json.loads, stored().values()))
    firsts = (
        (file, min(min(each["at"]) if each["kind"] == "runs" else each["at"] for each in file["entries"]))
        for file in files
    )
    assert max(file["time"] - clock.began - first for file, first in firsts) < SECONDS_PER_FILE + 2 * TICK_SECONDS
    [attempt] = report.campaigns[0].attempts
    assert (attempt.began, attempt.ended) == pytest.approx((clock.began, clock.time()), abs=0.01)


@pytest.mark.parametrize("fault", [{"wrong": "other bits"}, {"error": "It crashed."}, {"digest": "f" * 64}])
def test_a_fault_is_stored_before_anyone_is_told_and_only_a_units_first_makes_a_file(fault):
    fleet, told = Servers(1), []

    def faulty(made, seconds):
        return replace(made, **fault) if made.gpus == (fleet.units[5][1],) and seconds > 12 else made

    def progress(progress):
        if any(getattr(each, name) == value for each in progress.measurements for name, value in fault.items()):
            told.append(len(stored_runs(**fault)))

    report, _ = burnt(
        fleet, faulty, workloads="linpack" if "digest" not in fault else "gemm", duration=30, progress=progress
    )
    assert (told[0], [each.uuid for each in report.pull]) == (1, [fleet.units[5][1]])
    assert "digest" not in fault or told != list(range(1, len(told) + 1))


def test_a_campaign_of_format_1_resumes_and_its_files_stay_as_they_are():
    shutil.copytree(TESTS / "stored/campaign-format-1", "out")
    files, count = stored(), len(stored_runs())
    report, _ = burnt(Servers(1, hosts=("vm",)), resume=True, duration=60)
    assert stored().items() > files.items()
    assert report.campaigns[0].runs == len(stored_runs()) > count
    assert "silent-corruption" in {each.id for each in report.findings}
    assert [each["kind"] for each in stored_entries()].count("ending") == 2
    assert linproof.report("out").to_json() == report.to_json()


def test_a_burn_keeps_the_fields_to_sign():
    burnt(Servers(1), duration=5, workloads="host-memory", site="Hall 2", order="PO-1")
    report = linproof.report("out", order="PO-2")
    assert (report.site, report.order, report.vendor) == ("Hall 2", "PO-2", None)


@pytest.mark.parametrize("chosen", ["linpack,host-memory,link", ",".join(CHOICES)])
def test_a_workload_that_was_named_must_run_whatever_else_is_named(chosen):
    report, _ = burnt(Servers(1), duration=600, workloads=chosen)
    [unmet] = (each for each in report.requirements if each.status != "met")
    assert (report.verdict, unmet.name) == ("incomplete", "workloads")
    assert unmet.evidence.startswith("No run of link is on record.")
    assert linproof.report("out").verdict == "incomplete"
