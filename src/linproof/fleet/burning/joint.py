"""Loads that span nodes. The coordinator launches these itself."""

from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from linproof.benchmark.protocol import rank_program
from linproof.fleet.burning.crew import Crew
from linproof.fleet.children import Child
from linproof.fleet.on_node.link import End, LinkOrder
from linproof.fleet.orders import Stored, Task
from linproof.fleet.records import Work
from linproof.fleet.solving import start_linpack
from linproof.launch.binding import main_fabric
from linproof.launch.pinning import nic_variables
from linproof.launch.supervisor import LAST_RESORT_SECONDS
from linproof.records.machine import Distance
from linproof.records.seat import Seat

Hosts = tuple[str, ...]
OnWork = Callable[[Work], None]
Starter = Callable[[OnWork], Child]


def run_together(crew: Crew, runs: Sequence[tuple[Hosts, Starter]]) -> None:
    """A run that fails because one of its nodes has failed is not held against the others."""
    errors: list[Work] = []
    running = [
        (hosts, start(lambda work: (errors.append if work.error else crew.record)(work))) for hosts, start in runs
    ]

    def have_gone() -> bool:
        for hosts, child in running:
            if not crew.are_whole(hosts):
                child.end()
        return all(child.is_gone for _, child in running)

    try:
        crew.wait(have_gone)
    finally:
        for _, child in running:
            child.end()
    if errors:
        crew.halt()
    for work in errors:
        if crew.are_whole(work.hosts):
            crew.record(work)


def linpack(crew: Crew, hosts: Hosts, task: Task) -> tuple[Hosts, Starter]:
    launch = partial(crew.nodes.launch, hosts)
    return hosts, partial(start_linpack, crew.children, launch, task, hosts, crew.terms.timeout)


def fabric_of(seats: Sequence[Seat]) -> dict[str, float | None]:
    """Of like nodes: each adapter's name, and the best Gb/s that any of them has there."""
    rates: dict[str, float | None] = {}
    for seat in seats:
        names = main_fabric(seat.machine)
        for nic in (nic for nic in seat.machine.nics if nic.name in names):
            rates[nic.name] = max(nic.gigabits or 0, rates.get(nic.name) or 0) or None
    return rates


def _end(seat: Seat, nic: str, over_nccl: bool) -> End:
    # Its one adapter for NCCL too, since no other rank of its node is in its communicator.
    variables = nic_variables(nic or None, (), seat.machine)
    if not over_nccl:
        return End(None, variables)
    # MPI only brings the ranks together, by whatever route it likes.
    variables.pop("UCX_NET_DEVICES", None)
    return End(min(seat.gpus, key=lambda gpu: gpu.nic_distances.get(nic, Distance.SYS)).uuid, variables)


def link_orders(seats: Sequence[Seat], fabric: dict[str, float | None], timeout: float, rerun: bool) -> list[LinkOrder]:
    """For one pair, to be run one after another. With no RDMA adapter, the default route is measured."""
    over_nccl = all(seat.gpus and seat.software and seat.software.has_nccl for seat in seats)
    over_nccl &= not any(gpu.is_mig_device for seat in seats for gpu in seat.gpus)
    active = [{nic.name for nic in seat.machine.nics if nic.active is not False} for seat in seats]
    hosts, blanks = tuple(seat.host for seat in seats), []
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
            tuple(group), tuple(_end(seat, each.port or "", over_nccl) for seat in seats for each in group), timeout
        )
        for group in ([blanks] if over_nccl else [[blank] for blank in blanks])
    ]


def link(crew: Crew, order: LinkOrder) -> tuple[Hosts, Starter]:
    hosts, left = order.blanks[0].hosts, list(order.blanks)

    def start(on_work: OnWork) -> Child:
        def on_message(message: Stored) -> None:
            assert isinstance(message.entry, Work)
            left.pop(0)
            on_work(message.entry)

        def on_end(trouble: str | None) -> None:
            if left:
                on_work(replace(left[0], error=trouble or "It ended with no measurement."))

        command = crew.nodes.launch(hosts, len(order.ends), rank_program(order, "linproof.fleet.on_node.link"))
        return crew.children.start(command, Child(Stored, on_message, on_end, order.timeout + LAST_RESORT_SECONDS))

    return hosts, start
