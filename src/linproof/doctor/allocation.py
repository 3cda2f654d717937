"""What a job asks its scheduler for."""

import math
import re
from typing import NamedTuple

from linproof.core.units import parse_bytes
from linproof.doctor.command_line import CommandLine, whole_number


class Allocation(NamedTuple):
    scheduler: str
    nodes: int | None = None
    tasks: int | None = None
    tasks_per_node: int | None = None
    asks_for_gpus: bool = False
    gpus_per_node: int | None = None
    # Each task sees only its own GPUs.
    isolates_gpus: bool = False
    cores_per_task: int | None = None
    bytes_per_node: float | None = None
    whole_nodes: bool = False

    @property
    def has_spare_cores(self) -> bool:
        return self.whole_nodes or (self.cores_per_task or 1) > 1

    @property
    def slots(self) -> int | None:
        """Return the slots that mpirun finds. If no tasks are requested, Slurm gives one on each shared node."""
        return self.tasks or (self.nodes if self.scheduler == "Slurm" and not self.whole_nodes else None)


def binary_size(text: str | None, bare_unit: str = "") -> float | None:
    """Return a size in bytes, where GB means GiB as it does to schedulers and Linux. 0 means no limit, so is None."""
    return parse_bytes(text or "", bare_unit, all_binary=True) or None


def known_product(*factors: int | None) -> int | None:
    """Return the product, or None if a factor is unknown."""
    return math.prod(filter(None, factors)) if all(factors) else None


def _last_number(text: str | None) -> int | None:
    """Return the count in a request such as `a100:4`."""
    return whole_number(text and text.rpartition(":")[2])


def _slurm(args: CommandLine) -> Allocation:
    nodes, tasks = args.number("N", "nodes"), args.number("n", "ntasks")
    per_node = args.number("ntasks-per-node", "tasks-per-node")
    tres = (each for each in args.values("tres-per-task") if "gpu" in each)
    task_gpus = args.value("gpus-per-task") or next(tres, None)
    per_task, total = _last_number(task_gpus), _last_number(args.value("G", "gpus"))
    gres = re.search(r"gpu[^,]*+(?<!:0)", args.value("gres") or "")
    gpus = _last_number(args.value("gpus-per-node"))
    if gres and "$" not in gres[0]:
        gpus = gpus or _last_number(gres[0]) or 1
    if not nodes and tasks and per_node:
        nodes = math.ceil(tasks / per_node)
    # Slurm gives one node by default.
    if not nodes and not args.has("N", "nodes", "n", "ntasks") and (gpus or not total):
        nodes = 1
    if total and nodes and not gpus:
        gpus = math.ceil(total / nodes)
    per_gpu = known_product(args.number("ntasks-per-gpu"), total or known_product(gpus, nodes))
    tasks = tasks or known_product(nodes, per_node) or per_gpu or (total // per_task if total and per_task else None)
    if tasks and nodes:
        per_node = min(per_node or tasks, math.ceil(tasks / nodes))
    gpus, cores = gpus or known_product(per_task, per_node), args.number("c", "cpus-per-task")
    shares = (("mem", 1), ("mem-per-cpu", known_product(per_node, cores or 1)), ("mem-per-gpu", gpus))
    sizes = (size * count for name, count in shares if count and (size := binary_size(args.value(name), "m")))
    binding = args.value("gpu-bind", "tres-bind") or ""
    return Allocation(
        "Slurm",
        nodes,
        tasks,
        per_node,
        bool(gres or task_gpus) or args.has("gpus-per-node", "gpus-per-socket", "G", "gpus"),
        gpus,
        "none" not in binding and bool(binding or task_gpus or args.has("ntasks-per-gpu")),
        cores,
        None if args.has("exclusive") and not args.has("mem") else next(sizes, None),
        args.has("exclusive"),
    )


def _pbs(args: CommandLine) -> Allocation:
    text = ",".join(args.values("l"))
    asked = dict(re.findall(r"(\w{1,20})=([^:,+]*)", text))
    nodes, per_node, gpus = (
        None if "+" in text else whole_number(asked.get(name) or asked.get(other))
        for name, other in (("select", "nodes"), ("mpiprocs", "ppn"), ("ngpus", "gpus"))
    )
    # A chunk has one slot unless mpiprocs says otherwise.
    per_node = per_node or (1 if nodes and not asked.keys() & {"mpiprocs", "ppn"} else None)
    memory = binary_size(asked.get("mem"))
    whole = not asked.keys() & {"ncpus", "ppn"}
    tasks = known_product(nodes, per_node)
    return Allocation("PBS", nodes, tasks, per_node, "gpu" in text, gpus, bytes_per_node=memory, whole_nodes=whole)


def _lsf(args: CommandLine) -> Allocation:
    needs, gpu = " ".join(args.values("R")), args.value("gpu") or ""
    tasks = args.number("n") if args.has("n", "nnodes") else 1
    tile = re.search(r"ptile=([0-9]+)", needs)
    per_node = whole_number(tile[1]) if tile else tasks if "hosts=1" in needs or tasks == 1 else None
    nodes = args.number("nnodes") or (math.ceil(tasks / per_node) if tasks and per_node else None)
    count = re.search(r"num=([0-9]+)(?![0-9]|/task)", gpu)
    asks = args.has("gpu", "nnodes") or "gpu" in needs
    return Allocation("LSF", nodes, tasks, per_node, asks, whole_number(count and count[1]), whole_nodes=args.has("x"))


def allocation_of(args: CommandLine) -> Allocation:
    """Return what a script's directives, or the options of srun, ask for."""
    if args.tool == "$":
        return Allocation("Grid Engine", asks_for_gpus=any("gpu" in value for _, value in args.options))
    return {"PBS": _pbs, "BSUB": _lsf}.get(args.tool, _slurm)(args)
