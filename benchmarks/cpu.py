"""linproof against netlib HPL on this node's cores, in alternating runs: python benchmarks/cpu.py

netlib HPL is the one inside Debian's hpcc, under Open MPI with one rank a core, at the best of a few block
sizes. A shim gives it linproof's own BLAS. linproof runs as it does by default. Needs: apt-get install hpcc gcc
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import scipy_openblas64

from linproof.backends.cpu.device import CpuKernels
from linproof.hpl.dat.layout import format_dat
from linproof.hpl.dat.record import Dat
from linproof.hpl.plan.grids import grids_for
from linproof.hpl.solver.matrix import padded_stride
from linproof.launch.resources import cores_within, own_resources

BLOCK_SIZES = (128, 192, 256, 384)
DGEMM_ORDER = 6000
# What HPL calls, and the kinds of the arguments: an option, a count, a double, a pointer.
ROUTINES = {
    "daxpy": "ndpnpn",
    "dcopy": "npnpn",
    "dgemm": "ooonnndpnpndpn",
    "dgemv": "oonndpnpndpn",
    "dger": "onndpnpnpn",
    "dscal": "ndpn",
    "dtrsm": "ooooonndpnpn",
    "dtrsv": "oooonpnpn",
    "idamax": "npn",
}
C_TYPES = {"o": "int", "n": "int", "d": "double", "p": "void*"}


def build_shim(shim: Path) -> None:
    """Build a CBLAS with the 32-bit counts that hpcc uses, on our OpenBLAS, which has 64-bit counts and other names."""
    code = ""
    for name, kinds in ROUTINES.items():
        theirs = ", ".join(f"{C_TYPES[kind]} a{index}" for index, kind in enumerate(kinds))
        ours = ", ".join("long" if kind == "n" else C_TYPES[kind] for kind in kinds)
        arguments = ", ".join(f"a{index}" for index in range(len(kinds)))
        code += f"long scipy_cblas_{name}64_({ours});\n"
        code += f"long cblas_{name}({theirs}) {{ return scipy_cblas_{name}64_({arguments}); }}\n"
    folder = scipy_openblas64.get_lib_dir()
    linking = f"-L{folder}", f"-Wl,-rpath,{folder}", f"-l:{scipy_openblas64.get_library(True)}"
    subprocess.run(
        ["gcc", "-O2", "-shared", "-fPIC", "-xc", "-", *linking, "-o", shim], input=code.encode(), check=True
    )


def netlib_gflops(n: int, nb: int, cores: int) -> float:
    def write_input(folder: Path, order: int) -> None:
        dat = Dat(
            (order,),
            (nb,),
            (grids_for(cores)[0],),
            nbmins=(4,),
            rfacts=(1,),
            bcasts=(1,),
            swap=2,
            swap_threshold=64,
        )
        (folder / "next").write_text(format_dat(dat) + "#\n0\n\n0\n\n")
        (folder / "next").replace(folder / "hpccinf.txt")

    with tempfile.TemporaryDirectory() as name:
        folder, output = Path(name), Path(name, "hpccoutf.txt")
        # hpcc's other tests grow with N and cannot be skipped, but its HPL reads the input afresh.
        write_input(folder, 1000)
        build_shim(folder / "shim.so")
        launcher = ["mpirun.openmpi", "--allow-run-as-root", "--bind-to", "core", "--mca", "btl", "self,vader"]
        launcher += ["-x", f"LD_PRELOAD={folder / 'shim.so'}"]
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMPI_MCA_pml": "ob1"}
        with subprocess.Popen([*launcher, "-n", str(cores), "hpcc"], cwd=folder, env=environment) as hpcc:
            while hpcc.poll() is None and not (output.exists() and "Begin of" in output.read_text()):
                time.sleep(0.01)
            write_input(folder, n)
        result = re.search(rf"^W\S+ +{n} +{nb} .* (\S+)\n-+\n.*PASSED", output.read_text(), re.MULTILINE)
        assert result, "hpcc did not pass at this N"
        return float(result[1])


def resident_peaks(pid: int) -> dict[int, int]:
    """Return the peak memory so far, in bytes, of this process and of each of its descendants."""
    try:
        peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:
        return {}
    below = (item for child in children for item in resident_peaks(int(child)).items())
    return {pid: int(peak[1]) << 10, **dict(below)} if peak else {}


def linproof_run(n: int) -> tuple[dict, int]:
    """Return the result, and the sum of the peak memory of the run's processes."""
    command = [sys.executable, "-m", "linproof", "run", f"--size={n}", "--device=cpu", "--here", "--json=-"]
    peaks: dict[int, int] = {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            peaks |= resident_peaks(run.pid)
            time.sleep(0.05)
        [result] = json.load(run.stdout)["results"]
    assert result["passed"] and len(peaks) > 1
    return result, sum(peaks.values())


def dgemm_gflops(n: int, cores: int, seconds: float) -> float:
    """Time linproof's BLAS on its best shape, a square. It runs as long as a solve, since a host's speed varies."""
    kernels, order = CpuKernels(cores), min(n, DGEMM_ORDER)
    a, b, c = (each[:, :order] for each in np.random.default_rng(0).random((3, order, padded_stride(order))))
    start, products = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < seconds:
        kernels.gemm(c, a, b)
        products += 1
    return 2 * order**3 * products / spent / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    n, resources = arguments.size, own_resources(os.environ)
    cores = len(cores_within(resources, resources.cpus))
    if not (shutil.which("hpcc") and shutil.which("gcc")):
        sys.exit("hpcc and gcc are needed: apt-get install hpcc gcc")

    nb = max(BLOCK_SIZES, key=lambda nb: netlib_gflops(n, nb, cores))
    ours, theirs, products, memory = [], [], [], 0
    for _ in range(arguments.repeats):
        result, peak = linproof_run(n)
        ours.append(result["gflops"])
        memory = max(memory, peak)
        products.append(dgemm_gflops(n, cores, result["seconds"]))
        theirs.append(netlib_gflops(n, nb, cores))

    print(f"N = {n:,} on {cores} cores of {resources.machine.cpu_model}; {result['numerics'].partition('; ')[2]}")
    for name, block, rates in (("linproof", result["nb"], ours), ("netlib HPL", nb, theirs)):
        print(
            f"{name}, NB {block}: median {statistics.median(rates):.1f} GFLOP/s ({min(rates):.1f} to {max(rates):.1f})"
        )
    print(f"Ratio: {statistics.median(ours) / statistics.median(theirs):.2f}")
    share = statistics.median(ours) / statistics.median(products)
    print(
        f"dgemm: median {statistics.median(products):.1f} GFLOP/s ({min(products):.1f} to {max(products):.1f})", end=""
    )
    print(f", of which linproof has {share:.0%}")
    print(f"linproof's peak memory: {memory / 1e6:,.0f} MB, for a matrix of {8 * n**2 / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
