"""The plan for many nodes fits one screen, and still tells every rank's place."""

import random

import pytest
from ClusterShell.NodeSet import NodeSet
from ClusterShell.RangeSet import RangeSet
from machines import found, planned, server, with_gpu
from support import linproof, shared

from linproof.cli.binding_text import binding_table
from linproof.launch.binding import Placement


def rows(placements):
    return [line.split() for line in binding_table(placements).splitlines()[1:]]


@pytest.mark.parametrize(
    ("nodes", "first"), [(1, ["0", "n1"]), (2, ["0,8", "n[1-2]"]), (64, ["0-504/8", "n[1-64]"])], ids=str
)
def test_identical_nodes_share_their_rows(nodes, first):
    plan = planned(server(), nodes=nodes)
    assert (len(plan.placements), len(rows(plan.placements)), rows(plan.placements)[0][:2]) == (8 * nodes, 8, first)


@pytest.mark.parametrize("seed", range(30))
def test_the_rows_unfold_to_every_rank(seed):
    chance, placements = random.Random(seed), []
    for node in range(chance.randint(1, 10)):
        nic, count = chance.choices(("mlx5_0", "mlx5_1"), (4, 1))[0], chance.choices((4, 3), (4, 1))[0]
        for gpu in range(count):
            placements.append(Placement(len(placements), f"gpu{node:02}", node, gpu, f"GPU-{node}-{gpu}", nic=nic))
    unfolded = [
        (rank, host, int(gpu), nic)
        for ranks, hosts, gpu, *_, nic in rows(placements)
        for rank, host in zip(sorted(map(int, RangeSet(ranks))), NodeSet(hosts), strict=True)
    ]
    assert sorted(unfolded) == [(each.rank, each.host, each.gpu, each.nic) for each in placements]


def test_scattered_nodes_do_not_widen_the_table():
    chance = random.Random(1)
    placements = [Placement(node, f"n{node}", node, chance.randrange(2)) for node in range(1000)]
    lines = binding_table(placements).splitlines()
    assert (len(lines), max(map(len, lines)) < 140) == (3, True)


def test_findings_that_nodes_share_are_given_once():
    assert found(planned(server(2), nodes=6, mem_affinity="1:0"), "far-from-gpu").subject == "n[1-6]"
    busy = with_gpu(server(), 3, processes=(7,))
    assert found(planned(busy, nodes=6), "gpu-in-use").subject == "n[1-6], GPU 3"
    assert found(planned(with_gpu(busy, 4, processes=(7,)), nodes=6), "gpu-in-use").subject == "n[1-6], GPUs 3-4"
    assert found(planned(busy), "gpu-in-use").subject.startswith("n1, GPU 3 (")


@pytest.mark.slow
def test_the_warning_for_64_real_nodes_is_on_the_first_screen():
    lines = linproof(
        "plan", "--nodes=64", "--machine", shared("samples/machines/smi-xml/8xh100.xml")
    ).stdout.splitlines()
    assert len(lines) < 24
    assert any(line.startswith("warning:") for line in lines)
