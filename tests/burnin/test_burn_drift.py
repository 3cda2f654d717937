"""Drift in a burn, and over a burn and its retests."""

from fleets import Fleet, board, named, unmet
from machines import platform
from msgspec.structs import replace

from linproof.burnin.report.report import Report
from linproof.policy.site import ClusterPolicy, Policy

SAME = Policy(cluster=ClusterPolicy(same=("firmware",)))
ODD = "node0002"


def fleet_of(policy=SAME, **odd):
    fleet = Fleet(12, per_node=2, policy=policy, between_boards=0, between_runs=0.001)
    fleet.machines = {host: {"platform": platform(**(odd if host == ODD else {}))} for host in fleet.hosts}
    return fleet


def burn(fleet, hosts=None):
    fleet.hosts = hosts or fleet.hosts
    return fleet.burn(joint_rounds=3)


def evidence(report, kind):
    return [each.finding.evidence for each in report.findings if each.finding.id == kind]


def test_a_node_that_differs_warns_by_default_and_fails_on_demand():
    fleet = fleet_of(Policy(), kernel="6.5.0")
    fleet.machines[ODD]["driver_version"] = "570.1"
    report = Report([burn(fleet)])
    assert (report.verdict, named(report, "warn")) == ("passed", [("drift-driver", ODD, ""), ("drift-kernel", ODD, "")])
    assert evidence(report, "drift-driver") == ["The driver is 570.1, and on 5 like nodes it is 580.65.06."]
    report = Report([burn(fleet_of(bios_version="2.3.0"))])
    assert (unmet(report), named(report)) == ([("same-bios", "failed")], [("drift-bios", ODD, "")])
    assert not report.to_pull


def test_a_retest_clears_a_flashed_node_only_if_it_now_has_the_fleets_firmware():
    for version, failed in (("2.4.1", []), ("2.5.0", [ODD, "node0003"])):
        fleet = fleet_of(bios_version="2.3.0")
        first = burn(fleet)
        fleet.machines |= {host: {"platform": platform(bios_version=version)} for host in (ODD, "node0003")}
        second = burn(fleet, (ODD, "node0003"))
        assert Report([second]).verdict == "passed"
        report = Report([first, second])
        assert [host for each in report.requirements for host in each.subjects] == failed
        assert f"since the earlier burn: it was 2.3.0, and is {version}." in evidence(report, "setting-changed")[0]


def test_a_replacement_with_another_vbios_fails_even_if_its_retest_had_no_policy():
    fleet = fleet_of()
    first, spare = burn(fleet), board(99, 1)
    fleet.boards[ODD][1] = replace(spare, readings=replace(spare.readings, vbios="96.00.74.00.01"))
    fleet.speeds[spare.key], fleet.policy = 1, Policy()
    report = Report([first, burn(fleet, (ODD,))])
    assert unmet(report) == [("same-vbios", "failed")]
    assert "on GPU 1 is 96.00.74.00.01, and on 5 like nodes it is 96.00.99.00.01" in evidence(report, "drift-vbios")[0]


def test_one_node_shows_sameness_only_with_the_fleets_burn():
    fleet = fleet_of()
    first, second = burn(fleet), burn(fleet, (ODD,))
    alone = Report([second])
    assert alone.verdict == "incomplete" and "linproof report EARLIER" in alone.requirements[0].command
    assert Report([first, second]).verdict == "passed"


def test_burns_in_the_wrong_order_do_not_pass_a_node_on_its_old_firmware():
    fleet = fleet_of()
    first = burn(fleet)
    fleet.machines[ODD] = {"platform": platform(bios_version="2.5.0")}
    assert unmet(Report([burn(fleet, (ODD,)), first])) == [("same-bios", "not-shown")]


def test_a_change_under_load_or_between_attempts_is_said_once_for_all_nodes():
    fleet = fleet_of()
    fleet.begin(45)
    fleet.run_loads(2)
    for host in fleet.hosts:
        fleet.machines[host]["driver_version"] = "590.1"
    fleet.resume()
    fleet.run_loads(3, joint_rounds=3)
    # A BMC that does not answer after the load has not changed.
    fleet.machines[ODD]["platform"] = platform(governor="powersave", bmc_firmware=None)
    report = Report([fleet.end()])
    assert report.verdict == "passed"
    assert sorted(evidence(report, "setting-changed")) == [
        "The CPU governor changed under load: it was performance, and is powersave.",
        "The driver changed between two attempts of the burn: it was 580.65.06, and is 590.1.",
    ]
