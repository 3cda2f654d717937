"""The recipes in a real Slurm on loopback. The GPUs behind them are stand-ins."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from monitoring import add_port
from nodes import UNCORRECTED, WARM, Node, policy, xid
from support import command, linproof, wait_for

from linproof.hardware.slurm_jobs import job_of

pytestmark = pytest.mark.slow

REASON = "linproof: GPU {0} serial 165000{0}: ecc-uncorrected"
SETTINGS = '[node]\ndriver = "570"\n[gpu]\nvbios = "97"\npower_limit_watts = 600\npersistence = false'


@pytest.fixture
def node(cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", cluster)
    yield Node({}, {}, {}, {})
    for hook in Path(cluster).parent.glob("hooks/*"):
        hook.unlink()
    command("scancel", "--partition=gpu")
    wait_for(lambda: not command("squeue", "--noheader").stdout)
    command("scontrol", "update", "NodeName=n1", "State=RESUME")


def install(cluster, node, role, recipe=None):
    """Install a recipe on n1 only. It appends a line to `runs` each time it ends."""
    Path(role).write_text(linproof("config", f"--emit={recipe or role}", policy("")).stdout)
    env = node.env | {"LINPROOF_STATE": str(Path("state").resolve()), "LINPROOF_USAGE_FOLDER": str(Path.cwd())}
    run = shlex.join(["env", *(f"{name}={value}" for name, value in env.items()), "sh", str(Path(role).resolve())])
    Path("runs").touch()
    hook = Path(cluster).parent / "hooks" / role
    hook.write_text(
        f'#!/bin/sh\n[ "$SLURMD_NODENAME" = n1 ] || exit 0\n{run}\ns=$?\necho >> {Path.cwd()}/runs\nexit $s\n'
    )
    hook.chmod(0o755)


def after_a_run():
    runs = len(Path("runs").read_text())
    wait_for(lambda: len(Path("runs").read_text()) > runs)


def reason():
    shown = command("scontrol", "show", "node", "n1").stdout
    return re.search(r"Reason=(.*) \[", shown)[1] if "DRAIN" in shown else None


def job(gpus):
    return command("srun", "--nodelist=n1", f"--gpus={gpus}", "--immediate=20", "true").returncode


@pytest.mark.parametrize("text", ["", "[gpu]\necc_mode = true"])
def test_the_health_check_drains_on_a_fault_and_not_on_a_warning_or_a_typo(cluster, node, text):
    node.become({}, WARM, {}, {})
    install(cluster, node, "healthcheck")
    policy(text)
    after_a_run()
    after_a_run()
    wait_for(lambda: "operating maximum" in (Path(cluster).parent / "log/healthcheck.n1.log").read_text())
    assert reason() is None
    node.become({}, UNCORRECTED, {}, {})
    assert wait_for(reason) == REASON.format(1)


def test_a_prolog_drains_only_for_the_jobs_own_gpus_and_never_for_a_typo(cluster, node):
    node.become(WARM, {}, {}, UNCORRECTED)
    install(cluster, node, "prolog")
    assert (job(1), reason()) == (0, None)
    policy("[gpu]\necc_mode = true")
    assert (job(1), reason()) == (0, None)
    assert job(4) != 0
    assert wait_for(reason) == REASON.format(3)


def test_an_epilog_drains_for_a_fault_on_the_jobs_gpu(cluster, node):
    node.become(UNCORRECTED, {}, {}, {})
    install(cluster, node, "epilog")
    assert job(4) == 0
    wait_for(lambda: Path("runs").read_text() and not command("squeue", "--noheader").stdout)
    assert reason() == REASON.format(0)


def test_an_admins_reason_is_kept_and_our_own_is_brought_up_to_date(node):
    def check():
        assert node.linproof("check", "--drain", env={"SLURMD_NODENAME": "n1"}).returncode == 1

    for faulty in (0, 2):
        node.become(*(UNCORRECTED if gpu == faulty else {} for gpu in range(4)))
        check()
        assert reason() == REASON.format(faulty)
    command("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=new fans [ticket 7]")
    check()
    assert reason() == "new fans [ticket 7]"
    assert "not drained" in node.linproof("check", "--drain", env={"SLURMD_NODENAME": "absent"}).stderr


def test_the_port_is_within_what_sinfo_shows_of_a_reason(node):
    add_port(node, "mlx5_10", state="1: DOWN")
    node.become(UNCORRECTED, {}, {}, {})
    node.linproof("check", "--drain", policy('[node]\nrdma_ports = ["mlx5_10"]'), env={"SLURMD_NODENAME": "n1"})
    assert command("sinfo", "-R", "--noheader").stdout.startswith("linproof: mlx5_10:1 ")
    assert reason() == "linproof: mlx5_10:1 port-down; GPU 0 serial 1650000: ecc-uncorrected"


def test_the_job_of_a_process_is_found_without_cgroups(node):
    task = "srun", "--nodelist=n1", "sh", "-c", "echo $SLURM_JOB_ID $$; read line"
    with subprocess.Popen(task, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as srun:
        job_id, pid = srun.stdout.readline().split()
        found = job_of(Path("/"), int(pid)), job_of(Path("/"), srun.pid)
        srun.communicate("\n")
    assert found == (job_id, None)


def test_a_saved_file_or_a_setting_never_drains_this_node(node):
    Path("dmesg.txt").write_text(f"[ 9.1] {xid(0, 48)}\n")
    node.become(UNCORRECTED, {}, {}, {})
    node.linproof("inventory", "--json=other.json")
    node.become({}, {}, {}, {})
    for option, status in (("--machine=other.json", 2), ("--kernel-log=dmesg.txt", 2), (policy(SETTINGS), 1)):
        done = node.linproof("check", "--drain", option, env={"SLURMD_NODENAME": "n1"})
        assert (done.returncode, "cannot be used with" in done.stderr, reason()) == (status, status == 2, None)


def test_an_epilog_saves_the_jobs_usage(cluster, node):
    process = {"startTime": 4 * 10**15, "time": 1500}
    node.become(*({"AccountingMode": 1, "accounted": {str(70 + gpu): process}} for gpu in range(4)))
    install(cluster, node, "epilog", "usage-epilog")
    assert job(1) == 0
    wait_for(Path("runs").read_text)
    [saved] = Path().glob("job-*-n1.csv")
    assert [line.split(",")[3] for line in saved.read_text().splitlines()] == ["pid", "70"]
    assert reason() is None
