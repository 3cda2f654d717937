"""Choosing the MPI library that matches the launcher. By itself, mpi4py would always load the embedded one."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Literal

import msgspec

from linproof.core.errors import LinproofError
from linproof.core.finding import Finding
from linproof.core.text import KEEP_BYTES
from linproof.launch.launchers import Environment, command_output, launcher_daemon

OPEN_MPI_LIBRARY = "libmpi.so.40"
MPICH_LIBRARY = "libmpi.so.12"


def launcher_family(environment: Environment) -> Literal["Open MPI", "MPICH"] | None:
    """Return the kind of MPI that can find its peers under this launcher."""
    if "OMPI_COMM_WORLD_SIZE" in environment or ("PMIX_RANK" in environment and "PMI_FD" not in environment):
        return "Open MPI"
    return "MPICH" if "PMI_FD" in environment or "PMI_PORT" in environment else None


def _embedded_file(name: str) -> str | None:
    from importlib import metadata  # Slow to load, and `bind` needs only the rest of this module.

    for distribution in metadata.distributions(name="mpich"):
        for file in distribution.files or ():
            if file.name == name and os.path.exists(file.locate()):
                return os.path.normpath(str(file.locate()))
    return None


def embedded_program(name: str) -> str:
    """Return the path of a program of the `mpich` wheel. On PATH, another MPI's program could come first."""
    if path := _embedded_file(name):
        return path
    evidence = f"The embedded MPI, which starts the ranks, has no {name}."
    fix = "Install linproof in a virtual environment, not with --target, or there run: pip install mpich"
    raise LinproofError(Finding("mpi-missing", "fail", "linproof", evidence, fix))


def _library_beside_hydra(environment: Environment) -> Path | None:
    """Return the library of the Hydra that started this rank. Intel MPI, MVAPICH and MPICH each have their own."""
    try:
        program = Path(f"/proc/{launcher_daemon(environment).pid}/exe").readlink()
    except OSError:  # The launcher is root's, or outside this container.
        return None
    if program.name != "hydra_pmi_proxy":
        return None
    libraries = (program.parent.parent / folder / MPICH_LIBRARY for folder in ("lib", "lib/release", "lib64"))
    return next(filter(Path.exists, libraries), None)


def library_for(environment: Environment) -> str:
    """Return the value for MPI4PY_LIBMPI. The embedded library is named too, since it may lie under another prefix."""
    if chosen := environment.get("MPI4PY_LIBMPI"):
        return chosen
    if launcher_family(environment) == "Open MPI":
        return OPEN_MPI_LIBRARY
    return str(_library_beside_hydra(environment) or _embedded_file(MPICH_LIBRARY) or MPICH_LIBRARY)


# These load MPI later, or start the program that does.
_WRAPPERS = re.compile(
    r"(python|pypy|julia|perl|java|R|Rscript)[0-9.]*|(ba|da|z|k|t?c)?sh|env|time|timeout|numactl|taskset"
    r"|apptainer|singularity|nsys|ncu|compute-sanitizer|gdb|valgrind"
)
_OPEN_MPI = re.compile(r"libmpi\.so\.[248]0\b|libopen-pal")
_ANY_MPI = re.compile(r"libmpi(ch)?[\w-]*\.so")


def check_linkage(program: str, environment: Environment) -> Finding | None:
    """Warn if a program is linked to no MPI, or to the wrong one. Scripts and static programs cannot be judged."""
    path, ldd = shutil.which(program), shutil.which("ldd")
    if path is None or ldd is None or _WRAPPERS.fullmatch(os.path.basename(program)):
        return None
    listing = subprocess.run([ldd, os.path.abspath(path)], capture_output=True, errors=KEEP_BYTES, check=False)
    if listing.returncode or "statically linked" in listing.stdout:
        return None
    if not _ANY_MPI.search(listing.stdout):
        evidence = "It is linked to no MPI library, so its copies cannot communicate."
        return Finding("built-without-mpi", "warn", program, evidence, "If they should, build it with mpicc.")

    linked, served = "Open MPI" if _OPEN_MPI.search(listing.stdout) else "MPICH", launcher_family(environment)
    # Slurm's MPICH may be built for PMIx, which then serves both.
    if served in (None, linked) or (served == "Open MPI" and "libpmix" in listing.stdout):
        return None
    evidence = f"It is linked to {linked}, and this launcher serves {served}: each copy may run alone, as rank 0."
    own = "Open MPI's mpirun, or srun --mpi=pmix" if linked == "Open MPI" else "its own mpiexec, or srun --mpi=pmi2"
    return Finding("mpi-library-mismatch", "warn", program, evidence, f"Start it with {own}.")


class MpiBuild(msgspec.Struct, frozen=True):
    launcher: str
    name: str | None = None
    cuda_aware: bool | None = None
    # The setting that switches CUDA support on.
    switch: str | None = None


def mpi_on_path() -> MpiBuild | None:
    """Describe the site's MPI, if there is one."""
    if cray := os.environ.get("CRAY_MPICH_VERSION"):
        has_layer = any(name.startswith("PE_MPICH_GTL_LIBS_nvidia") for name in os.environ)
        return MpiBuild("srun", f"Cray MPICH {cray}", has_layer or None, "MPICH_GPU_SUPPORT_ENABLED=1")
    # The embedded MPI is on PATH while linproof's environment is active, and would hide the site's.
    own = os.path.realpath(sysconfig.get_path("scripts")) if sys.prefix != sys.base_prefix else None
    path = os.pathsep.join(folder for folder in os.get_exec_path() if os.path.realpath(folder) != own)
    if not (launcher := shutil.which("mpirun", path=path) or shutil.which("mpiexec", path=path)):
        return None
    # Use the tools of the same installation, since PATH may lead to those of another.
    folder, version = Path(launcher).resolve().parent, command_output(launcher, "--version")
    if found := re.search(r"\((?:Open MPI|OpenRTE)\) (\S+)", version):
        settings = command_output(folder / "ompi_info", "-a", "--parsable")
        built = re.search(r"mpi_built_with_cuda_support:value:(\w+)", settings)
        return MpiBuild(launcher, f"Open MPI {found[1]}", built[1] in ("true", "1") if built else None)
    if found := re.search(r"Intel\(R\) MPI Library.*?Version (\S+)", version):
        return MpiBuild(launcher, f"Intel MPI {found[1]}", None, "I_MPI_OFFLOAD=1")
    build = command_output(folder / "mpichversion")
    if found := re.search(r"^(MPICH|MVAPICH\S*) Version:\s*(\S+)", build, re.MULTILINE):
        has_cuda = bool(re.search(r"--(with|enable)-cuda(?!=no|-sm)", build))
        switch = "MV2_USE_CUDA=1" if has_cuda and found[1] == "MVAPICH2" else None
        # Without either option, MPICH took CUDA if it happened to find it.
        without = re.search(r"--(without|disable)-cuda|-cuda=no", build)
        return MpiBuild(launcher, f"{found[1]} {found[2]}", has_cuda or (False if without else None), switch)
    return MpiBuild(launcher)
