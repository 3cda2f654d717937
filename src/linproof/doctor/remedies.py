"""Corrected commands and values, from the user's own numbers."""

import math
import re
from itertools import groupby

from linproof.doctor.facts import Facts
from linproof.doctor.script import Launch
from linproof.hpl.dat.layout import P, Q
from linproof.hpl.plan.grids import grids_for

# The matrix's share of memory: panels, MPI and the system need the rest.
MATRIX_SHARE = 0.8
LOCAL_RANK = {
    "srun": "SLURM_LOCALID",
    "Open MPI": "OMPI_COMM_WORLD_LOCAL_RANK",
    "mpirun": "OMPI_COMM_WORLD_LOCAL_RANK",
    "Hydra": "MPI_LOCALRANKID",
    "jsrun": "JSM_NAMESPACE_LOCAL_RANK",
    "aprun": "ALPS_APP_PE",
}
# Past this the numbers are a slip of the keyboard, and no grid is worth looking for.
MOST_RANKS = 10**8


def matrix_bytes(n: int) -> int:
    return 8 * n * n


def fitting_n(memory_bytes: float, nb: int) -> int:
    n = math.isqrt(int(MATRIX_SHARE * memory_bytes / 8))
    return n // nb * nb or n


def gib(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB"


def grid_for(ranks: int) -> str:
    p, q = grids_for(min(ranks, MOST_RANKS))[0]
    return f"P = {p} and Q = {q} ({p} x {q})"


def problem_for(facts: Facts, ranks: int) -> str:
    """The grid for this many ranks, and a smaller N where their GPUs need one."""
    setting, problem = f"{grid_for(ranks)}{facts.place_of(P, Q)}", facts.problem
    if problem and facts.gpu_bytes and facts.matrix_on_gpus and matrix_bytes(problem.n) > 0.9 * ranks * facts.gpu_bytes:
        return f"{setting}, and N = {fitting_n(ranks * facts.gpu_bytes, problem.nb)}"
    return setting


def per_node(facts: Facts, ranks: int) -> int:
    return math.ceil(ranks / (facts.nodes or 1))


def aside(detail: object) -> str:
    """In brackets, if it is known."""
    return f" ({detail})" if detail else ""


def as_code(command: str) -> str:
    """Whole: `masking` cuts a long one once its credentials are out."""
    return f"`{command}`"


def with_option(command: str, after: str, option: str) -> str:
    """`after` is a pattern for the tool's name."""
    return as_code(re.sub(rf"(?<![\w.-])(?:{after})(?= )", lambda match: f"{match[0]} {option}", command, count=1))


def launch_with(launch: Launch | None, option: str, *, instead_of: str = "") -> str:
    """The user's own command with one more option. `instead_of` is a pattern for options that have to go."""
    if launch is None or launch.line.tool not in launch.command.raw:
        return f"`{launch.line.tool if launch else 'mpirun'} {option} ...`"
    own, program = _around_program(launch)
    own = re.sub(rf" --?(?:{instead_of})(?:[ =]|(?=\d))\S+", "", own) if instead_of else own
    return with_option(own + program, re.escape(launch.line.tool), option)


def _around_program(launch: Launch) -> tuple[str, str]:
    """The command up to its program, and from there on, as written."""
    raw = launch.command.raw
    written = [word.raw for word, _ in groupby(launch.line.rest, lambda word: word._replace(text=""))]
    program = " " + " ".join(written)
    return (raw.removesuffix(program), program) if raw.endswith(program) else (raw, "")


def launch_of(launch: Launch | None, ranks: int) -> str:
    option = f"-n {ranks}" if launch and launch.line.tool in ("srun", "jsrun", "aprun") else f"-np {ranks}"
    if launch and launch.hosts and not launch.line.has("ppn"):
        hosts = ",".join(f"{host}:{math.ceil(ranks / len(launch.hosts))}" for host in launch.hosts)
        return launch_with(launch, f"{option} --host {hosts}", instead_of="n|np|H|hosts?|N|npernode")
    return launch_with(launch, option, instead_of="n|np|ntasks")


def container_with(facts: Facts, option: str) -> str:
    docker = next((each for each in facts.containers if each.line.tool == "docker"), None)
    return with_option(docker.command if docker else "docker run ...", "run", option)


def request_for(facts: Facts, ranks_per_node: int, gpus_per_node: int = 0, nodes: int = 0) -> str:
    """The scheduler's line for this many ranks, and GPUs, a node."""
    return as_code(_request(facts, ranks_per_node, gpus_per_node, nodes or facts.nodes or 1))


def _request(facts: Facts, ranks_per_node: int, gpus_per_node: int, nodes: int) -> str:
    scheduler = facts.grant.scheduler if facts.grant else "Slurm"
    if scheduler == "PBS":
        gpus = f":ngpus={gpus_per_node}" if gpus_per_node else ""
        for quote in facts.directives(r"select=\d"):
            line = re.sub(r":mpiprocs=\w+" + (r"|:ngpus=\w+" if gpus else ""), "", quote.uncut)
            return re.sub(r"select=\d+(\S*)", rf"select={nodes}\1:mpiprocs={ranks_per_node}{gpus}", line)
        return f"#PBS -l nodes={nodes}:ppn={ranks_per_node}{gpus.replace('ngpus', 'gpus')}"
    if scheduler == "LSF":
        gpus = f' -gpu "num={gpus_per_node}"' if gpus_per_node else ""
        return f'#BSUB -n {nodes * ranks_per_node} -R "span[ptile={ranks_per_node}]"{gpus}'
    if scheduler == "Grid Engine":
        return f"#$ -pe mpi {nodes * ranks_per_node}" + (" -l gpu=1" if gpus_per_node else "")
    gpus = f" --gpus-per-node={gpus_per_node}" if gpus_per_node else ""
    has_total = facts.batch_script and facts.batch_script.request and facts.batch_script.request.has("n", "ntasks")
    total = f" --ntasks={nodes * ranks_per_node}" if has_total else ""
    return f"#SBATCH --nodes={nodes}{total} --ntasks-per-node={ranks_per_node}{gpus}"


def own_gpu_each(facts: Facts) -> str:
    variable = LOCAL_RANK[facts.launcher or "mpirun"]
    own, program = _around_program(facts.launch) if facts.launch else ("", "")
    if re.fullmatch(r" [\w./]+(?: [^'$]*)?", program) and "_DEVICES" not in own + program and " -c " not in program:
        return as_code(f"{own} bash -c 'CUDA_VISIBLE_DEVICES=${variable} exec{program}'")
    return f"launch `bash -c 'CUDA_VISIBLE_DEVICES=${variable} exec PROGRAM'`, or `linproof bind -- PROGRAM`"
