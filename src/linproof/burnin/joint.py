"""Loads that span nodes. The coordinator launches these itself."""

from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from linproof.burnin.records import Work
from linproof.cluster.coordinator import AgentPool
from linproof.cluster.messages import Stored, Task
from linproof.core.children import Child
from linproof.core.messages import rank_program
from linproof.hardware.machine import Distance
from linproof.launch.binding import main_fabric
from linproof.launch.pinning import nic_variables
from linproof.launch.resources import RankResources
from linproof.launch.supervisor import LAST_RESORT_SECONDS
from linproof.workloads.link import End, LinkOrder
from linproof.workloads.linpack import start_linpack

Hosts = tuple[str, ...]
OnWork = Callable[[Work], None]
Starter = Callable[[OnWork], Child]


def run_together(pool: AgentPool, runs: Sequence[tuple[Hosts, Starter]]) -> None:
    """A run that fails because one of its nodes has failed is not held against the others."""
    errors: list[Work] = []
    running = [
        (hosts, start(lambda work: (errors.append if work.error else pool.record)(work))) for hosts, start in runs
    ]

    def have_gone() -> bool:
        for hosts, child in running:
            if not pool.are_whole(hosts):
                child.end()
        return all(child.is_gone for _, child in running)

    try:
        pool.wait(have_gone)
    finally:
        for _, child in running:
            child.end()
    if errors:
        pool.halt()
    for work in errors:
        if pool.are_whole(work.hosts):
            pool.record(work)


def linpack(pool: AgentPool, hosts: Hosts, task: Task) -> tuple[Hosts, Starter]:
    launch = partial(pool.nodes.launch, hosts)
    return hosts, partial(start_linpack, pool.children, launch, task, hosts, pool.config.timeout)


def fabric_of(all_resources: Sequence[RankResources]) -> dict[str, float | None]:
    """Of like nodes: each adapter's name, and the best Gb/s that any of them has there."""
    rates: dict[str, float | None] = {}
    for resources in all_resources:
        names = main_fabric(resources.machine)
        for nic in (nic for nic in resources.machine.nics if nic.name in names):
            rates[nic.name] = max(nic.gigabits or 0, rates.get(nic.name) or 0) or None
    return rates


def _end(resources: RankResources, nic: str, over_nccl: bool) -> End:
    # Its one adapter for NCCL too, since no other rank of its node is in its communicator.
    variables = nic_variables(nic or None, (), resources.machine)
    if not over_nccl:
        return End(None, variables)
    # MPI only brings the ranks together, by whatever route it likes.
    variables.pop("UCX_NET_DEVICES", None)
    return End(min(resources.gpus, key=lambda gpu: gpu.nic_distances.get(nic, Distance.SYS)).uuid, variables)


def link_orders(
    all_resources: Sequence[RankResources], fabric: dict[str, float | None], timeout: float, rerun: bool
) -> list[LinkOrder]:
    """For one pair, to be run one after another. With no RDMA adapter, the default route is measured."""
    over_nccl = all(
        resources.gpus and resources.software and resources.software.has_nccl for resources in all_resources
    )
    over_nccl &= not any(gpu.is_mig_device for resources in all_resources for gpu in resources.gpus)
    active = [{nic.name for nic in resources.machine.nics if nic.active is not False} for resources in all_resources]
    hosts, blanks = tuple(resources.host for resources in all_resources), []
    for name in [name for name in fabric if all(name in names for names in active)] or [""]:
        gigabits = fabric.get(name)
        hardware = (
            f"{gigabits:g} Gb/s" if gigabits else "the default route"
        ) + f", over {'NCCL' if over_nccl else 'MPI'}"
        blanks.append(
            Work("link", hosts, port=name, hardware=hardware, nominal_rate=gigabits and gigabits / 8, rerun=rerun)
        )
    # MPI binds to its adapter as it starts, so there one bad NIC would end the measurement of all.
    return [
        LinkOrder(
            tuple(group),
            tuple(_end(resources, each.port or "", over_nccl) for resources in all_resources for each in group),
            timeout,
        )
        for group in ([blanks] if over_nccl else [[blank] for blank in blanks])
    ]


def link(pool: AgentPool, order: LinkOrder) -> tuple[Hosts, Starter]:
    hosts, left = order.blanks[0].hosts, list(order.blanks)

    def start(on_work: OnWork) -> Child:
        def on_message(message: Stored) -> None:
            assert isinstance(message.entry, Work)
            left.pop(0)
            on_work(message.entry)

        def on_end(trouble: str | None) -> None:
            if left:
                on_work(replace(left[0], error=trouble or "It ended with no measurement."))

        command = pool.nodes.launch(hosts, len(order.ends), rank_program(order, "linproof.workloads.link"))
        return pool.children.start(command, Child(Stored, on_message, on_end, order.timeout + LAST_RESORT_SECONDS))

    return hosts, start
