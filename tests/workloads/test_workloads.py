"""What holds for every workload."""

import sys

import pytest
from nodes import Node
from running import measurements_of
from support import command

from linproof.core.files import from_json, to_json
from linproof.hardware.machine import Gpu
from linproof.policy.site import GpuPolicy
from linproof.workloads.memory_bandwidth import MemoryBandwidth
from linproof.workloads.registry import WORKLOADS, AnyWorkload


@pytest.mark.parametrize("workload", WORKLOADS.values())
def test_a_workload_can_be_sent_to_an_agent_and_its_floor_is_in_the_policy(workload):
    assert from_json(to_json(workload(least_runs=3)), AnyWorkload) == workload(least_runs=3)
    assert workload.floor_key in (None, *GpuPolicy.__struct_fields__)


def test_the_registry_loads_no_heavy_library():
    script = (
        "import sys, linproof.workloads.registry; print({'numpy', 'cupy', 'mpi4py', 'ClusterShell'} & set(sys.modules))"
    )
    assert command(sys.executable, "-c", script).stdout == "set()\n"


def test_a_workload_of_the_check_also_runs_in_a_process_of_its_own(monkeypatch):
    for name, value in Node({}).with_cupy().env.items():
        monkeypatch.setenv(name, value)
    made = measurements_of(MemoryBandwidth(least_runs=2), Gpu(0, "GPU-00000000-aaaa"))
    assert [(each.error, each.gpus, each.unit, each.seconds > 0) for each in made] == [
        (None, ("GPU-00000000-aaaa",), "GB/s", True)
    ] * 2


def test_a_workload_that_cannot_run_gives_a_measurement_with_the_error():
    [made] = measurements_of(MemoryBandwidth(), Gpu(0, "GPU-absent"))
    assert (made.value, made.error.startswith("It ended with status 1. Its last output: ")) == (None, True)
