"""The nodes of a burn, and the commands that start something on a few of them."""

from typing import NamedTuple

from linproof.core.errors import LinproofError, bad_usage
from linproof.core.finding import Finding
from linproof.hpl.request import Request
from linproof.launch.launchers import Environment, world_to_join
from linproof.launch.resources import host_name
from linproof.launch.slurm import slurm_hostnames
from linproof.launch.targets import Command, LaunchTarget, find_target, start_command, target_finding, uneven_grant


class Nodes(NamedTuple):
    site: LaunchTarget
    hosts: tuple[str, ...]
    environment: Environment

    def launch(self, hosts: tuple[str, ...], ranks: int, program: list[str]) -> Command:
        site = LaunchTarget(hosts=hosts) if self.site.hosts else LaunchTarget()
        if self.site.slurm_nodes:
            site = LaunchTarget(slurm_nodes=len(hosts), slurm_names=hosts, slurm_gpus=self.site.slurm_gpus)
        return start_command(site, ranks, len(hosts), program, self.environment)


def find_nodes(request: Request, environment: Environment) -> tuple[Nodes, Finding | None]:
    """And a note, where the burn leaves some of the job's nodes or GPUs out."""
    if launcher := world_to_join(environment):
        fix = "Start it once, in a job script or with --hostfile: it starts its own ranks."
        raise bad_usage("linproof burn", f"{launcher.name} has started it as a rank.", fix)
    site = find_target(request, environment)
    caution = target_finding(request, environment) if site.is_here else None
    if caution and caution.severity == "fail":
        fix = "Run it inside a job (sbatch --no-kill), or give --hostfile. To burn this node, give --here."
        raise LinproofError(Finding(caution.id, "fail", caution.subject, caution.evidence, fix))
    if caution:
        caution = Finding(caution.id, "info", caution.subject, caution.evidence, "For more, give --hostfile.")
    hosts = site.hosts or (host_name(environment),)
    if site.slurm_nodes:
        hosts = tuple(slurm_hostnames(environment.get("SLURM_JOB_NODELIST", "")))
        if len(hosts) != site.slurm_nodes:
            evidence = f"The job has {site.slurm_nodes} nodes, and `scontrol show hostnames` names {len(hosts)}."
            raise LinproofError(Finding("launch-failed", "fail", "the job", evidence, "Put scontrol on PATH."))
        # A step on some of the job's nodes cannot inherit a total for all of them.
        site = site._replace(slurm_gpus=min(site.slurm_grants, default=0))
        caution = uneven_grant(site)
    return Nodes(site, hosts, environment), caution
