"""Verdicts on simulated fleets with planted faults."""

import math
import statistics

import pytest
from fleets import MODEL, ORDER, PORTS, RATE, Fleet, board, detection, named
from msgspec.structs import replace
from scipy import stats

from linproof.burnin.analysis.outliers import slow_levels, t_cut
from linproof.burnin.report.report import Report
from linproof.hardware.readings import ClockEvent
from linproof.policy.site import Floor, GpuPolicy, Learned, NodePolicy, Policy


def text_of(report, kind):
    [found] = [each.finding for each in report.findings if each.finding.id == kind]
    return f"{found.evidence} {found.fix}"


def on(unit):
    return lambda run: run.gpu == unit[1]


@pytest.mark.slow
@pytest.mark.parametrize(("gpus", "fleets"), [(8, 300), (64, 60), (1000, 4)])
def test_a_slow_gpu_is_named_and_healthy_fleets_pass(gpus, fleets):
    """benchmarks/burn.py does the same with enough fleets to bound the rates closely."""
    caught, alarms = detection(gpus, 0.01, range(fleets))
    assert (caught >= 0.95, alarms < 0.02) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize(("gpus", "fleets"), [(8, 100), (64, 30)])
def test_among_boards_that_differ_widely_only_those_that_are_truly_slow_fail(gpus, fleets):
    for seed in range(fleets):
        fleet = Fleet(gpus, seed=seed, between_boards=0.03)
        middle = statistics.median_high(fleet.speeds.values())
        assert all(fleet.speeds[key] < 0.95 * middle for *_, key in named(fleet.report()))


@pytest.mark.parametrize("units", [6, 8, 32, 10_000])
def test_the_cut_follows_students_t(units):
    chance, freedom = 0.016 / units, units - 2
    assert t_cut(chance, freedom) == pytest.approx(stats.t.isf(chance, freedom), rel=0.03)


def test_slow_units_do_not_hide_each_other():
    assert sorted(slow_levels([0.89, 1.0, 1.01, 0.9, 0.99, 1.0, 0.9, 1.005, 0.995, 1.0, 1.0, 1.0])) == [0, 3, 6]
    assert (slow_levels([1.0, 0.8]), slow_levels([1.0]), slow_levels([1.0] * 9 + [0.97])) == ([1], [], [])


def test_a_suspect_is_run_again_before_it_is_failed():
    fleet = Fleet(16)
    slow = fleet.units[3]
    fleet.fault(on(slow), lambda run, _: {"rate": run.rate * (1 if run.rerun else 0.8)})
    unconfirmed = fleet.report(retries=0)
    assert (named(unconfirmed), named(unconfirmed, "warn")) == ([], [("slow-unit", *slow)])
    cleared = fleet.report()
    assert (named(cleared), named(cleared, "warn")) == ([], [("unsteady", *slow)])


@pytest.mark.parametrize(
    ("readings", "kind", "words", "is_pulled"),
    [
        ({"power_limit_watts": 500}, "slow-by-setting", "power limit is 500 W, against 700 W", False),
        ({"pcie_width": 8}, "slow-unit", "PCIe width is 8, against 16", True),
        ({"vbios": "96.00.11"}, "slow-unit", "VBIOS is 96.00.11", True),
        ({}, "slow-unit", "MHz, against 1,", True),
    ],
)
def test_a_slow_gpu_is_reported_with_how_it_differs(readings, kind, words, is_pulled):
    fleet = Fleet(32)
    slow = fleet.units[11]
    fleet.speeds[slow[1]] = 0.85
    fleet.change(slow, **readings)
    report = fleet.report(joint_rounds=3)
    assert named(report) == [("power-limit", *slow)] * ("power_limit_watts" in readings) + [(kind, *slow)]
    assert (words in text_of(report, kind), bool(report.to_pull)) == (True, is_pulled)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("repeats", "events"), [(5, ClockEvent.SW_THERMAL), (20, 0)])
def test_a_decline_with_heat_is_cooling(seed, repeats, events):
    def warming(run, number):
        warmth = min(number / (repeats - 1), 1)
        speed = 1 - 0.14 * warmth
        changed = {"temperature": 62 + 24 * warmth, "clock_events": events * (warmth > 0.5)}
        return changed | {"rate": run.rate * speed, "clock_mhz": run.clock_mhz * speed}

    fleet = Fleet(64, seed=seed)
    hot = fleet.units[40]
    fleet.fault(on(hot), warming)
    report = fleet.report(repeats)
    assert (named(report), named(report, "warn")) == ([("cooling", *hot)], [])
    assert "as it warmed from 62 to 86 C" in text_of(report, "cooling")


def test_the_small_decline_of_every_warming_gpu_is_no_fault():
    fleet = Fleet(64)
    fleet.fault(lambda run: True, lambda run, n: {"temperature": 50 + n, "rate": run.rate * (1 - n / 800)})
    assert fleet.report(20).findings == []


def test_runs_that_keep_dipping_are_unsteady():
    fleet = Fleet(16)
    fleet.fault(on(fleet.units[2]), lambda run, number: {"rate": run.rate * (0.6 if number % 4 == 1 else 1)})
    assert named(fleet.report(20)) == [("unsteady", *fleet.units[2])]


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [4, 16])
def test_where_all_runs_scatter_widely_no_unit_is_failed(gpus):
    for seed in range(40):
        fleet = Fleet(gpus, seed=seed, between_runs=0.15)
        # Too small for a floor to apply.
        fleet.order = 16_384
        assert named(fleet.report()) == []


def test_runs_beside_another_process_are_flagged_and_do_not_fail_the_board():
    fleet = Fleet(1)
    fleet.fault(lambda run: True, lambda run, n: {"rate": run.rate / 2, "shared": True} if n >= 4 else {})
    report = fleet.report(12)
    assert (report.verdict, named(report, "warn")) == ("passed", [("gpu-shared", *fleet.units[0])])
    assert len(report.units[fleet.units[0]].slow_runs) == 8


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1, 4, 1000])
@pytest.mark.parametrize("change", [{"digest": f"{ORDER ^ 1:064x}"}, {"wrong": "a NaN", "residual": math.nan}])
def test_one_wrong_run_is_silent_corruption(gpus, change):
    fleet = Fleet(gpus)
    fleet.fault(on(fleet.units[-1]), lambda run, number: change if number == 3 else {})
    assert named(fleet.report()) == [("silent-corruption", *fleet.units[-1])]


def test_a_board_that_always_gives_the_same_wrong_answer_is_outvoted_and_explains_its_node():
    fleet = Fleet(16)
    host, key = fleet.units[9]
    fleet.fault(lambda run: run.digest and host in run.hosts and run.gpu in (key, None), lambda *_: {"digest": "1"})
    assert named(fleet.report(joint_rounds=2)) == [("silent-corruption", host, key)]


def test_wrong_answers_that_come_only_in_pairs_are_narrowed_to_their_common_node():
    fleet = Fleet(12, per_node=2)
    fleet.fault(lambda run: run.load == "pair" and "node0003" in run.hosts, lambda *_: {"wrong": "a NaN"})
    assert named(fleet.report(joint_rounds=3)) == [("silent-corruption", "node0003", "")]


def test_digests_of_other_numerics_are_not_compared():
    fleet = Fleet(16)
    fleet.fault(lambda run: run.hosts == ("node0002",), lambda *_: {"digest": "1", "numerics": "another cuBLAS"})
    assert fleet.report().verdict == "passed"


@pytest.mark.parametrize("nodes", [4, 5, 32])
@pytest.mark.parametrize("change", [{"rate": 11.0}, {"rate": None, "error": "NCCL timed out."}])
def test_a_bad_link_is_narrowed_to_one_node_and_port(nodes, change):
    fleet = Fleet(2 * nodes, per_node=2)
    bad = fleet.hosts[2]
    fleet.fault(lambda run: bad in run.hosts and run.port == PORTS[1], lambda *_: change)
    fleet.fault(lambda run: bad in run.hosts and run.load == "pair", lambda run, _: {"rate": 0.7 * run.rate})
    report = fleet.report(joint_rounds=1)
    assert (named(report), report.to_pull) == ([("bad-link", bad, "")], [])
    assert f"on {PORTS[1]}" in text_of(report, "bad-link")


def test_a_node_that_is_slow_only_in_pairs_has_a_bad_link():
    fleet = Fleet(16, per_node=2)
    fleet.fault(lambda run: "node0005" in run.hosts and run.load == "pair", lambda run, _: {"rate": run.rate / 2})
    assert named(fleet.report(joint_rounds=1)) == [("bad-link", "node0005", "")]


@pytest.mark.parametrize("seed", range(5))
def test_a_healthy_fabric_has_no_finding(seed):
    assert Fleet(64, seed=seed, per_node=2).report(joint_rounds=3).findings == []


def test_a_fleet_that_is_slow_throughout_is_held_to_a_floor():
    fleet = Fleet(16)
    fleet.speeds = dict.fromkeys(fleet.speeds, 0.6)
    report = fleet.report(joint_rounds=3)
    assert ([each[0] for each in named(report)], report.to_pull) == (["fleet-slow"], [])
    assert "linproof's measurement on an H100" in text_of(report, "fleet-slow")

    fleet.policy = Policy(gpu=GpuPolicy(power_limit_watts=350))
    for unit in fleet.units:
        fleet.change(unit, power_limit_watts=350)
    assert fleet.report().verdict == "passed"


def test_a_lone_gpu_is_held_to_the_learned_limit():
    learned = Learned(f"1 x {MODEL}", ORDER, Floor(0.97 * RATE, 0.94 * RATE))
    fleet = Fleet(1, policy=Policy(learned=(learned,)), between_runs=0.002)
    fleet.speeds = dict.fromkeys(fleet.speeds, 0.93)
    report = fleet.report()
    assert (named(report), "limit learned" in text_of(report, "slow-unit")) == ([("slow-unit", *fleet.units[0])], True)


def test_two_configurations_are_each_compared_with_themselves():
    fleet = Fleet(32)
    for unit in fleet.units[:16]:
        fleet.speeds[unit[1]] *= 1.12
        fleet.change(unit, power_limit_watts=900)
    report = fleet.report()
    assert (named(report), named(report, "warn")) == ([], [("drift-power-limit", "node0003", "")])


@pytest.mark.parametrize("left", [0, 7])
def test_a_node_that_lacks_the_gpus_of_its_peers_fails_unless_the_policy_means_it(left):
    fleet = Fleet(24)
    fleet.boards["node0002"] = fleet.boards["node0002"][:left]
    assert named(fleet.report()) == [("gpus-missing", "node0002", "")]
    fleet.policy = Policy(host={"node0002": NodePolicy(gpus=left)})
    assert "gpus-missing" not in [each[0] for each in named(fleet.report())]


def test_a_gpu_that_did_no_work_never_passes():
    fleet = Fleet(8)
    add = fleet.add
    fleet.add = lambda entry: None if getattr(entry, "gpu", None) == fleet.units[5][1] else add(entry)
    assert named(fleet.report()) == [("no-work", *fleet.units[5])]


def test_a_board_is_followed_from_host_to_host():
    fleet = Fleet(16)
    slow = fleet.units[1]
    fleet.speeds[slow[1]] = 0.8
    first = fleet.burn()
    one, other = fleet.boards.values()
    one[1], other[4] = (
        replace(a, index=b.index, pci_address=b.pci_address) for a, b in [(other[4], one[1]), (one[1], other[4])]
    )
    report = Report([first, fleet.burn()])
    assert (named(report), len(report.units)) == ([("slow-unit", "node0002", slow[1])], 16)
    moves = [each.finding.evidence for each in report.findings if each.finding.id == "board-moved"]
    assert sorted("failed in both places" in each for each in moves) == [False, True]
    [history] = [each for each in report.boards if each[0].name == slow]
    assert [(each.summary.host, each.summary.gpu) for each in history] == [("node0001", 1), ("node0002", 4)]


def test_a_replaced_board_no_longer_fails_the_fleet_but_one_that_erred_and_stayed_does():
    fleet = Fleet(8)
    fleet.fault(on(fleet.units[0]), lambda run, number: {"digest": "1"} if number == 2 else {})
    first, fleet.faults = fleet.burn(), []
    assert named(Report([first, fleet.burn()])) == [("silent-corruption", *fleet.units[0])]

    fleet.boards["node0001"][0] = new = board(99, 0)
    fleet.speeds[new.key] = 1
    report = Report([first, fleet.burn()])
    assert (report.verdict, len(report.units)) == ("passed", 8)
    assert "in no later burn" in text_of(report, "silent-corruption")


def test_another_load_or_an_unfinished_burn_clears_nothing():
    fleet = Fleet(8)
    fleet.speeds[fleet.units[0][1]] = 0.8
    first = fleet.burn()
    fleet.speeds[fleet.units[0][1]] = 1
    fleet.begin(45)
    fleet.run_loads()
    unfinished = fleet.log
    for later in (unfinished, fleet.burn(command=("app",))):
        assert ("slow-unit", *fleet.units[0]) in named(Report([first, later]))
    assert named(Report([first, fleet.burn()]), "warn") == [("slow-unit", *fleet.units[0])]


def test_a_board_that_has_slowed_since_its_first_burn_is_a_warning():
    fleet = Fleet(1, between_runs=0.002)
    fleet.speeds[fleet.units[0][1]] = 1.06
    first = fleet.burn()
    # Still above the floor for its model.
    fleet.speeds[fleet.units[0][1]] = 0.98
    assert named(Report([first, fleet.burn()]), "warn") == [("board-declined", *fleet.units[0])]
