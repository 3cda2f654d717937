"""Whether the MPI on PATH can take pointers to GPU memory, by what it says of its own build."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import msgspec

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
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_PATIENCE_SECONDS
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
