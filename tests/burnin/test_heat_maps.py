"""The page's heat maps and node tables: faults stand out, and what was not measured does not look like a pass."""

import random

import pytest
from fleets import PORTS, Fleet, board
from msgspec.structs import replace

from linproof.burnin.report import drawing, heat_maps
from linproof.burnin.report.node_tables import NodeTables, setting_rows
from linproof.burnin.report.nodes import Nodes
from linproof.burnin.report.report import Report
from linproof.policy.site import Floor, GpuPolicy, Policy

MARKED = ("failed", "unshown", "low", "lowest", "warning")


def steady(gpus, **options):
    return Fleet(gpus, between_boards=0.002, between_runs=0.002, **options)


def marks(heat_map):
    cells = ((row.title, *each) for row in heat_map.rows for each in zip(heat_map.columns, row.cells, strict=True))
    return {(title, column): cell.shade for title, column, cell in cells if cell and cell.shade in MARKED}


def test_a_slow_gpu_is_marked_until_a_retest_shows_its_replacement():
    fleet = steady(24)
    fleet.speeds[fleet.units[11][1]] = 0.8
    first = fleet.burn()
    [before] = heat_maps.workload_maps(Nodes(Report([first])))
    assert marks(before) == {("Verdict", "node0002"): "failed", ("Linpack", "node0002"): "failed"}

    fleet.boards["node0002"][3] = new = board(99, 3)
    fleet.speeds[new.key], fleet.hosts = 1, ("node0002",)
    nodes = Nodes(Report([first, fleet.burn()]))
    [after], node = heat_maps.workload_maps(nodes), nodes.odd_first[0]
    assert (marks(after), len(after.columns), node.host, node.state) == ({}, 3, "node0002", "passed")
    assert [unit.serial[-2:] for unit, _ in NodeTables(nodes).of(node).rows][2:5] == ["10", "99", "12"]


@pytest.mark.parametrize("seed", range(4))
def test_a_figure_that_one_gpu_lacks_is_never_shaded_as_measured(seed):
    fleet, choose = steady(18, per_node=2).with_benchmarks(), random.Random(seed).choice
    host, key = choose(fleet.units)
    title, load, variant = [
        ("Linpack", "gpu", None),
        ("GEMM fp8", "gemm", "fp8"),
        ("Host copies", "host", None),
        ("Power swings", "power-swing", None),
    ][seed]
    add = fleet.add

    def is_lost(entry):
        return (getattr(entry, "gpu", ""), getattr(entry, "load", "")) == (key, load) and variant in (
            None,
            entry.variant,
        )

    fleet.add = lambda entry: None if is_lost(entry) else add(entry)
    [heat_map] = heat_maps.workload_maps(Nodes(fleet.report(3)))
    found = marks(heat_map)
    assert {found[title, host], found["Verdict", host]} <= {"unshown", "failed"}
    assert {column for _, column in found} == {host}


def test_a_burn_that_has_run_nothing_has_only_gaps():
    fleet = steady(24).with_benchmarks()
    fleet.begin(45)
    [heat_map] = heat_maps.workload_maps(Nodes(Report([fleet.log])))
    assert {cell.shade for row in heat_map.rows for cell in row.cells} == {"unshown"}
    assert {"Linpack", "GEMM bf16", "all-reduce"} < {row.title for row in heat_map.rows}


def test_a_fleet_that_is_evenly_below_a_floor_is_failed_and_not_even():
    fleet = steady(4, policy=Policy(gpu=GpuPolicy(peer_bandwidth=Floor(fail=400)))).with_benchmarks()
    nodes = Nodes(fleet.report(3, retries=0))
    assert marks(heat_maps.workload_maps(nodes)[0])["Peer copies", "GPU 2"] == "failed"
    assert set(marks(heat_maps.gpu_link_maps(nodes)[-1]).values()) == {"failed"}


def test_a_bad_port_is_marked_and_its_partners_are_not_until_it_is_measured_again():
    fleet = steady(12, per_node=2)
    fleet.fault(lambda run: run.port == PORTS[1] and "node0002" in run.hosts, lambda run, _: {"rate": 12})
    first = fleet.burn(joint_rounds=3)
    (ports, pairs), slow = heat_maps.node_link_maps(Nodes(Report([first])))
    assert marks(ports) == {("Verdict on its ports", "node0002"): "failed", (PORTS[1], "node0002"): "lowest"}
    assert {"node0002" in pair for pair, shade in marks(pairs).items() if shade == "lowest"} == {True}
    assert {(link.port, figure.rate) for link, figure in slow} == {(PORTS[1], 12)}
    measured = {hosts for run in first.runs for hosts in (run.hosts, run.hosts[::-1])}
    unshown = {pair for pair, shade in marks(pairs).items() if shade == "unshown"}
    assert len(unshown) == 30 - sum(len(hosts) == 2 for hosts in measured) > 0

    fleet.faults, fleet.hosts = [], fleet.hosts[:2]
    (ports, pairs), slow = heat_maps.node_link_maps(Nodes(Report([first, fleet.burn(10, joint_rounds=3)])))
    assert (marks(ports), set(marks(pairs).values()), slow) == ({}, {"unshown"}, [])


def test_a_slow_link_between_two_gpus_gets_its_nodes_matrix():
    fleet = steady(12, per_node=4).with_benchmarks()
    ends = fleet.units[5][1], fleet.units[7][1]
    fleet.fault(lambda run: (run.gpu, run.peer) == ends, lambda run, _: {"rate": 100})
    matrix, whole = heat_maps.gpu_link_maps(Nodes(fleet.report(3, retries=0)))
    assert (matrix.caption[:8], marks(matrix)) == ("node0002", {("from GPU 1", "GPU 3"): "lowest"})
    assert (marks(whole)["from GPU 1", "node0002"], {host for _, host in marks(whole)}) == ("failed", {"node0002"})


def test_what_differs_is_highlighted_and_its_node_comes_first():
    fleet = steady(4, per_node=1)
    fleet.machines["node0003"] = {"driver_version": "570.86.15"}
    nodes = Nodes(fleet.report())
    [odd] = (each for each in NodeTables(nodes).of(nodes.odd_first[0]).settings if each.mark)
    assert (nodes.odd_first[0].host, odd.title, odd.text) == ("node0003", "driver", "570.86.15 (others: 580.65.06)")
    marked = [(value.text, hosts) for row in setting_rows(nodes) for value, hosts in row.values if value.mark]
    assert marked == [("570.86.15", ["node0003"])]


def test_a_node_that_never_reported_is_on_the_maps():
    fleet = steady(24)
    log = fleet.burn(joint_rounds=1)
    log.campaign = replace(log.campaign, hosts=(*fleet.hosts, "silent"))
    nodes = Nodes(Report([log]))
    for heat_map in (heat_maps.workload_maps(nodes)[0], heat_maps.node_link_maps(nodes)[0][0]):
        assert (heat_map.columns[-1], {row.cells[-1].shade for row in heat_map.rows}) == ("silent", {"unshown"})


def test_no_shade_that_needs_attention_depends_on_colour():
    paths = [drawing.mark(shade, 5, 5, 2) for shade in (*MARKED, "passed")]
    assert (len(set(paths)), all(paths)) == (6, True)
