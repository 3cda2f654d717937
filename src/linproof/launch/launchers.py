"""Who started this process, and under which scheduler, as their variables tell."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

import msgspec

from linproof.hardware.processes import ancestors

Environment: TypeAlias = Mapping[str, str]
# Long enough for rank 0 to say why, before the launcher sees a failed rank and kills it.
YIELD_TO_RANK_0_SECONDS = 2


class Launcher(msgspec.Struct, frozen=True):
    """What the program that started this process says of it."""

    name: str
    rank: int
    size: int | None = None
    local_rank: int | None = None
    local_size: int | None = None


class _Variables(NamedTuple):
    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str


# Slurm's come after all of these: under mpirun in an allocation, every rank has SLURM_LOCALID=0.
_LAUNCHERS = (
    _Variables("Open MPI", *(f"OMPI_COMM_WORLD_{end}" for end in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    _Variables("MVAPICH2", *(f"MV2_COMM_WORLD_{end}" for end in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    _Variables("Hydra", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    _Variables("PBS", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    _Variables("LSF", *(f"JSM_NAMESPACE_{end}" for end in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    _Variables("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", ""),
)
# The variable that marks a job, and the command that submits one.
_SCHEDULERS = {
    "Slurm": ("SLURM_JOB_ID", "sbatch"),
    "PBS": ("PBS_JOBID", "pbsnodes"),
    "LSF": ("LSB_JOBID", "bsub"),
    "Flux": ("FLUX_URI", "flux"),
    "Grid Engine": ("SGE_TASK_ID", "qconf"),
}
_GPU_GRANTS = (
    "SLURM_GPUS_ON_NODE",
    "SLURM_STEP_GPUS",
    "SLURM_JOB_GPUS",
    "SGE_HGR_gpu",
    "CUDA_VISIBLE_DEVICES",
)
# Slurm numbers its batch, extern and interactive steps from here up.
_SPECIAL_STEPS = 0xFFFFFFF0


def number(environment: Environment, name: str) -> int | None:
    value = environment.get(name, "")
    return int(value) if re.fullmatch(r"[0-9]{1,18}", value) else None


def slurm_counts(text: str) -> list[int]:
    """Slurm's list of a count for each node: `2(x2),1` is 2, 2, 1."""
    runs = re.findall(r"([0-9]+)(?:\(x([0-9]{1,6})\))?", text)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def in_slurm_step(environment: Environment) -> bool:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, though it is one process."""
    step = number(environment, "SLURM_STEP_ID")
    return step is not None and step < _SPECIAL_STEPS


def detect_launcher(environment: Environment) -> Launcher | None:
    for name, *variables in _LAUNCHERS:
        rank, size, local_rank, local_size = (number(environment, variable) for variable in variables)
        # Several set PMI_RANK: only the local rank says which.
        if rank is not None and (local_rank is not None or name != "Hydra"):
            if name == "Flux" and size is not None and (nodes := number(environment, "FLUX_JOB_NNODES")):
                local_size = -(-size // nodes)
            return Launcher(name, rank, size, local_rank, local_size)

    rank, size = number(environment, "SLURM_PROCID"), number(environment, "SLURM_STEP_NUM_TASKS")
    pmi_rank, pmi_size = number(environment, "PMI_RANK"), number(environment, "PMI_SIZE")
    if in_slurm_step(environment) and rank is not None and pmi_size in (None, size):
        counts = slurm_counts(environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
        node = number(environment, "SLURM_NODEID") or 0
        local_size = counts[node] if node < len(counts) else None
        return Launcher("Slurm", rank, size, number(environment, "SLURM_LOCALID"), local_size)
    if pmi_rank is not None:
        # MPICH's gforker, which keeps to one node.
        return Launcher("PMI", pmi_rank, pmi_size, pmi_rank, pmi_size)
    pmix_rank = number(environment, "PMIX_RANK")
    return None if pmix_rank is None else Launcher("PMIx", pmix_rank)


def world_to_join(environment: Environment) -> Launcher | None:
    """A scheduler's lone task, such as a shell from `srun --pty`, is a place to start ranks from."""
    launcher = detect_launcher(environment)
    return None if launcher and launcher.name in ("Slurm", "Flux") and launcher.size == 1 else launcher


def outside_any_job(environment: Environment) -> dict[str, str]:
    """For a run that a rank starts, and that must not try to join that rank's world."""
    marks = (*(name for each in _LAUNCHERS for name in each[1:] if name), *(job for job, _ in _SCHEDULERS.values()))
    families = tuple(name.partition("_")[0] for name in marks)
    return {name: value for name, value in environment.items() if not name.startswith(families)}


def job_scheduler(environment: Environment) -> str | None:
    return next((name for name, (job, _) in _SCHEDULERS.items() if job in environment), None)


def installed_scheduler(environment: Environment) -> str | None:
    for name, (_, command) in _SCHEDULERS.items():
        found = shutil.which(command, path=environment.get("PATH"))
        # `flux` is also the name of other programs, and a distribution's Slurm may never have been set up.
        if found and name != "Flux" and not (name == "Slurm" and _slurm_is_unconfigured(environment, found)):
            return name
    return None


def _slurm_is_unconfigured(environment: Environment, sbatch: str) -> bool:
    places = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
    named = "SLURM_CONF" in environment or "SLURM_CONF_SERVER" in environment
    return Path(sbatch).resolve().parent == Path("/usr/bin") and not named and not any(Path(p).exists() for p in places)


def gpu_grant(environment: Environment) -> str | None:
    """The variable that says that this job was given GPUs."""
    for name in _GPU_GRANTS:
        value = environment.get(name, "")
        if value not in ("", "-1", "NoDevFiles") and (name, value) != ("SLURM_GPUS_ON_NODE", "0"):
            return f"{name}={value}"
    return None


def launch_line(launcher: str | None, ranks: int, nodes: int, program: str) -> str:
    """`program` on this many ranks, spread evenly, in the launcher's own words."""
    per_node = -(-ranks // nodes)
    if launcher is None:
        return program
    one_node, spread = {
        "Slurm": ("srun --mpi=pmi2 --cpu-bind=none --ntasks={ranks}", " --nodes={nodes} --ntasks-per-node={per_node}"),
        "Open MPI": ("mpirun -n {ranks}", " --map-by ppr:{per_node}:node"),
        "LSF": ("jsrun --nrs {ranks}", " --rs_per_host {per_node}"),
        "Flux": ("flux run -n {ranks}", " -N {nodes}"),
    }.get(launcher, ("mpiexec -n {ranks}", " -ppn {per_node}"))
    line = one_node + (spread if nodes > 1 else "")
    return f"{line.format(ranks=ranks, nodes=nodes, per_node=per_node)} {program}"


class Daemon(NamedTuple):
    pid: int
    # Empty where it may not be read, as with Slurm's.
    environment: Environment

    @property
    def cpus(self) -> set[int]:
        """Those of the whole job on this node, before any rank was bound."""
        return os.sched_getaffinity(self.pid)


def _environment(pid: int) -> dict[str, str]:
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def launcher_daemon(environment: Environment) -> Daemon:
    """The nearest process above this one that is not itself this rank."""
    me = detect_launcher(environment)
    above = (Daemon(pid, _environment(pid)) for pid in ancestors()[1:])
    # A container's first process has none.
    return next((each for each in above if me is None or detect_launcher(each.environment) != me), Daemon(0, {}))
