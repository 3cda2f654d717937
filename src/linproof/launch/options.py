"""The options that say where ranks run, which several commands share."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from linproof.core.options import Option, bad_value, choice, path, whole_number
from linproof.core.units import format_cpus, parse_cpus
from linproof.launch.hosts import parse_hosts
from linproof.launch.resources import DeviceChoice

# The most clients that MPS serves.
MAX_RANKS_PER_GPU = 48
WHERE, _BY_HAND = "Where it runs", "Binding by hand, as in NVIDIA's hpl.sh"

DEVICE = choice("The device that computes. Default: the GPUs, if there are any.", DeviceChoice, WHERE)
RanksPerGpu = Annotated[
    int, Option("Let this many ranks share each GPU.", "COUNT", whole_number(1, MAX_RANKS_PER_GPU), group=WHERE)
]
Hosts = Annotated[
    tuple[str, ...] | None,
    Option("Run on these hosts, over ssh: node[01-04].", "LIST", parse_hosts, ",".join, WHERE, excludes=("hostfile",)),
]
Hostfile = Annotated[str | None, Option("Run on the hosts in this file, over ssh.", "FILE", path, group=WHERE)]
Here = Annotated[
    bool, Option("Run on this node alone, even if it is a login node.", group=WHERE, excludes=("hostfile", "hosts"))
]


def _joined(value: object, separators: str) -> str:
    """Write Python's lists as they are typed: [[0, 1], [2, 3]] is 0,1:2,3."""
    if separators and isinstance(value, Iterable) and not isinstance(value, str):
        return separators[0].join(_joined(each, separators[1:]) for each in value)
    return str(value)


def _per_rank(
    what: str, example: str, entry: str, read: Callable[[str], Any], show: Callable[[Any], str] = str
) -> Option:
    def parse(flag: str, value: object) -> tuple[Any, ...]:
        entries = _joined(value, ":,").split(":")
        try:
            if all(re.fullmatch(entry, each) for each in entries):
                return tuple(map(read, entries))
        except ValueError:
            pass
        raise bad_value(flag, value, "a list for the ranks", f"Give an entry for each rank of a node: {example}.")

    return Option(f"{what} of each rank of a node.", example, parse, lambda each: ":".join(map(show, each)), _BY_HAND)


GpuAffinity = Annotated[tuple[int, ...] | None, _per_rank("The GPU", "0:1", r"[0-9]{1,4}", int)]
CpuAffinity = Annotated[
    tuple[tuple[int, ...], ...] | None, _per_rank("The CPUs", "0-11:12-23", r"[0-9][0-9,-]*", parse_cpus, format_cpus)
]
MemAffinity = Annotated[tuple[int, ...] | None, _per_rank("The NUMA node", "0:1", r"[0-9]{1,4}", int)]
UcxAffinity = Annotated[tuple[str, ...] | None, _per_rank("The NIC", "mlx5_0:mlx5_1", r"[A-Za-z][\w.-]*", str)]
