"""Stands in for the agents of a fleet that runs collectives."""

import random

from linproof.cluster.narrowing import narrow_in_pool
from linproof.workloads.collectives import AllReduce
from linproof.workloads.measurement import Measurement


class SimulatedPool:
    """A group runs at the speed of its slowest node, with 1.5% of noise. Small groups are faster, as real ones are."""

    def __init__(self, nodes, seed=0):
        self.hosts = tuple(f"node{number + 1:04}" for number in range(nodes))
        self.random, self.speeds, self.rounds = random.Random(seed), dict.fromkeys(self.hosts, 1), 0

    def speed_of(self, hosts):
        return min(self.speeds[host] for host in hosts)

    def are_whole(self, hosts):
        return True

    def run_together(self, runs):
        self.rounds += 1
        used = [host for run in runs for host in run.hosts]
        assert len(used) == len(set(used))
        for hosts, workload, on_measurement in runs:
            assert workload.ranks == 8 * len(hosts) > 8
            rate = 370 * (1 + 0.6 / len(hosts)) * self.speed_of(hosts) * self.random.gauss(1, 0.015)
            outcome = {"value": rate} if rate else {"error": "It has made no progress."}
            on_measurement(Measurement(workload.name, hosts=hosts, ranks=workload.ranks, **outcome))


def halving_trials(nodes, slow, seeds):
    """Yield, for fleets with this many nodes that are 20% slow, whether just those were named, and the rounds."""
    for seed in seeds:
        pool = SimulatedPool(nodes, seed)
        planted = pool.random.sample(pool.hosts, slow)
        pool.speeds.update(dict.fromkeys(planted, 0.8))
        _, found = narrow_in_pool(pool, pool.hosts, AllReduce(ranks=8 * nodes), lambda made: None, is_timed=True)
        yield sorted(each.hosts for each in found) == sorted((host,) for host in planted), pool.rounds
