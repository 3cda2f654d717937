"""Burns of this machine's CPUs, and all the ways in which they end."""

import json
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from burns import burning, failures, stored, stored_runs
from nodes import Node, policy
from support import ON_CPU, document, finding, linproof, wait_for

from linproof import api
from linproof.backends.cpu import patterns
from linproof.burnin import store
from linproof.burnin.loads import Load
from linproof.burnin.log import Log
from linproof.burnin.phases import round_robin
from linproof.burnin.records import Campaign, Ending, StoredRun

QUICK = ("--", sys.executable, "-S", "-c", "pass")


@pytest.mark.timing
def test_a_burn_passes_and_a_run_is_judged_by_the_limit_learned_from_it():
    done = linproof("burn", "--out=out", "--duration=2s", *ON_CPU)
    assert (done.returncode, done.stdout.startswith("Passed: 1 node")) == (0, True), done.stdout + done.stderr
    assert "Linpack on the CPUs: " in done.stderr
    solves = stored_runs(load="cpu")
    assert len({each["n"] for each in solves}) == 1
    assert len({each["digest"] for each in solves}) == len({each["numerics"] for each in solves})
    assert all(each["residual"] < 16 for each in solves)
    assert stored_runs(load="memory")[0]["memory_bytes"] > 0
    assert stored_runs(load="cpu-mixed") == []
    assert {json.loads(text)["format"] for text in stored().values()} == {2}

    size = ("--size", solves[0]["n"], *ON_CPU)
    assert "Is it good? Not known" in linproof("run", *size).stdout
    assert linproof("report", "out", "--learn", "site.toml").returncode == 0
    run = document("run", *size, env={"LINPROOF_POLICY": "site.toml"})
    assert f"the limit learned at N = {solves[0]['n']:,}" in run["rate_verdict"]["evidence"]

    before = stored()
    again = linproof("burn", "--out=out", "--resume")
    assert (again.returncode, "is finished" in again.stderr, stored()) == (0, True, before)


@pytest.mark.slow
def test_the_sites_command_gets_its_words_as_they_are():
    # The command appends, since its last run may be cut off between opening the file and writing to it.
    note = "import sys; print(sys.argv[1:], file=open('received', 'a'))"
    report = document_of_burn("--duration=2s", "--", sys.executable, "-c", note, "$HOME; x", "--out")
    received = Path("received").read_text().splitlines(keepends=True)
    assert (report["verdict"], set(received)) == ("passed", {"['$HOME; x', '--out']\n"})
    assert len(received) >= len(stored_runs())
    assert {each["load"] for each in stored_runs()} == {"command"}


def document_of_burn(*options, status=0, env=None):
    with burning(*ON_CPU, *options, env=env) as burn:
        return burn.report(status)


@pytest.mark.slow
def test_a_command_that_fails_fails_its_node_with_its_last_output():
    report = document_of_burn("--duration=1h", "--", "sh", "-c", "echo no licence >&2; exit 3", status=1)
    assert 'status 3. Its last output: "no licence"' in finding(report, "run-failed")["evidence"]


@pytest.mark.slow
def test_a_command_that_never_ends_did_no_work():
    report = document_of_burn("--duration=1s", "--", "sleep", "600", status=1)
    assert (finding(report, "no-work")["severity"], report["units"][0]["state"]) == ("fail", "failed")


@pytest.mark.slow
def test_a_signal_ends_the_loads_and_says_how_to_resume():
    with burning(*ON_CPU, "--duration=1h", *QUICK) as burn:
        wait_for(stored_runs)
        second = linproof("burn", "--out=out", "--resume", "--here")
        assert (second.returncode, "Another burn is running" in second.stderr) == (2, True)
        burn.process.send_signal(signal.SIGTERM)
        assert (burn.ending(), "linproof burn --resume --out out" in burn.messages) == (143, True)
    report = document("report", "out", status=1)
    assert (report["verdict"], failures(report), report["units"][0]["state"]) == ("incomplete", [], "not tested")
    assert "stopped by a signal" in finding(report, "incomplete")["evidence"]


@pytest.mark.slow
def test_an_error_in_the_progress_callback_is_a_clean_stop():
    def failing(progress):
        if progress.measurements:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        api.burn(*QUICK[1:], out="out", duration=3600, device="cpu", here=True, progress=failing)
    report = document("report", "out", status=1)
    assert (report["verdict"], failures(report), report["campaigns"][0]["runs"]) == (
        "incomplete",
        [],
        len(stored_runs()),
    )
    assert [each["cause"] for each in report["campaigns"][0]["interruptions"]] == ["an error"]


def test_a_signal_while_entries_are_written_leaves_no_gap(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    Path("out").mkdir()
    attempt = store.Attempt(Log(Campaign("id", "0.1.0", 0, 1, ("a",)), "out"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store, "write_atomically", interrupted)
        attempt.store([StoredRun(Load.COMMAND, ("a",))] * 40)
    attempt.store([Ending("a signal")])
    log = store.load("out")
    assert (log.damaged, len(log.runs), log.ending.cut_by) == ([], 40, "a signal")


@pytest.mark.slow
def test_a_full_disk_loses_nothing_and_the_burn_resumes():
    with burning(*ON_CPU, "--duration=3s", *QUICK) as burn:
        wait_for(stored_runs)
        resource.prlimit(burn.process.pid, resource.RLIMIT_FSIZE, (20, 20))
        assert (burn.ending(), "What is stored there is whole" in burn.messages) == (1, True)
    before = stored()
    assert document("report", "out", status=1)["campaigns"][0]["runs"] == len(stored_runs())
    report = document_of_burn("--resume")
    assert (report["verdict"], report["campaigns"][0]["runs"]) == ("passed", len(stored_runs()))
    assert before.items() < stored().items()


@pytest.mark.slow
def test_it_stops_before_the_jobs_time_limit_and_checks_health():
    limit = {"SLURM_JOB_END_TIME": str(int(time.time()) + 19)}
    report = document_of_burn("--duration=1h", *QUICK, status=1, env=limit)
    assert (report["verdict"], failures(report)) == ("incomplete", [])
    evidence = finding(report, "incomplete")["evidence"]
    assert ("stopped by the job's time limit" in evidence, "Health was not" in evidence) == (True, False)


@pytest.mark.slow
def test_a_node_that_lacks_the_gpus_of_its_policy_fails():
    report = document_of_burn("--duration=0.5s", policy("[node]\ngpus = 2"), *QUICK, status=1, env=Node({}).env)
    assert finding(report, "gpus-missing")["severity"] == "fail"


@pytest.mark.timing
def test_a_host_file_burns_over_ssh_and_a_host_that_never_reports_fails(ssh):
    Path("hosts").write_text("node-a\nnode-b\nnode-c\n")
    with burning("--hostfile=hosts", "--duration=1s", "--device=cpu", "--timeout=20s", env=ssh) as burn:
        report = burn.report(1)
    assert failures(report) == ["node-lost node-c"]
    assert "never reported" in finding(report, "node-lost")["evidence"]
    assert [unit["state"] == "failed" for unit in report["units"]] == [False, False, True]
    assert {each["load"] for each in stored_runs(hosts=["node-a", "node-b"]) if each.get("rate")} == {
        "link",
        "pair",
        "collectives",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--duration=soon",), "not a length of time"),
        (("--duration=9999h",), "over 90 days"),
        (("--resume",), "no burn to resume"),
        (("--device=tpu",), "Write auto or cpu or gpu"),
        (("--policy=absent.toml",), "cannot open"),
        (("--html=absent/page.html",), "cannot be written"),
        (("--json=same", "--html=same"), "cannot be used with"),
        (("--", "no-such-program"), "No such program"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_made(options, words):
    done = linproof("burn", "--out=out", "--here", *options)
    assert (done.returncode, words in done.stderr, Path("out").exists()) == (2, True, False), done.stderr


def test_a_changed_word_of_host_memory_is_counted():
    blocks = [np.empty(patterns._BLOCK_WORDS, np.uint64) for _ in range(2)]
    for number in (0, 1):
        patterns.write(blocks, True, number)
    blocks[1][77] ^= np.uint64(1 << 63)
    assert [patterns.count_wrong(blocks, True, number) for number in (0, 1)] == [0, 1]
    assert patterns.count_wrong(blocks[::-1], True, 1) == len(blocks[0])


@pytest.mark.parametrize("count", [2, 3, 4, 7, 16])
def test_every_node_meets_every_other(count):
    hosts = [f"n{number:02}" for number in range(count)]
    waves = [round_robin(hosts, turn) for turn in range(count)]
    assert all(len({host for pair in wave for host in pair}) == count - count % 2 == 2 * len(wave) for wave in waves)
    assert len({pair for wave in waves for pair in wave}) == count * (count - 1) // 2
