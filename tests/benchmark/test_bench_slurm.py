"""Collectives over real MPI on a real Slurm of four nodes, all on this machine."""

import os
from pathlib import Path

import pytest
from nodes import requirement
from support import LINPROOF, command, strict_json

from linproof.backends.comm.collective import OPERATIONS

SLURM_UNDER = ("env", "TEST_SLURM_NODES=4")
HOSTS = ["n1", "n2", "n3", "n4"]
# What n3's ranks do after each batch of calls.
FAULT = """import os, sys, time
if sys.orig_argv[-2:-1] == ["linproof.workloads"] and os.environ.get("SLURMD_NODENAME") == "n3":
    from linproof.backends.comm import sweep

    def seconds_of(self, call, calls, real=sweep.Sweeper._seconds_of):
        seconds = real(self, call, calls)
        {}
        return seconds

    sweep.Sweeper._seconds_of = seconds_of
"""
# The nodes pass for separate machines, and a call takes a millisecond, or a quarter more in any group with n3.
SLOW = """import os, sys
from linproof.hardware import machine

machine.share_a_machine = lambda machines: False
if sys.orig_argv[-2:-1] == ["linproof.workloads"]:
    from linproof.backends.comm import sweep

    def seconds_of(self, call, calls, real=sweep.Sweeper._seconds_of):
        real(self, call, 1)
        return calls * (0.00125 if "n3" in self._world.allgather(os.environ["SLURMD_NODENAME"]) else 0.001)

    sweep.Sweeper._seconds_of = seconds_of
"""
pytestmark = pytest.mark.usefixtures("slurm_on_loopback")


def bench(*options, launcher=("salloc", "--quiet", "-N4"), fault=None, name="bench"):
    if fault:
        Path("sitecustomize.py").write_text(fault)
    env = {"PYTHONPATH": os.getcwd()}
    done = command(*launcher, LINPROOF, name, *options, "--device=cpu", "--json=-", env=env, timeout=180)
    assert done.returncode == bool(fault), done.stdout + done.stderr
    return strict_json(done.stdout)


@pytest.mark.parametrize(
    "launcher", [("salloc", "--quiet", "-N4"), ("srun", "--mpi=pmi2", "-N4")], ids=lambda each: each[0]
)
def test_the_collectives_run_on_all_nodes_of_a_job(launcher):
    report = bench(*OPERATIONS, "--bytes=1KiB", launcher=launcher)
    assert [(each["workload"], each["ranks"], each["route"], each["correct"]) for each in report["measurements"]] == [
        (name, 4, "MPI", True) for name in OPERATIONS
    ]
    assert [each["name"] for each in report["requirements"]] == [f"cluster-{name}" for name in OPERATIONS]
    # The nodes are one machine, so their speeds cannot be compared.
    assert (report["measurements"][0]["hosts"], report["halving"]) == (HOSTS, None)


def named(report):
    return [(each["id"], each["subject"]) for each in report["findings"] if each["severity"] == "fail"]


def test_a_node_that_gets_wrong_data_is_found_by_halving():
    report = bench("all-gather", "--bytes=1KiB", fault=FAULT.format("self._collectives.receive[5] += 1"))
    assert (named(report), report["halving"]["rounds"]) == ([("collective-failed", "n3")], 3)


@pytest.mark.parametrize(
    ("name", "options"),
    [("bench", ["all-reduce", "--bytes=64KiB"]), ("burn", ["--workloads=all-reduce", "--duration=0.1s", "--out=out"])],
)
def test_a_node_that_slows_its_groups_by_a_fifth_is_named(name, options):
    report = bench(*options, fault=SLOW, name=name)
    assert named(report) == [("collective-slow", "n3")]
    assert [each["name"] for each in report["requirements"] if each["status"] != "met"] == ["collective-speed"]


@pytest.mark.timing
def test_a_node_that_hangs_is_found_by_halving():
    report = bench("all-reduce", "--bytes=1KiB", "--timeout=4s", fault=FAULT.format("time.sleep(600)"))
    assert (named(report), requirement(report, "collective-speed")["subjects"]) == (
        [("collective-failed", "n3")],
        ["n3"],
    )
    assert "no progress" in requirement(report, "cluster-all-reduce")["evidence"]
