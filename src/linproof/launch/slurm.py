"""What Slurm gave this job: nodes, time, steps and GPUs, where its variables do not say."""

import re
import subprocess
import time

from linproof.core.text import KEEP_BYTES
from linproof.core.units import parse_cpus
from linproof.launch.hosts import expand_hosts
from linproof.launch.launchers import Environment, gpu_grant, number

# Slurm's own word for it. An empty list would read as the user's wish to do without.
_NONE = "NoDevFiles"


def _scontrol(*arguments: str) -> str:
    try:
        return subprocess.run(["scontrol", *arguments], capture_output=True, errors=KEEP_BYTES, timeout=5).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _own_job(environment: Environment) -> str:
    """Under its number, Slurm may show the rest of an array or of a heterogeneous job too."""
    job = environment.get("SLURM_JOB_ID")
    shown = _scontrol("--details", "show", "job", job) if job else ""
    return next((each for each in re.split(r"(?m)^JobId=", shown) if each.startswith(f"{job} ")), "")


def slurm_hostnames(node_list: str) -> list[str]:
    """Write out one of Slurm's node lists, such as `n[1-3]`. Any other text gives no hosts."""
    try:
        return expand_hosts(node_list)
    except ValueError:
        return []


def slurm_seconds_left(environment: Environment) -> float | None:
    """Until the job's time limit, if it has one. Slurm is asked first, since a limit can be changed."""
    times = re.findall(r"\b(?:RunTime|TimeLimit)=(?:([0-9]+)-)?([0-9]+):([0-9]+):([0-9]+)", _own_job(environment))
    if len(times) == 2:
        run, limit = (((int(d or 0) * 24 + int(h)) * 60 + int(m)) * 60 + int(s) for d, h, m, s in times)
        return limit - run
    end = number(environment, "SLURM_JOB_END_TIME")
    return end - time.time() if end else None


def slurm_step_limit() -> int | None:
    """How often a job may call srun."""
    found = re.search(r"(?m)^MaxStepCount *= *([0-9]+)", _scontrol("show", "config"))
    return int(found[1]) if found else None


def _gpus_by_node(job: str) -> dict[str, tuple[int, ...]]:
    """A node has a list of numbers for each type of GPU."""
    gpus: dict[str, tuple[int, ...]] = {}
    for nodes, resources in re.findall(r"(?m)^ *Nodes=(\S+) .*\bGRES=(\S+)", job):
        if lists := re.findall(r"(?:^|,)gpu\b[^,(]*\(IDX:([0-9,-]+)\)", resources):
            gpus |= dict.fromkeys(slurm_hostnames(nodes), parse_cpus(",".join(lists)))
    return gpus


def gpus_for_steps(environment: Environment) -> set[int]:
    """The counts of GPUs on the job's nodes, where a step must ask for them. Slurm grants it only the least.

    A step inherits the job's request, which suits it only if that was by the node. One by the task or for the whole
    job does not fit another shape, and what came unasked with --exclusive is not inherited at all.
    """
    job = _own_job(environment)
    requests = re.findall(r"\bTresPer(Node|Job|Socket|Task)=\S*gpu", job)
    counts = [] if requests == ["Node"] else list(map(len, _gpus_by_node(job).values()))
    return set(counts) if len(counts) == number(environment, "SLURM_JOB_NUM_NODES") else set()


def granted_gpus(environment: Environment, on_node: int) -> str | None:
    """As a value for CUDA_VISIBLE_DEVICES, where no cgroup hides the others. None where all `on_node` may be used."""
    node = environment.get("SLURMD_NODENAME")
    if node is None or "SLURM_JOB_ID" not in environment:
        return None
    if gpu_grant(environment) is None:
        # Some sites give whole nodes, and do not have Slurm count their GPUs.
        return _NONE if re.search(r"\bGres=\S*gpu", _scontrol("show", "node", node)) else None
    if (number(environment, "SLURM_GPUS_ON_NODE") or on_node) >= on_node:
        return None
    if listed := environment.get("SLURM_STEP_GPUS"):
        return listed
    gpus = _gpus_by_node(_own_job(environment)).get(node)
    return ",".join(map(str, gpus)) if gpus else environment.get("SLURM_JOB_GPUS", _NONE)
