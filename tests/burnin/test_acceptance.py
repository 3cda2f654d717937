"""The way from a failed burn to a pass, by the commands that the reports advise. The agents are simulated."""

import re
from pathlib import Path

import pytest
from figures import linked
from fleets import Fleet, board, named
from msgspec.structs import replace
from simulated_agents import Servers, simulating
from support import in_process

import linproof
from linproof.burnin.report.learning import learn_into
from linproof.burnin.report.report import Report, read_report
from linproof.cli.burn import BurnDisplay
from linproof.cli.report import report_text
from linproof.core.finding import Finding
from linproof.health.site_policy import site_policy
from linproof.policy.site import ClusterPolicy, Floor, NodePolicy, Policy
from linproof.workloads.measurement import Progress

CONTRACT = "[node]\nhours_under_load = 0.05\n[cluster]\nnodes = 4\nall_reduce_bandwidth = { fail = 340 }\n"


def advice(name, *folders):
    """Return the nodes, the options of the burn and the folders to report on, that are to show a requirement."""
    [row] = (each for each in read_report(folders, None).requirements if each.name == name and each.command)
    nodes, options, then = re.fullmatch("(.*): linproof burn (.*); then: linproof report (.*)", row.command).groups()
    return nodes, dict(re.findall(r"--(\w+) (\S+)", options)), then.split()


def test_the_advised_burns_lead_to_a_pass_after_a_board_has_dropped_its_node():
    fleet = Servers(4, between_runs=0.005)
    broken, hosts = fleet.boards["node0002"][3].key, ",".join(fleet.hosts)
    Path("FILE").write_text(CONTRACT)
    with simulating(fleet, lambda made, _: replace(made, error="It crashed.") if made.gpus == (broken,) else made):
        linproof.burn(hosts=hosts, policy="FILE", out="first")
    boards = fleet.boards["node0002"]
    fleet.boards["node0002"] = linked([*boards[:3], board(99, 3), *boards[4:]])
    fleet.speeds[board(99, 3).key] = 1

    nodes, options, then = advice("hours-under-load", "first")
    assert (nodes, then) == ("After the repair, on node0002 and a few healthy nodes", ["first", "NEW"])
    assert advice("node-solves", "first") == (nodes, options, then)
    with simulating(fleet):
        linproof.burn(hosts="node[0001-0003]", **options | {"out": "second"})
    assert read_report(["first", "second"], None).verdict == "incomplete"

    nodes, options, then = advice("cluster-all-reduce", "first", "second")
    assert (nodes.startswith("On all nodes"), then) == (True, ["first", "second", "NEW"])
    with simulating(fleet):
        linproof.burn(hosts=hosts, **options | {"duration": "30s"})
    report = read_report(then, None)
    assert report.verdict == "passed"
    assert [each.required for each in report.requirements if each.name == "time-under-load"] == ["3 min, to the end"]
    assert len(report_text(report).splitlines()) < 25


def test_a_floor_that_was_met_with_a_board_that_has_left_must_be_met_again():
    cluster = ClusterPolicy(all_reduce_bandwidth=Floor(fail=50))
    fleet = Fleet(4, per_node=2, policy=Policy(node=NodePolicy(linpack_gflops=Floor(fail=50_000)), cluster=cluster))
    first = fleet.with_benchmarks().burn(joint_rounds=1)
    assert Report([first]).verdict == "passed"
    fleet.boards["node0002"] = linked([fleet.boards["node0002"][0], board(99, 1)])
    fleet.speeds[board(99, 1).key] = 1
    second = fleet.burn()
    gaps = {each.name: each for each in Report([first, second]).requirements if each.status != "met"}
    assert gaps["node-linpack"].subjects == ("node0002",) and "--workloads linpack" in gaps["node-linpack"].command
    assert gaps["cluster-all-reduce"].evidence == "It was measured before a board was replaced."
    assert Report([first, second, fleet.burn(joint_rounds=1)]).verdict == "passed"


def test_a_fleets_text_says_once_what_holds_for_many_nodes_and_counts_what_is_met():
    report = Fleet(64, policy=Policy(node=NodePolicy(gpus=8, driver="590"))).report()
    text, met = report_text(report), sum(each.status == "met" for each in report.requirements)
    assert re.findall("error: (.*): The driver is", text) == ["node[0001-0008]"]
    assert f"\n{met} other requirements met" in text and "policy: gpu-count" in text and "\nxids" not in text


def test_a_loss_of_all_boards_since_their_limit_was_learned_blames_only_the_one_that_lost_more():
    fleet = Fleet(64, between_runs=0.002)
    learn_into("policy.toml", fleet.report())
    fleet.policy = site_policy("policy.toml")
    fleet.machines = {host: {"driver_version": "590.44.01"} for host in fleet.hosts}
    fleet.speeds = {key: 0.955 * speed for key, speed in fleet.speeds.items()}
    fleet.speeds[fleet.units[11][1]] = 0.8
    report = Report([fleet.burn()])
    assert named(report) == [("slow-unit", *fleet.units[11])]
    [warning] = (each.finding for each in report.findings if each.finding.severity == "warn")
    assert warning.id == "fleet-slow" and "The driver was 580.65.06, and is 590.44.01." in warning.evidence


def test_a_board_that_is_wrong_again_and_again_does_not_hide_the_next(capsys):
    findings = [Finding("run-failed", "fail", gpu, "It was wrong.") for gpu in ["first"] * 9 + ["second"]]
    BurnDisplay()(Progress("Burn", "Linpack", findings=tuple(findings)))
    assert re.findall("error: (.*?):", capsys.readouterr().err) == ["first", "second"]


@pytest.mark.parametrize("again", ["[node]\nhours_under_load = 24", "gpus = 4"])
def test_terms_that_are_pasted_below_a_starting_policy_are_to_be_merged(again):
    Path("policy.toml").write_text(f"[node]\ngpus = 8\n{again}\n")
    status, error = in_process("report", "burn", "--policy=policy.toml")
    assert (status, "Merge this one with the first" in error) == (2, True)
