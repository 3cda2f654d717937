"""A failure stands until its part has left the machine, or the same load has run on it for long enough."""

import pytest
from fleets import PORTS, SECONDS, Fleet, board, named, unmet
from msgspec.structs import replace
from support import document

from linproof.burnin.records import Checkup, Incident
from linproof.burnin.report.report import Report
from linproof.cluster.records import AttributedFinding
from linproof.core.finding import Finding
from linproof.policy.site import Floor, GpuPolicy, NodePolicy, Policy


def mended(fleet, first):
    fleet.faults, fleet.speeds = [], dict.fromkeys(fleet.speeds, 1)
    assert Report([first]).verdict == "failed"
    return first


def with_a_bad_link():
    fleet = Fleet(32)
    fleet.fault(lambda run: run.port == PORTS[1] and "node0002" in run.hosts, lambda run, _: {"rate": 12})
    return fleet, mended(fleet, fleet.burn(joint_rounds=3))


def with_a_slow_board():
    fleet = Fleet(8)
    fleet.speeds[fleet.units[3][1]] = 0.8
    return fleet, mended(fleet, fleet.burn())


def with_a_wrong_board():
    fleet = Fleet(8)
    wrong = fleet.units[3][1]
    fleet.fault(lambda run: run.gpu == wrong, lambda run, number: {"digest": "1"} if number == 2 else {})
    return fleet, mended(fleet, fleet.burn())


@pytest.mark.parametrize(
    ("hosts", "verdict"),
    [(("node0002",), "failed"), (("node0001", "node0003"), "failed"), (("node0001", "node0002"), "passed")],
)
def test_a_bad_link_stands_until_that_link_is_measured_again(hosts, verdict):
    fleet, first = with_a_bad_link()
    fleet.hosts = hosts
    report = Report([first, fleet.burn(10, joint_rounds=3)])
    assert (report.verdict, named(report)) == (verdict, [("bad-link", "node0002", "")] * (verdict == "failed"))


def test_a_retest_of_the_other_port_does_not_clear_a_link():
    fleet, first = with_a_bad_link()
    add = fleet.add
    fleet.add = lambda entry: None if getattr(entry, "port", None) == PORTS[1] else add(entry)
    assert named(Report([first, fleet.burn(joint_rounds=3)])) == [("bad-link", "node0002", "")]


@pytest.mark.parametrize(("rounds", "verdict"), [(3, "failed"), (99, "failed"), (100, "passed")])
def test_a_board_that_overheated_after_15_minutes_needs_15_minutes(rounds, verdict):
    fleet = Fleet(2)
    host, key = fleet.units[0]
    fleet.begin(900)
    fleet.run_loads(100)
    fleet.add(
        Incident(AttributedFinding(Finding("gpu-throttled", "fail", key, "It was too hot.", "Cool it."), (host,), key))
    )
    report = Report([fleet.end(), fleet.burn(rounds)])
    assert (report.verdict, len(report.to_pull)) == (verdict, verdict == "failed")
    assert named(report, "fail" if verdict == "failed" else "warn") == [("gpu-throttled", host, key)]


@pytest.mark.parametrize(
    ("rounds", "share", "verdict"), [(3, 1, "failed"), (100, 0.1, "failed"), (100, 0, "failed"), (100, 1, "passed")]
)
def test_host_memory_that_read_back_changed_needs_as_long_a_test_of_as_much(rounds, share, verdict):
    fleet = Fleet(1)
    fleet.fault(lambda run: run.load == "memory", lambda run, _: {"wrong": "1 changed word"})
    first = mended(fleet, fleet.burn(100, joint_rounds=1))
    fleet.memory_bytes = int(share * fleet.memory_bytes)
    assert Report([first, fleet.burn(rounds, joint_rounds=int(share > 0))]).verdict == verdict


@pytest.mark.parametrize(
    ("order", "seconds", "verdict"), [(4096, 0.1, "failed"), (32_768, 0.6, "failed"), (86_016, SECONDS, "passed")]
)
def test_a_slow_board_needs_runs_as_large(order, seconds, verdict):
    fleet, first = with_a_slow_board()
    fleet.order, fleet.seconds = order, seconds
    assert Report([first, fleet.burn(20)]).verdict == verdict


@pytest.mark.parametrize(("speed", "verdict"), [(0.8, "failed"), (1, "passed")])
def test_a_slow_board_that_is_retested_alone_must_reach_what_its_peers_gave(speed, verdict):
    fleet, first = with_a_slow_board()
    key = fleet.units[3][1]
    fleet.speeds[key], fleet.hidden = speed, set(fleet.speeds) - {key}
    assert Report([first, fleet.burn(20)]).verdict == verdict


@pytest.mark.parametrize("make", [with_a_wrong_board, with_a_slow_board])
@pytest.mark.parametrize("by", ["a variable", "a container", "falling off the bus"])
def test_a_board_that_the_retest_does_not_see_has_not_left(make, by):
    fleet, first = make()
    unit, addresses = fleet.units[3], tuple(gpu.pci_address for gpu in fleet.boards["node0001"])
    fleet.hidden = {unit[1]}
    if by != "a variable":
        del fleet.boards["node0001"][3]
    if by == "a container":
        fleet.machines["node0001"] = {"in_container": True, "pci_gpus": addresses}
    report = Report([first, fleet.burn(20)])
    assert (report.verdict, [each.uuid for each in report.to_pull]) == ("failed", [unit[1]])


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_board_has_left_if_another_has_its_place_or_the_policy_expects_one_fewer(is_replaced):
    fleet, first = with_a_wrong_board()
    del fleet.boards["node0001"][3]
    if is_replaced:
        fleet.boards["node0001"].append(new := board(99, 3))
        fleet.speeds[new.key] = 1
    else:
        fleet.policy = Policy(node=NodePolicy(gpus=7))
    report = Report([first, fleet.burn()])
    assert (report.verdict, report.to_pull) == ("passed", [])


def test_a_retest_under_a_laxer_policy_does_not_meet_the_floor():
    fleet = Fleet(2, policy=(strict := Policy(gpu=GpuPolicy(linpack_gflops=Floor(fail=54_000)))))
    first, fleet.policy = fleet.burn(), Policy()
    assert unmet(Report([first, fleet.burn(20)])) == [("gpu-linpack", "failed")]
    fleet.policy, fleet.speeds = strict, dict.fromkeys(fleet.speeds, 1.15)
    assert unmet(Report([first, fleet.burn(20)])) == []


def passing_and_then_failing(known_by):
    """The later burn's clock is a year behind."""
    fleet = Fleet(8)
    if known_by == "uptime":
        fleet.restart("node0001")
    older = fleet.burn(20)
    if known_by == "the node's memory":
        add, earlier = fleet.add, {"earlier_burns": (older.campaign.id,)}
        fleet.add = lambda entry: add(replace(entry, **earlier) if isinstance(entry, Checkup) else entry)
    fleet.speeds[fleet.units[3][1]] = 0.8
    newer = fleet.burn()
    newer.campaign = replace(newer.campaign, started=older.campaign.started - 365 * 86400)
    return older, newer


@pytest.mark.parametrize("known_by", ["uptime", "the node's memory"])
@pytest.mark.parametrize("step", [1, -1])
def test_a_newer_failing_burn_whose_clock_is_behind_is_still_the_newer(known_by, step):
    logs = passing_and_then_failing(known_by)
    report = Report(logs[::step])
    assert (report.verdict, tuple(each.log for each in report.burns)) == ("failed", logs)


def test_a_clock_that_disagrees_with_the_order_of_the_arguments_clears_nothing():
    report = Report(passing_and_then_failing("nothing"))
    assert (report.verdict, ("order-unknown", "", "") in named(report, "warn")) == ("failed", True)


@pytest.mark.slow
def test_a_retest_is_judged_from_the_stored_folders():
    fleet, _ = with_a_slow_board()
    fleet.save("first")
    for rounds, status in ((3, 1), (10, 0)):
        fleet.burn(rounds)
        report = document("report", "first", fleet.save(f"again-{rounds}"), status=status)
        assert len(report["pull"]) == status
