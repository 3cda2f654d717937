"""Halving simulated fleets, whose all-reduce goes at the pace of its slowest node."""

import math
import random

import pytest
from simulated_pool import SimulatedPool, halving_trials

from linproof.cluster.narrowing import narrow_in_pool
from linproof.workloads.collectives import AllReduce


def halved(pool, is_timed=True):
    narrowed, found = narrow_in_pool(
        pool, pool.hosts, AllReduce(ranks=8 * len(pool.hosts)), lambda made: None, is_timed=is_timed
    )
    assert narrowed.rounds == pool.rounds
    return sorted((each.finding.id, each.finding.severity, *each.hosts) for each in found)


@pytest.mark.parametrize("slow", [0, 1, 2])
@pytest.mark.parametrize(("nodes", "fleets"), [(8, 60), (64, 30), (1000, 3)])
def test_nodes_that_are_20_percent_slow_are_named_in_about_log2_rounds(nodes, fleets, slow):
    for is_right, rounds in halving_trials(nodes, slow, range(fleets)):
        assert is_right and rounds <= math.ceil(math.log2(nodes)) + 2


@pytest.mark.parametrize("nodes", [3, 4, 5, 6, 7, 9, 13])
@pytest.mark.parametrize(("speed", "kind"), [(0.8, "collective-slow"), (0, "collective-failed")])
def test_any_one_node_of_any_fleet_is_named(nodes, speed, kind):
    for position in range(nodes):
        pool = SimulatedPool(nodes, seed=position)
        pool.speeds[pool.hosts[position]] = speed
        assert halved(pool) == [(kind, "fail", pool.hosts[position])]


def test_no_sound_node_is_named_whatever_the_others_do():
    for seed in range(300):
        chance = random.Random(seed)
        pool = SimulatedPool(chance.randrange(3, 40), seed=seed)
        bad = chance.sample(pool.hosts, min(chance.randrange(1, 5), len(pool.hosts) // 3))
        pool.speeds.update({host: chance.choice([0, 0.4, 0.6, 0.8]) for host in bad})
        named = {hosts[0] for _, severity, *hosts in halved(pool) if severity == "fail" and len(hosts) == 1}
        assert {host for host in bad if not pool.speeds[host]} <= named <= set(bad), seed


def test_a_port_that_does_not_show_in_pairs_is_found():
    pool = SimulatedPool(64)
    pool.speed_of = lambda hosts: 0.8 if "node0041" in hosts and len(hosts) > 2 else 1
    assert halved(pool) == [("collective-slow", "fail", "node0041")]


def test_a_slow_path_between_sound_nodes_is_a_warning_about_the_group():
    pool = SimulatedPool(16)
    pool.speed_of = lambda hosts: 0.7 if {"node0001", "node0008"} <= set(hosts) and len(hosts) > 4 else 1
    assert halved(pool) == [("collective-slow", "warn", *pool.hosts[:8])]


def test_a_fault_that_all_nodes_share_ends_the_search_early_and_names_none_alone():
    pool = SimulatedPool(1000)
    pool.speeds = dict.fromkeys(pool.hosts, 0)
    assert (halved(pool), pool.rounds) == ([("collective-failed", "fail", *pool.hosts)], 3)


def test_nodes_that_cannot_be_timed_are_named_only_for_failing():
    pool = SimulatedPool(8)
    pool.speeds.update(node0002=0.5, node0007=0)
    assert halved(pool, is_timed=False) == [("collective-failed", "fail", "node0007")]
