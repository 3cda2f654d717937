"""A binding given by hand, held against the machine: a preset from another machine is the usual fault."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from linproof.core.finding import Finding
from linproof.core.units import format_cpus
from linproof.launch.resources import RankResources


class Affinity(msgspec.Struct, frozen=True):
    """A binding given by hand, as to NVIDIA's hpl.sh: one entry for each rank of a node."""

    gpus: tuple[int, ...] | None = None
    cpus: tuple[tuple[int, ...], ...] | None = None
    numas: tuple[int, ...] | None = None
    nics: tuple[str, ...] | None = None


def check_affinity(affinity: Affinity, all_resources: Sequence[RankResources]) -> Iterator[Finding]:
    """`seats` are the ranks of one node. What a saved machine does not show is taken on trust."""
    machine = all_resources[0].machine
    knows_nics = machine.nics or machine.host is not None
    flags: dict[str, tuple[str, Sequence[object] | None]] = {
        "--gpu-affinity": ("gpu-binding-invalid", affinity.gpus),
        "--cpu-affinity": ("cpu-binding-invalid", affinity.cpus),
        "--mem-affinity": ("cpu-binding-invalid", affinity.numas),
        "--ucx-affinity": ("rdma-wrong-device-or-gid", affinity.nics),
    }

    def fault(flag: str, evidence: str) -> Finding:
        fix = f"Drop {flag}: linproof binds from this machine's own topology."
        return Finding(flags[flag][0], "fail", all_resources[0].host, f"{flag} {evidence}.", fix)

    for flag, (_, entries) in flags.items():
        if entries is not None and len(entries) < len(all_resources):
            yield fault(flag, f"has {len(entries)} entries for the {len(all_resources)} ranks of this node")

    def first(faults: Iterator[Finding]) -> list[Finding]:
        return list(faults)[:1]

    yield from first(
        fault(
            "--gpu-affinity",
            f"names GPU {index}, and the rank may use {_listed(gpu.index for gpu in resources.gpus)}",
        )
        for resources, index in zip(all_resources, affinity.gpus or (), strict=False)
        if index not in {gpu.index for gpu in resources.gpus}
    )
    yield from first(
        fault("--cpu-affinity", f"names CPUs {format_cpus(cpus)}, and the rank may use {format_cpus(resources.cpus)}")
        for resources, cpus in zip(all_resources, affinity.cpus or (), strict=False)
        if resources.cpus and not set(cpus) <= set(resources.cpus)
    )
    yield from first(
        fault("--mem-affinity", f"names NUMA node {numa}, and there are {_listed(sorted(machine.numa_nodes))}")
        for numa in (affinity.numas or ())[: len(all_resources)]
        if machine.numa_nodes and numa not in machine.numa_nodes
    )
    active = [nic.name for nic in machine.nics if nic.active is not False]
    yield from first(
        fault("--ucx-affinity", f"names {name}, and the active RDMA adapters are {_listed(active)}")
        for name in (affinity.nics or ())[: len(all_resources)]
        if knows_nics and name not in active
    )


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items)) or "none"
