"""Starting the ranks of a run as children, and surveying the nodes that they would run on."""

import os
import sys
from collections.abc import Callable

from msgspec.structs import replace

from linproof.core.children import Child, Children, Exit
from linproof.core.errors import LinproofError
from linproof.core.finding import Finding
from linproof.core.messages import module_command
from linproof.core.units import format_seconds
from linproof.hpl.events import Order, Stopped
from linproof.hpl.options import RunOptions
from linproof.launch.resources import RankResources, own_resources
from linproof.launch.targets import LAST_RESORT_SECONDS, LaunchTarget, Place


def start_ranks(place: Place, ranks: int, order: Order, children: Children, child: Child) -> Child:
    command = place.command(ranks, module_command("linproof.hpl", order))
    child.timeout = order.options.timeout + LAST_RESORT_SECONDS
    return children.start(command._replace(blocks_sigint=True), child)


def raise_if_not_running(ending: Exit, timeout: float) -> None:
    """Raise if the launcher could not be started, or if its ranks stopped reporting."""
    if ending.timed_out:
        evidence = f"No rank has reported for {format_seconds(timeout + LAST_RESORT_SECONDS)}."
        fix = "Check that every node is up and can reach the others, or raise --timeout."
        raise LinproofError(Finding("rank-hung", "fail", "the job", evidence, fix))
    if ending.status is None:
        fix = "Put it on PATH, or use only this node: --here."
        raise LinproofError(Finding("launch-failed", "fail", "the launcher", ending.error or "", fix))


def survey(target: LaunchTarget, options: RunOptions, on_output: Callable[[bytes], None]) -> list[RankResources]:
    """Return what each node of the target offers. `on_output` gets what the launcher writes meanwhile."""
    if target.is_here:
        return [own_resources(os.environ)]
    messages, endings = list[RankResources | Stopped](), list[Exit]()
    with Children() as children:
        child = Child(RankResources | Stopped, messages.append, endings.append, on_output=on_output)
        start_ranks(Place(target), target.nodes, Order(options, survey=True), children, child)
        children.serve_until(lambda: endings)
    raise_if_not_running(endings[0], options.timeout)
    nodes = [replace(message, launcher=None) for message in messages if isinstance(message, RankResources)]
    if len(nodes) == target.nodes:
        return nodes
    launcher = "mpiexec.hydra" if target.hosts else "srun"
    evidence = f"linproof did not start on all of them: {launcher} ended with status {endings[0].status}."
    fix = f"See the launcher's message above. Each node must have {sys.executable} and this folder"
    fix += ", and accept ssh without a password." if target.hosts else "."
    causes = [message.finding for message in messages if isinstance(message, Stopped)]
    raise LinproofError(*causes, Finding("remote-launch-failed", "fail", "the job's nodes", evidence, fix))
