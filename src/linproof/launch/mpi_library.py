"""Which MPI to load: the launcher's own. Left alone, mpi4py would take the embedded one under any launcher."""

import os
from pathlib import Path
from typing import Literal

from linproof.launch.ancestry import launcher_daemon
from linproof.launch.launchers import Environment
from linproof.records.errors import LinproofError
from linproof.records.finding import Finding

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
