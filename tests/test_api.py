"""The Python interface: its records, its errors and its progress callback."""

import contextlib
import inspect
import io
import json
import os
import pickle
import pydoc
import signal
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from nodes import Node
from support import TESTS, command, document, hydra, processes_marked, wait_for, write_dat

import linproof
from linproof.core.children import Children

ON_CPU = {"device": "cpu", "here": True}
MACHINE = TESTS / "stored/inventory-format-1.json"
CAMPAIGN = TESTS / "stored/campaign-format-1"
FUNCTIONS = ("run", "plan", "tune", "inventory", "check", "burn", "report", "compare", "submit", "diagnose")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "words", "status"),
    [
        (lambda: linproof.plan(machine=MACHINE, size=5000), ("plan", "--machine", MACHINE, "--size=5000"), 0),
        (lambda: linproof.inventory(machine=MACHINE), ("inventory", "--machine", MACHINE), 0),
        (lambda: linproof.check(machine=MACHINE), ("check", "--machine", MACHINE), 1),
        (lambda: linproof.report(CAMPAIGN), ("report", CAMPAIGN), 1),
        (lambda: linproof.compare(MACHINE, MACHINE), ("compare", MACHINE, MACHINE), 0),
        (lambda: linproof.diagnose("job.log"), ("doctor", "job.log"), 1),
    ],
)
def test_a_function_returns_its_commands_json_and_prints_nothing(call, words, status, capfd):
    Path("job.log").write_text(
        "./xhpl: error while loading shared libraries: libmpi.so.40: cannot open shared object file\n"
    )
    record = call()
    assert capfd.readouterr() == ("", "")
    assert json.loads(record.to_json()) == document(*words, status=status)
    assert type(record) is getattr(linproof, type(record).__name__)
    assert all(isinstance(each, linproof.Finding) for each in record.findings)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_the_options_of_its_command(name):
    from command_reference import commands

    parameters = commands()[f"linproof {'doctor' if name == 'diagnose' else name}"].params
    only_for_printing = {"verbose", "nagios", "load_sensor", "dat_option"}
    names = {each.name for each in parameters if not getattr(each, "hidden", False)} - only_for_printing
    assert set(inspect.signature(getattr(linproof, name)).parameters) == names | {"progress"}


def test_none_is_the_default_and_python_values_serve_as_text_does():
    nothing = dict.fromkeys(set(inspect.signature(linproof.run).parameters) - {"size", "here", "device"})
    assert linproof.run(size=100, **ON_CPU, **nothing)[0].passed
    assert linproof.plan(machine=MACHINE, device=None) == linproof.plan(machine=MACHINE)
    as_text = linproof.plan(machine=MACHINE, grid="1x1", gpu_affinity="0", gpu_memory="8GB", timeout="2m")
    assert as_text == linproof.plan(machine=MACHINE, grid=(1, 1), gpu_affinity=[0], gpu_memory=8 * 10**9, timeout=120.0)
    assert as_text.ranks[0].gpu == 0


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("run", {"grid": 2}, "grid: '2' is not a grid."),
        ("run", {"gpu_memory": "lots"}, "gpu_memory: 'lots' is not an amount of memory."),
        ("run", {"moduli": 12}, "Add math='emulated', or leave it out."),
        ("run", {"here": True, "hostfile": "hosts"}, "here: It cannot be used with hostfile."),
        ("run", {"hybrid": "no"}, "hybrid: 'no' is not True or False."),
        ("run", {"dat": 5}, "dat: '5' is not the name of a file."),
        ("run", {"sise": 5}, "sise: There is no such argument."),
        ("run", {"progress": 5}, "progress: '5' is not a function."),
        ("check", {"machine": MACHINE, "gpus": [77]}, "gpus: The node shows no GPU 77."),
        ("check", {"level": 3}, "level: '3' is not one of its values."),
        ("burn", {}, "out: It is required."),
        ("burn", {"out": CAMPAIGN}, "Add resume=True, or name another folder."),
        ("report", {}, "folders: It is required."),
        ("diagnose", {"files": []}, "files: It is required."),
    ],
)
def test_an_error_names_arguments_and_no_flags(name, arguments, words):
    with pytest.raises(linproof.UsageError) as raised:
        getattr(linproof, name)(**arguments)
    assert words in str(raised.value)
    assert "--" not in str(raised.value)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_value_of_any_argument_gives_another_kind_of_error(name):
    # A live check lets an unknown GPU pass while any probe on this machine is stuck, as other tests make one.
    function, saved = getattr(linproof, name), {"machine": MACHINE} if name == "check" else {}
    for argument in inspect.signature(function).parameters:
        for value in (object(), -1.5, [[-1]], "\0", "\ud800", np.array([[-1, -2], [-3, -4]])):
            with pytest.raises(linproof.UsageError):
                function(**saved | {argument: value})


def test_a_refused_run_offers_a_python_call_that_works():
    with pytest.raises(linproof.LinproofError) as raised:
        linproof.run(size=100, grid=(2, 1), ranks=1, **ON_CPU)
    call = str(raised.value).rpartition("Run: ")[2]
    assert call.startswith("linproof.run(")
    assert eval(call)[0].passed


@pytest.mark.slow
def test_a_run_returns_its_warnings_and_reports_its_progress(capfd):
    seen = []
    results = linproof.run(
        write_dat(ns=(100, 4000), nbs=(128,), lines={13: "-16.0"}), progress=seen.append, json="run.json", **ON_CPU
    )
    assert capfd.readouterr() == ("", "")
    assert ("residual-unchecked", "warn") in [(each.id, each.severity) for each in results.findings]
    assert results.rate_verdict.id == "rate-unknown"
    assert tuple(finding for each in seen for finding in each.findings) == results.findings
    assert [(made.test, made.value) for each in seen for made in each.measurements] == [
        ("linpack", each.gflops) for each in results
    ]
    assert "solving" in {each.stage for each in seen}
    assert [each["digest"] for each in json.loads(Path("run.json").read_text())["results"]] == [
        each.digest for each in results
    ]


def test_a_plan_emits_its_script():
    assert linproof.plan(machine=MACHINE, nodes=2, emit="sbatch").emitted.startswith("#!/bin/bash\n#SBATCH")


@pytest.mark.slow
def test_output_files_are_guarded_as_on_the_command_line():
    Path("notes.txt").write_text("mine")
    with pytest.raises(linproof.UsageError, match="json would overwrite it"):
        linproof.inventory(machine=MACHINE, json="notes.txt")
    record = linproof.report([CAMPAIGN], json="report.json", html=Path("report.html"))
    assert (Path("notes.txt").read_text(), Path("report.json").read_text()) == ("mine", record.to_json())
    assert Path("report.html").read_text().startswith("<!DOCTYPE html>")


@pytest.mark.timing
def test_a_burn_reports_each_run_and_survives_an_interrupt(capfd):
    seen = []

    def interrupt(progress):
        if progress.measurements and not seen:
            seen.extend(progress.measurements)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        linproof.burn("sleep", 0.1, out="out", duration=3, progress=interrupt, **ON_CPU)
    record = linproof.burn(
        out="out", resume=True, progress=lambda progress: seen.extend(progress.measurements), here=True
    )
    assert capfd.readouterr() == ("", "")
    [campaign] = record.campaigns
    assert (record.verdict, campaign.runs, {each.test for each in seen}) == ("passed", len(seen), {"command"})
    assert [each.cause for each in campaign.interruptions] == ["a signal"]
    assert record == linproof.report("out")


@pytest.mark.slow
def test_a_live_check_reports_its_measurements():
    script = """import linproof
seen = []
record = linproof.check(level="quick", policy="policy.toml", progress=lambda each: seen.extend(each.measurements))
print(record.verdict, [each.test for each in seen] == [each.test for each in record.measurements] != [])"""
    Path("policy.toml").write_text('[node]\nskip = ["solve"]\n[gpu]\nhost_bandwidth = { warn = 1e-6 }\n')
    done = command(sys.executable, "-c", script, env=Node({}).with_cupy().env)
    assert (done.stdout, done.stderr) == ("passed True\n", "")


def test_numpy_values_serve_as_pythons_do():
    as_text = linproof.plan(machine=MACHINE, size="5000", grid="1x1", gpu_memory="8GB", timeout="90s")
    for memory in (np.int64(8 * 10**9), 8e9):
        numbers = {"size": np.int32(5000), "grid": np.array([1, 1]), "timeout": np.float32(90), "hybrid": np.False_}
        assert linproof.plan(machine=MACHINE, gpu_memory=memory, **numbers) == as_text
    assert linproof.run(np.str_(write_dat()), device=np.str_("cpu"), here=np.True_)[0].passed


def test_json_follows_a_redirected_stdout_in_order():
    with open("file", "w+") as file:
        for stream in (io.StringIO(), io.TextIOWrapper(io.BytesIO()), file):
            with contextlib.redirect_stdout(stream):
                print("before")
                record = linproof.inventory(machine=MACHINE, json="-")
            stream.seek(0)
            assert stream.read() == "before\n" + record.to_json()


def test_a_threads_results_and_every_record_can_be_pickled():
    with ThreadPoolExecutor() as threads:
        results = threads.submit(linproof.run, size=100, **ON_CPU).result()
    records = linproof.plan(machine=MACHINE), linproof.check(machine=MACHINE), linproof.report(CAMPAIGN)
    for each in (results, *records, linproof.run):
        assert pickle.loads(pickle.dumps(each)) == each
    assert pickle.loads(pickle.dumps(results)).rate_verdict == results.rate_verdict
    with pytest.raises(linproof.UsageError) as raised:
        linproof.run(nb=0)
    assert pickle.loads(pickle.dumps(raised.value)).findings == raised.value.findings


def test_help_shows_each_function_with_its_arguments():
    text = pydoc.plain(pydoc.render_doc(linproof))
    assert [name for name in FUNCTIONS if f"{name}{inspect.signature(getattr(linproof, name))}" not in text] == []


@pytest.fixture
def mark(monkeypatch):
    """Mark the ranks that a test starts, for `processes_marked`."""
    monkeypatch.setenv("LINPROOF_TEST", mark := uuid.uuid4().hex)
    return mark


@pytest.mark.slow
@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_exception_from_progress_reaches_the_caller_and_ends_the_ranks(error, mark):
    def progress(progress):
        if progress.measurements:
            assert processes_marked(mark)
            raise error

    with pytest.raises(error):
        linproof.run(write_dat([50, *[6000] * 19], grids=[(1, 2)]), progress=progress, **ON_CPU)
    wait_for(lambda: not processes_marked(mark))


@pytest.mark.parametrize("number", [signal.SIGRTMIN + 1, pytest.param(signal.SIGSTOP, marks=pytest.mark.timing)])
def test_the_error_of_a_dead_or_hung_run_has_the_finished_results(number, monkeypatch):
    start, started = Children.start, []
    monkeypatch.setattr(Children, "start", lambda *arguments: started.append(start(*arguments)) or started[-1])

    def progress(progress):
        if progress.measurements:
            # In place of the 20 s that the supervisor would wait.
            started[-1].timeout = 1 if number == signal.SIGSTOP else None
            os.kill(started[-1].process.pid, number)

    with pytest.raises(linproof.LinproofError) as raised:
        linproof.run(write_dat([50, *[6000] * 19]), progress=progress, **ON_CPU)
    assert raised.value.findings[-1].id == ("rank-hung" if number == signal.SIGSTOP else "rank-lost")
    assert [each.n for each in raised.value.results] == [50]


@pytest.mark.slow
def test_under_a_launcher_all_ranks_get_the_results_and_a_failure_is_explained():
    script = """import os, sys, linproof
os.write(1, f"{linproof.run(size=100, device='cpu')[0].digest}\\n".encode())
linproof.run(size=100, device="cpu", progress=lambda each: each.measurements and 1 / 0)"""
    done = command(*hydra(2), sys.executable, "-c", script)
    first, second = done.stdout.splitlines()[:2]
    assert (first, len(first), done.returncode != 0) == (second, 64, True)
    assert "ZeroDivisionError: division by zero" in done.stderr


def test_hosts_are_reached_over_ssh(ssh, monkeypatch):
    for name, value in ssh.items():
        monkeypatch.setenv(name, value)
    [result] = linproof.run(size=100, grid=(1, 2), device="cpu", hosts=["node-a", "node-b"], json="run.json")
    assert result.passed
    assert [rank["node"] for rank in json.loads(Path("run.json").read_text())["ranks"]] == [0, 1]
