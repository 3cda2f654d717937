"""Limits that are learned from burns, and the commands that use them."""

import tomllib
from pathlib import Path

import pytest
from burns import failures
from fleets import MODEL, ORDER, RATE, Fleet, named, saved, with_a_slow_gpu
from nodes import WARM, Node, faults, policy
from support import ON_CPU, TESTS, document, finding, linproof

from linproof.core.finding import Finding
from linproof.health.site_policy import site_policy
from linproof.hpl.plan.record import Plan
from linproof.hpl.rate import judge_rate
from linproof.hpl.result import GpuUsage, Result
from linproof.launch.binding import Placement
from linproof.policy.site import GpuPolicy, NodePolicy, Policy

SITE = '# Ours.\n[node]\ngpus = 8  # All of them.\n\n[model."H100"]\necc = true\n'


def learned(*folders, status=0):
    assert linproof("report", *folders, "--learn=site.toml").returncode == status
    return tomllib.loads(Path("site.toml").read_text())["learned"]


@pytest.mark.slow
def test_limits_are_learned_from_passing_runs_and_the_sites_text_stays():
    Path("site.toml").write_text(SITE)
    Path("site.toml").chmod(0o640)
    [limits] = learned(saved(with_a_slow_gpu(), repeats=70), status=1)
    assert (Path("site.toml").read_text().startswith(SITE), Path("site.toml").stat().st_mode & 0o777) == (True, 0o640)
    assert (limits["hardware"], limits["n"], limits["units"]) == (f"1 x {MODEL}", ORDER, 15)
    floor = limits["linpack_gflops"]
    assert 0.82 * RATE < floor["fail"] < floor["warn"] < 0.95 * RATE

    node = Node({"TemperatureV": {"temperature": int(limits["warn_temperature"])}})
    assert limits["warn_temperature"] < WARM["TemperatureV"]["temperature"]
    assert "gpu-too-hot warn 0" in faults(node.document("check", "--policy=site.toml", status=1))
    assert faults(node.document("check")) == []

    decayed = Fleet(8, policy=site_policy("site.toml"))
    decayed.speeds = dict.fromkeys(decayed.speeds, 0.82)
    assert [each[0] for each in named(decayed.report())] == ["fleet-slow"]
    decayed.policy = Policy()
    saved(decayed, "later")
    assert failures(document("report", "later", "--policy=site.toml", status=1)) == ["fleet-slow node0001"]


@pytest.mark.slow
def test_learning_again_tightens_and_never_loosens():
    fleet = Fleet(8, between_runs=0.005, policy=Policy(node=NodePolicy(gpus=8), model={"H100": GpuPolicy(ecc=True)}))
    [first] = learned(saved(fleet))
    assert site_policy("site.toml").model == fleet.policy.model
    fleet.speeds = {key: 0.97 * speed for key, speed in fleet.speeds.items()}
    assert learned(saved(fleet, "slower")) == [first]
    fleet.speeds = {key: 1.08 * speed for key, speed in fleet.speeds.items()}
    [last] = learned(saved(fleet, "faster"))
    assert last["linpack_gflops"]["warn"] > first["linpack_gflops"]["warn"]


def test_a_slow_run_neither_bars_a_unit_nor_lowers_its_limit():
    fleet = Fleet(1, between_runs=0.002)
    fleet.fault(lambda run: True, lambda run, number: {"rate": run.rate / 2} if number == 3 else {})
    [limits] = learned(saved(fleet, repeats=9))
    assert limits["linpack_gflops"]["warn"] > 0.92 * RATE


def test_nothing_is_learned_from_a_fleet_that_failed():
    fleet = Fleet(8)
    fleet.speeds = dict.fromkeys(fleet.speeds, 0.5)
    done = linproof("report", saved(fleet), "--learn=site.toml")
    assert (done.returncode, "left as it was" in done.stderr, Path("site.toml").exists()) == (1, True, False)


@pytest.mark.parametrize(
    ("name", "n", "gflops", "kind", "words"),
    [
        (MODEL, 92_160, 50_000, "rate-good", "95% of the usual 52.90 TFLOP/s"),
        (MODEL, 92_160, 40_000, "rate-low", "linproof's measurement on an H100"),
        (MODEL, 8192, 9000, "rate-unknown", "no learned limit or sourced figure"),
        ("NVIDIA H100 PCIe", 92_160, 30_000, "rate-unknown", "Not known"),
    ],
)
def test_a_rate_is_judged_by_a_known_figure(name, n, gflops, kind, words):
    result = Result(n, 2048, 1, 1, 10, gflops, 0.1, True, gpus=(GpuUsage("a", name, None, None, None, None),))
    verdict = judge_rate(Policy(), Plan("gpu", f"1 x {name}", (), (Placement(0, "a", 0),)), result)
    assert (verdict.id, words in verdict.evidence) == (kind, True)


@pytest.mark.slow
def test_a_low_rate_or_a_broken_policy_only_warns_a_run():
    run, env = ("run", "--size=200", *ON_CPU), {"LINPROOF_POLICY": "policy.toml"}
    hardware = document(*run)["rate_verdict"]["subject"].partition(" on ")[2]
    policy(f'[[learned]]\nhardware = "{hardware}"\nn = 100\nlinpack_gflops = {{ fail = 1e9 }}')
    assert finding(document(*run, env=env), "rate-low")["severity"] == "warn"
    policy("[[learned]]\nn = 100")
    assert "lacks hardware" in finding(document(*run, env=env), "policy-unread")["evidence"]


def test_a_policy_with_learned_limits_of_format_1_opens_whole():
    [limits] = site_policy(str(TESTS / "stored/learned-policy-format-1.toml")).learned
    assert None not in [getattr(limits, name) for name in limits.__struct_fields__]


def test_a_low_rate_is_put_down_to_a_costly_nb_before_the_hardware():
    gpus = (GpuUsage("a", MODEL, None, None, None, None),)
    costly = Finding("nb-costly", "warn", "NB = 288", "It costs 21%.", "Add --nb 2048.")
    plan = Plan("gpu", f"1 x {MODEL}", (costly,), (Placement(0, "a", 0),))
    fixes = [
        judge_rate(Policy(), plan, Result(32_768, nb, 1, 1, 1, 34_700, 0.1, True, gpus=gpus)).fix for nb in (288, 2048)
    ]
    assert [("--nb 2048" in fix, "linproof check" in fix) for fix in fixes] == [(True, False), (False, True)]
