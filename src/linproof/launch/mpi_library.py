"""Which MPI to load: the launcher's own. Left alone, mpi4py would take the embedded one under any launcher."""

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
from linproof.launch.launchers import Environment, launcher_daemon

OPEN_MPI_LIBRARY = "libmpi.so.40"
MPICH_LIBRARY = "libmpi.so.12"


def launcher_family(environment: Environment) -> Literal["Open MPI", "MPICH"] | None:
    """The kind of MPI that can find its peers under this launcher."""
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
    """From the `mpich` wheel. Never from PATH, where another MPI's program of that name may come first."""
    if path := _embedded_file(name):
        return path
    evidence = f"The embedded MPI, which starts the ranks, has no {name}."
    fix = "Install linproof in a virtual environment, not with --target, or there run: pip install mpich"
    raise LinproofError(Finding("mpi-missing", "fail", "linproof", evidence, fix))


def _library_beside_hydra(environment: Environment) -> Path | None:
    """Intel MPI, MVAPICH and MPICH all start ranks through a proxy of this name, in their own `bin`."""
    try:
        program = Path(f"/proc/{launcher_daemon(environment).pid}/exe").readlink()
    except OSError:  # The launcher is root's, or outside this container.
        return None
    if program.name != "hydra_pmi_proxy":
        return None
    libraries = (program.parent.parent / folder / MPICH_LIBRARY for folder in ("lib", "lib/release", "lib64"))
    return next(filter(Path.exists, libraries), None)


def library_for(environment: Environment) -> str:
    """A value for MPI4PY_LIBMPI. The embedded one is named too: it may lie outside this environment's prefix."""
    if chosen := environment.get("MPI4PY_LIBMPI"):
        return chosen
    if launcher_family(environment) == "Open MPI":
        return OPEN_MPI_LIBRARY
    return str(_library_beside_hydra(environment) or _embedded_file(MPICH_LIBRARY) or MPICH_LIBRARY)


# These load MPI later, or start the program that does.
_GO_BETWEENS = re.compile(
    r"(python|pypy|julia|perl|java|R|Rscript)[0-9.]*|(ba|da|z|k|t?c)?sh|env|time|timeout|numactl|taskset"
    r"|apptainer|singularity|nsys|ncu|compute-sanitizer|gdb|valgrind"
)
_OPEN_MPI = re.compile(r"libmpi\.so\.[248]0\b|libopen-pal")
_ANY_MPI = re.compile(r"libmpi(ch)?[\w-]*\.so")


def check_linkage(program: str, environment: Environment) -> Finding | None:
    """For a job of several ranks. Scripts and static programs show nothing, and get no verdict."""
    path, ldd = shutil.which(program), shutil.which("ldd")
    if path is None or ldd is None or _GO_BETWEENS.fullmatch(os.path.basename(program)):
        return None
    listing = subprocess.run([ldd, os.path.abspath(path)], capture_output=True, errors=KEEP_BYTES, check=False)
    if listing.returncode or "statically linked" in listing.stdout:
        return None
    if not _ANY_MPI.search(listing.stdout):
        evidence = "It is linked to no MPI library, so its copies will not know of each other."
        return Finding("built-without-mpi", "warn", program, evidence, "If they should, build it with mpicc.")

    linked, served = "Open MPI" if _OPEN_MPI.search(listing.stdout) else "MPICH", launcher_family(environment)
    # Slurm's MPICH may be built for PMIx, which then serves both.
    if served in (None, linked) or (served == "Open MPI" and "libpmix" in listing.stdout):
        return None
    evidence = (
        f"It is linked to {linked}, and this launcher serves {served}: each copy may think that it is rank 0 of 1."
    )
    own = "Open MPI's mpirun, or srun --mpi=pmix" if linked == "Open MPI" else "its own mpiexec, or srun --mpi=pmi2"
    return Finding("mpi-library-mismatch", "warn", program, evidence, f"Start it with {own}.")


_PATIENCE_SECONDS = 10


class MpiBuild(msgspec.Struct, frozen=True):
    launcher: str
    name: str | None = None
    cuda_aware: bool | None = None
    # What must be set for it to be so.
    switch: str | None = None


def _output(*command: str | Path) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors=KEEP_BYTES, timeout=_PATIENCE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout


def mpi_on_path() -> MpiBuild | None:
    if cray := os.environ.get("CRAY_MPICH_VERSION"):
        has_layer = any(name.startswith("PE_MPICH_GTL_LIBS_nvidia") for name in os.environ)
        return MpiBuild("srun", f"Cray MPICH {cray}", has_layer or None, "MPICH_GPU_SUPPORT_ENABLED=1")
    # The embedded MPI is on PATH while linproof's environment is active, and would hide the site's.
    own = os.path.realpath(sysconfig.get_path("scripts")) if sys.prefix != sys.base_prefix else None
    path = os.pathsep.join(folder for folder in os.get_exec_path() if os.path.realpath(folder) != own)
    if not (launcher := shutil.which("mpirun", path=path) or shutil.which("mpiexec", path=path)):
        return None
    # The tools of the same installation, and not those of another that is on PATH.
    folder, version = Path(launcher).resolve().parent, _output(launcher, "--version")
    if found := re.search(r"\((?:Open MPI|OpenRTE)\) (\S+)", version):
        built = re.search(r"mpi_built_with_cuda_support:value:(\w+)", _output(folder / "ompi_info", "-a", "--parsable"))
        return MpiBuild(launcher, f"Open MPI {found[1]}", built[1] in ("true", "1") if built else None)
    if found := re.search(r"Intel\(R\) MPI Library.*?Version (\S+)", version):
        return MpiBuild(launcher, f"Intel MPI {found[1]}", None, "I_MPI_OFFLOAD=1")
    build = _output(folder / "mpichversion")
    if found := re.search(r"^(MPICH|MVAPICH\S*) Version:\s*(\S+)", build, re.MULTILINE):
        has_cuda = bool(re.search(r"--(with|enable)-cuda(?!=no|-sm)", build))
        switch = "MV2_USE_CUDA=1" if has_cuda and found[1] == "MVAPICH2" else None
        # Without either option, MPICH took CUDA if it happened to find it.
        without = re.search(r"--(without|disable)-cuda|-cuda=no", build)
        return MpiBuild(launcher, f"{found[1]} {found[2]}", has_cuda or (False if without else None), switch)
    return MpiBuild(launcher)
