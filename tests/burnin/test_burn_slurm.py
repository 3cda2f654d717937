"""Burns with real CPU solves on a real Slurm of four nodes, all on this machine."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from burns import burning, failures, send, stored, stored_incidents, stored_runs
from support import command, document, finding, wait_for

# On one CPU: threads of BLAS that must share their cores spend most of their time waiting for each other.
SLURM_UNDER = ("env", "TEST_SLURM_NODES=4", "taskset", "-c", str(min(os.sched_getaffinity(0))))
HOSTS = ["n1", "n2", "n3", "n4"]
JOB = ("salloc", "--quiet", "--no-kill", "-N4")
pytestmark = pytest.mark.usefixtures("slurm_on_loopback")


def all_have_solved():
    return {each["hosts"][0] for each in stored_runs(load="cpu")} == set(HOSTS)


def test_a_burn_that_is_killed_resumes_with_nothing_lost_or_counted_twice():
    with burning("--device=cpu", "--duration=8s", launcher=JOB) as burn:
        wait_for(all_have_solved)
        send([pid for pid in burn.pids() if b"\0burn\0" in cmdline(pid) and pid != burn.process.pid], signal.SIGKILL)
        burn.ending()
    before, cut = stored(), document("report", "out", status=1)
    assert (cut["verdict"], failures(cut), cut["campaigns"][0]["runs"]) == ("incomplete", [], len(stored_runs()))
    assert "was killed" in finding(cut, "incomplete")["evidence"]

    with burning("--resume", launcher=JOB) as burn:
        report = burn.report(0)
    assert before.items() < stored().items()
    assert "one machine" in finding(report, "rates-not-judged")["evidence"]
    runs = [(each["load"], *each["hosts"], each["started"]) for each in stored_runs()]
    assert report["campaigns"][0]["runs"] == len(runs) == len(set(runs))
    assert {each["load"] for each in stored_runs()} == {
        "cpu",
        "cpu-gemm",
        "cpu-memory",
        "memory",
        "link",
        "pair",
        "all",
        "collectives",
    }
    solves = stored_runs(load="cpu")
    assert len({each["n"] for each in solves}) == 1
    assert len({each["digest"] for each in solves}) == len({each["numerics"] for each in solves})
    assert {host for each in stored_runs(load="pair") for host in each["hosts"]} == set(HOSTS)


def test_it_stops_before_slurms_limit_on_steps(cluster):
    configuration = Path(cluster).read_text()
    try:
        Path(cluster).write_text(f"{configuration}MaxStepCount=4\n")
        command("scontrol", "reconfigure")
        with burning("--device=cpu", "--duration=1h", launcher=("salloc", "--quiet", "-N2")) as burn:
            report = burn.report(1)
    finally:
        Path(cluster).write_text(configuration)
        command("scontrol", "reconfigure")
    evidence = finding(report, "incomplete")["evidence"]
    assert (failures(report), "(MaxStepCount)" in evidence, "Health was not" in evidence) == ([], True, False)


def cmdline(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return b""


def parent(pid):
    return int(re.search(r"PPid:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def all_of_node(burn, cluster, name):
    """Return the pids of a node's slurmd, of the slurmstepd of its agent, and of the job's processes there."""
    own = burn.pids(SLURMD_NODENAME=name)
    steps = set()
    for pid in own:
        with suppress(OSError):
            steps |= {parent(pid)} if cmdline(parent(pid)).startswith(b"slurmstepd") else set()
    return [int(Path(cluster).with_name("run").joinpath(f"slurmd-{name}.pid").read_text()), *steps, *own]


@pytest.mark.timing
def test_a_killed_node_and_a_stopped_one_are_named_and_the_rest_finish(cluster, program):
    with burning("--device=cpu", "--duration=20s", "--timeout=12s", launcher=JOB) as burn:
        wait_for(all_have_solved)
        killed, stopped = (all_of_node(burn, cluster, name) for name in ("n2", "n3"))
        try:
            send(killed, signal.SIGKILL)
            send(stopped, signal.SIGSTOP)
            wait_for(lambda: any('"ending"' in text for text in stored().values()), 120)
        finally:
            send(stopped, signal.SIGCONT)
            command(program("slurmd"), "-c", "-f", cluster, "-N", "n2")
        report = burn.report(1)
    assert failures(report) == ["node-lost n2", "node-lost n3"]
    assert [unit["state"] in ("passed", "warning") for unit in report["units"]] == [True, False, False, True]
    lost_at = max(each["at"] for each in stored_incidents())
    assert report["campaigns"][0]["finished"]
    assert max(each["at"] for each in stored_runs() if each.get("rate")) > lost_at
    assert any(each.get("rate") for each in stored_runs(load="pair", hosts=["n1", "n4"]))
