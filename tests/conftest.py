import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from support import JOB_VARIABLES, TESTS, command, missing, wait_for

from linproof.hardware.nvidia import nvml
from linproof.hardware.nvidia.software import gpu_software

# NumPy's and SciPy's BLAS threads spin as they wait, and the tests' matrices are too small to gain from them.
# Only the loading reads this. The solver's own OpenBLAS and the programs that tests start keep their threads.
with mock.patch.dict(os.environ, OPENBLAS_NUM_THREADS="1"):
    import scipy.linalg  # noqa: F401
# In each program that a test starts, NumPy's idle threads would spin for 0.1 s. The solver sets the same value.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("timing") or {"cluster", "ssh"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    if any("gpu" in item.keywords for item in items) and not (nvml.read_driver().gpus and gpu_software().has_cupy):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and CuPy"))


@pytest.fixture(autouse=True)
def own_folder_and_no_job(tmp_path, monkeypatch):
    """Isolate each test from any job that the tests run in, and from this node's policy and history."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LINPROOF_STATE", str(tmp_path / "state"))
    monkeypatch.setenv("LINPROOF_POLICY", os.devnull)
    for name in [name for name in os.environ if name.startswith(JOB_VARIABLES)]:
        monkeypatch.delenv(name)


@pytest.fixture
def one_core(worker_id):
    """Keep a test's threads on one core. Threads that take turns with the GIL are up to twice as fast there."""
    allowed = sorted(os.sched_getaffinity(0))
    number = int(worker_id.removeprefix("gw")) if worker_id != "master" else 0
    os.sched_setaffinity(0, [allowed[number % len(allowed)]])
    yield
    os.sched_setaffinity(0, allowed)


@pytest.fixture(scope="session")
def program():
    """Return a function that finds an installed program by any of its names."""

    def find(*names):
        search = f"{os.environ['PATH']}:/usr/sbin"
        path = next(filter(None, (shutil.which(name, path=search) for name in names)), None)
        if path is None:
            missing(names[0])
        return path

    return find


@pytest.fixture(scope="session")
def open_mpi(program):
    return [program("mpirun.openmpi", "orterun"), "--allow-run-as-root", "--oversubscribe"]


@pytest.fixture(scope="module")
def cluster(program, request):
    """Start a Slurm cluster. A module may set SLURM_NODES (2), and SLURM_UNDER, a command under which to start it."""
    program("slurmctld")
    tool = TESTS / "helpers/test-slurm"
    if os.geteuid() != 0 and not os.environ.get("CI"):
        pytest.skip("the test cluster needs root")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        try:
            subprocess.run(
                [*getattr(request.module, "SLURM_UNDER", ()), tool, "up", folder],
                check=True,
                stdout=subprocess.DEVNULL,
                env={**os.environ, "TEST_SLURM_NODES": str(getattr(request.module, "SLURM_NODES", 2))},
            )
            yield f"{folder}/slurm.conf"
        finally:
            subprocess.run([tool, "down", folder], check=True)


@pytest.fixture
def slurm_on_loopback(cluster, own_folder_and_no_job, monkeypatch):
    """Send Slurm's commands to the test cluster, and cancel the jobs that a test leaves."""
    monkeypatch.setenv("SLURM_CONF", cluster)
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    yield
    command("scancel", "--partition=gpu")


@pytest.fixture
def ssh(program, tmp_path):
    """Start a real sshd on loopback, which answers as node-a and node-b. node-c refuses, and node-d hangs."""
    sshd = program("sshd")
    for key in ("host", "user"):
        command(program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", key)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    Path("sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host\nAuthorizedKeysFile {tmp_path}/user.pub\n"
        "StrictModes no\nPasswordAuthentication no\nPidFile none\nAcceptEnv STAND_IN_* LINPROOF_TEST\n"
    )
    Path("ssh_config").write_text(
        "Host node-c\nProxyCommand false\nHost node-d\nProxyCommand sh -c 'cat >/dev/null; true'\n"
        f"Host *\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\n"
        f"IdentityFile {tmp_path}/user\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n"
        "LogLevel error\nBatchMode yes\n"
    )
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    with subprocess.Popen([sshd, "-D", "-f", tmp_path / "sshd_config", "-E", tmp_path / "sshd.log"]) as server:
        try:
            wait_for(lambda: command("ssh", "-F", "ssh_config", "node-a", "true").returncode == 0, 20)
            yield {
                "HYDRA_LAUNCHER_EXTRA_ARGS": f"-F {tmp_path}/ssh_config",
                "HYDRA_IFACE": "lo",
                "UCX_NET_DEVICES": "lo",
            }
        finally:
            server.terminate()


@pytest.fixture(scope="session")
def kernel_folder(program, tmp_path_factory):
    """A folder in which g++ builds the GPU's kernels for the host."""
    program("g++")
    return tmp_path_factory.mktemp("kernels")
