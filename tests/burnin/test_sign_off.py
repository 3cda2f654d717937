"""What a signed report holds beside its verdict, and the units as CSV."""

import csv
import html
import io
import json
import re
from pathlib import Path

import pytest
from fleets import MODEL, Fleet, board, saved, with_a_slow_gpu
from msgspec.structs import replace
from support import TESTS, in_process

import linproof
from linproof.burnin.records import Ending
from linproof.burnin.report import charts
from linproof.burnin.report.page import report_page
from linproof.burnin.report.policies import floor_sources
from linproof.burnin.report.report import Report
from linproof.burnin.report.sign_off import attempts_of
from linproof.burnin.report.units_csv import COLUMNS, units_csv
from linproof.policy.site import Floor, GpuPolicy, Learned, LearnedRate, NodePolicy, Policy


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    """They take most of a page's time, and test_page.py looks at them."""
    monkeypatch.setattr(charts, "charts_of", lambda burn: ([], []))


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.partition("<body>")[2])).split())


def sheet_of(page):
    return text_of("<body>" + re.search(r'<section class="sign-off".*?</section>', page, re.S)[0])


def test_the_signed_sheet_names_the_site_the_order_the_verdict_and_the_campaign():
    fleet, site = with_a_slow_gpu(), "<i>Zürich</i> & {{7*7}}"
    record = linproof.report(saved(fleet), site=site, order=4711, html="page.html", json="report.json")
    sheet, document = sheet_of(Path("page.html").read_text()), json.loads(Path("report.json").read_text())
    assert f"Site {site} Order 4711 Vendor Failed: 16 GPUs on 2 nodes" in sheet
    assert (fleet.log.campaign.id in sheet, sheet.count("Name Role Date Signature")) == (True, 2)
    assert [document[key] for key in ("site", "order", "vendor")] == [record.site, "4711", None]


@pytest.mark.parametrize("site", ["x" * 201, ["a"], True])
def test_a_site_that_is_no_short_text_is_refused(site):
    with pytest.raises(linproof.UsageError, match="site"):
        linproof.report("out", site=site)


def test_each_attempt_has_its_times_and_what_stopped_it():
    fleet = Fleet(2)
    fleet.restart("node0001")
    fleet.begin(45)
    fleet.run_loads(2)
    fleet.add(Ending("SIGTERM"))
    fleet.restart("node0001")
    for _ in range(2):
        fleet.resume()
        fleet.run_loads(2)
    attempts = attempts_of(fleet.log)
    assert [(each.stopped_by, each.restarted, each.finished) for each in attempts] == [
        ("SIGTERM", ("node0001",), False),
        ("a kill or a crash", (), False),
        (None, (), False),
    ]
    assert [each.ended - each.began for each in attempts] == [each.seconds for each in attempts] == [18] * 3
    running, finished = text_of(report_page(Report([fleet.log]))), text_of(report_page(Report([fleet.end()])))
    assert ("still running, or killed" in running, "End:" in running) == (True, False)
    assert re.search(r"End: 20\S+ \S+ UTC. Interruptions: 2\..*by SIGTERM; restarted: node0001.* finished", finished)


def test_a_campaign_of_format_1_has_no_invented_end():
    record = linproof.report(TESTS / "stored/campaign-format-1", html="page.html")
    assert [each.ended for each in record.campaigns[0].attempts] == [None]
    assert "End: not recorded" in text_of(Path("page.html").read_text())


def test_a_page_of_the_first_release_is_replaced():
    opening = '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n<title>Burn-in: failed</title>\n'
    Path("page.html").write_text(f"{opening}</head>\n<body>\n</body>\n</html>")
    linproof.report(saved(Fleet(1)), html="page.html")
    assert "Sign-off" in Path("page.html").read_text()


def test_each_burns_policy_is_shown_in_full_and_so_is_one_that_overrides_it():
    fleet = Fleet(2, policy=Policy(node=NodePolicy(skip=("clock-events",)), gpu=GpuPolicy(ecc=True)))
    saved(fleet, "first")
    fleet.policy = Policy()
    linproof.report("first", saved(fleet, "second"), html="own.html")
    own = text_of(Path("own.html").read_text())
    assert re.search(
        r'for first: as stored .*skip = \["clock-events"\].*ecc = true For second: linproof.s default', own
    )
    assert "Switched off by the policy: clock-events" in sheet_of(Path("own.html").read_text())

    Path("contract.toml").write_text("[node]\ngpus = 2\n")
    record = linproof.report("first", policy="contract.toml", html="other.html")
    other = text_of(Path("other.html").read_text())
    assert re.search(
        r"from the file contract.toml .*gpus = 2 That is not the policy that first ran .*ecc = true", other
    )
    assert (record.campaigns[0].policy_file, record.campaigns[0].policy.node.gpus) == ("contract.toml", 2)


@pytest.mark.parametrize("speed", [1, 0.3])
def test_each_floor_has_its_source_whether_it_is_met_or_not(speed):
    fleet = Fleet(4, per_node=2).with_benchmarks()
    hardware = next(run.hardware for run in fleet.burn(1).runs if run.variant == "fp8")
    fleet.policy = Policy(
        gpu=GpuPolicy(gemm_bf16_gflops=Floor(fail=600e3)),
        learned=(Learned(f"1 x {MODEL}", 50_000, Floor(fail=47_000)),),
        learned_rate=(LearnedRate("gemm", hardware, Floor(fail=1200e3), "fp8"),),
    )
    fleet.fault(lambda run: True, lambda run, _: {"rate": run.rate * speed})
    sources = {}
    for each in floor_sources(fleet.report(3, joint_rounds=1, retries=0)):
        sources.setdefault(each.requirement, []).append(f"{each.basis}: {each.source}")
    assert sources["gpu-linpack"] == ["learned: the limit learned at N = 50,000"]
    assert (sources["gemm-bf16"], sources["gemm-fp8"]) == (["policy: the policy"], ["learned: a learned limit"])
    assert sources["gemm-fp64"] == ["default: linproof's measurement on an H100 SXM at 700 W"]
    assert sources["memory-bandwidth"] == ["default: the data sheet"]
    assert sources["link-bandwidth"] == ["default: the port's rate"]
    assert sources["gpu-speed"] == ["peers: the median of like units"]
    assert [each.partition(":")[0] for each in sources["peer-bandwidth"]] == ["default", "peers"]
    assert not {"gpu-solves", "health", "power-swing"} & set(sources)


def test_a_retest_of_a_few_nodes_does_not_give_the_clusters_figures():
    fleet = Fleet(12, per_node=2)
    first = fleet.burn(joint_rounds=1)
    fleet.hosts = fleet.hosts[:3]
    reports = Report([first]), Report([first, fleet.burn(joint_rounds=1)])
    [whole], [again] = ([row for row in each.requirements if row.name == "cluster-linpack"] for each in reports)
    assert again == whole


def test_the_page_lists_a_replaced_board_and_does_not_say_to_pull_it():
    fleet = with_a_slow_gpu()
    first = fleet.burn()
    fleet.boards["node0002"][3] = new = board(99, 3)
    fleet.speeds[new.key] = 1
    report = Report([first, fleet.burn()])
    page = report_page(report)
    assert "1650000000011 1650000000099 slow-unit" in text_of(page)
    assert not re.search("pull|swap", page, re.I)
    [row] = (row for row in csv.DictReader(io.StringIO(units_csv(report))) if row["replaced_serial"])
    assert (row["serial"], row["replaced_serial"], row["findings"]) == ("1650000000099", "1650000000011", "")


def test_the_csv_has_a_row_for_each_unit_and_no_formula(capfd):
    fleet = with_a_slow_gpu(hosts=("=1+1", 'a,"b'))
    fleet.boards["=1+1"][0] = replace(fleet.boards["=1+1"][0], serial="@SUM(A1)")
    status, _ = in_process("report", saved(fleet, joint_rounds=1), "--csv=-")
    rows = list(csv.DictReader(io.StringIO(capfd.readouterr().out)))
    assert (status, len(rows), tuple(rows[0])) == (1, 16, COLUMNS)
    assert (rows[0]["host"], rows[0]["serial"], rows[0]["gemm_fp8_gflops"]) == ("'=1+1", "'@SUM(A1)", "")
    [slow] = (row for row in rows if row["pull"] == "true")
    assert (slow["host"], slow["gpu"], slow["state"], slow["findings"]) == ('a,"b', "3", "failed", "slow-unit")
    assert float(slow["linpack_gflops"]) == float(slow["rate"]) == pytest.approx(40_000, rel=0.03)
    assert float(slow["link_bandwidth"]) == pytest.approx(46, rel=0.08)


def test_a_csv_is_replaced_only_if_nobody_has_added_to_it():
    for _ in range(2):
        linproof.report(TESTS / "stored/campaign-format-1", csv="units.csv")
    Path("units.csv").write_text(Path("units.csv").read_text().replace("replaced_serial", "replaced_serial,rack"))
    with pytest.raises(linproof.UsageError, match="is not the CSV"):
        linproof.report(TESTS / "stored/campaign-format-1", csv="units.csv")
