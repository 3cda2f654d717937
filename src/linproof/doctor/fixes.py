"""Corrected commands and values, made from the job's own numbers."""

import math
import re
from itertools import groupby

from linproof.doctor.facts import Facts
from linproof.doctor.script import Launch
from linproof.hpl.dat.layout import P, Q
from linproof.hpl.plan.grids import grids_for

# The matrix's share of memory. Panels, MPI and the system need the rest.
MATRIX_SHARE = 0.8
LOCAL_RANK = {
    "srun": "SLURM_LOCALID",
    "Open MPI": "OMPI_COMM_WORLD_LOCAL_RANK",
    "mpirun": "OMPI_COMM_WORLD_LOCAL_RANK",
    "Hydra": "MPI_LOCALRANKID",
    "jsrun": "JSM_NAMESPACE_LOCAL_RANK",
    "aprun": "ALPS_APP_PE",
}
# A larger count is a typing error, and finding its grids would take too long.
MOST_RANKS = 10**8


def matrix_bytes(n: int, entry_bytes: int = 8) -> int:
    return entry_bytes * n * n


def fitting_n(memory_bytes: float, nb: int, entry_bytes: int = 8) -> int:
    n = math.isqrt(int(MATRIX_SHARE * memory_bytes / entry_bytes))
    return n // nb * nb or n


def gib(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB"


def grid_for(ranks: int) -> str:
    p, q = grids_for(min(ranks, MOST_RANKS))[0]
    return f"P = {p} and Q = {q} ({p} x {q})"


def problem_for(facts: Facts, ranks: int) -> str:
    """Return the grid for this many ranks, and a smaller N if their GPUs need one."""
    setting, problem = f"{grid_for(ranks)}{facts.place_of(P, Q)}", facts.problem
    memory = ranks * facts.gpu_bytes if facts.gpu_bytes and facts.matrix_on_gpus else None
    if problem and memory and matrix_bytes(problem.n, facts.entry_bytes) > 0.9 * memory:
        return f"{setting}, and N = {fitting_n(memory, problem.nb, facts.entry_bytes)}"
    return setting


def per_node(facts: Facts, ranks: int) -> int:
    return math.ceil(ranks / (facts.nodes or 1))


def in_brackets(detail: object) -> str:
    return f" ({detail})" if detail else ""


def as_code(command: str) -> str:
    """Put a command in backquotes. It is not cut here: `masking` does that after it has hidden the credentials."""
    return f"`{command}`"


def with_option(command: str, after: str, option: str) -> str:
    """Return the command with an option after the first word that matches the pattern `after`."""
    return as_code(re.sub(rf"(?<![\w.-])(?:{after})(?= )", lambda match: f"{match[0]} {option}", command, count=1))


def launch_with(launch: Launch | None, option: str, *, instead_of: str = "") -> str:
    """Return the user's command with one more option, and without the options that match `instead_of`."""
    if launch is None or launch.args.tool not in launch.command.raw:
        return f"`{launch.args.tool if launch else 'mpirun'} {option} ...`"
    own, program = _around_program(launch)
    own = re.sub(rf" --?(?:{instead_of})(?:[ =]|(?=\d))\S+", "", own) if instead_of else own
    return with_option(own + program, re.escape(launch.args.tool), option)


def _around_program(launch: Launch) -> tuple[str, str]:
    """Split the command, as it was written, just before its program."""
    raw = launch.command.raw
    written = [word.raw for word, _ in groupby(launch.args.rest, lambda word: word._replace(text=""))]
    program = " " + " ".join(written)
    return (raw.removesuffix(program), program) if raw.endswith(program) else (raw, "")


def launch_of(launch: Launch | None, ranks: int) -> str:
    option = f"-n {ranks}" if launch and launch.args.tool in ("srun", "jsrun", "aprun") else f"-np {ranks}"
    if launch and launch.hosts and not launch.args.has("ppn"):
        hosts = ",".join(f"{host}:{math.ceil(ranks / len(launch.hosts))}" for host in launch.hosts)
        name = "-hosts" if launch.args.has("hosts") else "--host"
        return launch_with(launch, f"{option} {name} {hosts}", instead_of="n|np|H|hosts?|N|npernode")
    return launch_with(launch, option, instead_of="n|np|ntasks")


def container_with(facts: Facts, option: str) -> str:
    return with_option(facts.docker.command if facts.docker else "docker run ...", "run", option)


def request_for(facts: Facts, ranks_per_node: int, gpus_per_node: int = 0, nodes: int = 0) -> str:
    """Return the scheduler's directive for this many ranks and GPUs on each node."""
    nodes = nodes or facts.nodes or 1
    scheduler = facts.allocation.scheduler if facts.allocation else "Slurm"
    if scheduler == "PBS":
        gpus = f":ngpus={gpus_per_node}" if gpus_per_node else ""
        for quote in facts.directives(r"select=\d"):
            line = re.sub(r":mpiprocs=\w+" + (r"|:ngpus=\w+" if gpus else ""), "", quote.uncut)
            return as_code(re.sub(r"select=\d+(\S*)", rf"select={nodes}\1:mpiprocs={ranks_per_node}{gpus}", line))
        return f"`#PBS -l nodes={nodes}:ppn={ranks_per_node}{gpus.replace('ngpus', 'gpus')}`"
    if scheduler == "LSF":
        gpus = f' -gpu "num={gpus_per_node}"' if gpus_per_node else ""
        return f'`#BSUB -n {nodes * ranks_per_node} -R "span[ptile={ranks_per_node}]"{gpus}`'
    if scheduler == "Grid Engine":
        return f"`#$ -pe mpi {nodes * ranks_per_node}{' -l gpu=1' if gpus_per_node else ''}`"
    gpus = f" --gpus-per-node={gpus_per_node}" if gpus_per_node else ""
    has_total = facts.batch_script and facts.batch_script.request and facts.batch_script.request.has("n", "ntasks")
    total = f" --ntasks={nodes * ranks_per_node}" if has_total else ""
    return f"`#SBATCH --nodes={nodes}{total} --ntasks-per-node={ranks_per_node}{gpus}`"


def own_gpu_each(facts: Facts) -> str:
    variable = LOCAL_RANK[facts.launcher or "mpirun"]
    own, program = _around_program(facts.launch) if facts.launch else ("", "")
    if re.fullmatch(r" [\w./]+(?: [^'$]*)?", program) and "_DEVICES" not in own + program and " -c " not in program:
        return as_code(f"{own} bash -c 'CUDA_VISIBLE_DEVICES=${variable} exec{program}'")
    return f"launch `bash -c 'CUDA_VISIBLE_DEVICES=${variable} exec PROGRAM'`, or `linproof bind -- PROGRAM`"
