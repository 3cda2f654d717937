"""`linproof run` and `linproof.run` on this node's CPUs."""

import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
from machines import stand_in_gpus
from support import (
    LINPROOF,
    NETLIB_NORMS,
    ON_CPU,
    XHPL,
    assert_netlib_norms,
    command,
    document,
    finding,
    hydra,
    in_process,
    linproof,
    strict_json,
    write_dat,
)

import linproof as library
from linproof.hardware.live import read_machine

without_gpus = pytest.mark.skipif(bool(read_machine().pci_gpus), reason="this node has GPUs")


@pytest.mark.slow
def test_norms_are_netlibs_on_every_grid_and_repeat_bit_for_bit():
    dat = write_dat(list(NETLIB_NORMS), [40], [(1, 1), (2, 2), (2, 3), (3, 2)], lines={14: "2", 15: "0 1"})
    run = document("run", dat, *ON_CPU)
    assert (len(run["results"]), len(run["ranks"]), run["complete"]) == (48, 6, True)
    for result in run["results"]:
        assert_netlib_norms(result)
        assert (result["device"], result["math"]) == ("cpu", "fp64")
        flops = 2 / 3 * result["n"] ** 3 + 1.5 * result["n"] ** 2
        assert result["gflops"] == pytest.approx(flops / result["seconds"] / 1e9)
    identities = [(result["numerics"], result["digest"]) for result in run["results"]]
    assert identities[::2] == identities[1::2]


@without_gpus
def test_with_no_gpu_it_says_so_and_ends_with_the_result_and_a_summary():
    done = linproof("run", "--size", 300, "--here")
    assert done.returncode == 0
    assert "runs on the CPU" in done.stderr
    assert re.search(r"rank +host +GPU +CPUs.* NIC\n0 ", done.stderr)
    assert re.search(r"PASSED\n.*End of Tests.*\nPassed: 1 test.*Rate: ", done.stdout, re.DOTALL)


@pytest.mark.slow
@without_gpus
@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"SLURM_JOB_GPUS": "0,1"}, "driver-missing|container-without-gpus"),
        (stand_in_gpus({}, STAND_IN_CUDA="11080"), "driver-too-old"),
        (stand_in_gpus({}, CUDA_VISIBLE_DEVICES=""), "gpus-hidden"),
        (
            stand_in_gpus(STAND_IN_ERROR="RM has detected an NVML/RM version mismatch.", CUDA_VISIBLE_DEVICES="0"),
            "driver-library-mismatch",
        ),
    ],
)
def test_a_gpu_that_cannot_be_used_stops_the_run_unless_the_cpu_was_asked_for(env, cause):
    run = document("run", "--size", 50, "--here", env=env, status=1)
    [refusal] = run["findings"]
    assert re.fullmatch(cause, refusal["id"])
    assert (run["results"], "--device cpu" in refusal["fix"]) == ([], True)
    assert document("run", "--size", 50, *ON_CPU, env=env)["results"][0]["passed"]


@pytest.mark.slow
@without_gpus
def test_a_rank_that_cannot_open_its_gpu_ends_the_job_and_is_named():
    Path("cupy.py").write_text("")
    env = stand_in_gpus({}, {})
    env["PYTHONPATH"] += f":{Path.cwd()}"
    run = document("run", "--size", 50, "--here", env=env, status=1)
    assert re.fullmatch(r"rank [01] on \S+", run["findings"][-1]["subject"])
    assert (run["findings"][-1]["id"], run["complete"]) == ("rank-failed", False)


@pytest.mark.timing
def test_a_size_that_does_not_fit_is_refused_and_the_one_that_is_offered_is_not():
    """Other tests could take more memory between the two commands than the suggestion leaves spare."""
    done = linproof("run", "--size", 5_000_000, *ON_CPU)
    assert (done.returncode, done.stdout) == (1, "")
    offered = re.search(r"The largest N that fits is (\d+)", done.stderr)[1]
    assert document("plan", "--size", offered, *ON_CPU)["tests"][0]["fits"]


def test_the_other_sizes_of_a_file_still_run():
    write_dat([5_000_000, 60])
    done = command(XHPL, *ON_CPU)
    assert (done.returncode, done.stdout.count("PASSED")) == (1, 1)
    assert "  1 tests skipped because" in done.stdout
    assert "The largest N that fits" in done.stderr


def test_too_few_ranks_are_refused_with_the_grids_that_work():
    write_dat(grids=[(2, 4)])
    done = command(*hydra(3), XHPL, *ON_CPU)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.count("Need at least 8 processes for these tests") == 1
    assert "1x3, 3x1" in done.stderr


@pytest.mark.slow
def test_a_failed_check_exits_with_1_and_an_unchecked_run_with_0():
    failed = document("run", write_dat(lines={13: "1e-30"}), *ON_CPU, status=1)
    assert (failed["results"][0]["passed"], finding(failed, "residual-failed")["severity"]) == (False, "fail")
    [unchecked] = document("run", write_dat(lines={13: "-16"}), *ON_CPU)["results"]
    assert (unchecked["passed"], unchecked["residual"]) == (None, None)


@pytest.mark.slow
def test_options_override_the_file():
    [result] = document("run", "--dat", write_dat([10, 20]), "--size", 0, "--nb", 5, "--grid", "2x1", *ON_CPU)[
        "results"
    ]
    assert [result[key] for key in ("n", "nb", "p", "q", "residual", "passed")] == [0, 5, 2, 1, 0, True]


@pytest.mark.parametrize(
    "options",
    [
        "--size 491,520",
        "--size -1",
        "--size 101%",
        "--nb 0",
        "--grid 2",
        "--grid 0x2",
        "--ranks 0",
        "--device tpu",
        "--math fp16",
        "--gpu-memory 40",
        "--timeout soon",
        "--cpu-affinity 9-1",
        "--ucx-tls rc",
        "--cuda-compat",
        "--hostfile missing",
    ],
)
def test_bad_options_exit_with_2_before_any_work(options):
    status, said = in_process("plan", "--device=cpu", *options.split())
    assert (status, "Fix:" in said) == (2, True)


@pytest.mark.parametrize("option", ["--size=-1", "--json=no/such/folder/x.json", "--json=."])
def test_a_run_with_a_bad_option_says_why_and_prints_no_report(option):
    done = linproof("run", *ON_CPU, option)
    assert (done.returncode, done.stdout, "fix:" in done.stderr) == (2, "", True)


def test_a_flag_of_hpl_sh_that_changes_nothing_is_accepted():
    assert in_process("plan", *ON_CPU, "--no-multinode") == (0, "")


@pytest.mark.slow
def test_json_goes_to_a_file_beside_the_text_and_never_replaces_a_device_or_the_input():
    assert "PASSED" in linproof("run", "--size", 20, *ON_CPU, "--json", "a b.json").stdout
    assert strict_json(Path("a b.json").read_text())["results"][0]["n"] == 20
    assert os.listdir() == ["a b.json"]
    os.symlink(os.devnull, "sink")
    assert linproof("run", "--size", 20, *ON_CPU, "--json", "sink").returncode == 0
    assert Path("sink").is_char_device()
    assert linproof("run", write_dat(), *ON_CPU, "--json", "HPL.dat").returncode == 2


@pytest.mark.slow
def test_a_file_whose_name_is_not_in_the_locales_encoding():
    dat = write_dat(name="gr\udcf6\udcdfe \u8757.dat")
    assert document("run", dat, *ON_CPU)["complete"]
    assert linproof("plan", dat, *ON_CPU, env={"PYTHONIOENCODING": "ascii"}).returncode == 0


def test_a_full_disk_is_a_message_and_the_json_is_still_written():
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [LINPROOF, "run", "--size=20", *ON_CPU, "--json=r.json"],
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
            check=False,
        )
    assert (done.returncode, "No space left" in done.stderr, "Traceback" in done.stderr) == (1, True, False)
    assert finding(strict_json(Path("r.json").read_text()), "write-failed")


@pytest.mark.slow
def test_a_closed_stream_loses_only_what_went_to_it():
    for closing, passes in ((">&-", 0), ("2>&-", 1)):
        done = command("sh", "-c", f'"$@" {closing}', "sh", LINPROOF, "run", "--size=20", *ON_CPU)
        assert (done.returncode, done.stdout.count("PASSED")) == (0, passes)


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar_with_the_time_left():
    terminal, theirs = pty.openpty()
    arguments = [
        LINPROOF,
        "run",
        "--size=6000",
        "--cpu-affinity",
        str(min(os.sched_getaffinity(0))),
        "--ranks=1",
        *ON_CPU,
    ]
    with subprocess.Popen(
        arguments, stdout=subprocess.DEVNULL, stderr=theirs, env={**os.environ, "TERM": "xterm"}
    ) as run:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):
            while True:
                shown += os.read(terminal, 65536)
    assert run.returncode == 0
    assert re.search(rb"N = 6,000.*%.* left", shown)


def test_the_library_returns_results_and_prints_no_report(capfd):
    [result] = library.run(size=257, nb=32, grid=(1, 2), device="cpu", here=True)
    assert isinstance(result, library.Result)
    assert (result.n, result.q, result.passed) == (257, 2, True)
    assert result.norms.b_inf == NETLIB_NORMS[257][4]
    assert capfd.readouterr().out == ""


def test_the_library_raises_with_the_findings_and_what_was_finished():
    with pytest.raises(library.UsageError, match=r"^size: "):
        library.run(size="large")
    with pytest.raises(library.LinproofError, match="largest N that fits") as caught:
        library.run(Path(write_dat([30, 5_000_000])), device="cpu", here=True)
    assert [result.n for result in caught.value.results] == [30]


def test_the_library_joins_a_launchers_world_and_every_rank_gets_the_results():
    script = (
        "import linproof, os; [result] = linproof.run(size=50, grid='1x2', device='cpu'); "
        "os.write(1, f'{result.digest} '.encode())"
    )
    digests = command(*hydra(3), sys.executable, "-c", script).stdout.split()
    assert (len(digests), len(set(digests))) == (3, 1)


def test_nothing_heavy_loads_before_a_rank_is_bound():
    modules = "linproof.cli.run, linproof.workloads.linpack_run, linproof.cli.bind, linproof.backends.comm.heartbeat"
    script = f"import sys, {modules}; print(sorted({{'numpy', 'cupy', 'scipy_openblas64'}} & set(sys.modules)))"
    assert command(sys.executable, "-c", script, env={"UCX_TLS": "self"}).stdout == "[]\n"
