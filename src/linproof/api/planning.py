"""What a run would do: here, across this job's nodes, or on a saved machine."""

import os

from msgspec.structs import replace

from linproof.benchmark.protocol import Order, rank_program, receive
from linproof.launch.planner import plan_for_nodes
from linproof.launch.seats import copies_of, own_seat, saved_seat
from linproof.launch.sites import Site, find_site, start_command
from linproof.launch.supervisor import supervise
from linproof.machine.saved import load_machine
from linproof.records.errors import LinproofError
from linproof.records.events import Stopped
from linproof.records.finding import Finding
from linproof.records.machine import Machine
from linproof.records.plan import Plan
from linproof.records.request import Request
from linproof.records.seat import Seat


def survey(site: Site, request: Request) -> list[Seat]:
    """What each node of the site offers."""
    if site.is_here:
        return [own_seat(os.environ)]
    messages: list[Seat | Stopped | None] = []
    program = rank_program(Order(request, survey=True))
    command = start_command(site, site.nodes, site.nodes, program, os.environ)
    status = supervise(command, lambda line: messages.append(receive(line, Seat | Stopped)), request.timeout)
    seats = [replace(message, launcher=None) for message in messages if isinstance(message, Seat)]
    if len(seats) == site.nodes:
        return seats
    evidence = (
        f"linproof did not start on all of them: {os.path.basename(command.arguments[0])} ended with status {status}."
    )
    fix = f"See the launcher's message above. Each node must have {program[0]} and this folder"
    fix += ", and take ssh with no password." if site.hosts else "."
    causes = [message.finding for message in messages if isinstance(message, Stopped)]
    raise LinproofError(*causes, Finding("remote-launch-failed", "fail", "the job's nodes", evidence, fix))


def plan(request: Request, machine_path: str | None, nodes: int | None) -> tuple[Plan, Machine]:
    """`nodes` copies of one machine, or else the nodes that a run from here would use."""
    if machine_path is None and nodes is None:
        seats = survey(find_site(request, os.environ), request)
    else:
        seat = own_seat(os.environ) if machine_path is None else saved_seat(load_machine(machine_path))
        seats = copies_of(seat, nodes or 1)
    return plan_for_nodes(request, seats), seats[0].machine
