"""What a job asks of its scheduler."""

import math
import re
from typing import NamedTuple

from linproof.core.units import parse_bytes
from linproof.doctor.command_line import CommandLine, whole_number


class Grant(NamedTuple):
    scheduler: str
    nodes: int | None = None
    tasks: int | None = None
    tasks_per_node: int | None = None
    asks_for_gpus: bool = False
    gpus_per_node: int | None = None
    # Each task is shown only GPUs of its own.
    isolates_gpus: bool = False
    cores_per_task: int | None = None
    bytes_per_node: float | None = None
    whole_nodes: bool = False

    @property
    def slots(self) -> int | None:
        """What mpirun finds. Where no tasks are asked for, Slurm gives one on each node that is not given whole."""
        return self.tasks or (self.nodes if self.scheduler == "Slurm" and not self.whole_nodes else None)


def size_in_bytes(text: str | None, bare_unit: str = "") -> float | None:
    return parse_bytes(text or "", bare_unit.strip(), all_binary=True) or None


def _product(*factors: int | None) -> int | None:
    return math.prod(filter(None, factors)) if all(factors) else None


def _last_number(text: str | None) -> int | None:
    """Of `a100:4`."""
    return whole_number(text and text.rpartition(":")[2])


def slurm_grant(line: CommandLine) -> Grant:
    nodes, tasks = line.number("N", "nodes"), line.number("n", "ntasks")
    per_node = line.number("ntasks-per-node", "tasks-per-node")
    of_task = line.value("gpus-per-task") or next(
        (each for each in line.values("tres-per-task") if "gpu" in each), None
    )
    per_task, total = _last_number(of_task), _last_number(line.value("G", "gpus"))
    gres = re.search(r"gpu[^,]*+(?<!:0)", line.value("gres") or "")
    gpus = _last_number(line.value("gpus-per-node"))
    if gres and "$" not in gres[0]:
        gpus = gpus or _last_number(gres[0]) or 1
    if not nodes and tasks and per_node:
        nodes = math.ceil(tasks / per_node)
    # Given nothing else to go by, Slurm gives one node.
    if not nodes and not line.has("N", "nodes", "n", "ntasks") and (gpus or not total):
        nodes = 1
    if total and nodes and not gpus:
        gpus = math.ceil(total / nodes)
    per_gpu = _product(line.number("ntasks-per-gpu"), total or _product(gpus, nodes))
    tasks = tasks or _product(nodes, per_node) or per_gpu or (total // per_task if total and per_task else None)
    if tasks and nodes:
        per_node = min(per_node or tasks, math.ceil(tasks / nodes))
    gpus, cores = gpus or _product(per_task, per_node), line.number("c", "cpus-per-task")
    shares = (("mem", 1), ("mem-per-cpu", _product(per_node, cores or 1)), ("mem-per-gpu", gpus))
    sizes = (size * count for name, count in shares if count and (size := size_in_bytes(line.value(name), "m")))
    binding = line.value("gpu-bind", "tres-bind") or ""
    return Grant(
        "Slurm",
        nodes,
        tasks,
        per_node,
        bool(gres or of_task) or line.has("gpus-per-node", "gpus-per-socket", "G", "gpus"),
        gpus,
        "none" not in binding and bool(binding or of_task or line.has("ntasks-per-gpu")),
        cores,
        None if line.has("exclusive") and not line.has("mem") else next(sizes, None),
        line.has("exclusive"),
    )


def pbs_grant(line: CommandLine) -> Grant:
    text = ",".join(line.values("l"))
    asked = dict(re.findall(r"(\w{1,20})=([^:,+]*)", text))
    nodes, per_node, gpus = (
        None if "+" in text else whole_number(asked.get(name) or asked.get(other))
        for name, other in (("select", "nodes"), ("mpiprocs", "ppn"), ("ngpus", "gpus"))
    )
    # A chunk has one slot unless mpiprocs says otherwise.
    per_node = per_node or (1 if nodes and not asked.keys() & {"mpiprocs", "ppn"} else None)
    memory = size_in_bytes(asked.get("mem"))
    whole = not asked.keys() & {"ncpus", "ppn"}
    tasks = _product(nodes, per_node)
    return Grant("PBS", nodes, tasks, per_node, "gpu" in text, gpus, bytes_per_node=memory, whole_nodes=whole)


def lsf_grant(line: CommandLine) -> Grant:
    needs, gpu = " ".join(line.values("R")), line.value("gpu") or ""
    tasks = line.number("n") if line.has("n", "nnodes") else 1
    tile = re.search(r"ptile=([0-9]+)", needs)
    per_node = whole_number(tile[1]) if tile else tasks if "hosts=1" in needs or tasks == 1 else None
    nodes = line.number("nnodes") or (math.ceil(tasks / per_node) if tasks and per_node else None)
    count = re.search(r"num=([0-9]+)(?![0-9]|/task)", gpu)
    asks = line.has("gpu", "nnodes") or "gpu" in needs
    return Grant("LSF", nodes, tasks, per_node, asks, whole_number(count and count[1]), whole_nodes=line.has("x"))


def grid_engine_grant(line: CommandLine) -> Grant:
    return Grant("Grid Engine", asks_for_gpus=any("gpu" in value for _, value in line.options))
