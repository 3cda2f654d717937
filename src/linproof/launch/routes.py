"""The commands that start one program on one host, for a command that asks each host by itself."""

import os
import select
import shlex
import threading
from collections.abc import Collection, Sequence

from linproof.core.children import Command
from linproof.core.errors import bad_usage
from linproof.launch.launchers import Environment
from linproof.launch.slurm import gpus_for_steps, slurm_hostnames
from linproof.launch.targets import LaunchTarget, Place, is_this_node

# Python and the loader read these as they start. Environment modules set them, and a login over ssh loads none.
_SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH")
# The settings that a node takes from this environment, unless its own has them. The rest, with its secrets, stays here.
_SETTINGS = ("LINPROOF_STATE", "LINPROOF_DEBUG", "NCCL_", "UCX_", "CUDA_HOME", "CUDA_PATH")


def job_nodes(environment: Environment) -> tuple[str, ...]:
    """Return the nodes of the Slurm job that this process is in, if any."""
    in_job = "SLURM_JOB_ID" in environment
    return tuple(slurm_hostnames(environment.get("SLURM_JOB_NODELIST", ""))) if in_job else ()


def settings_for_nodes(environment: Environment) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name.startswith(_SETTINGS)}


class Routes:
    """How to reach each host: a node of this Slurm job by srun and then by ssh, and any other by ssh."""

    def __init__(self, hosts: Collection[str], program: Sequence[str], environment: Environment, seconds: float):
        """Slurm's controller gets `seconds` to say which GPUs the job has."""
        self._program, self._environment = program, environment
        # A step cannot start while the job's prolog or epilog runs.
        self._in_job = set() if "SLURM_SCRIPT_CONTEXT" in environment else set(job_nodes(environment)) & set(hosts)
        grants = tuple(gpus_for_steps(environment, seconds)) if self._in_job else ()
        self._job = Place(LaunchTarget(slurm_nodes=1, slurm_grants=grants), environment=environment)
        # `run` reaches hosts through Hydra, so a site that has set these for it needs them here too.
        self._ssh = environment.get("HYDRA_LAUNCHER_EXEC") or "ssh"
        try:
            self._ssh_options = shlex.split(environment.get("HYDRA_LAUNCHER_EXTRA_ARGS", ""))
        except ValueError as error:
            raise bad_usage("HYDRA_LAUNCHER_EXTRA_ARGS", f"{error}.", "Correct its quotes.") from None

    def __call__(self, host: str) -> list[Command]:
        direct = Command(list(self._program), dict(self._environment)) if is_this_node([host]) else self._by_ssh(host)
        return [self._job.on((host,)).command(1, self._program), direct] if host in self._in_job else [direct]

    def _by_ssh(self, host: str) -> Command:
        """Return the ssh command. No host list lets a name start with a dash, or hold a character of the shell."""
        paths = [f"{name}={self._environment[name]}" for name in _SEARCH_PATHS if self._environment.get(name)]
        remote = shlex.join([*(["env", *paths] if paths else []), *self._program])
        arguments = [self._ssh, "-x", "-T", "-o", "BatchMode=yes", *self._ssh_options, host, remote]
        # A jump host's ssh does not inherit BatchMode. It has no terminal, and so would open a window to ask.
        return Command(arguments, {**self._environment, "SSH_ASKPASS_REQUIRE": "never"})


def end_with_the_caller(seconds: float) -> None:
    """Exit when stdin closes, or after `seconds`. sshd sends no signal to a command whose client has gone."""

    def watch() -> None:
        select.select([0], [], [], seconds)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
