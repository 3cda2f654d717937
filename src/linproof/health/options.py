"""The options of `linproof inventory` and `linproof check`."""

import os
from collections.abc import Mapping
from typing import Annotated, Self

from linproof.core.errors import bad_usage
from linproof.core.options import JsonFile, Option, Options, choice, flag_of, path, seconds, whole_number
from linproof.hardware.nvidia.visibility import THE_JOBS, job_gpu_names
from linproof.hardware.options import LONGEST_TIMEOUT_SECONDS, Gpus, NodeFiles
from linproof.launch.hosts import parse_hosts
from linproof.workloads.base import Level

FOR_PROGRAMS, _MANY = "For schedulers and monitors", "Many nodes"
# Each connection takes three of the 1,024 files that a process may usually have open.
_DEFAULT_FANOUT, _LARGEST_FANOUT = 64, 256
# A node drains only itself, since only it knows for certain its name in Slurm.
_FOR_ONE_NODE = ("drain", "prolog", "load_sensor", "kernel_log", "this_node")
PolicyFile = Annotated[
    str | None, Option("The site's policy. Default: $LINPROOF_POLICY, or else /etc/linproof/policy.toml.", "FILE", path)
]
_Timeout = Annotated[
    float | None,
    Option(
        "How long to wait for the GPU driver before calling it stuck. Default: 30s."
        " With other hosts it is the deadline for all of them, and a driver gets at most half of it.",
        "TIME",
        seconds(LONGEST_TIMEOUT_SECONDS),
        short_flag="-t",
    ),
]
_Hosts = Annotated[
    tuple[str, ...] | None,
    Option(
        "Ask these hosts, over ssh, or by srun if they are this Slurm job's: node[01-64].",
        "LIST",
        parse_hosts,
        ",".join,
        _MANY,
        excludes=("hostfile", "job_nodes", "machine"),
    ),
]
_Hostfile = Annotated[
    str | None, Option("Ask the hosts in this file.", "FILE", path, group=_MANY, excludes=("job_nodes", "machine"))
]
_JobNodes = Annotated[bool, Option("Ask all the nodes of this Slurm job.", group=_MANY, excludes=("machine",))]
_Fanout = Annotated[
    int,
    Option(
        f"Ask at most this many hosts at a time. Default: {_DEFAULT_FANOUT}.",
        "COUNT",
        whole_number(1, _LARGEST_FANOUT),
        group=_MANY,
    ),
]


class InventoryOptions(Options, frozen=True, kw_only=True):
    machine: NodeFiles = None
    timeout: _Timeout = None
    json: JsonFile = None
    hosts: _Hosts = None
    hostfile: _Hostfile = None
    job_nodes: _JobNodes = False
    fanout: _Fanout = _DEFAULT_FANOUT


class CheckOptions(Options, frozen=True, kw_only=True):
    level: Annotated[Level, choice("`passive` only reads. The others also test idle GPUs.", Level)] = "passive"
    machine: NodeFiles = None
    kernel_log: Annotated[
        str | None, Option("Check a saved dmesg, syslog, journal or nvidia-bug-report.log.", "FILE", path)
    ] = None
    this_node: Annotated[
        bool, Option("The saved kernel log is this node's, so check the node too.", excludes=("machine",))
    ] = False
    policy: PolicyFile = None
    gpus: Gpus = None
    timeout: _Timeout = None
    acknowledge: Annotated[bool, Option("Declare that past errors are repaired.", excludes=("machine",))] = False
    json: JsonFile = None
    hosts: _Hosts = None
    hostfile: _Hostfile = None
    job_nodes: _JobNodes = False
    fanout: _Fanout = _DEFAULT_FANOUT
    drain: Annotated[
        bool,
        # A saved file may come from another node, and this node must not be drained for it.
        Option("Drain the node in Slurm on a hardware fault.", group=FOR_PROGRAMS, excludes=("machine", "kernel_log")),
    ] = False
    prolog: Annotated[
        bool, Option("Check only the job's GPUs, and fail only on a hardware fault.", group=FOR_PROGRAMS)
    ] = False

    def completed(self, given: Mapping[str, object]) -> Self:
        if asks_other_hosts(self):
            self.refuse_those_for_one_node()
        return self

    def refuse_those_for_one_node(self) -> None:
        """Raise UsageError for an option that has no meaning for many nodes."""
        flags = [flag_of(name) for name in _FOR_ONE_NODE if getattr(self, name, None) not in (None, False)]
        for flag in [*flags, *(["--gpus job"] if self.gpus == THE_JOBS else [])]:
            fix = f"Run it on each node: clush -w NODES linproof check {flag}"
            if flag in ("--kernel-log", "--this-node"):
                fix = "Give --kernel-log by itself, which judges the log of each host in it."
            raise bad_usage(
                flag, "It is for one node, and cannot be used with other hosts or several saved nodes.", fix
            )

    @property
    def is_unattended(self) -> bool:
        """Whether a program reads the result. A mistake in the policy must then not stop the check."""
        return self.drain or self.prolog

    @property
    def is_only_about_the_log(self) -> bool:
        """Whether a saved kernel log is all that is checked, since no other option speaks of a node."""
        names_a_node = self.machine or self.this_node or self.gpus or self.acknowledge or self.level != "passive"
        return self.kernel_log is not None and not (names_a_node or self.is_unattended)

    def gpu_names(self) -> tuple[str, ...] | None:
        """Return the names of the GPUs to check, or None for all. A prolog for a job without GPUs has no names."""
        if self.gpus or not self.prolog:
            return self.gpus
        return THE_JOBS if job_gpu_names(os.environ) else ()


def asks_other_hosts(options: CheckOptions | InventoryOptions) -> bool:
    return bool(options.hosts or options.hostfile is not None or options.job_nodes)
