"""`--hybrid`: its plans for machines that we do not have, and runs with a CPU thread in place of each GPU."""

import random

import pytest
from machines import H100_FREE, found, planned, server, with_gpu
from nodes import SMALL, Node
from support import ON_CPU, assert_netlib_norms, document, finding, linproof, write_dat
from threads import RandomOrderDevice

from linproof.backends.comm.base import ONE_BY_ONE
from linproof.hpl.problem import Problem, SolverOptions
from linproof.hpl.solver.linpack import solve
from linproof.hpl.solver.system import System
from linproof.hpl.solver.workspace import fullest_rank_bytes, workspace_bytes

WEAK = {"name": "NVIDIA L40S", "compute_capability": (8, 9), "memory_bytes": 48 * 10**9, "free_bytes": 47 * 10**9}


def test_the_refusal_suggests_hybrid_and_only_the_excess_goes_to_the_host():
    assert "--hybrid" in found(planned(server(1), size=114_688), "gpu-out-of-memory").fix
    assert "--hybrid" not in found(planned(server(1), size=400_000), "gpu-out-of-memory").fix
    plan = planned(server(1), size=114_688, hybrid=True)
    [test] = plan.forecasts
    assert (plan.failed, test.fits, test.cpu_share) == (False, True, 0)
    assert 0.9 * H100_FREE < test.rank_bytes < H100_FREE < 8 * test.n**2 < test.rank_bytes + test.host_bytes
    assert planned(server(1), size=50_000, hybrid=True).forecasts == planned(server(1), size=50_000).forecasts


@pytest.mark.parametrize("limit", ["available_bytes", "cgroup_available_bytes"])
@pytest.mark.parametrize("gpus", [1, 4])
def test_host_memory_is_checked_first(gpus, limit):
    machine = server(gpus, **{limit: 20 * 10**9 * gpus})
    plan = planned(machine, size=130_000 * int(gpus**0.5), nb=2048, hybrid=True)
    refusal = found(plan, "host-out-of-memory")
    assert (plan.refused, "in host memory" in refusal.evidence) == (True, True)
    [largest] = planned(machine, size="max", nb=2048, hybrid=True, grid=plan.dat.grids[0]).forecasts
    assert (f"fits is {largest.n}." in refusal.fix, largest.fits, largest.host_bytes < 19e9) == (True, True, True)
    assert largest.n > planned(machine, size="max", nb=2048).forecasts[0].n


def test_the_cpus_take_a_share_beside_a_weak_gpu_or_when_told_to(monkeypatch):
    weak = with_gpu(server(1), 0, **WEAK)
    [helped], [alone] = (planned(weak, size=40_000, hybrid=hybrid).forecasts for hybrid in (True, False))
    assert (0.2 < helped.cpu_share < 0.6, helped.host_blocks > 0, helped.seconds < alone.seconds) == (True,) * 3
    monkeypatch.setenv("CPU_CORES_PER_GPU", "8")
    assert 0 < planned(weak, size=40_000, hybrid=True).forecasts[0].cpu_share < helped.cpu_share
    monkeypatch.setenv("CUDA_DGEMM_SPLIT", "1.0")
    assert planned(weak, size=40_000, hybrid=True).forecasts[0].host_blocks == 0
    monkeypatch.setenv("CUDA_DGEMM_SPLIT", ".9")
    assert planned(server(1), size=40_000, hybrid=True).forecasts[0].cpu_share == 0.1
    assert found(planned(server(1), size=100, hybrid=True), "cpu-share-unused").severity == "warn"


def test_the_cpu_is_given_its_share_of_the_blocks():
    device = RandomOrderDevice(0, 0)
    system = System(Problem(160, 8, host_blocks=12, cpu_share=0.25), device, ONE_BY_ONE)
    system.generate()
    solve(system)
    # A quarter of the blocks to the right of each panel, while the host has so many beyond the next panel.
    assert device.jobs_on_cpu == sum(min(round((19.125 - block) / 4), 10 - block) for block in range(10))


def test_no_rank_needs_more_than_the_fullest():
    chance = random.Random(0)
    for _ in range(300):
        n, nb, p, q = (chance.randint(1, most) for most in (900, 40, 3, 7))
        problem = Problem(
            n,
            nb,
            p,
            q,
            options=SolverOptions(math=chance.choice(["fp64", "emulated"])),
            host_blocks=chance.randint(0, n // nb),
        )
        needs = (workspace_bytes(problem, row, column) for row in range(p) for column in range(q))
        assert max(needs) == fullest_rank_bytes(problem), problem


@pytest.mark.slow
@pytest.mark.parametrize(
    ("grid", "room", "variables"),
    [((1, 1), 6_000_000, {}), ((2, 2), 2_600_000, {"CUDA_DGEMM_SPLIT": "0.7", "CUDA_DTRSM_SPLIT": "0.9"})],
)
def test_a_matrix_larger_than_the_gpus_gives_netlibs_norms_and_the_same_bits_twice(grid, room, variables):
    gpus = grid[0] * grid[1]
    node = Node(*[{"bytes": 1_500_000_000 + room, "seconds": 0}] * gpus).with_solver()
    run = ("run", write_dat([1000, 1000], [32], [grid]), "--here")
    assert "--hybrid" in finding(node.document(*run, status=1), "gpu-out-of-memory")["fix"]
    first, second = node.document(*run, "--hybrid", env=variables)["results"]
    assert_netlib_norms(first)
    assert (first["digest"], first["cpu_share"]) == (second["digest"], 0.3 if variables else 0)
    assert f"{first['host_columns'] // 32} blocks on the host" in first["numerics"]


@pytest.mark.slow
def test_a_cpu_share_that_was_not_given_is_measured():
    """The stand-in is three times as fast as the CPU, and the model takes it for a far slower GPU."""
    slow = {"Name": "NVIDIA T400", "capability": [8, 6], "NumGpuCores": 1}
    node = Node(SMALL | slow | {"seconds": 0, "job_seconds": [1, 3]}).with_solver()
    node.write({"proc/cpuinfo": "cpu MHz : 3000\nflags : avx512f"})
    run = ("--size=1000", "--nb=64", "--hybrid", "--here")
    [planned_test] = node.document("plan", *run)["tests"]
    [result] = node.document("run", *run)["results"]
    assert_netlib_norms(result)
    # A quarter would balance the two. The CPU gets 0.85 of that, rounded down to 32nds.
    assert result["cpu_share"] == 6 / 32 < planned_test["cpu_share"]


@pytest.mark.slow
def test_hybrid_has_no_effect_without_a_gpu_and_a_bad_split_is_refused():
    assert finding(document("run", "--size=100", "--hybrid", *ON_CPU), "hybrid-unused")["severity"] == "info"
    done = linproof("plan", "--hybrid", env={"CUDA_DGEMM_SPLIT": "85"})
    assert (done.returncode, "CUDA_DGEMM_SPLIT: '85' is not a fraction" in done.stderr) == (2, True)
