"""Grids on one real GPU under MPS, where each rank has its own multiprocessors and the panel is distributed."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import pytest
from support import (
    LINPROOF,
    TESTS,
    assert_netlib_norms,
    assert_routes_give_the_same_bits,
    command,
    document,
    linproof,
    processes_marked,
    sanitized,
    wait_for,
    write_dat,
)

from linproof.hardware.nvidia import nvml
from linproof.launch.mpi_library import embedded_program

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture(scope="module", autouse=True)
def mps():
    if shutil.which("nvidia-cuda-mps-control") is None:
        pytest.skip("MPS comes with the driver's compute utilities")
    # The name of a socket must be short.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", nvml.read_driver().gpus[0].uuid)
        patch.setenv("CUDA_MPS_PIPE_DIRECTORY", folder)
        patch.setenv("CUDA_MPS_LOG_DIRECTORY", folder)
        subprocess.run(["nvidia-cuda-mps-control", "-d"], check=True)
        yield
        subprocess.run(["nvidia-cuda-mps-control"], input=b"quit\n", check=True, timeout=60)


def test_every_route_agrees_with_lapack_and_gives_the_same_bits():
    routings = ["peer distributed", "peer distributed host", "nccl distributed", "mpi distributed"]
    assert_routes_give_the_same_bits(6, "gpu", routings, ["2x3", "3x2", "3x1 panels", "2x3 mixed half"])


def test_a_gathered_panel_gives_the_same_bits_over_peer_access():
    assert_routes_give_the_same_bits(4, "gpu", ["peer", "mpi"], ["2x2", "4x1 panels"])


def test_every_mode_agrees_with_lapack():
    grids = ["2x2 emulated", "2x2 hybrid", "2x2 emulated hybrid with cpu"]
    assert_routes_give_the_same_bits(4, "gpu", ["peer distributed", "mpi distributed"], grids)


def test_grids_give_netlibs_norms_and_repeat_bit_for_bit():
    # Two values of PFACT run each test twice.
    dat = write_dat([257, 1000, 9001], [96, 300], [(1, 8), (2, 4), (4, 2), (8, 1)], lines={14: "2", 15: "0 1"})
    results = document("run", dat, "--ranks-per-gpu=8", "--here", "--trace=trace.json", timeout=300)["results"]
    for result in results:
        if result["n"] <= 1000:
            assert_netlib_norms(result)
        assert (result["transport"], result["pivot_routes"]) == ("peer", ["peer"] * result["q"] * (result["p"] > 1))
    assert len(results) == 48
    assert [result["digest"] for result in results[::2]] == [result["digest"] for result in results[1::2]]


def test_hpl_mxp_repeats_bit_for_bit_with_products_that_fill_a_share():
    dat = write_dat([20_011, 20_011], [512, 2048], [(2, 2), (4, 1)])
    results = document("run", dat, "--math=mixed", "--ranks-per-gpu=4", "--here")["results"]
    assert {(each["passed"], each["iterations"] <= 5, each["transport"]) for each in results} == {(True, True, "peer")}
    assert (len(results), len({(each["numerics"], each["digest"]) for each in results})) == (8, 4)


@pytest.mark.parametrize("pivots", ["auto", "host"])
def test_compute_sanitizer_finds_nothing_in_a_distributed_panel(pivots):
    run = "run", "--size=701", "--nb=300", "--grid=2x2", "--ranks-per-gpu=4", f"--pivots={pivots}", "--here"
    assert f"pivots by {'peer access' if pivots == 'auto' else 'the hosts'}" in sanitized(LINPROOF, *run)


def test_compute_sanitizer_finds_nothing_in_tall_panels():
    worker = sys.executable, "-m", "mpi4py", TESTS / "helpers/grid_worker.py", "gpu", "peer distributed", "2x1 panels"
    env = {"UCX_TLS": "self,sm", "PYTHONPATH": str(TESTS / "helpers")}
    assert sanitized(embedded_program("mpiexec.gforker"), "-n", 2, *worker, env=env).count("agrees:") == 2


def test_tune_compares_grids_and_routes():
    options = "--size=8192", "--nb=512", "--ranks-per-gpu=4", "--grid=2x2,4x1", "--pmap=column", "--budget=20s"
    tuning = document("tune", *options, "--here")
    timed = {
        (each["setting"]["p"], each["setting"]["transport"])
        for each in tuning["candidates"]
        if each["estimated_gflops"]
    }
    assert timed >= {(2, "auto"), (4, "auto")}
    assert (tuning["best"]["transport"], "mpi" in {transport for _, transport in timed}) == ("auto", True)


# Rank 1 dies once the other rank's kernel waits for it. With the relay, its own kernel waits too.
KILLER = """
import os, time
if os.environ.get("PMI_RANK") == "1":
    from linproof.backends.cuda.strip import StripKernel
    factor = StripKernel.factor

    def dying(self, *arguments):
        dies = self.tag > 2000
        if not dies or os.environ["PIVOTS"] == "host":
            factor(self, *arguments)
        if dies:
            time.sleep(1)
            open("killed", "w").close()
            os.kill(os.getpid(), 9)

    StripKernel.factor = dying
"""


def gpu_is_idle():
    query = "nvidia-smi", "-i", os.environ["CUDA_VISIBLE_DEVICES"], "--query-gpu=utilization.gpu", "--format=csv"
    return command(*query).stdout.split()[-2] == "0"


@pytest.mark.parametrize("pivots", ["auto", "host"])
def test_a_rank_killed_inside_a_panel_ends_the_job_and_leaves_no_kernel_spinning(pivots):
    Path("sitecustomize.py").write_text(KILLER)
    mark, run = uuid.uuid4().hex, ("run", "--size=8192", "--grid=2x1", "--ranks-per-gpu=2", "--here")
    env = {"PYTHONPATH": os.getcwd(), "PIVOTS": pivots, "LINPROOF_TEST": mark}
    done = linproof(*run, f"--pivots={pivots}", env=env)
    print(f"The job ended {time.time() - Path('killed').stat().st_mtime:.1f} s after the kill.")
    assert (done.returncode, "died" in done.stderr, "PASSED" in done.stdout) == (1, True, False), done.stderr
    wait_for(lambda: not processes_marked(mark), 15)
    wait_for(gpu_is_idle, 15)
    assert document(*run)["results"][0]["passed"]
