"""A check or an inventory of many nodes, from start to end."""

from collections.abc import Sequence

from linproof.hardware.saved_nodes import SavedNode
from linproof.health.check import policy_of, policy_results
from linproof.health.fleet.judging import FleetHealth, FleetInventory, judge_fleet, list_fleet
from linproof.health.fleet.nodes import live_nodes, saved_nodes
from linproof.health.options import CheckOptions, InventoryOptions
from linproof.health.results import TITLE
from linproof.policy.site import Policy
from linproof.workloads.measurement import OnProgress, Progress


def check_fleet(options: CheckOptions, saved: Sequence[SavedNode], progress: OnProgress) -> FleetHealth:
    """Check the saved nodes, or else the options' hosts."""
    policy, mistakes = policy_of(options)
    progress(Progress(TITLE, "reading", findings=mistakes))
    each = CheckOptions(level=options.level, gpus=options.gpus, acknowledge=options.acknowledge)
    asked = saved_nodes(saved, each, policy) if saved else live_nodes(options, each, policy, progress)
    gaps = [result.outcome for result in policy_results(mistakes) if result.outcome]
    return judge_fleet(asked._replace(notes=asked.notes + mistakes), policy, options.level, gaps)


def inventory_of_fleet(options: InventoryOptions, saved: Sequence[SavedNode], progress: OnProgress) -> FleetInventory:
    return list_fleet(saved_nodes(saved, None, Policy()) if saved else live_nodes(options, None, Policy(), progress))
