"""Checking a manual binding against the machine. The usual fault is a preset from another machine."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter

import msgspec

from linproof.core.finding import Finding
from linproof.core.units import format_cpus
from linproof.launch.resources import RankResources


class Affinity(msgspec.Struct, frozen=True):
    """A manual binding, as NVIDIA's hpl.sh takes it, with one entry for each rank of a node."""

    gpus: tuple[int, ...] | None = None
    cpus: tuple[tuple[int, ...], ...] | None = None
    numas: tuple[int, ...] | None = None
    nics: tuple[str, ...] | None = None


def check_affinity(affinity: Affinity, ranks: Sequence[RankResources]) -> Iterator[Finding]:
    """Yield the faults of a binding for the ranks of one node. What a saved machine does not show is not checked."""
    flags: dict[str, tuple[str, Sequence[object] | None]] = {
        "--gpu-affinity": ("gpu-binding-invalid", affinity.gpus),
        "--cpu-affinity": ("cpu-binding-invalid", affinity.cpus),
        "--mem-affinity": ("cpu-binding-invalid", affinity.numas),
        "--ucx-affinity": ("rdma-wrong-device-or-gid", affinity.nics),
    }
    too_short = [
        (flag, f"has {len(entries)} entries for the {len(ranks)} ranks of this node")
        for flag, (_, entries) in flags.items()
        if entries is not None and len(entries) < len(ranks)
    ]
    first_invalid = [next(faults) for _, faults in groupby(_invalid_entries(affinity, ranks), itemgetter(0))]
    for flag, evidence in too_short + first_invalid:
        fix = f"Drop {flag}: linproof binds from this machine's own topology."
        yield Finding(flags[flag][0], "fail", ranks[0].host, f"{flag} {evidence}.", fix)


def _invalid_entries(affinity: Affinity, ranks: Sequence[RankResources]) -> Iterator[tuple[str, str]]:
    machine = ranks[0].machine
    for rank, index in zip(ranks, affinity.gpus or (), strict=False):
        if index not in (usable := [gpu.index for gpu in rank.gpus]):
            yield "--gpu-affinity", f"names GPU {index}, and the rank may use {_listed(usable)}"
    for rank, cpus in zip(ranks, affinity.cpus or (), strict=False):
        if rank.cpus and not set(cpus) <= set(rank.cpus):
            yield "--cpu-affinity", f"names CPUs {format_cpus(cpus)}, and the rank may use {format_cpus(rank.cpus)}"
    for numa in (affinity.numas or ())[: len(ranks)]:
        if machine.numa_nodes and numa not in machine.numa_nodes:
            yield "--mem-affinity", f"names NUMA node {numa}, and there are {_listed(sorted(machine.numa_nodes))}"
    active = [nic.name for nic in machine.nics if nic.active is not False]
    for name in (affinity.nics or ())[: len(ranks)]:
        if (machine.nics or machine.host is not None) and name not in active:
            yield "--ucx-affinity", f"names {name}, and the active RDMA adapters are {_listed(active)}"


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items)) or "none"
