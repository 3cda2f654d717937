"""Faults in compiling, linking and loading."""

import re
from collections.abc import Iterator

from linproof.doctor.diagnosis import Diagnosis, cause, guess
from linproof.doctor.facts import Facts

_SUCCESSORS = {
    "mpi_address": "MPI_Get_address",
    "mpi_type_struct": "MPI_Type_create_struct",
    "mpi_type_extent": "MPI_Type_get_extent",
    "mpi_type_hvector": "MPI_Type_create_hvector",
    "mpi_type_hindexed": "MPI_Type_create_hindexed",
    "mpi_errhandler_set": "MPI_Comm_set_errhandler",
    "mpi_errhandler_create": "MPI_Comm_create_errhandler",
}
_DRIVER_LIBRARY = re.compile(r"lib(?:cuda|nvidia-ml)\.so")


def compiling(facts: Facts) -> Iterator[Diagnosis]:
    if seen := facts.seen("no-mpi-header"):
        fix = "Install MPI's -dev package. In Make.ARCH write CC = mpicc, or MPinc = the -I options of `mpicc -show`."
        yield cause("mpi-header-missing", "The compiler does not find MPI's headers.", fix, seen)
    if seen := facts.seen("removed-from-mpi"):
        names = [*facts.values("name", "removed-from-mpi", "removed-name"), "MPI_Address", "MPI_Type_struct"]
        changes = {f"{name} to {_SUCCESSORS[name.lower()]}": 0 for name in names if name.lower() in _SUCCESSORS}
        fix = f"Use HPL 2.3, or rename {', '.join(changes)}."
        yield cause("mpi-removed-api", "The sources call functions that MPI 3 has removed.", fix, seen)
    if seen := facts.seen("no-blas"):
        fix = "Name a BLAS in Make.ARCH, after HPL's own library: LAlib = -L/FOLDER -lopenblas"
        if folders := facts.seen("library-as-folder"):
            fix = "-L takes a folder and not a file. Write: LAlib = -L{folder} -l{name}".format(**folders[0].values)
        yield cause("blas-not-linked", "The linker is given no BLAS library.", fix, seen, folders)


def loading(facts: Facts) -> Iterator[Diagnosis]:
    daemons = {each.quote for each in facts.seen("daemon-not-found", "nccl-plugin", "openib", "no-verbs-library")}
    # Many libraries are optional. Only the loader's own error proves that this one was needed.
    conclude, message = (cause, "no-library") if facts.seen("no-library") else (guess, "library-not-opened")
    seen = [each for each in facts.seen(message) if each.quote not in daemons]
    seen = [each for each in seen if not _DRIVER_LIBRARY.search(each.values["library"])]
    if seen and not facts.finished and (conclude is cause or facts.died):
        names = list(dict.fromkeys(each.values["library"] for each in seen))[:6]
        fix = (
            "Load the module that it was built with, or find the folder "
            f"(find / -name '{names[0].rpartition('/')[2]}') and write "
            "`export LD_LIBRARY_PATH=FOLDER:$LD_LIBRARY_PATH`."
        )
        if "LD_LIBRARY_PATH" not in (facts.variable("LD_LIBRARY_PATH") or "LD_LIBRARY_PATH"):
            fix += " The script now replaces that variable, and so drops what it held."
        fix += "" if facts.launcher == "srun" else " Open MPI passes it to other nodes with -x LD_LIBRARY_PATH."
        yield conclude("shared-library-missing", f"The loader does not find {', '.join(names)}.", fix, seen)


RULES = (compiling, loading)
