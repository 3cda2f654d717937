"""Running the product as its users do, and small inputs for it."""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import pytest

from linproof import LinproofError
from linproof.launch.mpi_library import embedded_program
from linproof.launch.world import SLEEP_WHILE_WAITING

TESTS = Path(__file__).resolve().parents[1]
REPOSITORY = TESTS.parent
BIN = Path(sys.executable).parent
LINPROOF, XHPL = str(BIN / "linproof"), str(BIN / "xhpl")
JOB_VARIABLES = ("SLURM", "PMI", "OMPI_COMM", "PBS_", "LSB_", "FLUX_", "SGE_")
# For a run on this node's CPUs, whatever else the node has.
ON_CPU = ("--device", "cpu", "--here")
# Keeps the ranks of a site's launcher off the network.
LOOPBACK = {
    "UCX_TLS": "self,sm",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}

# The norms of netlib HPL 2.3's system of each order: a_inf, a_1, x_inf, x_1, b_inf.
GOLDEN = json.loads((TESTS / "hpl/golden-norms.json").read_text())
NETLIB_NORMS = {
    case["N"]: tuple(case[f"norm_{name}"] for name in ("A_inf", "A_1", "x_inf", "x_1", "b_inf"))
    for case in GOLDEN["cases"]
}


def assert_netlib_norms(result):
    a_inf, a_1, x_inf, x_1, b_inf = NETLIB_NORMS[result["n"]]
    norms = result["norms"]
    assert (norms["a_inf"], norms["a_1"]) == pytest.approx((a_inf, a_1), rel=1e-13, abs=0)
    assert (norms["x_inf"], norms["x_1"]) == pytest.approx((x_inf, x_1), rel=1e-8, abs=0)
    assert norms["b_inf"] == b_inf
    assert result["passed"] is True


def missing(part):
    """Skip a test that needs missing software. In CI, where nothing may be missing, fail it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{part} is not installed")


def shared(path):
    """Return the path of other people's samples, which are kept beside the repository, or skip the test."""
    found = REPOSITORY.parent / "shared" / path
    if not found.exists():
        pytest.skip(f"../shared/{path} is not here")
    return found


def command(*arguments, env=None, timeout=60, **options):
    done = subprocess.run(
        list(map(str, arguments)),
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
        **options,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def linproof(*arguments, **options):
    return command(LINPROOF, *arguments, **options)


def in_process(name, *arguments):
    """Run a command in this process, which is faster. Return its status and error. `capfd` gets its stdout."""
    try:
        return _application(name).main([name, *map(str, arguments)], standalone_mode=False) or 0, ""
    except LinproofError as error:
        return error.exit_status, str(error)


@cache
def _application(name):
    # Imported late, since ranks import this module too.
    import typer

    from linproof.cli.applications import linproof_application

    return typer.main.get_command(linproof_application(name))


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    document = json.loads(text, parse_constant=refuse)
    assert next(iter(document.items())) == ("format", 1)
    return document


def document(*arguments, status=0, **options):
    done = linproof(*arguments, "--json", "-", **options)
    assert done.returncode == status, done.stdout + done.stderr
    return strict_json(done.stdout)


def finding(document, wanted):
    [found] = [each for each in document["findings"] if each["id"] == wanted]
    return found


def hydra(ranks):
    return [embedded_program("mpiexec.hydra"), "-iface", "lo", "-genv", "UCX_TLS", "self,sm", "-n", str(ranks)]


def dat_text(ns=(100,), nbs=(16,), grids=((1, 1),), *, lines=None):
    """Return an HPL.dat. `lines` replaces whole lines, by their numbers."""

    def listed(values, label):
        return [f"{len(values)}  # of {label}", f"{' '.join(map(str, values))}  {label}"]

    rows = ["A title", "A second title", "HPL.out  file", "6  device out"]
    rows += [*listed(ns, "Ns"), *listed(nbs, "NBs"), "0  PMAP"]
    rows += [*listed([p for p, _ in grids], "Ps"), listed([q for _, q in grids], "Qs")[1], "16.0  threshold"]
    for label, value in (("PFACTs", 2), ("NBMINs", 4), ("NDIVs", 2), ("RFACTs", 1), ("BCASTs", 1), ("DEPTHs", 1)):
        rows += listed([value], label)
    rows += ["2  SWAP", "64  swapping threshold", "0  L1", "0  U", "1  Equilibration", "8  alignment"]
    for number, line in (lines or {}).items():
        rows[number - 1] = line
    return "\n".join(rows) + "\n"


def write_dat(*arguments, name="HPL.dat", **options):
    Path(name).write_text(dat_text(*arguments, **options))
    return name


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was not met within {seconds} s."
        time.sleep(0.05)
    return value


def processes_marked(mark):
    """Return the environment of each live process that has inherited LINPROOF_TEST=mark, by its pid."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            variables = dict(each.partition("=")[::2] for each in path.read_text(errors="replace").split("\0"))
        except OSError:
            continue
        if variables.get("LINPROOF_TEST") == mark:
            found[int(path.parent.name)] = variables
    return found


def property_tests_over_mpi(ranks, device, routing, grids, kernel_folder=""):
    """Return a line for each problem that agreed with LAPACK, with the digest of its solution."""
    worker = [sys.executable, "-m", "mpi4py", TESTS / "helpers/grid_worker.py", device, routing, *grids]
    env = {
        "KERNEL_FOLDER": str(kernel_folder),
        "UCX_TLS": "self,sm",
        **SLEEP_WHILE_WAITING,
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": str(TESTS / "helpers"),
    }
    done = command(embedded_program("mpiexec.gforker"), "-n", ranks, *worker, env=env, timeout=300)
    assert done.returncode == 0, done.stderr
    return [line for line in done.stdout.splitlines() if line.startswith("agrees:")]


def with_failing_nccl(device, fault, *routes):
    """Return the route that a row then takes, and its finding, as one line."""
    worker = sys.executable, "-m", "mpi4py", TESTS / "helpers/failing_nccl.py", device, fault, *routes
    env = {"UCX_TLS": "self,sm", "KERNEL_FOLDER": ".", "PYTHONPATH": str(TESTS / "helpers")}
    done = command(embedded_program("mpiexec.gforker"), "-n", 2, *worker, env=env, timeout=45)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def sanitized(*arguments, api_errors=True, env=None):
    """Run a command under compute-sanitizer, which must find nothing, and return its output."""
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if sanitizer is None:
        pytest.skip("compute-sanitizer comes with the CUDA toolkit")
    flags = "--error-exitcode=9", f"--report-api-errors={'explicit' if api_errors else 'no'}", "--target-processes=all"
    done = command(sanitizer, *flags, *arguments, env=env, timeout=300)
    assert (done.returncode, "ERROR SUMMARY: 0 errors" in done.stdout) == (0, True), done.stdout + done.stderr
    return done.stdout


def assert_routes_give_the_same_bits(ranks, device, routings, grids, kernel_folder=""):
    lines = property_tests_over_mpi(ranks, device, ", ".join(routings), grids, kernel_folder)
    assert len(lines) >= 2 * len(routings) * len(grids)
    assert lines == lines[: len(lines) // len(routings)] * len(routings)


# A wrapper for the tasks of `bind`, and a program that keeps its GPU until the wrapper has seen another task fail.
NOTING_FAILURE = ("sh", "-c", '"$@" || { touch failed; exit 1; }', "wrapper")
UNTIL_A_FAILURE = "until [ -e failed ]; do sleep 0.05; done"
