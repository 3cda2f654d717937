"""A report of several burns blames a shared loss on what the boards share."""

import pytest
from fleets import Fleet, named, unmet

from linproof.burnin.report.report import Report
from linproof.policy.site import Floor, GpuPolicy, Learned, Policy

HARDWARE = "1 x NVIDIA H100 80GB HBM3"
FLOOR = Floor(fail=47_300)


def after_an_update(fleet, factor=0.95, *, driver="590.44.01", more=None):
    """Burn a fleet before and after its first node has lost speed. `more` has further factors by GPU number."""
    first = fleet.burn()
    fleet.machines[fleet.hosts[0]] = {"driver_version": driver}
    for number, gpu in enumerate(fleet.boards[fleet.hosts[0]]):
        fleet.speeds[gpu.key] *= factor * (more or {}).get(number, 1)
    return Report([first, later := fleet.burn()]), Report([later])


@pytest.mark.parametrize(
    ("gpus", "policy", "severity"),
    [
        (8, None, "warn"),
        (8, Policy(gpu=GpuPolicy(linpack_gflops=FLOOR)), "fail"),
        (8, Policy(learned=(Learned(hardware=HARDWARE, n=86_016, linpack_gflops=FLOOR),)), "fail"),
        (64, Policy(gpu=GpuPolicy(linpack_gflops=FLOOR)), "fail"),
    ],
    ids=["default floor", "policy", "learned", "one node of eight"],
)
def test_a_loss_that_came_with_the_driver_is_one_finding_that_names_it(gpus, policy, severity):
    report, alone = after_an_update(Fleet(gpus, between_runs=0.005, policy=policy))
    # By itself, the later burn can only blame the boards that have fallen below the floor.
    assert any("Swap the board" in each.finding.fix for each in alone.findings)
    [loss] = [each.finding for each in report.findings if each.finding.id == "shared-loss" or each.gpu]
    assert (loss.id, loss.severity, loss.subject) == ("shared-loss", severity, "node0001, all 8 GPUs")
    assert "driver 580.65.06 -> 590.44.01" in loss.evidence
    assert "Suspect the driver" in loss.fix
    assert report.to_pull == []
    assert (report.verdict, unmet(report)) == (alone.verdict, unmet(alone))


def test_gemm_shows_the_shared_loss_if_the_burns_solved_different_sizes():
    fleet = Fleet(8, between_runs=0.005).with_benchmarks()
    first = fleet.burn(3)
    fleet.order += 1024
    fleet.machines["node0001"] = {"driver_version": "590.44.01"}
    fleet.speeds = {key: 0.95 * speed for key, speed in fleet.speeds.items()}
    later = fleet.burn(3)
    assert any(each.gpu for each in Report([later]).findings)
    assert named(Report([first, later]), "warn") == [("shared-loss", "node0001", "")]


def test_a_shared_loss_with_no_recorded_change_says_so():
    report, _ = after_an_update(Fleet(8, between_runs=0.005), driver="580.65.06")
    [loss] = report.findings
    assert "Nothing that is recorded changed." in loss.finding.evidence
    assert "No single board is at fault" in loss.finding.fix


def test_a_board_that_lost_more_than_the_rest_is_still_pulled():
    fleet = Fleet(8, between_runs=0.005)
    report, _ = after_an_update(fleet, more={3: 0.88})
    assert [each.gpu for each in report.to_pull] == [3]
    assert named(report, "warn") == [("board-declined", *fleet.units[3]), ("shared-loss", "node0001", "")]


def test_a_board_that_was_slow_before_is_still_pulled():
    fleet = Fleet(8, between_runs=0.005)
    fleet.speeds[fleet.units[2][1]] = 0.85
    assert [each.gpu for each in after_an_update(fleet)[0].to_pull] == [2]


def test_burns_of_an_unchanged_fleet_give_no_finding():
    fleets = (Fleet(8, seed=seed) for seed in range(10))
    assert [each.finding for fleet in fleets for each in Report([fleet.burn(), fleet.burn()]).findings] == []
