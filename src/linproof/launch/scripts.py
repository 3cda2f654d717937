"""A plan as a job script or a container command. Whatever the user typed goes in quoted."""

import csv
import io
import math
import os
import shlex
import sys
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from linproof.core.errors import bad_usage
from linproof.hpl.dat.writer import format_dat
from linproof.hpl.plan.record import Plan
from linproof.hpl.request import Request, run_arguments
from linproof.launch.mpi_library import embedded_program

# Generating and checking, a slower machine than the model's, and start-up.
_TIME_FACTOR, _START_UP_MINUTES, _UNKNOWN_MINUTES = 2, 10, 120
_FOLDER_IN_CONTAINER = "/data"


class _Job(NamedTuple):
    request: Request
    plan: Plan

    @property
    def ranks(self) -> int:
        return len(self.plan.placements)

    @property
    def ranks_per_node(self) -> int:
        return math.ceil(self.ranks / self.plan.nodes)

    @property
    def cores_per_node(self) -> int:
        return sum(each.threads for each in self.plan.placements if each.node == 0)

    @property
    def limit(self) -> str:
        """Hours and minutes."""
        times = [forecast.seconds for forecast in self.plan.forecasts if forecast.seconds is not None]
        repeats = self.plan.dat.repeats if self.plan.dat else 1
        minutes = math.ceil(_TIME_FACTOR * repeats * sum(times) / 60) if times else _UNKNOWN_MINUTES
        return "{:02}:{:02}".format(*divmod(minutes + _START_UP_MINUTES, 60))

    def arguments(self, dat_path: str | None, *, launched: bool) -> list[str]:
        """Sizes that were left open stay open: the job sees the free memory that it really has."""
        # A scheduler's lone task starts ranks of its own, unless it is told not to.
        ranks = None if launched and self.ranks > 1 else self.request.ranks
        request = replace(self.request, dat_path=dat_path, device=self.plan.device, ranks=ranks)
        return ["run", *run_arguments(replace(request, hostfile=None, here=False))]

    def on_host(self) -> str:
        """This very installation, so that the script needs no environment to be activated."""
        path = self.request.dat_path and os.path.abspath(self.request.dat_path)
        return shlex.join([sys.executable, "-P", "-m", "linproof", *self.arguments(path, launched=True)])

    def in_container(self, *, launched: bool) -> str:
        path = self.request.dat_path and f"./{os.path.basename(self.request.dat_path)}"
        return shlex.join(self.arguments(path, launched=launched))

    @property
    def folder(self) -> str:
        """What a container gets of the host: the HPL.dat's folder, or else this one."""
        return os.path.dirname(os.path.abspath(self.request.dat_path or "HPL.dat"))

    def mount(self, runtime: str) -> str:
        if set(self.folder) & set(":,"):
            evidence = f"{runtime} cannot mount a folder with ':' or ',' in its path."
            raise bad_usage(self.folder, evidence, "Copy the HPL.dat to another folder, and plan from there.")
        return shlex.quote(f"{self.folder}:{_FOLDER_IN_CONTAINER}")


def _script(*lines: str | None) -> str:
    return "".join(f"{line}\n" for line in ("#!/bin/bash", *lines) if line is not None)


def _sbatch_header(job: _Job) -> list[str]:
    options = ["job-name=linproof", f"nodes={job.plan.nodes}", f"ntasks={job.ranks}"]
    options += [f"ntasks-per-node={job.ranks_per_node}"] if job.ranks % job.plan.nodes == 0 else []
    options += [f"gpus-per-node={job.plan.gpus_per_node}"] if job.plan.gpus_per_node else []
    return [f"#SBATCH --{option}" for option in (*options, "exclusive", "mem=0", f"time={job.limit}:00")]


_SRUN = "srun --mpi=pmi2 --kill-on-bad-exit=1 --cpu-bind=none"


def _sbatch(job: _Job) -> str:
    return _script(*_sbatch_header(job), "", f"{_SRUN} {job.on_host()}")


def _hydra(job: _Job) -> str:
    """Hydra takes the job's nodes from PBS, LSF or Grid Engine by itself."""
    return f"{shlex.quote(embedded_program('mpiexec.hydra'))} -n {job.ranks} -ppn {job.ranks_per_node} {job.on_host()}"


def _pbs(job: _Job) -> str:
    gpus = f":ngpus={job.plan.gpus_per_node}" if job.plan.gpus_per_node else ""
    return _script(
        "#PBS -N linproof",
        f"#PBS -l select={job.plan.nodes}:ncpus={job.cores_per_node}:mpiprocs={job.ranks_per_node}{gpus}",
        "#PBS -l place=scatter:excl",
        f"#PBS -l walltime={job.limit}:00",
        "#PBS -j oe",
        "",
        'cd "${PBS_O_WORKDIR:-.}" || exit',
        _hydra(job),
    )


def _lsf(job: _Job) -> str:
    return _script(
        "#BSUB -J linproof",
        f"#BSUB -n {job.ranks}",
        f'#BSUB -R "span[ptile={job.ranks_per_node}]"',
        f'#BSUB -gpu "num={job.plan.gpus_per_node}:mode=shared:j_exclusive=yes"' if job.plan.gpus_per_node else None,
        "#BSUB -x",
        f"#BSUB -W {job.limit}",
        "#BSUB -o linproof.%J.out",
        "",
        _hydra(job),
    )


def _sge(job: _Job) -> str:
    return _script(
        "#$ -N linproof",
        "#$ -S /bin/bash",
        "#$ -cwd",
        "#$ -j y",
        f"#$ -l h_rt={job.limit}:00",
        f"# Each site names these itself (qconf -spl, qconf -sc). It must give {job.ranks_per_node} slots a node.",
        f"#$ -pe mpi {job.ranks}",
        "#$ -l gpu=1" if job.plan.gpus_per_node else None,
        "",
        _hydra(job),
    )


def _docker(job: _Job) -> str:
    if job.plan.nodes > 1:
        raise bad_usage("--emit docker", "Docker runs on one node.", "Use --emit enroot or --emit apptainer.")
    # --mount is a line of CSV.
    mount = io.StringIO()
    csv.writer(mount).writerow(["type=bind", f"source={job.folder}", f"target={_FOLDER_IN_CONTAINER}"])
    return _script(
        "# In linproof's checkout, once: docker build --tag linproof .",
        f"docker run --rm{' --gpus all' if job.plan.gpus_per_node else ''} --ipc=host --ulimit memlock=-1 \\",
        '    --cap-add SYS_NICE --user "$(id -u):$(id -g)" \\',
        f"    --mount {shlex.quote(mount.getvalue().removesuffix(csv.excel.lineterminator))} \\",
        f"    linproof {job.in_container(launched=False)}",
    )


def _enroot(job: _Job) -> str:
    return _script(
        *_sbatch_header(job),
        "",
        "# Once: docker build --tag linproof . && enroot import --output linproof.sqsh dockerd://linproof",
        f"{_SRUN} --container-image=./linproof.sqsh \\",
        f"    --container-mounts={job.mount('Enroot')} --container-workdir={_FOLDER_IN_CONTAINER} \\",
        f"    linproof {job.in_container(launched=True)}",
    )


def _apptainer(job: _Job) -> str:
    launched = job.plan.nodes > 1
    return _script(
        *(_sbatch_header(job) if launched else ()),
        "# Once: docker build --tag linproof . && apptainer build linproof.sif docker-daemon://linproof:latest",
        f"{f'{_SRUN} ' if launched else ''}apptainer exec{' --nv' if job.plan.gpus_per_node else ''} \\",
        f"    --bind {job.mount('Apptainer')} --pwd {_FOLDER_IN_CONTAINER} \\",
        f"    linproof.sif linproof {job.in_container(launched=launched)}",
    )


def _dat(job: _Job) -> str:
    assert job.plan.dat
    return format_dat(job.plan.dat)


_EMITTERS: dict[str, Callable[[_Job], str]] = {
    "dat": _dat,
    "sbatch": _sbatch,
    "pbs": _pbs,
    "lsf": _lsf,
    "sge": _sge,
    "docker": _docker,
    "enroot": _enroot,
    "apptainer": _apptainer,
}
KINDS = tuple(_EMITTERS)


def emit(kind: str, request: Request, plan: Plan) -> str:
    """For a plan that was not refused."""
    return _EMITTERS[kind](_Job(request, plan))
