"""Every command on a full disk, into a closed pipe, ended by the scheduler, and beside a copy of itself."""

import os
import signal
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
from nodes import HANGS, UNCORRECTED, Node
from quick_commands import LOG, QUICK
from support import (
    BIN,
    ON_CPU,
    TESTS,
    XHPL,
    command,
    in_process,
    processes_marked,
    strict_json,
    wait_for,
    write_dat,
)

from linproof import LinproofError, UsageError
from linproof.cli.run_files import ReportDevice, RunJson


def shell(line, *arguments, **options):
    path = f"{BIN}:{options.get('env', os.environ)['PATH']}"
    options["env"] = options.get("env", {}) | {"PATH": path}
    return command("bash", "-c", line, "bash", *arguments, **options)


@contextmanager
def broken_stdout(monkeypatch, how):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe, open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", pipe if how == "Broken pipe" else full)
        yield


@pytest.mark.parametrize("name", QUICK)
def test_when_one_output_fails_the_other_is_still_written(name, monkeypatch, capfd):
    Path("log").write_text(LOG)
    for how in ("Broken pipe", "No space left"):
        with broken_stdout(monkeypatch, how):
            status, error = in_process(name, *QUICK[name], f"--json={how}")
        assert (status, f"stdout: It cannot be written: {how}" in error) == (1, True)
        assert "findings" in strict_json(Path(how).read_text())
    status, error = in_process(name, *QUICK[name], "--json=/dev/full")
    assert (status, "/dev/full: It cannot be written" in error, bool(capfd.readouterr().out)) == (1, True, True)


@pytest.mark.slow
@pytest.mark.parametrize("line", ["linproof --help", "xhpl --version", "linproof bind --dry-run -- true"])
def test_a_full_stdout_is_a_message(line):
    done = shell(f"{line} >/dev/full")
    assert (done.returncode, "No space left" in done.stderr, "Exception" in done.stderr) == (1, True, False)


def test_a_full_stderr_does_not_end_a_run():
    done = shell('linproof run --size=20 "$@" 2>/dev/full', *ON_CPU)
    assert (done.returncode, done.stdout.count("PASSED")) == (0, 1)


@pytest.mark.slow
def test_a_burn_outlives_the_reader_of_its_output():
    shell('linproof burn --out=b --duration=1s --json=b.json "$@" -- true 2>&1 | true', *ON_CPU)
    assert strict_json(Path("b.json").read_text())["verdict"] == "passed"


def test_a_full_disk_neither_drains_a_node_nor_hides_its_fault():
    line = "linproof check --prolog --gpus=0 --json=/dev/full >/dev/full 2>&1"
    assert [shell(line, env=Node(gpu).env).returncode for gpu in ({}, UNCORRECTED)] == [0, 1]


def test_a_result_that_the_report_cannot_take_goes_to_stderr():
    write_dat([20] * 9, lines={4: "8"})
    done = shell('ulimit -f 2; xhpl "$@"', *ON_CPU)
    assert (done.returncode, done.stderr.count("PASSED"), "HPL.out: It cannot be" in done.stderr) == (1, 1, True)


def test_the_tests_go_on_when_the_json_has_no_more_room():
    write_dat([20] * 9)
    done = shell('ulimit -f 2; xhpl --json=run.json "$@"', *ON_CPU)
    assert (done.returncode, done.stdout.count("PASSED"), "End of Tests" in done.stdout) == (1, 9, True)
    assert "error: run.json: It cannot be written: File too large" in done.stderr
    assert strict_json(Path("run.json").read_text())["complete"] is False
    assert sorted(os.listdir()) == ["HPL.dat", "run.json"]


@pytest.mark.slow
def test_a_limit_on_files_that_stops_mpi_is_named():
    done = shell('ulimit -f 100; linproof run --size=20 --ranks=2 "$@"', *ON_CPU)
    assert (done.returncode, "`ulimit -f` is set" in done.stderr) == (1, True)


def test_a_working_folder_that_is_gone(monkeypatch, tmp_path):
    os.mkdir("gone")
    monkeypatch.chdir("gone")
    os.rmdir(tmp_path / "gone")
    with pytest.raises(UsageError, match="cannot be written"):
        RunJson("x.json")


def test_a_slow_reader_of_a_non_blocking_pipe_gets_everything():
    Path("log").write_text(LOG * 2000)
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with subprocess.Popen([BIN / "linproof", "results", "log", "--json=-"], stdout=writing), open(reading) as pipe:
        os.close(writing)
        assert len(strict_json(pipe.read())["results"]) == 2000


def test_two_runs_do_not_write_one_file():
    def open_report(name):
        with ReportDevice(name, None).opening() as report:
            return report

    with open_report("HPL.out") as first:
        print("finished", file=first, flush=True)
        write_dat(lines={4: "8"})
        done = command(XHPL, *ON_CPU)
    assert (done.returncode, "HPL.out: Another run is writing it" in done.stderr) == (2, True)
    assert Path("HPL.out").read_text() == "finished\n"
    open_report("HPL.out").close()
    assert Path("HPL.out").read_text() == ""

    running, stored = RunJson("run.json"), (TESTS / "stored/run-format-1.json").read_text()
    for text in (stored, f"{stored}\n"):
        running.save(text)
        with pytest.raises(LinproofError, match="Another run"):
            RunJson("run.json").save("other")
        assert Path("run.json").read_text() == text


@contextmanager
def started(line, env):
    """Start a command. Yield its process, and a function that finds that process and all its descendants."""
    mark = uuid.uuid4().hex
    program, *arguments = line.split()
    env = os.environ | env | {"LINPROOF_TEST": mark}
    with subprocess.Popen([BIN / program, *arguments], env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, lambda: processes_marked(mark)
        finally:
            process.kill()


@pytest.mark.parametrize(
    "line", ["linproof check", "linproof inventory", "linproof config", "linproof usage", "nvidia-healthmon"]
)
@pytest.mark.timing
def test_sigterm_leaves_no_probe_behind(line):
    with started(line, Node(HANGS).env) as (process, its_processes):
        wait_for(lambda: len(its_processes()) > 1)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
        # Left to itself, the probe would wait 12 s or more for the driver.
        wait_for(lambda: not its_processes(), 8)
        assert process.stderr.read() == ""


def test_a_monitor_that_loses_its_terminal_takes_its_file_away():
    with started("linproof monitor --textfile=gpu.prom", Node({}).env) as (process, _):
        wait_for(Path("gpu.prom").exists)
        process.send_signal(signal.SIGHUP)
        assert (process.wait(60), Path("gpu.prom").exists()) == (128 + signal.SIGHUP, False)


@pytest.mark.slow
def test_a_rank_that_is_still_starting_dies_quietly_with_its_peer():
    Path("sitecustomize.py").write_text(
        "import os, time\n"
        "if os.environ.get('PMI_RANK') == '1':\n    open('starting', 'w').close()\n    time.sleep(1)\n"
        "if os.environ.get('PMI_RANK') == '0':\n"
        "    while not os.path.exists('starting'):\n        time.sleep(0.01)\n    os.kill(os.getpid(), 9)\n"
    )
    done = shell('PYTHONPATH=$PWD linproof run --size=20 --ranks=2 "$@"', *ON_CPU)
    assert (done.returncode, "A rank died" in done.stderr, "KeyboardInterrupt" in done.stderr) == (1, True, False)
