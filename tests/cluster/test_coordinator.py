"""A coordinator and a real agent on this machine, with no campaign."""

from pathlib import Path

import pytest

from linproof.cluster.coordinator import AgentPool, JointRun
from linproof.cluster.messages import AgentConfig, NodeReport, Task
from linproof.hpl.options import RunOptions
from linproof.launch.targets import Place
from linproof.workloads.host_memory import HostMemory
from linproof.workloads.linpack import Linpack
from linproof.workloads.site_command import SiteCommand

pytestmark = pytest.mark.slow

SOLVE = Linpack(options=RunOptions(size=200, device="cpu"), least_runs=2)


def test_a_pool_inspects_its_nodes_and_runs_any_workload():
    messages, made = [], []
    tasks = [
        Task(SOLVE),
        Task(HostMemory(seconds=0.1)),
        Task(SiteCommand(words=("true",)), starts=2),
        Task(SiteCommand(words=("false",)), starts=None),
    ]
    with AgentPool(Place(hosts=("here",)), AgentConfig(device="cpu"), lambda *each: messages.append(each)) as pool:
        pool.start_agents()
        pool.inspect()
        pool.wait(pool.start({"here": [(task, made.append) for task in tasks]}))
        pool.run_together([JointRun(("here",), SOLVE, made.append)])

    assert [(host, type(each)) for host, each in messages] == [("here", NodeReport)]
    assert sorted((each.test, bool(each.value), each.error) for each in made) == [
        ("command", False, "It ended with status 1."),
        *[("command", True, None)] * 2,
        ("host-memory", True, None),
        *[("linpack", True, None)] * 4,
    ]
    assert {each.hosts for each in made} == {("here",)}
    assert len({each.digest for each in made if each.test == "linpack"}) == 1
    assert not list(Path().rglob("*.json"))
