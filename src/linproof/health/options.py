"""The options of `linproof inventory` and `linproof check`."""

from typing import Annotated

from linproof.core.options import JsonFile, Option, Options, choice, path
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
    level: Annotated[Level, choice("`passive` only reads. The others also test the GPUs that are idle.", Level)] = (
        "passive"
    )
    machine: MachineFile = None
    kernel_log: Annotated[str | None, Option("Use a saved dmesg, syslog or journal.", "FILE", path)] = None
    policy: PolicyFile = None
    gpus: Gpus = None
    timeout: DriverTimeout = None
    acknowledge: Annotated[bool, Option("Declare that past errors are repaired.", excludes=("machine",))] = False
    json: JsonFile = None
    drain: Annotated[
        bool,
        # A saved file may be of any node, and it is this one that would be drained.
        Option(
            "Drain the node in Slurm if its hardware is faulty.", group=FOR_PROGRAMS, excludes=("machine", "kernel_log")
        ),
    ] = False
    prolog: Annotated[
        bool, Option("Check only the job's GPUs, and fail only on a hardware fault.", group=FOR_PROGRAMS)
    ] = False

    @property
    def is_unattended(self) -> bool:
        """Whether a program reads the answer. A mistake in the policy must then not stop the check."""
        return self.drain or self.prolog
