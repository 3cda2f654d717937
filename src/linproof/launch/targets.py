"""Where linproof starts processes of its own (here, over ssh, or in a Slurm job), and the commands that do it."""

import os
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from linproof.core.children import Command
from linproof.core.errors import LinproofError
from linproof.core.finding import Finding
from linproof.hardware.machine import Gpu
from linproof.hardware.nvidia import visibility
from linproof.launch import launchers
from linproof.launch.hosts import read_hostfile
from linproof.launch.launchers import Environment
from linproof.launch.mpi_library import embedded_program
from linproof.launch.resources import host_name
from linproof.launch.slurm import gpus_for_steps, slurm_hostnames

_VISIBLE = "CUDA_VISIBLE_DEVICES"
# An outer launcher's variables would mislead or abort the embedded MPI.
_INHERITED = ("PMI_", "PMIX_", "FLUX_TASK_", "FLUX_PMI", "MPI4PY_LIBMPI", "MPI4PY_MPIABI")
# srun reads variables with these prefixes as its options. They describe the job's or the user's tasks, not ours.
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


# What a supervisor adds to the timeout: time for the ranks to start, and for their watchdogs to report first.
LAST_RESORT_SECONDS = 20


class LaunchTarget(NamedTuple):
    """The nodes on which processes are started: this one, unless `hosts` or `slurm_nodes` is set."""

    hosts: tuple[str, ...] = ()
    slurm_nodes: int = 0
    # The names of those nodes, for a step that runs beside others of the job.
    slurm_names: tuple[str, ...] = ()
    # The GPUs that a step asks for on each of them. With 0 it inherits the job's request.
    slurm_gpus: int = 0
    # The job's different counts of GPUs a node, if a step must ask for its GPUs.
    slurm_grants: tuple[int, ...] = ()

    @property
    def is_here(self) -> bool:
        return not self.hosts and not self.slurm_nodes

    @property
    def nodes(self) -> int:
        return len(self.hosts) or self.slurm_nodes or 1

    def first(self, nodes: int, gpus_per_node: int) -> "LaunchTarget":
        """Return the target's first nodes. A step on only some of a job's nodes must ask for its GPUs."""
        if nodes == self.nodes:
            return self
        gpus = gpus_per_node or self.slurm_gpus
        return self._replace(hosts=self.hosts[:nodes], slurm_nodes=min(self.slurm_nodes, nodes), slurm_gpus=gpus)


class Place(NamedTuple):
    """Where a workload runs: on some nodes, and perhaps only on some GPUs."""

    target: LaunchTarget = LaunchTarget()
    # The names of the nodes, where they are known.
    hosts: tuple[str, ...] = ()
    # With none, the processes see all the GPUs that their environment shows them.
    gpus: tuple[Gpu, ...] = ()
    environment: Environment = os.environ

    def on(self, hosts: tuple[str, ...]) -> "Place":
        """Return this place, cut down to some of its nodes."""
        target = LaunchTarget(hosts=hosts if self.target.hosts else ())
        if self.target.slurm_nodes:
            # A step on some of the job's nodes cannot inherit a total for all of them.
            gpus = min(self.target.slurm_grants, default=0)
            target = LaunchTarget(slurm_nodes=len(hosts), slurm_names=hosts, slurm_gpus=gpus)
        return self._replace(target=target, hosts=hosts)

    def command(self, ranks: int, program: Sequence[str]) -> Command:
        """Return the command that starts `ranks` copies of a program, filling one node after another."""
        variables = visibility.only(self.gpus) if self.gpus else {}
        return _start_command(self.target, ranks, program, {**self.environment, **variables})


class TargetOptions(Protocol):
    @property
    def hosts(self) -> tuple[str, ...] | None: ...

    @property
    def hostfile(self) -> str | None: ...

    @property
    def here(self) -> bool: ...


def find_target(options: TargetOptions, environment: Environment) -> LaunchTarget:
    if options.hosts or options.hostfile is not None:
        return LaunchTarget(hosts=options.hosts or read_hostfile(options.hostfile or ""))
    nodes = launchers.number(environment, "SLURM_JOB_NUM_NODES")
    if options.here or not nodes or "SLURM_JOB_ID" not in environment or launchers.in_slurm_step(environment):
        return LaunchTarget()
    # salloc leaves its shell on the login node.
    if nodes == 1 and "SLURMD_NODENAME" in environment:
        return LaunchTarget()
    counts = tuple(gpus_for_steps(environment))
    # A total that Slurm has spread unevenly is inherited, so that the plan can report the GPUs that stay idle.
    is_uneven_total = len(counts) > 1 and "SLURM_GPUS" in environment
    gpus = 0 if is_uneven_total else min(counts, default=0)
    return LaunchTarget(slurm_nodes=nodes, slurm_gpus=gpus, slurm_grants=counts)


def place_with_all_nodes(target: LaunchTarget, environment: Environment) -> Place:
    """Return a target as a place whose nodes have names."""
    hosts = target.hosts or (host_name(environment),)
    if target.slurm_nodes:
        hosts = tuple(slurm_hostnames(environment.get("SLURM_JOB_NODELIST", "")))
        if len(hosts) != target.slurm_nodes:
            evidence = f"The job has {target.slurm_nodes} nodes, and SLURM_JOB_NODELIST names {len(hosts)}."
            fix = "Leave that variable as Slurm sets it."
            raise LinproofError(Finding("launch-failed", "fail", "the job", evidence, fix))
        target = target._replace(slurm_gpus=min(target.slurm_grants, default=0))
    return Place(target, hosts, environment=environment)


def _uneven_grant(target: LaunchTarget) -> Finding | None:
    """Warn if the job has GPUs that our steps cannot ask for."""
    if not 0 < target.slurm_gpus < (most := max(target.slurm_grants, default=0)):
        return None
    evidence = f"It has up to {most} GPUs on a node, and Slurm lets linproof have {target.slurm_gpus} on each."
    return Finding("uneven-nodes", "warn", "the job", evidence, "Ask for identical nodes, with --gpus-per-node.")


def target_finding(
    target: LaunchTarget, options: TargetOptions, environment: Environment, command_for_here: str = ""
) -> Finding | None:
    """Return a finding if the target may surprise the user: it is a login node, or only a part of the job."""
    if target.hosts and not is_this_node(target.hosts) and _VISIBLE in environment:
        evidence = "It applies only to this node. Each other host uses the GPUs that a login over ssh sees there."
        return Finding(
            "one-node-only", "warn", _VISIBLE, evidence, "To limit another host, set it in that host's shell."
        )
    if options.here or not target.is_here:
        return _uneven_grant(target)
    in_job, installed = launchers.job_scheduler(environment), launchers.installed_scheduler(environment)
    if in_job is None and installed:
        evidence = f"{installed} is set up here and this is not a job, so this may be a login node that others share."
        kind = {"Slurm": "sbatch", "Grid Engine": "sge"}.get(installed, installed.lower())
        fix = (
            f"Run it inside a job: `linproof plan --machine FILE --emit {kind}` writes the script. "
            f"To run on this node: {command_for_here}"
        )
        return Finding("login-node", "fail", os.uname().nodename, evidence, fix)
    if in_job not in (None, "Slurm"):
        fix = "To use all of the job's nodes, start it under their launcher: mpiexec linproof run."
        return Finding("one-node-only", "info", f"the {in_job} job", "This run stays on the node that it is on.", fix)
    return None


def is_this_node(hosts: Sequence[str]) -> bool:
    """Return whether these hosts are one name that stands for this node. No name is looked up."""
    own = os.uname().nodename.lower()
    names = ("localhost", "localhost.localdomain", "127.0.0.1", own, own.partition(".")[0])
    return len(hosts) == 1 and hosts[0].lower() in names


def _start_command(target: LaunchTarget, ranks: int, program: Sequence[str], environment: Environment) -> Command:
    clean = {name: value for name, value in environment.items() if not name.startswith(_INHERITED)}
    per_node = -(-ranks // target.nodes)
    if target.slurm_nodes:
        arguments = [
            *("srun", "--quiet", "--mpi=pmi2", "--kill-on-bad-exit=1", "--export=ALL", "--distribution=block"),
            *(f"--nodes={target.nodes}", f"--ntasks={ranks}", f"--ntasks-per-node={per_node}"),
            # Start even if the job has few CPUs, and give all of them to the step, for linproof to divide.
            *("--overcommit", "--whole", "--cpu-bind=none"),
            *(["--overlap", f"--nodelist={','.join(target.slurm_names)}"] if target.slurm_names else []),
        ]
        if target.slurm_gpus:
            # Slurm refuses a total of GPUs to a step that overlaps another.
            arguments.append(f"--gpus-per-node={target.slurm_gpus}")
            clean.pop("SLURM_GPUS", None)
        clean = {name: value for name, value in clean.items() if not name.startswith(_NOT_FOR_OUR_STEPS)}
        return Command([*arguments, *program], clean)
    if target.hosts:
        # Otherwise Hydra would start its proxies through srun, and the ranks would take this node's name.
        clean = {name: value for name, value in clean.items() if not name.startswith("SLURM")}
    if target.hosts and not is_this_node(target.hosts):
        arguments = ["-hosts", ",".join(f"{host}:{per_node}" for host in target.hosts), "-n", str(ranks)]
        if _VISIBLE in clean:
            # Hydra would copy this node's list over each other node's own. Ranks on this node still inherit it.
            arguments = ["-genvlist", ",".join(name for name in clean if name != _VISIBLE), *arguments]
            # -genvlist never finds the last variable of the environment, so that must be this one.
            clean[_VISIBLE] = clean.pop(_VISIBLE)
        return Command([embedded_program("mpiexec.hydra"), *arguments, *program], clean)
    if ranks == 1:
        return Command(list(program), clean)
    # Unlike Hydra, gforker listens on no port, and with these transports neither do the ranks.
    clean |= {"UCX_TLS": "self,sm", "MPIR_CVAR_CH4_NETMOD": "ucx"}
    clean.pop("UCX_NET_DEVICES", None)
    return Command([embedded_program("mpiexec.gforker"), "-n", str(ranks), *program], clean)
