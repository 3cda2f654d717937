"""`bench` on this machine's CPUs over real MPI, and on stand-ins for GPUs."""

import json
from pathlib import Path

import pytest
from manual import schema_errors
from nodes import TINY, UNCORRECTED, Node, faults, policy, requirement, unmet
from support import LINPROOF, LOOPBACK, ON_CPU, command, document, finding, hydra, in_process, linproof, strict_json

import linproof as package
from linproof.backends.comm.collective import OPERATIONS

pytestmark = pytest.mark.slow
QUICK = ("--duration=0.01s", "--bytes=16KiB:64KiB")


def test_all_that_apply_run_on_cpus_with_progress_and_the_table_of_nccl_tests():
    done = linproof("bench", *ON_CPU, *QUICK, "--ranks=3", "--json=bench.json")
    assert (done.returncode, done.stdout.splitlines()[-1].startswith("Passed: 7 of 7")) == (0, True), done.stderr
    assert "gemm: " in done.stderr
    report = strict_json(Path("bench.json").read_text())
    assert schema_errors("bench", report, has_every_key=True) == []
    measured = report["measurements"]
    assert [(each["workload"], each["precision"], each["unit"]) for each in measured[:3]] == [
        ("gemm", "fp64", "GFLOP/s"),
        ("gemm", "fp32", "GFLOP/s"),
        ("memory", None, "GB/s"),
    ]
    assert all(each["correct"] and each["value"] > 0 and each["rating"] == "unknown" for each in measured)
    for each in measured[3:]:
        factor = 4 / 3 if each["workload"] == "all-reduce" else 2 / 3
        assert each["value"] == pytest.approx(factor * each["bytes"] / each["row"]["out_of_place"]["seconds"] / 1e9)
    assert [(each["bytes"], each["ranks"], each["route"]) for each in measured[5:9]] == [
        (size, 3, "MPI") for size in (65536, 16368, 32736, 65520)
    ]
    runs = document("results", input=done.stdout)["collectives"]
    assert [(each["collective"], each["verdict"]) for each in runs] == [(name, "passed") for name in OPERATIONS]


def test_with_only_collectives_every_line_is_a_row_or_a_comment_and_the_policys_floor_is_a_requirement():
    floor = policy("[node]\nall_reduce_bandwidth = { fail = 1e6 }")
    done = linproof("bench", "all-reduce", *ON_CPU, "--bytes=8:64KiB", floor)
    rows = [line.split() for line in done.stdout.splitlines() if line and not line.startswith("#")]
    assert [(int(row[0]), len(row)) for row in rows] == [(8 << power, 13) for power in range(14)]
    assert (done.returncode, "No: floor 1,000,000.0 GB/s, from the policy" in done.stdout) == (1, True)


def test_python_gets_a_record_and_the_same_bits_from_the_same_seed(capfd):
    seen = []
    first = package.bench("gemm", precision=["fp32"], duration=0.01, device="cpu", here=True, progress=seen.append)
    again = package.bench("gemm", precision="fp32,fp8", duration=0.01, device="cpu", here=True, seed=first.seed)
    assert (first.verdict, first.findings, capfd.readouterr()) == ("passed", (), ("", ""))
    assert [each.digest for each in first.measurements] == [each.digest for each in again.measurements]
    assert [each.variant for progress in seen for each in progress.measurements] == ["fp32"]
    assert (again.verdict, again.requirements[0].name) == ("incomplete", "gemm-fp8")


@pytest.mark.parametrize("launcher", ["Hydra", "Open MPI"])
def test_under_a_launcher_its_ranks_are_used_and_one_answers(launcher, open_mpi):
    start = hydra(2) if launcher == "Hydra" else [*open_mpi, "-n", "2"]
    done = command(*start, LINPROOF, "bench", "gemm", *OPERATIONS, "--device=cpu", *QUICK, "--json=-", env=LOOPBACK)
    report = strict_json(done.stdout)
    assert (done.returncode, report["verdict"]) == (0, "passed")
    assert [each["ranks"] for each in report["measurements"]] == [None] * 2 + [2] * 12


def test_hosts_are_reached_over_ssh_and_one_that_refuses_fails(ssh):
    options = "--hosts=node-a,node-b,node-c", "--device=cpu", "--bytes=1KiB"
    report = document("bench", "all-to-all", *options, env=ssh, status=1)
    assert [(each["hosts"], each["correct"]) for each in report["measurements"]] == [(["node-a", "node-b"], True)]
    assert finding(report, "node-lost")["subject"] == "node-c"


def test_a_node_of_gpus_gets_its_matrix_and_one_finding_for_each_fault():
    node = Node(*[TINY] * 4).with_cupy({1: "flips bf16", 2: "slow-links", 3: "slow"})
    done = node.linproof("bench", "--here", *QUICK, "--json=bench.json")
    report = json.loads(Path("bench.json").read_text())
    assert faults(report) == ["data-corrupted fail 1", "gemm-low fail 3", "peer-bandwidth-low fail 2"], done.stderr
    assert (
        f"in BF16 gave wrong data: different bits for the same matrices, in product 4, with seed {report['seed']}"
        in (finding(report, "data-corrupted")["evidence"])
    )
    assert [each["precision"] for each in report["measurements"] if not each["correct"]] == ["bf16"]
    assert "GPU 0  -       370.0   148.0!  370.0\n" in done.stdout
    assert "as little as 30.0 GB/s each, against 55.0 GB/s alone" in finding(report, "host-link-shared")["evidence"]
    assert [requirement(report, name)["status"] for name in OPERATIONS] == ["met"] * 4


def test_one_wrong_bit_of_one_rank_fails_each_collective_with_one_finding():
    node = Node(TINY, TINY).with_cupy({1: "corrupt-collective"})
    done = node.linproof("bench", *OPERATIONS[:3], "--here", "--bytes=1KiB", "--json=bench.json")
    report = json.loads(Path("bench.json").read_text())
    assert (faults(report), done.stdout.count(" FAILED\n")) == (["data-corrupted fail"], 3)
    assert [each["correct"] for each in report["measurements"]] == [False] * 3


def test_a_gpu_that_is_faulty_or_busy_gets_no_load_and_does_not_pass():
    node = Node(TINY, TINY | UNCORRECTED, TINY | {"pids": [999_999_999]}).with_cupy({1: "error", 2: "error"})
    report = node.document("bench", "memory", "all-reduce", "--here", status=1)
    assert faults(report) == ["ecc-uncorrected fail 1", "gpu-in-use fail 2"]
    assert unmet(report) == ["all-reduce not-shown", "health failed", "memory-bandwidth not-shown"]
    assert [each["gpus"] for each in report["measurements"]] == [["GPU-00000000-aaaa"]]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["allreduce"], "Write any of: gemm, memory"),
        (["--precision=bf16,fp4"], "'fp4' is not a precision"),
        (["host", "--precision=bf16"], "applies only to gemm"),
        (["--bytes=1GiB:8"], "smaller size first"),
        (["--bytes=0"], "from 4 bytes"),
        (["--bytes=1,024"], "not a size"),
        (["--bytes=1TiB"], "The ranks have memory for"),
        (["--ranks=5000"], "has room for"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_measured(options, words):
    status, error = in_process("bench", *options, *ON_CPU)
    assert (status, words in error) == (2, True), error
