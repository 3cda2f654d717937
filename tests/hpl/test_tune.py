"""`linproof tune` and `linproof.tune`, on real ranks."""

import os
import shlex
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import pytest
from manual import schema_errors
from nodes import SMALL, Node
from support import (
    LINPROOF,
    ON_CPU,
    command,
    document,
    finding,
    hydra,
    in_process,
    linproof,
    processes_marked,
    strict_json,
    wait_for,
)

import linproof as library

pytestmark = pytest.mark.slow
SMALL_TUNING = ("tune", "--size=200", "--nb=16,32")


def timed(tuning):
    settings = (each["setting"] for each in tuning["candidates"] if each["status"] == "timed")
    return {(each["nb"], each["p"], each["q"], each["pmap"]) for each in settings}


def test_the_best_command_runs_and_no_estimate_passes_for_a_result():
    done = linproof(*SMALL_TUNING, "--ranks=2", *ON_CPU, "--json=tune.json")
    tuning = strict_json(Path("tune.json").read_text())
    assert (done.returncode, schema_errors("tune", tuning, has_every_key=True)) == (0, [])
    assert {(16, 1, 2, "row"), (32, 1, 2, "row")} < timed(tuning)
    assert done.stdout.splitlines()[-1].strip() == tuning["command"]
    [result], best = document(*shlex.split(tuning["command"])[1:])["results"], tuning["best"]
    assert (result["n"], result["nb"], result["p"], result["passed"]) == (200, best["nb"], best["p"], True)

    Path("tune.out").write_text(text := done.stdout + done.stderr)
    assert ("They are not Linpack results" in text, "passed" in text.lower()) == (True, False)
    assert library.read_results("tune.out") == library.read_results("tune.json") == []
    assert [each.id for each in library.diagnose("tune.out").findings if each.severity == "fail"] == []


def test_stdout_holds_only_the_hpl_dat():
    done = linproof(*SMALL_TUNING, "--ranks=1", "--math=emulated", "--size=200", *ON_CPU, "--emit=dat")
    Path("HPL.dat").write_text(done.stdout)
    words = shlex.split(done.stderr.splitlines()[-1])
    [result] = document(*words[1:])["results"]
    assert (words[:3], result["n"], result["math"]) == (["linproof", "run", "HPL.dat"], 200, "emulated")
    assert "estimated rate" in done.stderr


def test_under_a_launcher_rank_0_prints_and_spare_ranks_wait():
    done = command(*hydra(3), LINPROOF, *SMALL_TUNING, "--grid=1x2,2x1", "--device=cpu")
    assert (done.returncode, done.stdout.count("Best: ")) == (0, 1), done.stderr
    assert done.stdout.splitlines()[-1].startswith("  mpiexec -n 2 linproof run --size 200 --nb ")


def test_under_a_launcher_all_ranks_get_the_answer():
    script = "import linproof, os\nbest = linproof.tune(size=100, nb=[16, 32], device='cpu').candidates[0]\n"
    done = command(*hydra(2), sys.executable, "-c", script + "os.write(1, f'{best}\\n'.encode())")
    first, second = done.stdout.splitlines()
    assert (first, "status='timed'" in first) == (second, True)


def test_both_rank_orders_are_tried_on_gpus_after_a_warm_up():
    node = Node(*[SMALL] * 4).with_solver()
    tuning = node.document("tune", "--size=100", "--nb=32", "--grid=2x2", "--here")
    assert timed(tuning) == {(32, 2, 2, "row"), (32, 2, 2, "column")}
    assert [rank["gpu"] for rank in tuning["ranks"]] == [0, 1, 2, 3]


def test_a_hybrid_run_is_tuned_with_its_columns_on_the_host():
    tuning = Node(SMALL).with_solver().document("tune", "--size=1300", "--nb=64", "--hybrid", "--here")
    assert (timed(tuning), "--hybrid" in tuning["command"]) == ({(64, 1, 1, "row")}, True)


def test_the_function_reaches_hosts_reports_progress_and_prints_nothing(ssh, monkeypatch, capfd):
    for name, value in ssh.items():
        monkeypatch.setenv(name, value)
    seen = []
    tuning = library.tune(size=100, nb=16, grid=(1, 2), device="cpu", hosts=["node-a", "node-b"], progress=seen.append)
    assert (type(tuning), tuning.complete, capfd.readouterr().out) == (library.TuneDocument, True, "")
    assert tuning.command == "linproof run --size 100 --nb 16 --grid 1x2 --device cpu --hosts node-a,node-b"
    assert ([rank.node for rank in tuning.ranks], "NB = 16, 1x2" in {each.detail for each in seen}) == ([0, 1], True)


def test_too_small_a_budget_is_said_and_the_last_file_is_kept():
    linproof(*SMALL_TUNING, "--ranks=1", *ON_CPU, "--json=tune.json")
    last = Path("tune.json").read_text()
    done = linproof(*SMALL_TUNING, "--ranks=1", *ON_CPU, "--budget=0.001s", "--emit=dat", "--json=tune.json")
    assert (done.returncode, done.stdout, Path("tune.json").read_text()) == (1, "", last)
    assert "finish even one trial" in done.stderr


def test_a_refusal_gives_a_command_that_tunes():
    refused = document("tune", "--size=200", "--grid=35x32", *ON_CPU, status=1)
    assert "Run: linproof tune " in finding(refused, "grid-rank-mismatch")["fix"]


@pytest.mark.parametrize("launcher", [(), hydra(2)], ids=["alone", "launched"])
def test_a_foreign_file_is_refused_before_any_trial(launcher):
    Path("notes").write_text("mine")
    done = command(*launcher, LINPROOF, *SMALL_TUNING, *ON_CPU, "--json=notes")
    assert (done.returncode, "Tuning for" in done.stderr, Path("notes").read_text()) == (2, False, "mine")


def test_options_that_make_no_sense_are_refused():
    assert in_process("tune", "--emit=dat", "--json=-")[0] == in_process("tune", "--budget=0")[0] == 2
    assert "No such option" in linproof("tune", "--trace=t.json").stderr


@pytest.mark.parametrize("victim", ["a rank", "linproof"])
def test_the_trials_so_far_outlive_a_signal(victim):
    """The progress line of a second trial shows that the first has been reported."""
    mark, block_sizes = uuid.uuid4().hex, ",".join(map(str, range(32, 52)))
    words = (
        LINPROOF,
        "tune",
        "--size=3000",
        f"--nb={block_sizes}",
        "--ranks=2",
        "--budget=90s",
        "--json=t.json",
        *ON_CPU,
    )
    with open("out", "w") as out, open("err", "w") as err:
        process = subprocess.Popen(words, env={**os.environ, "LINPROOF_TEST": mark}, stdout=out, stderr=err)
    try:
        wait_for(lambda: any(f"Trial {number}," in Path("err").read_text() for number in range(2, 40)))
        [rank] = [pid for pid, variables in processes_marked(mark).items() if variables.get("PMI_RANK") == "1"]
        os.kill(*((rank, signal.SIGKILL) if victim == "a rank" else (process.pid, signal.SIGTERM)))
        status = process.wait(60)
        wait_for(lambda: not processes_marked(mark), 15)
    finally:
        for pid in processes_marked(mark):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    tuning = strict_json(Path("t.json").read_text())
    assert (status, tuning["complete"], bool(timed(tuning))) == (1 if victim == "a rank" else 143, False, True)
    assert finding(tuning, "rank-lost" if victim == "a rank" else "interrupted")["severity"] == "fail"
    assert "Best so far: " in Path("out").read_text()
