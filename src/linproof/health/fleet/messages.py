"""What a node is asked, and what it answers. A saved node gives the same answer."""

import msgspec
from msgspec.structs import replace

from linproof.core.finding import Finding
from linproof.hardware.machine import Machine
from linproof.health.check import Check
from linproof.health.inventory import take_inventory
from linproof.health.options import CheckOptions, InventoryOptions
from linproof.launch.mpi_library import MpiBuild
from linproof.policy.requirement import Outcome
from linproof.policy.site import Policy
from linproof.workloads.measurement import Measurement


class Order(msgspec.Struct, frozen=True):
    # The name by which the node is asked for.
    host: str
    # None asks for an inventory.
    check: CheckOptions | None
    # It is sent, so that all nodes are judged by one policy, and need no copy of it.
    policy: Policy
    # The longest wait for the driver, whatever the policy allows, and the time after which no answer is read.
    driver_seconds: float
    seconds_left: float
    settings: dict[str, str]


class NodeAnswer(msgspec.Struct, frozen=True, tag=True):
    # None if the node could not do what was asked. The findings then say why.
    machine: Machine | None
    findings: tuple[Finding, ...]
    outcomes: tuple[Outcome, ...] = ()
    measurements: tuple[Measurement, ...] = ()
    mpi: MpiBuild | None = None
    # The node's own host name.
    own_name: str | None = None


def policy_for(policy: Policy, own_name: str | None) -> Policy:
    """Return the policy with the [host] tables of a node's own name applied, for judging it under another name."""
    return replace(policy, node=policy.for_host(own_name)) if own_name and policy.host else policy


def checked(check: Check, own_name: str | None) -> NodeAnswer:
    health = check.run()
    outcomes = tuple(each.outcome for each in health.results if each.outcome)
    return NodeAnswer(health.machine, tuple(health.findings), outcomes, health.measurements, own_name=own_name)


def inventoried(timeout: float | None, name: str, saved: Machine | None, own_name: str | None) -> NodeAnswer:
    found = take_inventory(InventoryOptions(timeout=timeout), saved, name)
    return NodeAnswer(found.machine, found.findings, mpi=found.mpi, own_name=own_name)
