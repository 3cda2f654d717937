"""The routes between GPUs, over real MPI, with the host in place of each GPU. It runs the GPU's own kernels."""

import subprocess
import sys

import pytest
from burns import burning
from nodes import SMALL, Node
from support import assert_netlib_norms, assert_routes_give_the_same_bits, finding, with_failing_nccl

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("grids", [["1x3", "3x2"], ["1x1 hybrid with cpu", "2x2 emulated hybrid with cpu"]])
def test_peer_access_and_staging_agree_with_lapack_whichever_queue_lags(grids, kernel_folder):
    assert_routes_give_the_same_bits(6 if "3x2" in grids else 4, "host-gpu", ["peer", "mpi"], grids, kernel_folder)


def test_a_distributed_panel_gives_the_same_bits_on_every_route(kernel_folder):
    routings = ["peer distributed", "peer distributed host", "mpi distributed"]
    assert_routes_give_the_same_bits(2, "host-gpu", routings, ["2x1", "2x1 panels"], kernel_folder)


def test_a_distributed_panel_agrees_with_lapack_on_a_larger_grid(kernel_folder):
    assert_routes_give_the_same_bits(6, "host-gpu", ["peer distributed"], ["3x2", "3x1 panels"], kernel_folder)


def test_a_gathered_panel_breaks_ties_as_lapack_does():
    assert_routes_give_the_same_bits(3, "cpu", ["mpi"], ["2x1 panels", "3x1 panels"])


def run_on(faults, kernel_folder, *options):
    node = Node(*(SMALL | {"peer": fault} for fault in faults)).with_solver()
    run = "run", "--size=257", "--nb=96", "--here", *options
    return node.document(*run, env={"KERNEL_FOLDER": str(kernel_folder)})


def test_the_result_records_the_route_of_each_line(kernel_folder):
    [result] = run_on(["works"] * 4, kernel_folder, "--grid=2x2")["results"]
    assert_netlib_norms(result)
    assert (result["transport"], "distributed panel" in result["numerics"]) == ("peer", True)
    assert result["row_routes"] == result["column_routes"] == result["pivot_routes"] == ["peer"] * 2


@pytest.mark.parametrize(
    ("fault", "name", "severity", "words"),
    [
        ("drops", "peer-access-broken", "warn", "were wrong"),
        ("refused", "peer-access-broken", "warn", "cudaErrorInvalidDevice"),
        ("hangs", "peer-access-broken", "warn", "did not end in 5"),
        ("hidden", "gpus-hidden", "warn", "cannot reach"),
        ("absent", "no-peer-access", "info", "offers no peer access"),
    ],
)
def test_broken_peer_access_gives_a_slower_route_and_a_finding(kernel_folder, fault, name, severity, words):
    run = run_on(["works", "works", fault, "works"], kernel_folder, "--grid=1x2,1x4", "--timeout=20s")
    healthy, affected = run["results"]
    assert_netlib_norms(affected)
    assert (healthy["transport"], affected["transport"]) == ("peer", "mpi")
    assert (finding(run, name)["severity"], words in finding(run, name)["evidence"]) == (severity, True)


def test_only_the_lines_of_a_broken_gpu_take_the_slower_route_and_no_bit_changes(kernel_folder):
    [healthy], [result] = (
        run_on(["works"] * 3 + [fault], kernel_folder, "--grid=2x2")["results"] for fault in ("works", "drops")
    )
    assert result["row_routes"] == result["column_routes"] == ["peer", "mpi"]
    assert (result["pivot_routes"], result["transport"]) == (["peer", "host"], "mpi")
    assert (result["digest"], result["numerics"]) == (healthy["digest"], healthy["numerics"])


@pytest.mark.parametrize(
    ("fault", "words"), [("refuses", "INVALID_USAGE"), ("hangs", "did not end in"), ("corrupts", "were wrong")]
)
def test_nccl_that_fails_its_test_is_replaced_by_mpi_unless_it_was_asked_for(fault, words):
    replaced, refused = (with_failing_nccl("host-gpu", fault, *routes) for routes in (("nccl", "mpi"), ("nccl",)))
    assert (replaced.startswith("mpi nccl-failed warn"), words in replaced) == (True, True)
    assert (refused.startswith("None nccl-failed fail"), words in refused) == (True, True)


HOLDER = """
import time
import numpy as np
from linproof.backends.cuda.liveness import robust_mutex

class Gpu:
    def allocate_mapped(self, words):
        memory = np.memmap("mutex", np.float64, "w+", shape=words)
        return memory, memory

robust_mutex(Gpu())
print(flush=True)
time.sleep(60)
"""


def test_a_kernel_can_see_that_its_process_was_killed():
    def has_died():
        with open("mutex", "rb") as file:
            return bool(int.from_bytes(file.read(4), sys.byteorder) & 0x40000000)

    with subprocess.Popen([sys.executable, "-c", HOLDER], stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert not has_died()
        holder.kill()
    assert has_died()


def test_a_burn_does_not_pass_a_node_whose_peer_access_is_broken(kernel_folder):
    node = Node(SMALL | {"peer": "works"}, SMALL | {"peer": "drops"}).with_solver()
    env = {"KERNEL_FOLDER": str(kernel_folder)}
    with burning("--here", "--duration=5s", "--workloads=linpack", env=node.env | env) as running:
        burn = running.report(1)
    assert any(each["severity"] == "fail" and "Peer access" in each["evidence"] for each in burn["findings"])
