"""Which runs qualify, what is said of the system, and the requirements of Level 1 beside the average."""

import json
import math
import random
import re
from pathlib import Path

import pytest
from msgspec.structs import replace
from submitted_runs import SETTINGS, START, STATED, load, result, submit, unmet, write_log, write_run
from support import TESTS, in_process

import linproof
from linproof.hardware.node_meter import NodePower
from linproof.hardware.power_average import PowerAverage


def test_the_figures_are_those_of_the_fastest_result_and_its_nodes():
    write_run(result(2, n=100_000), result(2, n=200_000), result(2, n=300_000, math="emulated"), nodes=3)
    document = linproof.submit("run.json")
    assert (document.qualifies, document.nmax, document.rpeak_gflops) == (True, 200_000, 133_800)
    assert document.rmax_gflops == pytest.approx(53_333.933)
    system = document.system
    assert (system.nodes, system.cores, system.accelerators, system.memory_gib) == (2, 224, 2, 4000)
    [kind] = system.node_types
    assert (kind.hosts, kind.server, kind.accelerator) == (("n0", "n1"), "Acme R1", "1 x H100")
    assert {"site", "interconnect"} <= set(document.to_fill_in)
    assert {"Rpeak", "memory"}.isdisjoint(document.to_fill_in)


@pytest.mark.parametrize(
    ("fields", "reason", "words"),
    [
        ({"passed": False, "residual": 1e9}, "residual-failed", "failed its check"),
        ({"passed": False, "residual": math.nan}, "residual-failed", "residual of nan"),
        ({"passed": None, "residual": None}, "residual-unchecked", "not checked"),
        ({"residual": 16.0}, "threshold-too-lax", "threshold was above 16"),
        ({"math": "emulated", "moduli": 14}, "not-fp64", "emulated"),
        ({"math": None}, "not-fp64", "not recorded"),
        ({"math": "mixed", "matrix": "mild", "iterations": 5}, "mixed-precision", "belongs to the HPL-MxP list"),
        ({"math": "mixed", "matrix": "dominant"}, "mixed-precision", "with --matrix mild"),
        ({"gflops": 50_000.0}, "result-inconsistent", "does not follow"),
        ({"n": 0}, "result-inconsistent", "N above 0"),
        (None, "no-results", "finished no test"),
    ],
)
def test_a_run_that_does_not_qualify_is_refused_with_the_reason(fields, reason, words, capfd):
    write_run(*[result(**fields)] if fields else [])
    assert in_process("submit", "run.json", "--json=out.json") == (1, "")
    out, document = capfd.readouterr().out, json.loads(Path("out.json").read_text())
    assert (out.startswith("TOP500: the run does not qualify."), words in out, "Rmax" in out) == (True, True, False)
    assert ([each["id"] for each in document["findings"]], document["rmax_gflops"]) == ([reason], None)


def test_one_wrong_answer_refuses_the_run_and_an_early_end_does_not():
    write_run(result(), result(n=1000, passed=False, residual=99.0))
    assert not linproof.submit("run.json").qualifies
    write_run(result(), complete=False)
    document = linproof.submit("run.json")
    assert (document.qualifies, document.findings[0].id) == (True, "run-incomplete")


@pytest.mark.parametrize("fields", [{"gpus": ()}, {"peak_gflops": None}, {"cpu_share": 0.1}, {"peak_gflops": 100.0}])
def test_an_rpeak_that_is_not_known_is_left_to_the_site(fields):
    write_run(result(**fields))
    document = linproof.submit("run.json")
    assert (document.rpeak_gflops, document.findings[0].id, document.to_fill_in[-1]) == (None, "rpeak-unknown", "Rpeak")


def test_the_json_of_release_0_1_opens():
    document = linproof.submit(TESTS / "stored/run-format-1.json")
    assert (document.nmax, document.rpeak_gflops, document.system.accelerators) == (257, 133_800, 2)
    assert {"processors", "cores", "memory"} <= set(document.to_fill_in)


def test_the_gpu_boards_power_is_never_the_systems(capfd):
    write_run(result(energy_joules=50_000.0, gflops_per_watt=77.8))
    document = linproof.submit("run.json")
    assert (document.watts, document.power.total_watts, document.power.gpu_boards_watts) == (None, None, 500)
    assert [in_process("submit", "run.json", *more)[0] for more in ((), ("--conversion-loss=0",))] == [0, 1]
    assert "The GPU boards' power is not the system's" in capfd.readouterr().out
    # Nor does it pass under another heading.
    write_log(watts=lambda at: 510)
    document = submit()
    assert (document.watts, document.power.total_watts, unmet(document)) == (None, None, {"whole-nodes": "failed"})


def test_meters_that_read_nothing_give_no_figure_on_cpus_either():
    write_run(result(gpus=(), watts=None))
    write_log(watts=lambda at: 0)
    assert unmet(submit()) == {"whole-nodes": "failed"}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"measured_nodes": None}, {"nodes-measured": "not-shown"}),
        ({"interconnect": None}, {"interconnect": "not-shown"}),
        ({"conversion_loss": None}, {"conversion-loss": "not-shown"}),
        ({"meter_accuracy": None}, {"meter-accuracy": "not-shown"}),
        ({"meter_sampling": None}, {"meter-sampling": "not-shown"}),
        ({"meter_accuracy": "5.1%"}, {"meter-accuracy": "failed"}),
        ({"meter_sampling": "2s"}, {"meter-sampling": "failed"}),
        ({"meter_accuracy": 5, "interconnect": "included"}, {}),
    ],
)
def test_what_is_not_stated_does_not_pass(change, expected):
    write_run(result(2))
    write_log()
    document = submit(**{"measured_nodes": "all"} | change)
    assert (unmet(document), document.watts) == (expected, None if expected else 1140)
    assert [(each.id, each.severity) for each in document.findings] == [(f"power-{name}", "fail") for name in expected]


@pytest.mark.parametrize(
    ("nodes", "measured", "watts", "is_enough"),
    [
        (150, 15, 15_000, True),
        (151, 15, 15_000, False),
        (20, 14, 14_000, False),
        (20, 15, 1_999, False),
        (20, 15, 2_000, True),
        (200, 4, 40_000, True),
        (200, 4, 39_999, False),
        (2, 2, 900, True),
    ],
)
def test_the_share_of_the_nodes_that_must_be_measured(nodes, measured, watts, is_enough):
    write_run(result(nodes, gpus=(), watts=None))
    write_log(watts=lambda at: watts)
    expected = pytest.approx(watts * nodes / measured) if is_enough else None
    assert submit(measured_nodes=measured).watts == expected


def test_the_sum_of_extrapolation_loss_and_interconnect(capfd):
    write_run(result(60))
    write_log(watts=lambda at: 15 * load(at))
    flags = (
        "--measured-nodes=15",
        "--conversion-loss=5",
        "--interconnect=3kW",
        "--meter-accuracy=1",
        "--meter-sampling=1",
    )
    assert in_process("submit", "run.json", "--power=pdu.csv", *flags) == (0, "")
    # 4 x 17.1 kW = 68.4 kW, which is 95% of 72 kW. The switches add 3 kW.
    out = " ".join(capfd.readouterr().out.split())
    assert "meets Level 1. Power 75.000 kW Efficiency 0.518 GFLOP/s per watt Measured 17.100 kW, on 15 nodes" in out
    assert "Conversion loss 3.600 kW" in out


def two_types(node):
    return SETTINGS | ({"cpu": "EPYC 9654"} if node >= 20 else {})


def test_a_log_of_some_nodes_is_not_extrapolated_to_other_types():
    write_run(result(30), settings=two_types)
    write_log(watts=lambda at: 50_000)
    document = submit(measured_nodes=20)
    assert (document.power.total_watts, unmet(document)) == (None, {"nodes-measured": "failed"})
    assert submit(measured_nodes="all").watts == 50_000


def own_meter(node, watts):
    return NodePower(f"n{node}", "pm_counters", PowerAverage(watts, 99, 1, 1, 0), sample_seconds=0.1)


def test_the_nodes_own_meters_are_extrapolated_type_by_type():
    stuck = NodePower("n19", "power_meter", None, "Its reading never changed.")
    meters = [*(own_meter(node, 1000) for node in range(16)), stuck, own_meter(20, 2000), own_meter(21, 3000)]
    write_run(result(30, node_power=tuple(meters)), settings=two_types)
    document = submit(power=None, meter_sampling=None, interconnect="500W")
    # 20 x 1,000 + 10 x 2,500 + 500.
    assert (document.watts, document.power.measured_nodes) == (45_500, 18)
    assert (document.findings[0].id, document.findings[0].subject) == ("node-meter-unused", "n19")
    write_run(result(30, node_power=tuple(meters[:-2])), settings=two_types)
    assert unmet(submit(power=None)) == {"nodes-measured": "failed"}


def test_the_firmwares_accuracy_counts_unless_the_site_states_one():
    write_run(result(node_power=(replace(own_meter(0, 900), accuracy_percent=10.0),)))
    assert unmet(submit(power=None, meter_accuracy=None)) == {"meter-accuracy": "failed"}
    assert submit(power=None, meter_accuracy=2).watts == 900


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ((), "No file is named"),
        (("pdu.csv",), "holds no JSON"),
        ((TESTS / "stored/plan-format-1.json",), "that of `linproof plan`"),
        (("run.json", "--time-zone=UTC"), "It describes a log, and none is named"),
        (("run.json", "--clock-offset=0"), "It describes a log, and none is named"),
        (("run.json", "--interconnect=included"), "do not include the network"),
        (("run.json", "--interconnect=1.5"), "Write 750W or 1.5kW"),
        (("run.json", "--power=pdu.csv", "--time-zone=Berlin"), "is not a time zone"),
        (("run.json", "--power=pdu.csv", "--unit=W", "--unit=kW"), "2 values for 1 log"),
        (("run.json", "--power=pdu.csv", "--measured-nodes=2"), "may not be subtracted"),
        (("run.json", "--power=absent.csv"), "cannot open file"),
        (("run.json", "--power=pdu.csv", "--json=pdu.csv"), "It is an input"),
        (("run.json", "--json=run.json"), "It is an input"),
    ],
)
def test_bad_usage_names_its_cause(words, said):
    write_run(result())
    write_log()
    status, error = in_process("submit", *words)
    assert (status, said in error) == (2, True), error


def test_the_function_returns_the_commands_json_and_prints_nothing(capfd):
    write_run(result())
    write_log()
    document = submit(clock_offset=-0.0)
    assert (type(document), capfd.readouterr()) == (linproof.SubmitDocument, ("", ""))
    flags = (f"--{name.replace('_', '-')}={value}{'W' * (name == 'interconnect')}" for name, value in STATED.items())
    assert in_process("submit", "run.json", "--power=pdu.csv", "--clock-offset", "-0s", *flags, "--json=-") == (0, "")
    assert capfd.readouterr().out == document.to_json()
    assert document.started == START


def test_any_value_in_a_runs_json_gives_an_answer_or_a_refusal():
    write_run(result(2, node_power=(own_meter(0, 900), own_meter(1, 800))))
    write_log()
    rng, statuses, text = random.Random(18), set(), Path("run.json").read_text()
    values = list(re.finditer(r'(?<=: )(?:[0-9.]+|true|"[^"]*")', text))
    for _ in range(200):
        value = rng.choice(values)
        odd = rng.choice(["0", "-1", "null", "9" * 18, "1e300", '"nan"', '"inf"', '""', '"\\udce9"'])
        Path("run.json").write_text(text[: value.start()] + odd + text[value.end() :])
        statuses.add(in_process("submit", "run.json", *rng.choice([(), ("--power=pdu.csv",)]))[0])
    assert statuses == {0, 1, 2}
