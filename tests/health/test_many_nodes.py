"""`check` and `inventory` of other hosts, over a real sshd and a real Slurm on loopback. The GPUs are stand-ins."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from nodes import HANGS, UNCORRECTED, Node, policy
from support import LINPROOF, command, in_process, processes_marked, strict_json, wait_for

import linproof as api

SLURM_NODES = 4
OLD_VBIOS = {"VbiosVersion": "96.00.74.00.01"}
# Each process takes the hardware of the node that Slurm or ssh has started it on.
BECOME_THE_NODE = """\
import json, os, socket
name = os.environ.get("STAND_IN_NODE") or os.environ.get("SLURMD_NODENAME")
if name:
    os.environ.update(json.load(open({folder!r} + "/" + name + "/env.json")))
    socket.gethostname = lambda: name
    exec(os.environ.get("STAND_IN_CODE", ""))
"""


@pytest.fixture
def hosts(ssh, monkeypatch, tmp_path):
    """Return a function that gives a host its GPU. The ssh fixture leads every name to loopback."""
    Path("sitecustomize.py").write_text(BECOME_THE_NODE.format(folder=str(tmp_path)))
    for name, value in {**ssh, "LINPROOF_TEST": str(tmp_path), "SLURM_CONF": os.environ.get("SLURM_CONF")}.items():
        if value:
            monkeypatch.setenv(name, value)

    def add(host, gpu=None, code=""):
        Path(host).mkdir()
        with monkeypatch.context() as inside:
            inside.chdir(host)
            node = Node({"UUID": f"GPU-{host.encode().hex()}", "Serial": f"77{host}", **(gpu or {})})
        node.write({"proc/sys/kernel/random/boot_id": host})
        Path(host, "env.json").write_text(json.dumps(node.env | {"STAND_IN_CODE": code}))
        monkeypatch.setenv("PYTHONPATH", f"{node.env['PYTHONPATH']}:{tmp_path}")
        alias(host, host)

    yield add
    monkeypatch.delenv("LINPROOF_TEST")
    wait_for(lambda: not processes_marked(str(tmp_path)), 10)


def configure(host, line):
    config = Path("ssh_config")
    config.write_text(f"Host {host}\n{line}\n{config.read_text()}")


def alias(name, host):
    configure(name, f"SetEnv STAND_IN_NODE={host} LINPROOF_TEST={Path.cwd()}")


def silent(pattern):
    configure(pattern, "ProxyCommand sh -c 'cat >/dev/null; true'")


def result():
    found = strict_json(Path("out.json").read_text())
    return found, {node["host"]: node for node in found["nodes"]}


def evidence(node):
    return " ".join(each["evidence"] for each in node["findings"] if each["severity"] == "fail")


def test_a_sick_a_different_a_drained_and_a_silent_node_are_named_by_the_deadline(slurm_on_loopback, hosts):
    for host, gpu in {"n1": {}, "n2": UNCORRECTED, "n3": OLD_VBIOS, "n4": {}}.items():
        hosts(host, gpu)
    silent("n5")
    # The job's nodes admit no ssh, as under pam_slurm_adopt.
    configure("n1 n2 n3", "ProxyCommand false")
    command("scontrol", "update", "NodeName=n4", "State=DRAIN", "Reason=new fans | ticket 7")
    job = "salloc", "--quiet", "--nodelist=n[1-3]", "--gpus-per-node=1"
    began = time.monotonic()
    done = command(*job, LINPROOF, "check", "--hosts=n[1-5]", "--timeout=15", "--json=out.json")
    assert 15 < time.monotonic() - began < 45
    assert done.returncode == 1
    assert done.stdout.startswith(
        "n1 passed\n"
        "n3 passed (differs in vbios)\n"
        "n4 passed (drained in Slurm: new fans | ticket 7)\n"
        "n5 did not answer\n"
        "n2 failed (ecc-uncorrected)\n"
    ), done.stdout
    assert all(words in done.stdout for words in ("serial 77n2", "96.00.74.00.01", "96.00.99.00.01", "within 15 s"))
    found, nodes = result()
    unmet = {each["name"]: each["subjects"] for each in found["requirements"] if each["status"] != "met"}
    assert (found["verdict"], unmet["node-answers"], len(unmet)) == ("failed", ["n5"], 2)
    assert (nodes["n5"]["verdict"], nodes["n5"]["machine"]) == ("incomplete", None)
    assert nodes["n4"]["slurm"] == {"state": "drained", "reason": "new fans | ticket 7", "name": "n4"}

    script = f"{LINPROOF} inventory --job-nodes; STAND_IN_NODE=n1 {LINPROOF} check"
    text = command(*job, "sh", "-c", script).stdout
    assert "n[1-2] (2 nodes)\n" in text and "n3 (1 node): the same, except\n  VBIOS  96.00.74.00.01" in text
    assert text.endswith("on n1.\nOnly this node was checked. For the job's 3 nodes: linproof check --job-nodes\n")


def test_each_way_of_not_answering_is_named_and_one_policy_judges_the_others(hosts, monkeypatch):
    hosts("noisy", code="print('Welcome\\n@linproof {', end='\\nno line end ')")
    hosts("old", code="import linproof.core.version as it; it.__version__ = '0.0.1'")
    hosts("bare", code="import sys; sys.path[:] = [each for each in sys.path if 'lib/python' in each][:3]")
    hosts("flood", code="while True: os.write(1, b'x' * 65536)")
    alias("noisy-ib", "noisy")
    # A job whose srun fails, and whose sinfo hangs.
    for name, text in {"sbatch": "", "scontrol": "", "srun": "exit 1", "sinfo": "exec sleep 60"}.items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "noisy")
    policy('[cluster]\nnodes = 2\n[host.noisy]\ndriver = "999"')
    Path("hosts").write_text("noisy slots=8\nnoisy-ib\nold\nbare\nflood\nnode-c\n")
    seen = []
    found = api.check(hostfile="hosts", policy="policy.toml", json="out.json", progress=seen.append)
    nodes = result()[1]
    assert [node.verdict for node in found.nodes] == ["failed"] * 2 + ["incomplete"] * 4
    for host, words in {
        "noisy": "999",
        "noisy-ib": "999",
        "old": "linproof 0.0.1",
        "bare": "No module named 'linproof'",
        "flood": "far more output",
        "node-c": "ssh ended with status 255",
    }.items():
        assert words in evidence(nodes[host])
    about_all = {each.id: each.subject for each in found.findings if each.id in ("same-machine", "slurm-unread")}
    assert about_all == {"same-machine": "noisy,noisy-ib", "slurm-unread": "sinfo"}
    assert [(each.status, each.measured) for each in found.requirements if each.name == "cluster-nodes"] == [
        ("not-shown", "1")
    ]
    assert seen[-1].detail == "2 of 6 nodes have answered"


def is_probed(host, mark):
    """Return whether a process on this host is calling the driver."""
    pids = [pid for pid, variables in processes_marked(mark).items() if variables.get("STAND_IN_NODE") == host]
    return bool(pids) and "lp:" in command("ps", "-o", "comm=", "-p", ",".join(map(str, pids))).stdout


def test_ctrl_c_keeps_the_answers_and_ends_a_node_that_hangs(hosts, tmp_path):
    hosts("good")
    hosts("stuck", HANGS)
    arguments = LINPROOF, "check", "--hosts=good,stuck,later", "--fanout=1", "--timeout=10m"
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as checking:
        wait_for(lambda: is_probed("stuck", str(tmp_path)))
        checking.send_signal(signal.SIGINT)
        text = checking.communicate(timeout=20)[0]
    assert checking.returncode == 130
    assert text.startswith("good passed\nlater,stuck did not answer\n")
    assert "stuck: linproof started on it, but did not finish" in text and "later: It was not asked" in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--hosts=a,b", "--drain"], "clush -w NODES linproof check --drain"),
        (["--hosts=a,b", "--gpus=job"], "It is for one node"),
        (["--hosts=a,b", "--kernel-log=log"], "by itself"),
        (["--hosts=a,b", "--load-sensor"], "It is for one node"),
        (["--hosts=a", "--machine=a.json"], "cannot be used with --machine"),
        (["--hosts=-oProxyCommand=true"], "not a list of hosts"),
        (["--hosts=a;b"], "not a list of hosts"),
        (["--hosts=a", "b"], "follows no option"),
        (["--job-nodes"], "not a Slurm job"),
    ],
)
def test_what_cannot_work_on_many_nodes_is_refused(arguments, words, monkeypatch):
    monkeypatch.setenv("HYDRA_LAUNCHER_EXEC", "false")
    status, error = in_process("check", *arguments)
    assert (status, words in error) == (2, True), error
