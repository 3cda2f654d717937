"""Tests that need a real GPU. One is enough, since ranks share it."""

import sys

import pytest
from support import (
    LINPROOF,
    NETLIB_NORMS,
    TESTS,
    XHPL,
    assert_netlib_norms,
    assert_routes_give_the_same_bits,
    command,
    document,
    finding,
    linproof,
    sanitized,
    strict_json,
    with_failing_nccl,
    write_dat,
)

from linproof.hardware.nvidia import nvml

pytestmark = pytest.mark.gpu
GRIDS = ((1, 2), (2, 1), (2, 2), (2, 3))


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    first = nvml.read_driver().gpus[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", first.uuid)
    return first


def test_one_gpu_gives_netlibs_norms_and_repeats_bit_for_bit(gpu):
    dat = write_dat(list(NETLIB_NORMS), [32, 300], lines={24: "2", 25: "0 1"})
    first, second = (document("run", dat, "--here")["results"] for _ in range(2))
    assert len(first) == 24
    for result in first:
        assert_netlib_norms(result)
        assert (result["device"], result["gpus"][0]["uuid"]) == ("gpu", gpu.uuid)
    assert [result["digest"] for result in first] == [result["digest"] for result in second]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_result_has_the_settings_that_nvidia_smi_shows_and_counts_a_shared_gpu_once(gpu, ranks):
    query = "--query-gpu=driver_version,enforced.power.limit,clocks.max.sm,clocks.max.memory"
    shown = command("nvidia-smi", "-i", gpu.uuid, query, "--format=csv,noheader,nounits").stdout.split(",")
    driver, limit, clock, memory_clock = shown[0].strip(), *map(float, shown[1:])
    size = 49_152 if ranks == 1 else 32_768
    [result] = document("run", "--size", size, "--ranks", ranks, "--ranks-per-gpu", ranks, "--here")["results"]
    print(result["gflops"], result["seconds"], result["gpus"])
    [own] = result["gpus"]
    assert (own["uuid"], own["driver_version"], own["power_limit_watts"]) == (gpu.uuid, driver, limit)
    assert (own["max_clock_mhz"], own["max_memory_clock_mhz"]) == (clock, memory_clock)
    assert clock / 2 < own["clock_mhz"] <= clock
    if result["seconds"] >= 1:
        assert limit / 10 < result["watts"] == own["watts"] < 1.15 * limit
        assert result["gflops_per_watt"] == pytest.approx(result["gflops"] / result["watts"])


@pytest.mark.slow
def test_grids_agree_with_lapack_and_both_transports_give_the_same_bits():
    assert_routes_give_the_same_bits(6, "gpu", ["nccl", "mpi"], ["1x1", "2x3", "3x2"])


@pytest.mark.parametrize("transport", ["nccl", "mpi"])
def test_ranks_that_share_the_gpu_give_netlibs_norms_and_repeat_bit_for_bit(transport):
    # Two values of PFACT run each test twice.
    dat = write_dat([257, 1000], [96], GRIDS, lines={14: "2", 15: "0 1"})
    run = document("run", dat, "--ranks-per-gpu", 6, "--transport", transport, "--here", timeout=300)
    results = run["results"]
    assert [(result["p"], result["q"]) for result in results[::4]] == list(GRIDS)
    for result in results:
        assert_netlib_norms(result)
        assert (result["transport"], len(result["gpus"])) == (transport, 1)
        assert result["nccl_routes"] == (["NET/Socket"] if transport == "nccl" else [])
    assert [result["digest"] for result in results[::2]] == [result["digest"] for result in results[1::2]]
    assert finding(run, "gpu-shared")["severity"] == "info"


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "words"), [("refuses", "NCCL_ERROR"), ("hangs", "did not end in")])
def test_nccl_that_fails_its_test_is_replaced_by_mpi(fault, words):
    line = with_failing_nccl("gpu", fault, "nccl", "mpi")
    assert (line.startswith("mpi nccl-failed warn"), words in line) == (True, True), line


def test_look_ahead_repeats_bit_for_bit_where_both_streams_are_busy():
    results = document("run", write_dat([12_001], [512], lines={14: "3", 15: "0 1 2"}), "--here")["results"]
    assert [result["passed"] for result in results] == [True] * 3
    assert len({result["digest"] for result in results}) == 1


@pytest.mark.slow
def test_no_writable_home_is_needed():
    run = document("run", "--size=1000", "--ranks=2", "--ranks-per-gpu=2", "--here", env={"HOME": "/proc"})
    assert_netlib_norms(run["results"][0])


def test_a_corrupted_entry_or_a_nan_fails_the_check():
    done = command(sys.executable, TESTS / "helpers/corruption.py", "gpu")
    assert done.stdout.split() == ["PASSED", "FAILED", "FAILED", "FAILED"], done.stderr


@pytest.mark.slow
def test_open_mpi_ranks_share_the_gpu(program):
    write_dat([1000], [128], [(2, 1)])
    launcher = [program("mpirun.openmpi", "orterun"), "--allow-run-as-root", "-n", 2]
    done = command(*launcher, XHPL, "--ranks-per-gpu", 2, "--json", "-")
    [result] = strict_json(done.stdout)["results"]
    assert_netlib_norms(result)
    assert result["mpi_library"].startswith("Open MPI")


def test_too_large_a_size_and_too_many_ranks_are_refused():
    refusal = finding(document("run", "--size", 3_000_000, "--here", status=1), "gpu-out-of-memory")
    assert "The largest N that fits is" in refusal["fix"]
    refusal = finding(document("run", "--ranks", 2, "--here", status=1), "more-ranks-than-gpus")
    assert "--ranks-per-gpu 2" in refusal["fix"]


def test_bind_hands_the_gpu_over_by_uuid(gpu, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert linproof("bind", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout.strip() == gpu.uuid


@pytest.mark.slow
@pytest.mark.parametrize(("grid", "transport"), [((1, 1), "mpi"), ((2, 2), "peer"), ((2, 2), "mpi"), ((2, 2), "nccl")])
def test_compute_sanitizer_finds_nothing(grid, transport):
    run = LINPROOF, "run", write_dat([701], [300], [grid]), "--ranks-per-gpu=4", f"--transport={transport}", "--here"
    # NCCL probes for features with calls that are meant to fail.
    assert "PASSED" in sanitized(*run, api_errors=transport != "nccl")
