"""Asking Slurm for this job's nodes, time, steps and GPUs, where its variables do not show them."""

import re
import time
from functools import partial

from linproof.core.units import parse_cpus
from linproof.launch.hosts import expand_hosts
from linproof.launch.launchers import Environment, command_output, gpu_grant, number

# Slurm's value for no GPUs. An empty value would mean that the user wants none.
_NONE = "NoDevFiles"
_SCONTROL_SECONDS = 5
_scontrol = partial(command_output, "scontrol", timeout=_SCONTROL_SECONDS)


def _own_job(environment: Environment, seconds: float = _SCONTROL_SECONDS) -> str:
    """Return scontrol's record of this job, without the other parts of an array or a heterogeneous job."""
    job = environment.get("SLURM_JOB_ID")
    shown = _scontrol("--details", "show", "job", job, timeout=min(seconds, _SCONTROL_SECONDS)) if job else ""
    return next((each for each in re.split(r"(?m)^JobId=", shown) if each.startswith(f"{job} ")), "")


def slurm_hostnames(node_list: str) -> list[str]:
    """Expand one of Slurm's node lists, such as `n[1-3]`. Any other text gives no hosts."""
    try:
        return expand_hosts(node_list)
    except ValueError:
        return []


def slurm_seconds_left(environment: Environment) -> float | None:
    """Return the seconds until the job's time limit, if any. Slurm is asked first, since the limit can change."""
    times = re.findall(r"\b(?:RunTime|TimeLimit)=(?:([0-9]+)-)?([0-9]+):([0-9]+):([0-9]+)", _own_job(environment))
    if len(times) == 2:
        run, limit = (((int(d or 0) * 24 + int(h)) * 60 + int(m)) * 60 + int(s) for d, h, m, s in times)
        return limit - run
    end = number(environment, "SLURM_JOB_END_TIME")
    return end - time.time() if end else None


def slurm_step_limit() -> int | None:
    """Return how often a job may call srun."""
    found = re.search(r"(?m)^MaxStepCount *= *([0-9]+)", _scontrol("show", "config"))
    return int(found[1]) if found else None


def _gpus_by_node(job: str) -> dict[str, tuple[int, ...]]:
    """Return the job's GPU numbers on each node. Slurm lists them separately for each type of GPU."""
    gpus: dict[str, tuple[int, ...]] = {}
    for nodes, resources in re.findall(r"(?m)^ *Nodes=(\S+) .*\bGRES=(\S+)", job):
        if lists := re.findall(r"(?:^|,)gpu\b[^,(]*\(IDX:([0-9,-]+)\)", resources):
            gpus |= dict.fromkeys(slurm_hostnames(nodes), parse_cpus(",".join(lists)))
    return gpus


def gpus_for_steps(environment: Environment, seconds: float = _SCONTROL_SECONDS) -> set[int]:
    """Return the job's different counts of GPUs a node, if a step must ask for its GPUs. It gets only the smallest.

    A step inherits the job's request, which fits only if that was for each node. A request for each task or for the
    whole job does not fit a step of another shape, and GPUs that came with --exclusive are not inherited.
    """
    job = _own_job(environment, seconds)
    requests = re.findall(r"\bTresPer(Node|Job|Socket|Task)=\S*gpu", job)
    counts = [] if requests == ["Node"] else list(map(len, _gpus_by_node(job).values()))
    return set(counts) if len(counts) == number(environment, "SLURM_JOB_NUM_NODES") else set()


def granted_gpus(environment: Environment, on_node: int) -> str | None:
    """Return CUDA_VISIBLE_DEVICES for the job's GPUs, or None if it may use all `on_node` that the driver shows."""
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
