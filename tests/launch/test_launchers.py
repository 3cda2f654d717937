"""Running under other launchers: the real ones where they can be installed, and otherwise their variables."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from machines import found, launched, resources, server
from support import (
    LINPROOF,
    LOOPBACK,
    ON_CPU,
    XHPL,
    assert_netlib_norms,
    command,
    document,
    finding,
    hydra,
    linproof,
    strict_json,
    write_dat,
)

from linproof import UsageError
from linproof.launch.hosts import read_hostfile
from linproof.launch.launchers import Launcher, detect_launcher, outside_any_job, world_to_join
from linproof.launch.targets import LaunchTarget, Place

STEP = (
    "SLURM_STEP_ID=0 SLURM_PROCID=4 SLURM_STEP_NUM_TASKS=5 SLURM_LOCALID=0 "
    "SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=2(x2),1"
)


def variables(text):
    return dict(each.split("=") for each in text.split())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (STEP, ("Slurm", 4, 5, 0, 1)),
        (f"{STEP} PMI_RANK=4 PMI_SIZE=5", ("Slurm", 4, 5, 0, 1)),
        (f"{STEP} PMI_RANK=3 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", ("Hydra", 3, 8, 1, 2)),
        (
            f"{STEP} OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1",
            ("Open MPI", 3, 8, 1),
        ),
        ("MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=8 MV2_COMM_WORLD_LOCAL_RANK=1", ("MVAPICH2", 3, 8, 1)),
        ("PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4 PMI_RANK=5", ("PBS", 5, None, 1, 4)),
        (f"{STEP} PALS_RANKID=4 PALS_LOCAL_RANKID=0 PMI_RANK=4 PMI_SIZE=5 PMI_LOCAL_SIZE=1", ("Slurm", 4, 5, 0, 1)),
        ("JSM_NAMESPACE_RANK=5 JSM_NAMESPACE_SIZE=6 JSM_NAMESPACE_LOCAL_RANK=2", ("LSF", 5, 6, 2)),
        (
            "FLUX_TASK_RANK=5 FLUX_JOB_SIZE=8 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_NNODES=2 PMI_RANK=5",
            ("Flux", 5, 8, 1, 4),
        ),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_LOCALID=0", None),
        ("SLURM_PROCID=0 SLURM_STEP_ID=4294967290", None),
    ],
)
def test_rank_variables(text, expected):
    assert detect_launcher(variables(text)) == (expected and Launcher(*expected))
    assert outside_any_job(variables(f"{text} PMIX_RANK=1 HOME=/")) == {"HOME": "/"}


def test_a_shell_from_srun_starts_its_own_ranks():
    assert world_to_join(variables("SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1")) is None


def solved_under(*launcher, env=None):
    write_dat([257], [32], [(2, 2)])
    done = command(*launcher, XHPL, *ON_CPU, "--json", "-", env=env)
    assert done.returncode == 0, done.stderr
    [result] = strict_json(done.stdout)["results"]
    assert_netlib_norms(result)
    return result["mpi_library"]


@pytest.mark.slow
def test_mpich():
    assert solved_under(*hydra(4)).startswith("MPICH")


@pytest.mark.slow
def test_open_mpi(open_mpi):
    assert solved_under(*open_mpi, "-n", 4, env=LOOPBACK).startswith("Open MPI")


@pytest.mark.slow
def test_open_mpis_default_binding_to_one_core_is_undone_and_a_chosen_one_is_kept(open_mpi):
    def cpus(*options):
        done = command(*open_mpi, "-n", 1, *options, LINPROOF, "run", "--size=9", *ON_CPU, "--json=-", env=LOOPBACK)
        return strict_json(done.stdout)["ranks"][0]["cpus"]

    assert len(cpus("--bind-to", "hwthread")) == 1
    if "OMPI_MCA_orte_bound_at_launch" in command(*open_mpi, "-n", 1, "env", env=LOOPBACK).stdout:
        everywhere = sorted(os.sched_getaffinity(0))
        assert cpus() == cpus("sh", "-c", '"$@"; true', "wrapper") == everywhere
        assert cpus("taskset", "-c", everywhere[-1]) == everywhere[-1:]


@pytest.mark.slow
def test_intel_mpi(program):
    root = Path(program(os.environ.get("LINPROOF_TEST_INTEL_MPI", "Intel MPI (LINPROOF_TEST_INTEL_MPI)"))).parent.parent
    env = {
        "I_MPI_FABRICS": "shm",
        "I_MPI_HYDRA_IFACE": "lo",
        "I_MPI_ROOT": str(root),
        "PATH": f"{root}/bin:{os.environ['PATH']}",
    }
    assert solved_under(root / "bin/mpiexec.hydra", "-n", 4, env=env).startswith("Intel")


@pytest.mark.slow
def test_ranks_that_would_each_run_alone_are_refused_once(open_mpi):
    done = command(*hydra(3), "env", "MPI4PY_LIBMPI=libmpi.so.40", LINPROOF, "run", "--size=9", *ON_CPU, env=LOOPBACK)
    assert (done.returncode != 0, "PASSED" in done.stdout) == (True, False)
    assert done.stderr.count("Hydra started 3 ranks, but Open MPI") == 1


@pytest.mark.slow
def test_a_library_that_does_not_load():
    done = command(*hydra(2), XHPL, *ON_CPU, env={"MPI4PY_LIBMPI": "libno-such-mpi.so"})
    assert (done.returncode != 0, done.stderr.count("cannot be loaded")) == (True, 1)


def test_ranks_must_match_the_launchers_count():
    done = command(*hydra(2), LINPROOF, "run", "--ranks=3", *ON_CPU)
    assert (done.returncode, done.stderr.count("launcher has started 2")) == (2, 1)


@pytest.mark.slow
def test_a_bad_option_is_reported_once():
    done = command(*hydra(3), XHPL, "--size=abc")
    assert (done.returncode != 0, done.stderr.count("is not a size")) == (True, 1)


def test_a_corrected_command_keeps_the_users_other_options():
    write_dat(grids=[(2, 2)])
    assert (
        "mpiexec -n 4 xhpl HPL.dat --device cpu --here --json r.json"
        in command(*hydra(2), XHPL, *ON_CPU, "--json=r.json").stderr
    )


@pytest.mark.slow
def test_a_login_node_asks_for_here():
    Path("bsub").touch(0o755)
    env = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    run = ("run", "--size", 9, "--device", "cpu")
    assert "--size 9 --device cpu --here" in finding(document(*run, env=env, status=1), "login-node")["fix"]
    assert document(*run, "--here", env=env)["complete"]
    assert finding(document(*run, env=env | {"LSB_JOBID": "1"}), "one-node-only")


def test_host_files_of_every_kind():
    Path("hosts").write_bytes(
        "# Größe\r\nn1 slots=8 max_slots=8\r\n\r\n\tn2.example:4  # spare\r\nn1\r\n10.0.0.3".encode("latin-1")
    )
    assert read_hostfile("hosts") == ("n1", "n2.example", "10.0.0.3")
    for text, words in (
        ("n1\n-oProxyCommand=x", "line 2"),
        ("n[4-1]", "line 1"),
        ("a;b", "line 1"),
        ("# none", "no host"),
    ):
        Path("hosts").write_text(text)
        with pytest.raises(UsageError, match=words):
            read_hostfile("hosts")


@pytest.mark.parametrize("option", ["--hostfile=hosts", "--hosts=node-a,node-b"])
def test_a_run_uses_every_host_over_ssh(option, ssh):
    Path("hosts").write_text("node-a slots=4\nnode-b\n")
    run = document("run", "--size", 257, "--grid", "2x2", "--device", "cpu", option, env=ssh)
    assert_netlib_norms(run["results"][0])
    assert [rank["node"] for rank in run["ranks"]] == [0, 0, 2, 2]


def test_each_host_keeps_its_own_list_of_gpus(ssh):
    environment = {**os.environ, **ssh, "CUDA_VISIBLE_DEVICES": "GPU-here", "OTHER": "copied"}
    show = ("sh", "-c", 'echo "$PMI_RANK ${CUDA_VISIBLE_DEVICES-unset} $OTHER"')
    start = Place(LaunchTarget(hosts=("localhost", "node-a")), environment=environment).command(2, show)
    # Hydra dies of SIGPIPE if it passes the end of stdin to a rank that has already exited, so stdin stays open.
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "w"):
        shown = subprocess.check_output(start.arguments, stdin=stdin, env=start.environment, text=True, timeout=60)
    assert sorted(shown.splitlines()) == ["0 GPU-here copied", "1 unset copied"]
    run = document("run", "--size=9", "--device=cpu", "--hosts=node-a", env=ssh | {"CUDA_VISIBLE_DEVICES": "0"})
    assert finding(run, "one-node-only")["subject"] == "CUDA_VISIBLE_DEVICES"


def test_gpus_of_another_node_are_put_down_to_the_launcher():
    rank = resources(server(), gpus=(), visible_devices="GPU-elsewhere")
    assert "copied it from another node" in found(launched([rank], "Hydra"), "gpus-hidden").fix


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", os.uname().nodename])
def test_a_host_list_of_this_node_alone_starts_ranks_as_no_list_does(host):
    assert Place(LaunchTarget(hosts=(host,))).command(2, ["true"]) == Place().command(2, ["true"])


@pytest.mark.slow
def test_a_run_on_a_host_file_of_localhost():
    Path("hosts").write_text("localhost slots=2\n")
    assert_netlib_norms(document("run", "--size=257", "--grid=1x2", "--device=cpu", "--hostfile=hosts")["results"][0])


def test_a_host_that_cannot_be_reached(ssh):
    done = linproof("run", "--device", "cpu", "--hosts", "node-c", env=ssh)
    assert (done.returncode, f"Each node must have {sys.executable}" in done.stderr) == (1, True), done.stderr


def test_a_host_that_never_answers(ssh):
    Path("hosts").write_text("node-a\nnode-d\n")
    done = linproof("run", "--device", "cpu", "--hostfile", "hosts", "--timeout", 1, env=ssh)
    assert (done.returncode, "fix: Check that every node is up" in done.stderr) == (1, True), done.stderr
