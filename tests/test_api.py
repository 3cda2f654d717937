"""The Python interface: its records, its errors and its progress callback."""

import inspect
import json
import sys
from pathlib import Path

import pytest
from nodes import Node
from support import TESTS, command, document, write_dat

import linproof

ON_CPU = {"device": "cpu", "here": True}
MACHINE = TESTS / "stored/inventory-format-1.json"
CAMPAIGN = TESTS / "stored/campaign-format-1"
FUNCTIONS = ("run", "plan", "inventory", "check", "burn", "report", "diagnose")


@pytest.mark.parametrize(
    ("call", "words", "status"),
    [
        (lambda: linproof.plan(machine=MACHINE, size=5000), ("plan", "--machine", MACHINE, "--size=5000"), 0),
        (lambda: linproof.inventory(machine=MACHINE), ("inventory", "--machine", MACHINE), 0),
        (lambda: linproof.check(machine=MACHINE), ("check", "--machine", MACHINE), 1),
        (lambda: linproof.report(CAMPAIGN), ("report", CAMPAIGN), 1),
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

    of_command = commands()[f"linproof {'doctor' if name == 'diagnose' else name}"].params
    only_for_printing = {"verbose", "nagios", "load_sensor", "dat_option"}
    names = {each.name for each in of_command if not getattr(each, "hidden", False)} - only_for_printing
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
    function = getattr(linproof, name)
    for argument in inspect.signature(function).parameters:
        for value in (object(), -1.5, [[-1]], "\0"):
            with pytest.raises(linproof.UsageError):
                function(**{argument: value})


def test_a_refused_run_offers_a_python_call_that_works():
    with pytest.raises(linproof.LinproofError) as raised:
        linproof.run(size=100, grid=(2, 1), ranks=1, **ON_CPU)
    call = str(raised.value).rpartition("Run: ")[2]
    assert call.startswith("linproof.run(")
    assert eval(call)[0].passed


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


def test_output_files_are_guarded_as_on_the_command_line():
    Path("notes.txt").write_text("mine")
    with pytest.raises(linproof.UsageError, match="json would overwrite it"):
        linproof.inventory(machine=MACHINE, json="notes.txt")
    record = linproof.report([CAMPAIGN], json="report.json", html=Path("report.html"))
    assert (Path("notes.txt").read_text(), Path("report.json").read_text()) == ("mine", record.to_json())
    assert Path("report.html").read_text().startswith("<!DOCTYPE html>")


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


def test_a_live_check_reports_its_measurements():
    script = """import linproof
seen = []
record = linproof.check(level="quick", policy="policy.toml", progress=lambda each: seen.extend(each.measurements))
print(record.verdict, [each.test for each in seen] == [each.test for each in record.measurements] != [])"""
    Path("policy.toml").write_text('[node]\nskip = ["solve"]\n[gpu]\nhost_bandwidth = { warn = 1e-6 }\n')
    done = command(sys.executable, "-c", script, env=Node({}).with_cupy().env)
    assert (done.stdout, done.stderr) == ("passed True\n", "")
