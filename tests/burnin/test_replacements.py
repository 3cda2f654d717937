"""A replaced board is listed, old serial to new, and nothing says to pull it any more."""

import re

import pytest
from fleets import Fleet, board, named, unmet
from msgspec.structs import replace

from linproof.burnin.report.document import report_document
from linproof.burnin.report.report import Report
from linproof.cli.report import report_text
from linproof.hardware.machine import Gpu

HOST, OLD, NEW = "node0001", "1650000000003", "1650000000099"


def failed(fault):
    fleet = Fleet(16)
    old = fleet.boards[HOST][3]
    fleet.begin(45)
    if fault == "wrong":
        fleet.fault(lambda run: run.gpu == old.key, lambda run, number: {"digest": "1"} if number == 2 else {})
    if fault == "slow":
        fleet.speeds[old.key] = 0.8
    fleet.run_loads()
    if fault == "off the bus":
        fleet.boards[HOST][3] = Gpu(3, pci_address=old.pci_address, error="GPU is lost")
    first = fleet.end()
    assert Report([first]).to_pull
    return fleet, first


def put_in(fleet, number=99, index=3):
    fleet.boards[HOST][index] = new = board(number, index)
    fleet.speeds[new.key] = 1
    return new


def resumed(fleet):
    fleet.resume()
    fleet.run_loads()
    return fleet.end()


def serials(report):
    return [(each.old_serial, each.new_serial) for each in report.replacements]


@pytest.mark.parametrize("fault", ["wrong", "slow", "off the bus"])
@pytest.mark.parametrize("retest", ["a burn", "a resume"])
def test_nothing_says_to_pull_a_board_that_has_gone(fault, retest):
    fleet, first = failed(fault)
    put_in(fleet)
    report = Report([first, fleet.burn()] if retest == "a burn" else [resumed(fleet)])
    text, document = report_text(report), report_document(report)
    assert (report.verdict, document.pull, serials(report)) == ("passed", (), [(OLD, NEW)])
    assert (document.replaced[0].reasons != (), re.findall(rf"{OLD} +{NEW}", text) != []) == (True, True)
    assert f"replaced by serial {NEW}" in text
    assert not re.search("pull|swap|reseat|inspect", text + str(document.findings), re.I)


def test_a_board_that_is_replaced_twice_is_listed_twice():
    fleet, first = failed("wrong")
    put_in(fleet, 98)
    resumed(fleet)
    put_in(fleet)
    assert serials(Report([first, fleet.burn()])) == [(OLD, "1650000000098"), ("1650000000098", NEW)]


def test_a_new_board_that_had_no_load_is_not_passed_and_the_old_one_is_not_pulled():
    fleet, first = failed("wrong")
    fleet.hosts, fleet.hidden = (HOST,), {put_in(fleet).key}
    report = Report([first, fleet.burn()])
    assert (report.verdict, unmet(report), report.to_pull) == ("incomplete", [("gpu-count", "not-shown")], [])


def test_a_board_that_moves_up_to_a_lost_ones_address_has_not_replaced_it():
    fleet, first = failed("wrong")
    lost = fleet.boards[HOST].pop(3)
    fleet.boards[HOST][3] = replace(fleet.boards[HOST][3], pci_address=lost.pci_address)
    report = Report([first, fleet.burn()])
    assert (report.replacements, [each.serial for each in report.to_pull]) == ([], [OLD])


def test_a_board_that_went_to_another_node_is_pulled_there():
    fleet, first = failed("wrong")
    ours, theirs = fleet.boards.values()
    ours[3], theirs[3] = theirs[3], ours[3]
    report = Report([first, fleet.burn()])
    assert [(each.host, each.moved_to) for each in report.replacements] == [(HOST, "node0002"), ("node0002", HOST)]
    assert [(each.host, each.serial) for each in report.to_pull] == [("node0002", OLD)]


def test_burns_in_a_doubtful_order_show_no_replacement():
    fleet, first = failed("wrong")
    put_in(fleet)
    report = Report([fleet.burn(), first])
    assert (report.replacements, ("order-unknown", "", "") in named(report, "warn")) == ([], True)


def test_what_a_gone_boards_finding_broke_of_its_node_stands_until_the_node_is_retested():
    fleet = Fleet(10, per_node=2).with_benchmarks()
    old, kept = fleet.boards[HOST]
    fleet.speeds[old.key] = 0.8
    fleet.fault(lambda run: run.hosts == (HOST,) and run.load == "gpu-memory", lambda run, _: {"rate": 1500})
    first, fleet.faults = fleet.burn(), []
    fleet.boards[HOST][0] = new = replace(old, uuid="GPU-99", serial=NEW)
    fleet.speeds[new.key] = 1
    report = Report([first, fleet.burn(3)])
    [of_node] = (each.finding for each in report.findings if each.finding.severity == "fail" and not each.gpu)
    assert ([each.uuid for each in report.to_pull], "cleared its node" in of_node.evidence) == ([kept.key], True)
    assert of_node.fix.startswith("Burn the node again")
