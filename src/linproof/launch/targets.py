"""Where linproof starts ranks of its own, and the command that does it."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from linproof.core.finding import Finding
from linproof.hpl.request import Request, run_command
from linproof.launch import launchers
from linproof.launch.hosts import read_hostfile
from linproof.launch.launchers import Environment
from linproof.launch.mpi_library import embedded_program
from linproof.launch.slurm import gpus_for_steps

# What an outer launcher left behind would mislead, or abort, the embedded MPI.
_INHERITED = ("PMI_", "PMIX_", "FLUX_TASK_", "FLUX_PMI", "MPI4PY_LIBMPI", "MPI4PY_MPIABI")
# srun takes variables that begin so as its own options. They describe the job's or the user's tasks, not ours.
_NOT_FOR_OUR_STEPS = tuple(
    f"{program}_{option}"
    for program in ("SLURM", "SRUN")
    for options in (
        "NTASKS NPROCS CPUS_PER_TASK DISTRIBUTION HOSTFILE EXACT EXCLUSIVE",
        "GPUS_PER_TASK GPUS_PER_SOCKET GPU_BIND TRES_PER_TASK TRES_BIND",
        "STDINMODE STDOUTMODE STDERRMODE INPUT OUTPUT ERROR LABELIO",
    )
    for option in options.split()
)


class LaunchTarget(NamedTuple):
    """This node alone, unless one of these is set."""

    hosts: tuple[str, ...] = ()
    slurm_nodes: int = 0
    # Those nodes by name, for a step that runs beside others of the job.
    slurm_names: tuple[str, ...] = ()
    # The GPUs that a step asks for on each of them. With 0 it inherits the job's request.
    slurm_gpus: int = 0
    # The counts that the job has on its nodes, where a step must ask.
    slurm_grants: tuple[int, ...] = ()

    @property
    def is_here(self) -> bool:
        return not self.hosts and not self.slurm_nodes

    @property
    def nodes(self) -> int:
        return len(self.hosts) or self.slurm_nodes or 1


class Command(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]


def find_target(request: Request, environment: Environment) -> LaunchTarget:
    if request.hostfile is not None:
        return LaunchTarget(hosts=tuple(read_hostfile(request.hostfile)))
    nodes = launchers.number(environment, "SLURM_JOB_NUM_NODES")
    if request.here or not nodes or "SLURM_JOB_ID" not in environment or launchers.in_slurm_step(environment):
        return LaunchTarget()
    # salloc leaves its shell on the login node.
    if nodes == 1 and "SLURMD_NODENAME" in environment:
        return LaunchTarget()
    counts = tuple(gpus_for_steps(environment))
    # A total that Slurm has spread unevenly is inherited, so that the plan can tell of the GPUs that stay idle.
    is_uneven_total = len(counts) > 1 and "SLURM_GPUS" in environment
    return LaunchTarget(
        slurm_nodes=nodes, slurm_gpus=0 if is_uneven_total else min(counts, default=0), slurm_grants=counts
    )


def uneven_grant(site: LaunchTarget) -> Finding | None:
    """Where the job has GPUs that our steps cannot ask for."""
    if not 0 < site.slurm_gpus < (most := max(site.slurm_grants, default=0)):
        return None
    evidence = f"It has up to {most} GPUs on a node, and Slurm lets linproof have {site.slurm_gpus} on each."
    return Finding("uneven-nodes", "warn", "the job", evidence, "Ask for like nodes, with --gpus-per-node.")


def target_finding(request: Request, environment: Environment) -> Finding | None:
    """What to say when a run stays on this node without having been told to."""
    if request.here or request.hostfile:
        return None
    in_job, installed = launchers.job_scheduler(environment), launchers.installed_scheduler(environment)
    if in_job is None and installed:
        evidence = f"{installed} is set up here and this is not a job, so this may be a login node that others share."
        kind = {"Slurm": "sbatch", "Grid Engine": "sge"}.get(installed, installed.lower())
        fix = (
            f"Run it inside a job: `linproof plan --machine FILE --emit {kind}` writes the script. "
            f"To run on this node: {run_command(request)} --here"
        )
        return Finding("login-node", "fail", os.uname().nodename, evidence, fix)
    if in_job not in (None, "Slurm"):
        fix = "To use all of the job's nodes, start it under their launcher: mpiexec linproof run."
        return Finding("one-node-only", "info", f"the {in_job} job", "This run stays on the node that it is on.", fix)
    return None


def start_command(
    site: LaunchTarget, ranks: int, nodes: int, program: Sequence[str], environment: Environment, gpus_per_node: int = 0
) -> Command:
    """`ranks` copies of the program on the site's first `nodes` nodes, filling one after another."""
    clean = {name: value for name, value in environment.items() if not name.startswith(_INHERITED)}
    per_node = -(-ranks // nodes)
    if site.slurm_nodes:
        # Not as a total, which Slurm refuses to a step that overlaps another.
        gpus = [f"--gpus-per-node={count}"] if (count := gpus_per_node or site.slurm_gpus) else []
        arguments = [
            *("srun", "--quiet", "--mpi=pmi2", "--kill-on-bad-exit=1", "--export=ALL", "--distribution=block"),
            *(f"--nodes={nodes}", f"--ntasks={ranks}", f"--ntasks-per-node={per_node}"),
            # However few CPUs the job has, and all of them, for linproof to share out.
            *("--overcommit", "--whole", "--cpu-bind=none"),
            *(["--overlap", f"--nodelist={','.join(site.slurm_names)}"] if site.slurm_names else []),
        ]
        if gpus:
            clean.pop("SLURM_GPUS", None)
        clean = {name: value for name, value in clean.items() if not name.startswith(_NOT_FOR_OUR_STEPS)}
        return Command([*arguments, *gpus, *program], clean)
    if site.hosts:
        hosts = ",".join(f"{host}:{per_node}" for host in site.hosts[:nodes])
        # Or Hydra would start its proxies through srun, and the ranks would take this node's name.
        clean = {name: value for name, value in clean.items() if not name.startswith("SLURM")}
        return Command([embedded_program("mpiexec.hydra"), "-hosts", hosts, "-n", str(ranks), *program], clean)
    if ranks == 1:
        return Command(list(program), clean)
    # Unlike Hydra, gforker listens on no port, and with these transports neither do the ranks.
    clean |= {"UCX_TLS": "self,sm", "MPIR_CVAR_CH4_NETMOD": "ucx"}
    clean.pop("UCX_NET_DEVICES", None)
    return Command([embedded_program("mpiexec.gforker"), "-n", str(ranks), *program], clean)
