"""The options of `linproof inventory` and `linproof check`."""

import os
from typing import Annotated

from linproof.core.options import JsonFile, Option, Options, choice, path
from linproof.hardware.nvidia.visibility import job_gpu_names
from linproof.hardware.options import DriverTimeout, Gpus, MachineFile
from linproof.workloads.base import Level

FOR_PROGRAMS = "For schedulers and monitors"
PolicyFile = Annotated[
    str | None, Option("The site's policy. Default: $LINPROOF_POLICY, or else /etc/linproof/policy.toml.", "FILE", path)
]


class InventoryOptions(Options, frozen=True, kw_only=True):
    machine: MachineFile = None
    timeout: DriverTimeout = None
    json: JsonFile = None


class CheckOptions(Options, frozen=True, kw_only=True):
    level: Annotated[Level, choice("`passive` only reads. The others also test idle GPUs.", Level)] = "passive"
    machine: MachineFile = None
    kernel_log: Annotated[str | None, Option("Use a saved dmesg, syslog or journal.", "FILE", path)] = None
    policy: PolicyFile = None
    gpus: Gpus = None
    timeout: DriverTimeout = None
    acknowledge: Annotated[bool, Option("Declare that past errors are repaired.", excludes=("machine",))] = False
    json: JsonFile = None
    drain: Annotated[
        bool,
        # A saved file may come from another node, and this node must not be drained for it.
        Option("Drain the node in Slurm on a hardware fault.", group=FOR_PROGRAMS, excludes=("machine", "kernel_log")),
    ] = False
    prolog: Annotated[
        bool, Option("Check only the job's GPUs, and fail only on a hardware fault.", group=FOR_PROGRAMS)
    ] = False

    @property
    def is_unattended(self) -> bool:
        """Whether a program reads the result. A mistake in the policy must then not stop the check."""
        return self.drain or self.prolog

    def gpu_names(self) -> tuple[str, ...] | None:
        """Return the names of the GPUs to check, or None for all. A prolog for a job without GPUs has no names."""
        return self.gpus or (job_gpu_names(os.environ) if self.prolog else None)
