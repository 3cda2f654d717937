"""A GPU of an unknown model is timed, and never guessed."""

import os

import pytest
from machines import resources, server
from msgspec.structs import replace
from nodes import SMALL, Node

from linproof.hardware.nvidia.data_sheets import model_of
from linproof.hardware.readings import GemmRates
from linproof.hpl import timed_gpus
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.planner import plan_for_nodes
from linproof.launch.resources import own_resources, saved_resources

UNKNOWN = "NVIDIA Z900"


def machine_of(name, **changes):
    machine = server(2)
    return replace(machine, gpus=tuple(replace(gpu, name=name, **changes) for gpu in machine.gpus))


@pytest.fixture
def timed(monkeypatch):
    """The GPUs that have been timed. Each does 500 GFLOP/s and 300 TOP/s."""
    gpus = []
    monkeypatch.setattr(timed_gpus, "timed_rates", lambda gpu: gpus.append(gpu) or GemmRates(500, 300))
    return gpus


def plan_with_timing(node, **given):
    options = RunOptions.parse(**given).with_dat()
    return plan_for_nodes(options, timed_gpus.with_timed_gpus(options, node, [node]))


def test_one_gpu_of_an_unknown_model_is_timed_and_the_plan_uses_its_rates(timed):
    node = resources(machine_of(UNKNOWN))
    [default] = plan_with_timing(node).forecasts
    assert [gpu.index for gpu in timed] == [0]
    assert 45 < default.seconds <= 60
    assert 700 < default.gflops < 2 * 500
    assert plan_with_timing(node, math="emulated").forecasts[0].gflops > 4 * default.gflops


@pytest.mark.parametrize(
    ("node", "options"),
    [
        (saved_resources(machine_of(UNKNOWN)), {}),
        (resources(machine_of(UNKNOWN, processes=(7,))), {}),
        (resources(machine_of(UNKNOWN)), {"device": "cpu"}),
        (resources(server(2)), {}),
    ],
    ids=["saved", "busy", "cpu", "known"],
)
def test_other_gpus_are_not_timed(timed, node, options):
    assert timed_gpus.with_timed_gpus(RunOptions.parse(**options), node, [node]) == [node]
    assert timed == []


def test_the_speed_of_a_saved_gpu_of_an_unknown_model_stays_unknown():
    machine = machine_of(UNKNOWN, cuda_cores=10_000, max_clock_mhz=2000)
    plan = plan_with_timing(saved_resources(machine))
    assert plan.forecasts[0].seconds is None
    assert "speed-unknown" in {each.id for each in plan.findings}


def test_a_b300_is_not_given_a_b200s_int8_rate():
    b200, b300 = (resources(machine_of(name)) for name in ("NVIDIA B200", "NVIDIA B300 SXM6 AC"))
    fast, slow = (plan_with_timing(node, math="emulated", size=60_000).forecasts[0].gflops for node in (b200, b300))
    assert slow < min(fast / 4, 2 * 150_000 / 14)


@pytest.mark.slow
@pytest.mark.parametrize("works", [True, False])
def test_the_timing_runs_in_a_process_of_its_own(works, monkeypatch):
    node = Node({**SMALL, "Name": UNKNOWN}).with_solver().with_cupy()
    for name, value in node.env.items():
        monkeypatch.setenv(name, value)
    rates = timed_gpus.timed_rates(replace(server(1).gpus[0], uuid="GPU-00000000-aaaa" if works else "GPU-gone"))
    assert (rates.fp64_gflops > 0 and rates.int8_tops > 0) if works else rates is None


@pytest.mark.parametrize(
    ("name", "math", "expected"),
    [("NVIDIA H20", "fp64", {"emulation-faster"}), ("NVIDIA H20", "emulated", set()), ("NVIDIA H200", "fp64", set())],
)
def test_emulation_is_suggested_where_fp64_is_slow(name, math, expected):
    findings = plan_with_timing(resources(machine_of(name)), math=math).findings
    assert {each.id for each in findings if each.id.startswith("emulation-")} == expected


def test_emulation_is_advised_against_where_int8_is_slow(monkeypatch):
    monkeypatch.setattr(timed_gpus, "timed_rates", lambda gpu: GemmRates(30_000, 100))
    findings = plan_with_timing(resources(machine_of(UNKNOWN)), math="emulated").findings
    assert {"speed-timed", "emulation-slower"} <= {each.id for each in findings}


@pytest.mark.slow
def test_plan_and_run_time_an_unknown_model():
    node = Node({**SMALL, "Name": UNKNOWN, "seconds": 0}).with_solver().with_cupy()
    assert node.document("plan")["tests"][0]["seconds"] > 0
    assert "Share of a timed dgemm" in node.linproof("run", "--size=256", "--nb=64").stdout


@pytest.mark.gpu
@pytest.mark.timing
def test_the_timed_rates_of_a_real_gpu_are_near_its_data_sheet():
    gpu = own_resources(os.environ).gpus[0]
    rates, model = timed_gpus.timed_rates(gpu), model_of(gpu)
    print(gpu.name, rates)
    assert rates.fp64_gflops > 0
    if model.int8_tops and not gpu.is_mig_device:
        assert 0.6 < rates.fp64_gflops / model.fp64_gflops < 1.2
        assert 0.3 < rates.int8_tops / model.int8_tops < 1.2
